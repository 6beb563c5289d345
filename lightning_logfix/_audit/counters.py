"""Tells from the user's source that a logged value is a counter kept by hand: it starts at zero, and only gains."""

import ast
from collections.abc import Iterator
from typing import NamedTuple

from lightning_logfix._audit.advice_values import Made, follow, made_by
from lightning_logfix._audit.source import CallSite, simple_statements

_STARTS = ("__init__", "setup", "on_fit_start", "on_train_start")
_RESTORES = ("on_load_checkpoint", "load_state_dict", "set_extra_state")
_WRAPPERS = ("int", "float", "torch.tensor", "torch.as_tensor")


class Counter(NamedTuple):
    attribute: ast.Attribute
    scale: str  # what is done to it before it is logged, such as "{} / 1000"
    gain: ast.expr
    statement: ast.stmt  # the one that adds the gain
    function: ast.FunctionDef


def counter_of(site: CallSite, name: str) -> Counter | None:
    """None also if the file does anything else to the attribute, such as a reset in each epoch."""
    made = made_by(site, name)
    while made and (inner := _unwrapped(made)):
        made = follow(site, inner)
    if not (made and isinstance(kept := made.value, ast.Attribute) and isinstance(kept.value, ast.Name)):
        return None
    functions = {s: f for f in ast.walk(site.tree) if isinstance(f, ast.FunctionDef) for s in simple_statements(f)}
    found, starts = [], 0
    for statement in simple_statements(site.tree):
        function = functions.get(statement)
        if not any(_changed(statement, kept.attr, function is not None)) or (function and function.name in _RESTORES):
            continue
        if _sets_zero(statement) and (function is None or function.name in _STARTS):
            starts += 1
        elif function and function in site.methods.values() and (gain := _gain(statement, ast.unparse(kept))):
            found.append(Counter(kept, made.scale, gain, statement, function))
        else:
            return None
    if len(found) != 1 or not starts or _feeds_itself(found[0]):
        return None
    # A value that is taken before the addition lacks this batch.
    is_early = found[0].function is made.function and (made.statement or site.call).lineno <= found[0].statement.lineno
    return None if is_early else found[0]


def _unwrapped(made: Made) -> Made | None:
    match made.value:
        case ast.Call(callee, [inner]) if ast.unparse(callee) in _WRAPPERS:
            return made._replace(value=inner)
        case ast.BinOp(inner, ast.Div(), ast.Constant(int(n) | float(n))):
            return made._replace(value=inner, scale=made.scale.format(f"{{}} / {n!r}"))
    return None


def _changed(statement: ast.stmt, attribute: str, in_function: bool) -> Iterator[bool]:
    """For each way in which the statement changes something: whether that may be an attribute of this name."""
    for node in ast.walk(statement):
        match node:
            case ast.Name(name, ast.Store()) if not in_function:  # a class's attribute
                yield name == attribute
            case ast.Attribute(ctx=ast.Store() | ast.Del()) | ast.Subscript(ctx=ast.Store() | ast.Del()):
                yield _mentions(node, attribute)
            case ast.Call(ast.Attribute(owner, method)) if method.endswith("_") and _mentions(owner, attribute):
                yield True
            case ast.Call(callee, given) if ast.unparse(callee).endswith(("setattr", "register_buffer")):
                yield any(isinstance(label, ast.Constant) and label.value == attribute for label in given)
            case ast.Call(callee, [first, *_]) if ast.unparse(callee).endswith(("_", "all_reduce", "broadcast")):
                yield _mentions(first, attribute)


def _mentions(node: ast.AST, attribute: str) -> bool:
    return any(isinstance(inner, ast.Attribute) and inner.attr == attribute for inner in ast.walk(node))


def _sets_zero(statement: ast.stmt) -> bool:
    match statement:
        case ast.Assign(_, value) | ast.AnnAssign(_, _, ast.expr() as value):
            return _is_zero(value)
        case ast.Expr(ast.Call(ast.Attribute(_, "register_buffer"), [_, value, *_])):
            return _is_zero(value)
    return False


def _is_zero(node: ast.expr) -> bool:
    match node:
        case ast.Constant(value):
            return value == 0
        case ast.Call(callee, [first, *_]):
            return ast.unparse(callee) == "torch.zeros" or (ast.unparse(callee) in _WRAPPERS and _is_zero(first))
    return False


def _gain(statement: ast.stmt, counter: str) -> ast.expr | None:
    match statement:
        case ast.AugAssign(target, ast.Add(), gain) | ast.Expr(ast.Call(ast.Attribute(target, "add_"), [gain], [])):
            return gain if ast.unparse(target) == counter else None
        case ast.Assign([target], ast.BinOp(old, ast.Add(), gain)):
            return gain if ast.unparse(target) == ast.unparse(old) == counter else None
    return None


def _feeds_itself(counter: Counter) -> bool:
    """The gain may depend on the counter, as in `self.ema += 0.1 * (loss - self.ema)`."""
    earlier = (s for s in simple_statements(counter.function) if s.lineno < counter.statement.lineno)
    inputs = [counter.gain, *(s for s in earlier if isinstance(s, ast.Assign | ast.AugAssign | ast.AnnAssign))]
    return any(_mentions(node, counter.attribute.attr) for node in inputs)
