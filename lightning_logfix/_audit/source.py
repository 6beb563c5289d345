"""Reads a `self.log` call from the user's file, so that a fix can keep its value and its arguments."""

import ast
import copy
import linecache
from functools import lru_cache
from pathlib import PurePath
from typing import NamedTuple

from lightning_logfix._model.keys import Location


class CallSite(NamedTuple):
    """A call of `log` or `log_dict`, and the function that it is in."""

    call: ast.Call  # a copy, which may be changed
    function: ast.FunctionDef | None


def is_installed(location: Location) -> bool:
    """The line is a library's, which the user should not edit."""
    return not {"site-packages", "dist-packages"}.isdisjoint(PurePath(location.file).parts)


def call_site(location: Location | None) -> CallSite | None:
    """None if the source is gone, or the line has no such call or several."""
    if location is None or (tree := _parsed("".join(linecache.getlines(location.file)))) is None:
        return None
    around = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.Call | ast.FunctionDef) and node.lineno <= location.line <= (node.end_lineno or 0)
    ]
    calls = [n for n in around if isinstance(n, ast.Call) and _is_logging(n.func)]
    functions = [node for node in around if isinstance(node, ast.FunctionDef)]
    return CallSite(copy.deepcopy(calls[0]), functions[-1] if functions else None) if len(calls) == 1 else None


def _is_logging(function: ast.expr) -> bool:
    if not isinstance(function, ast.Attribute) or function.attr not in ("log", "log_dict"):
        return False
    # Neither `torch.log(x)` nor `x.mean().log()`.
    return isinstance(function.value, ast.Name) and function.value.id not in ("torch", "math", "np", "numpy")


@lru_cache(maxsize=8)
def _parsed(source: str) -> ast.Module | None:
    try:
        return ast.parse(source)
    except SyntaxError:  # the file has been edited since it was imported, or is a notebook's cell with magics
        return None
