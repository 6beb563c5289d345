"""Expressions in terms of the batch and the module, in which each local name is replaced by what it holds.

They are `ast` nodes that share their parts, so they are compared by identity and never changed.
"""

import ast
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any

import torch
from torch.nn import Module

BATCH = ast.Name("batch", ast.Load())
MISSING = object()
_ANY_PART = r"[^.]+"
# None of these changes a tensor, draws a random number or waits for the device.
_HARMLESS = {"view", "reshape", "flatten", "contiguous", "squeeze", "unsqueeze", "transpose", "t", "size", "numel"}
_HARMLESS |= {"long", "int", "float", "bool", "double", "detach", "clone", "ne", "eq", "gt", "ge", "lt", "le", "sum"}
_HARMLESS |= {"len", "logical_not", "masked_fill", "where", "to"}
_SYNTAX = (ast.Attribute, ast.Constant, ast.Slice, ast.Tuple, ast.Compare, ast.BinOp, ast.UnaryOp, ast.keyword)
_OPERATORS = (ast.expr_context, ast.operator, ast.cmpop, ast.unaryop)


def known(name: str, value: object) -> ast.Name:
    """A name for an object that exists: the module, or a global."""
    node = ast.Name(name, ast.Load())
    vars(node)["held"] = value
    return node


def made_from(*sources: ast.expr) -> ast.expr:
    """Some value of which only the ingredients are known."""
    return ast.Set(list(sources))


def either(options: list[ast.expr]) -> ast.expr:
    options = list(dict.fromkeys(options))
    return options[0] if len(options) == 1 else ast.BoolOp(ast.Or(), options) if options else made_from()


def entry(container: ast.expr, index: ast.expr) -> ast.expr:
    """`container[index]`, looked up if both are written out."""
    if isinstance(index, ast.Constant):
        if isinstance(container, ast.Tuple | ast.List) and index.value in range(len(container.elts)):
            return dict[object, ast.expr](enumerate(container.elts))[index.value]
        if isinstance(container, ast.Dict):
            for name, value in zip(container.keys[::-1], container.values[::-1], strict=True):
                if isinstance(name, ast.Constant) and name.value == index.value:
                    return value
    return ast.Subscript(container, index, ast.Load())


