"""`# logfix: ignore[rule]` on a `self.log` call."""

import io
import linecache
import re
import tokenize
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache

from lightning_logfix._capture.location import logging_calls
from lightning_logfix._model.errors import nearest
from lightning_logfix._model.findings import Finding
from lightning_logfix._model.keys import Location

_COMMENT = re.compile(r"#\s*logfix\s*:\s*(?:ignore\s*\[([^\]]*)\])?", re.IGNORECASE)


def is_silenced(finding: Finding) -> bool:
    return finding.location is not None and any(finding.rule in names for _, names in _on_call(finding.location))


def mistakes(locations: Iterable[Location], rules: Collection[str]) -> Iterator[tuple[Location, str]]:
    """The comments on these calls that silence less than they are meant to."""
    comments = {Location(f"{at.file}:{line}"): names for at in locations for line, names in _on_call(at)}
    for place, names in comments.items():
        if not names:
            yield place, "This comment names no rule, and ignores nothing. Write `# logfix: ignore[rule]`."
        for name in names:
            if name not in rules:
                yield place, f"`# logfix: ignore[{name}]` names no known rule. Did you mean {nearest(name, rules)}?"


def _on_call(location: Location) -> list[tuple[int, list[str]]]:
    """The comments on any line of the call, each with its line."""
    if not (comments := _comments("".join(linecache.getlines(location.file)))):
        return []
    spans = (range(call.lineno, (call.end_lineno or call.lineno) + 1) for call in logging_calls(location.file))
    lines = {location.line}.union(*(span for span in spans if location.line in span))
    return [(line, comments[line]) for line in sorted(lines & comments.keys())]


@lru_cache(maxsize=32)
def _comments(source: str) -> dict[int, list[str]]:
    comments: dict[int, list[str]] = {}
    if _COMMENT.search(source):
        with suppress(tokenize.TokenError, SyntaxError):  # the file has been edited since it was imported
            for token in tokenize.generate_tokens(io.StringIO(source).readline):
                if token.type == tokenize.COMMENT and (lists := _COMMENT.findall(token.string)):
                    names = re.findall(r"[^\s,'\"]+", " ".join(lists))
                    comments[token.start[0]] = [name.lower().replace("_", "-") for name in names]
    return comments
