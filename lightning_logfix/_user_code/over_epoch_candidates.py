"""Offers the calls behind a logged value as candidates for `over_epoch`. Only a trial run tells which one is right."""

import ast
import copy
from collections.abc import Iterator

from lightning_logfix._user_code.calls import Call

IMPORT = "from lightning_logfix import over_epoch"
_CONVERSIONS = {"item", "detach", "cpu", "float", "double", "clone", "to", "tensor", "as_tensor"}
_MAX_STEPS = 8


def over_epoch_values(call: Call, entry: int) -> Iterator[str]:
    """Return `over_epoch(f, ...)` as code for each call `f(...)` that the value comes from, the innermost first."""
    around: ast.expr = ast.Name("_")
    value, line, found = call.entries[entry][1], call.node.lineno, []
    for _ in range(_MAX_STEPS):
        match value:
            case ast.Name(name) if assignment := _last_assignment(call, name, line):
                value, line = assignment.value, assignment.lineno
            case ast.Call(ast.Name("float") | ast.Attribute(ast.Name("torch"), "tensor" | "as_tensor"), [inner]):
                value = inner
            case ast.Call(ast.Attribute(inner, method)) if method in _CONVERSIONS:
                value = inner
            case ast.Call(_, [_, _, *_]) | ast.Call(_, _, [_, *_]):
                found.append(_code(call, value, around))
                break
            case ast.Call(_, [inner]):  # it may be the score, or arithmetic on one
                found.append(_code(call, value, around))
                value, around = inner, _around(around, value, inner)
            case (
                ast.BinOp(ast.Constant(), _, inner)
                | ast.BinOp(inner, _, ast.Constant())
                | ast.Subscript(inner, ast.Constant())
                | ast.UnaryOp(_, inner)
                | ast.Call(ast.Attribute(inner), [], [])
            ):
                value, around = inner, _around(around, value, inner)
            case _:
                break
    return reversed(found)


def _last_assignment(call: Call, name: str, before: int) -> ast.Assign | None:
    nodes = (node for node in ast.walk(call.function or call.node) if isinstance(node, ast.Assign))
    found = [node for node in nodes if node.lineno < before and any(getattr(t, "id", "") == name for t in node.targets)]
    return max(found, key=lambda node: node.lineno, default=None)


def _around(outer: ast.expr, step: ast.expr, inner: ast.expr) -> ast.expr:
    """Return what is done to `inner` afterwards, as an expression of `_`."""
    return _filled(outer, copy.deepcopy(step, {id(inner): ast.Name("_")}))


def _filled(template: ast.expr, value: ast.expr) -> ast.expr:
    return copy.deepcopy(template, {id(node): value for node in ast.walk(template) if getattr(node, "id", "") == "_"})


def _code(call: Call, score: ast.Call, around: ast.expr) -> str:
    code = call.file.code
    function = code(score.func)
    if not isinstance(around, ast.Name):
        function = f"lambda *args, **kwargs: {ast.unparse(_filled(around, ast.Name(f'{function}(*args, **kwargs)')))}"
    keywords = (
        f"{keyword.arg}={code(keyword.value)}" if keyword.arg else ast.unparse(keyword) for keyword in score.keywords
    )
    return f"over_epoch({', '.join([function, *map(code, score.args), *keywords])})"
