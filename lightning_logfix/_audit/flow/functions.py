"""Finds the user's functions, their source, and what their global names stand for."""

import ast
import builtins
import inspect
from collections.abc import Iterable
from functools import lru_cache
from types import CodeType, FunctionType

from lightning_logfix._audit.flow.expressions import MISSING
from lightning_logfix._capture.location import parsed

Definition = ast.FunctionDef | ast.Lambda
_FRAMEWORKS = ("lightning.", "pytorch_lightning.", "torch.", "torchmetrics.")


def global_of(function: FunctionType, name: str) -> object:
    if name in (outer := function.__code__.co_freevars) and function.__closure__:
        try:
            return function.__closure__[outer.index(name)].cell_contents
        except ValueError:  # it is not assigned yet
            return MISSING
    return function.__globals__.get(name, vars(builtins).get(name, MISSING))


def own_function(function: object) -> FunctionType | None:
    """The function below its decorators, unless it is one of the frameworks'."""
    if isinstance(function, FunctionType | staticmethod):
        function = inspect.unwrap(function)
    is_own = isinstance(function, FunctionType) and not f"{function.__module__}.".startswith(_FRAMEWORKS)
    return function if isinstance(function, FunctionType) and is_own else None


def method_of(classes: Iterable[type], name: str) -> FunctionType | None:
    return next((own_function(vars(owner)[name]) for owner in classes if name in vars(owner)), None)


def definition_of(function: FunctionType) -> Definition | None:
    code = function.__code__
    tree = parsed(code.co_filename)
    found = _definitions(tree).get((code.co_firstlineno, code.co_name), []) if tree else []
    if len(found) > 1:  # lambdas on one line
        found = [node for node in found if _could_be(node, code)]
    return found[0] if len(found) == 1 else None


def _could_be(definition: Definition, code: CodeType) -> bool:
    parameters = tuple(parameter.arg for parameter in (*definition.args.posonlyargs, *definition.args.args))
    words = {getattr(node, "attr", None) or getattr(node, "id", None) for node in ast.walk(definition)}
    return parameters == code.co_varnames[: code.co_argcount] and words.issuperset(code.co_names)


@lru_cache(maxsize=8)
def _definitions(tree: ast.Module) -> dict[tuple[int, str], list[Definition]]:
    found: dict[tuple[int, str], list[Definition]] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            first = node.decorator_list[0].lineno if node.decorator_list else node.lineno
            found.setdefault((first, node.name), []).append(node)
        elif isinstance(node, ast.Lambda):
            found.setdefault((node.lineno, "<lambda>"), []).append(node)
    return found
