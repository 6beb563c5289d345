"""Reads the `# logfix: ignore[rule]` comments on `self.log` calls."""

import io
import linecache
import re
import tokenize
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress

from lightning_logfix._types.errors_and_warnings import nearest
from lightning_logfix._types.findings import Finding
from lightning_logfix._types.keys import Location
from lightning_logfix._user_code import calls

_COMMENT = re.compile(r"#\s*logfix[\s:-]*(?:ignore\s*\[([^\]]*)\]|(?:ignore|disable|noqa|skip)\b)", re.IGNORECASE)
_read: dict[str, tuple[list[str], dict[int, list[str]]]] = {}  # by file: its lines, and the rules named on each


def is_silenced(finding: Finding) -> bool:
    """Tell whether a comment on the finding's call ignores its rule."""
    return finding.location is not None and any(finding.rule in names for _, names in _on_call(finding.location))


def mistakes(locations: Iterable[Location], rules: Collection[str]) -> Iterator[tuple[Location, str]]:
    """Yield a place and a warning for each comment on these calls that silences less than it is meant to."""
    comments: dict[Location, list[str]] = {}
    for at in locations:
        comments |= {Location(f"{at.file}:{line}"): names for line, names in _on_call(at)}
        if linecache.getline(at.file, at.line - 1).lstrip().startswith("#") and at.line - 1 in _comments_of(at.file):
            yield Location(f"{at.file}:{at.line - 1}"), "This comment ignores nothing here. Put it on the call's line."
    for place, names in comments.items():
        if not names:
            yield place, "This comment names no rule, and ignores nothing. Write `# logfix: ignore[rule]`."
        for name in names:
            if name not in rules:
                yield place, f"`# logfix: ignore[{name}]` names no known rule. Did you mean {nearest(name, rules)}?"


def _on_call(location: Location) -> list[tuple[int, list[str]]]:
    """Return the line and the rules of each comment on the call.

    Calls nearby that log the same name count too, as a key's location is only that of its first call.
    """
    if not (comments := _comments_of(location.file)):
        return []
    at_line = file.calls_at(location.line) if (file := calls.read(location.file)) else []
    here = [call for call in at_line if call.logs]
    same = [other for call in here for other in call.logging_calls_nearby if call.name and other.name == call.name]
    aliased = [call for call in at_line if call.node.lineno == location.line]
    lines = {location.line}.union(*(call.lines for call in here + same or aliased))
    return [(line, comments[line]) for line in sorted(lines & comments.keys())]


def _comments_of(file: str) -> dict[int, list[str]]:
    lines = linecache.getlines(file)
    if _read.get(file, (None,))[0] is not lines:
        _read[file] = lines, _comments("".join(lines))
    return _read[file][1]


def _comments(source: str) -> dict[int, list[str]]:
    comments: dict[int, list[str]] = {}
    if _COMMENT.search(source):
        with suppress(tokenize.TokenError, SyntaxError):  # the file has been edited since it was imported
            for token in tokenize.generate_tokens(io.StringIO(source).readline):
                if token.type == tokenize.COMMENT and (lists := _COMMENT.findall(token.string)):
                    names = re.findall(r"[^\s,'\"]+", " ".join(lists))
                    comments[token.start[0]] = [name.lower().replace("_", "-") for name in names]
    return comments
