"""`# logfix: ignore[rule]` on a `self.log` call."""

import ast
import io
import linecache
import re
import tokenize
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache

from lightning_logfix._capture.location import logging_calls, parsed
from lightning_logfix._model.errors import nearest
from lightning_logfix._model.findings import Finding
from lightning_logfix._model.keys import Location

_COMMENT = re.compile(r"#\s*logfix[\s:-]*(?:ignore\s*\[([^\]]*)\]|(?:ignore|disable|noqa|skip)\b)", re.IGNORECASE)


def is_silenced(finding: Finding) -> bool:
    return finding.location is not None and any(finding.rule in names for _, names in _on_call(finding.location))


def mistakes(locations: Iterable[Location], rules: Collection[str]) -> Iterator[tuple[Location, str]]:
    """The comments on these calls that silence less than they are meant to."""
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
    """The comments on any line of the call, each with its line. A key's location is only that of its first call."""
    if not (comments := _comments_of(location.file)):
        return []
    nodes = list(ast.walk(parsed(location.file) or ast.Pass()))
    here = [call for call in logging_calls(location.file) if location.line in _lines(call)]
    functions = [node for node in nodes if isinstance(node, ast.FunctionDef) and location.line in _lines(node)]
    scope = min(map(_lines, functions), key=len, default=range(0))
    same = [call for call in logging_calls(location.file) if call.lineno in scope and _name(call) in map(_name, here)]
    aliased = [node for node in nodes if isinstance(node, ast.Call) and node.lineno == location.line]
    lines = {location.line}.union(*map(_lines, here + same or aliased))
    return [(line, comments[line]) for line in sorted(lines & comments.keys())]


def _lines(node: ast.expr | ast.stmt) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)


def _name(call: ast.Call) -> object:
    """The key's name if it is written out, else something that equals no other."""
    return call.args[0].value if call.args and isinstance(call.args[0], ast.Constant) else call


def _comments_of(file: str) -> dict[int, list[str]]:
    return _comments("".join(linecache.getlines(file)))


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
