"""Makes one fix of those that edit the same line.

Each rule writes its fix from the line as it is, so applying a second would undo the first. Changes to different
arguments or entries of a call are joined, as in a three-way merge. Any other has to wait for the next run.
"""

import ast
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from lightning_logfix._audit.source import call_site, expression
from lightning_logfix._model.findings import Finding
from lightning_logfix._model.keys import Location

_PLACED = re.compile(r"# (in (?!place of the|fix mode)|before line|after line|at the top)|^(def |[A-Z]\w+\()")
_OVERRIDE = re.compile(r"LogFix\(keys=\{(.+?): \{")
_REPLACES = re.compile(r"# in place of line (\d+)(?: of (.+))?")


class _Conflict(Exception):
    """Two fixes change one thing in different ways."""


class _Fix(NamedTuple):
    """A fix, taken apart. docs/audit.md describes its form."""

    elsewhere: tuple[str, ...]  # the statements that a comment places, and the settings
    call: tuple[str, ...]  # those that replace the `self.log` call
    lines: dict[str, tuple[str, ...]]  # what replaces each line that it edits, by "file:line", and each override


def one_fix_a_line(findings: Sequence[Finding]) -> list[str]:
    """Each finding's fix, such that all of them can be applied together."""
    fixes = {index: finding.fix for index, finding in enumerate(findings)}
    owners: dict[str, int] = {}  # the first finding that edits each line
    joined: dict[int, int] = {}  # those that share an earlier one's fix
    for index, finding in enumerate(findings):
        if (place := finding.location) is None:
            continue
        lines = _parts(finding.fix, place).lines
        rivals = {
            owners[line]
            for line, code in lines.items()
            if line in owners and _parts(fixes[owners[line]], findings[owners[line]].location).lines.get(line) != code
        }
        owner = min(rivals, default=index)
        if rivals:
            is_same_call = len(rivals) == 1 and findings[owner].location == place
            if (fix := _joined(fixes[owner], finding.fix, place) if is_same_call else None) is None:
                first = findings[owner]
                fixes[index] = f"# First apply the fix of {first.rule} for {first.key!r}, which edits the same line."
                fixes[index] += "\n# The next run then prints this one."
                continue
            fixes[owner], joined[index] = fix, owner
        elif place in lines and place in owners:
            joined[index] = owners[place] if fixes[owners[place]] == finding.fix else index
        for line in lines:
            owners.setdefault(line, owner)
    return [fixes[joined.get(index, index)] for index in fixes]


def edits_a_line(finding: Finding) -> bool:
    return finding.location is not None and bool(_parts(finding.fix, finding.location).lines)


@lru_cache(maxsize=4096)
def _parts(fix: str, place: Location) -> _Fix:
    rows, elsewhere, call = fix.splitlines(), [], []
    lines: dict[str, tuple[str, ...]] = {}
    for statement in ast.parse(fix).body:
        first, code = rows[statement.lineno - 1], "\n".join(rows[statement.lineno - 1 : statement.end_lineno])
        if not _PLACED.search(first):
            call.append(ast.unparse(statement))
            continue
        elsewhere.append(code)
        if overridden := _OVERRIDE.match(first):  # a second value for the name would take the first one's place
            lines[f"{place} {overridden[1]}"] = (code,)
        elif replaced := _REPLACES.search(first):
            line = f"{replaced[2] or place.file}:{replaced[1]}"
            lines[line] = (*lines.get(line, ()), ast.unparse(statement))
    if call and call_site(place):  # on a line with several calls, two fixes need not be for the same one
        lines[place] = tuple(call)
    return _Fix(tuple(elsewhere), tuple(call), lines)


