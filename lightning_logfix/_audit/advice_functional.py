"""Turns a call of one of torchmetrics' functions into the Metric that gives the same score."""

import ast
import inspect
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any, NamedTuple

from torchmetrics import Metric

_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


class Recipe(NamedTuple):
    """How to make a Metric, and what to update it with."""

    constructor: ast.Call
    data: str
    imports: list[str]


def recipe(call: ast.Call, tree: ast.Module, namespace: Mapping[str, object]) -> Recipe | None:
    """None unless a class has the function's name, and takes all of the call's arguments."""
    function = _resolved(call.func, tree, namespace)
    if not inspect.isfunction(function) or not function.__module__.startswith("torchmetrics.functional."):
        return None
    package = ".".join(["torchmetrics", function.__module__.split(".")[2]])
    wanted = function.__name__.replace("_", "").lower()
    named = (found for name, found in vars(sys.modules.get(package, sys)).items() if name.lower() == wanted)
    kind: Any = next((found for found in named if isinstance(found, type)), None)
    # A class such as `F1Score` only picks the one for its `task`. In torchmetrics 0.11 it is no Metric itself.
    picks = kind is not None and "__new__" in vars(kind)
    if kind is None or not (picks or issubclass(kind, Metric)):
        return None
    settings = _parameters(kind.__new__ if picks else kind.__init__)
    own = _parameters(inspect.unwrap(function), first=0)
    inputs = list(own)[:2] if picks else [n for n, p in _parameters(kind.update).items() if p.default is p.empty]
    if len(inputs) > len(own) or settings.keys() & list(own)[: len(inputs)]:
        return None
    if any(own[name].default is not own[name].empty for name in list(own)[: len(inputs)]):
        return None  # the class needs more, such as the `indexes` of a retrieval score
    given: dict[str | None, ast.expr] = dict(zip(own, call.args, strict=False)) | {
        k.arg: k.value for k in call.keywords
    }
    if any(isinstance(argument, ast.Starred) for argument in call.args):
        if len(call.args) > 1:
            return None
        data = [given.pop(next(iter(own)))]
    elif given.keys() >= set(names := list(own)[: len(inputs)]):
        data = [given.pop(name) for name in names]
    else:
        return None
    if given.keys() - settings.keys() - {None}:
        return None
    for name in own.keys() & settings.keys() - given.keys():
        if own[name].default is not own[name].empty and own[name].default != settings[name].default:
            if None in given:
                return None
            given[name] = ast.Constant(own[name].default)
    constructor = ast.Call(ast.Name(kind.__name__), [], [ast.keyword(name, value) for name, value in given.items()])
    imported = _imported(tree.body).get(kind.__name__, "")
    imports = [] if imported.startswith("torchmetrics.") else [f"from {package} import {kind.__name__}"]
    return Recipe(constructor, ", ".join(map(ast.unparse, data)), imports)


def _parameters(function: object, first: int = 1) -> dict[str, inspect.Parameter]:
    assert callable(function)
    return {p.name: p for p in list(inspect.signature(function).parameters.values())[first:] if p.kind not in _VARIADIC}


def _imported(nodes: list[ast.stmt]) -> dict[str, str]:
    """The full name behind each name that these statements import."""
    names: dict[str, str] = {}
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            names |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Import):
            names |= {alias.asname: alias.name for alias in node.names if alias.asname}
    return names


def _resolved(callee: ast.expr, tree: ast.Module, namespace: Mapping[str, object]) -> object:
    """What a dotted name stands for, without importing or running anything."""
    first, *rest = ast.unparse(callee).split(".")
    imports = _imported([node for node in ast.walk(tree) if isinstance(node, ast.stmt)])
    if first in imports or first not in namespace:
        first, *rest = [*imports.get(first, first).split("."), *rest]
        namespace = sys.modules
    found = namespace.get(first)
    for name in rest:
        found = vars(found).get(name) if isinstance(found, ModuleType) else None
    return found
