"""Writes a fix that changes a statement other than the `self.log` call."""

import ast
from typing import Literal

from lightning_logfix._audit.flow import expressions as ex
from lightning_logfix._audit.flow.trace import Place
from lightning_logfix._audit.source import is_installed, placed
from lightning_logfix._model.keys import Key

_SIMPLE = (ast.Expr, ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Return)


def is_in_library(place: Place) -> bool:
    return is_installed(place.location)


def is_editable(place: Place) -> bool:
    """The statement is the user's own, and has its lines to itself."""
    is_lambda = place.function.__name__ == "<lambda>"
    return isinstance(place.statement, _SIMPLE) and not (is_lambda or is_in_library(place))


def with_change(place: Place, old: ast.AST, new: ast.AST) -> str:
    """The statement's source, with one part of it replaced."""

    def changed(node: ast.AST) -> ast.AST:
        return new if node is old else ex.rebuilt(node, changed)

    return ast.unparse(ast.fix_missing_locations(changed(place.statement)))


def with_keyword(call: ast.Call, name: str, value: ast.expr) -> ast.Call:
    return ast.Call(call.func, call.args, [*(k for k in call.keywords if k.arg != name), ast.keyword(name, value)])


def at(where: Literal["in place of", "before", "after"], place: Place, key: Key, code: str) -> str:
    """The code, with a comment that says where it goes. The file is named unless it is that of the `self.log` call."""
    file, line = place.location.file, place.location.line
    is_here = key.location is not None and key.location.file == file
    return placed(code, f"{where} line {line}" + ("" if is_here else f" of {file}"))