@lru_cache(maxsize=4096)
def _joined(first: str, second: str, place: Location) -> str | None:
    """One fix that does what both do, or None."""
    ours, theirs, site = _parts(first, place), _parts(second, place), call_site(place)
    clashing = {line for line, code in ours.lines.items() if theirs.lines.get(line, code) != code}
    try:
        if (overridden := _OVERRIDE.match(first)) and len(ours.elsewhere) == len(theirs.elsewhere) == 1:
            calls = (f"LogFix(keys={{{overridden[1]}: {{}}}})", *ours.elsewhere, *theirs.elsewhere)
            return ast.unparse(_merged(*map(expression, calls))) + "  # in fix mode" * ("fix mode" in first + second)
        if site is None or clashing != {place} or not (ours.call and theirs.call):
            return None
        statements = _merged_statements(site.call, _labelled(ours.call, site.call), _labelled(theirs.call, site.call))
    except _Conflict:
        return None
    return "\n".join([*statements, *dict.fromkeys((*ours.elsewhere, *theirs.elsewhere))])


def _labelled(code: Iterable[str], old: ast.Call) -> dict[str, Any]:
    """The statements that replace a call. What is left of that call has the label "", and a key taken out its name."""
    found: dict[str, Any] = {}
    for text in code:
        match statement := ast.parse(text).body[0]:
            case ast.Expr(ast.Call(callee) as call) if ast.dump(callee) == ast.dump(old.func):
                label, node = "", call
            case ast.Expr(ast.Call(ast.Attribute(_, "log"), [name, *_]) as call):
                label, node = ast.unparse(name), call
            case _ if any(getattr(inner, "attr", "") in ("log", "log_dict") for inner in ast.walk(statement)):
                raise _Conflict
            case _:
                found[text] = statement
                continue
        if found.setdefault(label, node) is not node:
            raise _Conflict
    return found


def _merged_statements(old: ast.Call, ours: dict[str, Any], theirs: dict[str, Any]) -> list[str]:
    def options(call: Any) -> ast.Call:
        return ast.Call(ast.Name(""), [], call.keywords)

    statements = []
    for label in [*(label for label in ours if label not in theirs), *theirs]:
        node: Any = theirs.get(label) or ours[label]
        if not label:
            node = _merged(old, ours.get(""), theirs.get(""))
            if isinstance(node, ast.Call) and ast.unparse(node.args[0] if node.args else node) == "{}":
                continue  # each fix has taken an entry out
        elif isinstance(node, ast.Call):
            # A fix that left this key in the old call may have given it arguments there.
            versions = [side.get(label) or side.get("") for side in (ours, theirs)]
            if None in versions:
                raise _Conflict
            if len({ast.dump(ast.Tuple(side[label].args)) for side in (ours, theirs) if label in side}) > 1:
                raise _Conflict
            node = ast.Call(node.func, node.args, _merged(options(old), *map(options, versions)).keywords)
        statements += [ast.unparse(node)] if node else []
    return statements


def _merged(old: Any, ours: Any, theirs: Any) -> Any:
    """The node with both sides' changes. None is a part that is not there."""
    was, mine, yours = (node and ast.dump(node) for node in (old, ours, theirs))
    if yours in (was, mine):
        return ours
    if mine == was:
        return theirs
    if not (isinstance(old, ast.Call | ast.Dict) and type(old) is type(ours) is type(theirs)):
        raise _Conflict
    sides = [_entries(node) for node in (old, ours, theirs)]
    labels = dict.fromkeys(label for side in sides for label in side)
    parts = {label: part for label in labels if (part := _merged(*(side.get(label) for side in sides)))}
    if isinstance(old, ast.Dict):
        names = [None if label.startswith("**") else ast.parse(label, mode="eval").body for label in parts]
        return ast.Dict(names, list(parts.values()))
    named = [ast.keyword(None if n.startswith("**") else n, v) for n, v in parts.items() if n and not n.isdigit()]
    return ast.Call(parts[""], [value for label, value in parts.items() if label.isdigit()], named)


def _entries(node: ast.Call | ast.Dict) -> dict[str, ast.expr]:
    if isinstance(node, ast.Dict):
        pairs = zip(node.keys, node.values, strict=True)
        return {ast.unparse(name) if name else f"**{ast.unparse(value)}": value for name, value in pairs}
    by_name = {given.arg or f"**{at}": given.value for at, given in enumerate(node.keywords)}
    return {"": node.func, **{str(at): given for at, given in enumerate(node.args)}, **by_name}