def rebuilt(node: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of one node, with `change` applied to its children."""

    def changed(field: object) -> object:
        if isinstance(field, list):
            return list(map(changed, field))
        return change(field) if isinstance(field, ast.AST) and not isinstance(field, _OPERATORS) else field

    return type(node)(**{name: changed(field) for name, field in ast.iter_fields(node)})


def parts(node: ast.AST) -> Iterator[ast.AST]:
    """As `ast.walk`, but a shared part comes once."""
    seen, waiting = {node}, [node]
    while waiting:
        yield (node := waiting.pop())
        new = [child for child in ast.iter_child_nodes(node) if child not in seen]
        seen.update(new)
        waiting += new


def uses_batch(node: ast.AST) -> bool:
    return BATCH in parts(node)


def held(node: ast.expr) -> object:
    """The object that a name or a chain of attributes leads to, or MISSING. No property is run."""
    if isinstance(node, ast.Constant):
        return node.value
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
        owner = held(node.value)
        return attribute_of(owner, str(node.slice.value)) if isinstance(owner, Module) else MISSING
    if isinstance(node, ast.Attribute):
        return attribute_of(held(node.value), node.attr)
    return vars(node).get("held", MISSING)


def attribute_of(owner: object, name: str) -> object:
    if isinstance(owner, Module):
        for table in (owner._modules, owner._buffers):
            if name in table:
                return table[name]
    if isinstance(owner, ModuleType):
        return vars(owner).get(name, MISSING)
    return MISSING if owner is MISSING else inspect.getattr_static(owner, name, MISSING)


def called(node: ast.AST) -> str:
    """The name of the function or method that a node calls, or the class of a layer. Empty for any other node."""
    if not isinstance(node, ast.Call):
        return ""
    target = held(node.func)
    if isinstance(target, Module):
        return type(target).__name__
    if isinstance(node.func, ast.Attribute):
        return node.func.attr
    return target.__name__ if inspect.isroutine(target) else getattr(node.func, "id", "")


def operands(call: ast.Call) -> list[ast.expr]:
    """The same for `x.sum(0)` and `torch.sum(x, 0)`."""
    if isinstance(call.func, ast.Attribute) and not isinstance(held(call.func.value), ModuleType):
        return [call.func.value, *call.args]
    return call.args


def keyword(call: ast.Call, name: str) -> ast.expr | None:
    return next((given.value for given in call.keywords if given.arg == name), None)


def may_be_text(node: ast.expr, text: str) -> bool:
    return re.fullmatch(_text_pattern(node, ".*"), text) is not None


def may_be_at(node: ast.expr, module: object, path: str) -> bool:
    """The expression can be what the module keeps under a path such as "losses.0"."""
    return re.fullmatch(_path_pattern(node, module), f"self.{path}") is not None


def _text_pattern(node: ast.expr, unknown: str) -> str:
    if isinstance(node, ast.JoinedStr):
        return "".join(_text_pattern(part, unknown) for part in node.values)
    if isinstance(node, ast.FormattedValue):
        return _text_pattern(node.value, unknown)
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
        return _text_pattern(node.left, unknown) + _text_pattern(node.right, unknown)
    return re.escape(str(node.value)) if isinstance(node, ast.Constant) else unknown


def _path_pattern(node: ast.expr, module: object) -> str:
    if isinstance(node, ast.BoolOp):
        return f"(?:{'|'.join(_path_pattern(option, module) for option in node.values)})"
    if isinstance(node, ast.Attribute):
        return rf"{_path_pattern(node.value, module)}\.{node.attr}"
    if isinstance(node, ast.Subscript):
        return rf"{_path_pattern(node.value, module)}\.{_text_pattern(node.slice, _ANY_PART)}"
    if isinstance(node, ast.Call) and called(node) in ("getattr", "get", "setdefault") and len(operands(node)) > 1:
        return _path_pattern(entry(operands(node)[0], operands(node)[1]), module)
    return "self" if held(node) is module else "(?!)"


def evaluator(node: ast.expr) -> Callable[[object], object] | None:
    """The expression as a function of the batch, if running it can do no harm."""
    names: dict[str, object] = {}
    for part in parts(node):
        if isinstance(part, ast.Name):
            if part is not BATCH and (held(part) is MISSING or names.setdefault(part.id, held(part)) is not held(part)):
                return None
        elif isinstance(part, ast.Subscript):
            indices = part.slice.elts if isinstance(part.slice, ast.Tuple) else [part.slice]
            if any(uses_batch(index) and not isinstance(index, ast.Slice) for index in indices):  # a mask would wait
                return None
        elif isinstance(part, ast.Call):
            target = held(part.func)
            is_torch = target is MISSING or target is len or target is getattr(torch, called(part), None)
            if called(part) not in _HARMLESS or not is_torch:
                return None
        elif not isinstance(part, _SYNTAX + _OPERATORS):
            return None
    return None if BATCH.id in names else eval(f"lambda {BATCH.id}: {ast.unparse(node)}", names)


def in_local_names(node: ast.expr, names: Mapping[str, ast.expr]) -> ast.expr | None:
    """The expression as it can be written where these local names hold these values. None if it cannot."""
    local = {value: name for name, value in names.items() if not isinstance(value, ast.Constant)}
    unpacked = {path: name for value, name in local.items() if (path := batch_path(value))}
    lost = False

    def written(part: ast.expr) -> ast.expr:
        nonlocal lost
        if name := local.get(part) or unpacked.get(batch_path(part)):
            return ast.Name(name, ast.Load())
        is_unknown = isinstance(part, ast.Set | ast.BoolOp) or (isinstance(part, ast.Name) and part.id in names)
        lost |= part is BATCH or is_unknown
        return part if lost else rebuilt(part, written)

    result = written(node)
    return None if lost else result


def batch_path(node: ast.AST) -> str:
    """The source of a plain entry of the batch, such as "batch['x']". Empty for any other node."""
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant) and (owner := batch_path(node.value)):
        return f"{owner}[{node.slice.value!r}]"
    if isinstance(node, ast.Attribute) and (owner := batch_path(node.value)):
        return f"{owner}.{node.attr}"
    return BATCH.id if node is BATCH else ""


def filled(template: str, **values: ast.expr) -> ast.expr:
    """The expression in `template`, with these nodes for its names."""
    values = {BATCH.id: BATCH, "len": known("len", len), **values}

    def fill(node: ast.expr) -> ast.expr:
        return values[node.id] if isinstance(node, ast.Name) else rebuilt(node, fill)

    return fill(ast.parse(template, mode="eval").body)
