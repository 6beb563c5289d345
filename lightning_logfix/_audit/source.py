"""Reads a `self.log` call from the user's file, so that a fix can keep its value and its arguments."""

import ast
import copy
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePath

from lightning_logfix._capture.location import likeliest, logging_calls, name_fit, parsed
from lightning_logfix._model.keys import Location

_OPTIONS = ("prog_bar", "logger", "on_step", "on_epoch", "reduce_fx", "enable_graph", "sync_dist", "sync_dist_group")
_OPTIONS_END = ("add_dataloader_idx", "batch_size")
PARAMETERS = {
    "log": ("name", "value", *_OPTIONS, *_OPTIONS_END, "metric_attribute", "rank_zero_only"),
    "log_dict": ("dictionary", *_OPTIONS, *_OPTIONS_END, "rank_zero_only"),
}
_LOOPS = (ast.For, ast.While, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


@dataclass(frozen=True)
class CallSite:
    """A call of `log` or `log_dict`, and the code around it. Only `call` is a copy, which may be changed."""

    call: ast.Call
    function: ast.FunctionDef | None  # None in a lambda
    owner: ast.ClassDef | None
    tree: ast.Module
    parents: list[ast.AST]  # from the file down to the call

    @property
    def method(self) -> str:
        """Either "log" or "log_dict"."""
        return self._callee.attr

    @property
    def receiver(self) -> str:
        """What the LightningModule is called here: `self`, or in a callback `pl_module`."""
        return ast.unparse(self._callee.value).replace("super()", "self")

    @property
    def in_callback(self) -> bool:
        """The module is not the method's own first parameter, whatever that is called."""
        first = [parameter.arg for parameter in self.function.args.args[:1]] if self.function and self.owner else []
        return self.receiver not in ("self", *first)

    @property
    def _callee(self) -> ast.Attribute:
        assert isinstance(self.call.func, ast.Attribute)
        return self.call.func

    @property
    def is_statement(self) -> bool:
        """Several statements can take the call's place."""
        return isinstance(self.parents[-1], ast.Expr)

    @property
    def in_loop(self) -> bool:
        start = self.parents.index(self.function) if self.function else 0
        return any(isinstance(node, _LOOPS) for node in self.parents[start:])

    @property
    def methods(self) -> dict[str, ast.FunctionDef]:
        """Those of the class, with the ones that it inherits from classes in this file."""
        classes = {node.name: node for node in ast.walk(self.tree) if isinstance(node, ast.ClassDef)}
        family = [self.owner] if self.owner else []
        for member in family:
            family += [base for name in member.bases if (base := classes.pop(ast.unparse(name), None))]
        return {n.name: n for member in reversed(family) for n in member.body if isinstance(n, ast.FunctionDef)}

    def argument(self, name: str) -> ast.expr | None:
        """None if it is not passed, or is hidden in `*args` or `**kwargs`."""
        for parameter, given in zip(PARAMETERS[self.method], self.call.args, strict=False):
            if isinstance(given, ast.Starred):
                break
            if parameter == name:
                return given
        return next((given.value for given in self.call.keywords if given.arg == name), None)

    def entry(self, name: str) -> tuple[ast.expr, ast.expr] | None:
        """The expressions for this key's name and value, if the call itself has them."""
        if self.method == "log":
            label, value = self.argument("name"), self.argument("value")
            return (label, value) if label and value else None
        literal = self.argument("dictionary")
        if not isinstance(literal, ast.Dict):
            return None
        fits = [name_fit(label, name) for label in literal.keys]
        if not fits or not max(fits) or fits.count(max(fits)) > 1:
            return None
        label, value = literal.keys[at := fits.index(max(fits))], literal.values[at]
        return (label, value) if label else None

    def unused(self, name: str, attribute: bool = False) -> str:
        """This name or one like it, which no variable of the function has, or no attribute in the file."""
        nodes = ast.walk(self.tree if attribute else self.function or self.tree)
        taken = {getattr(node, field, None) for node in nodes for field in ("attr" if attribute else "id", "arg")}
        return next(new for n in range(1, len(taken) + 2) if (new := f"{name}{n if n > 1 else ''}") not in taken)

    def importing(self, module: str) -> list[str]:
        """The line that a fix needs in order to use a module, unless the file has it."""
        imported = (alias for node in self.tree.body if isinstance(node, ast.Import) for alias in node.names)
        if any(alias.name.partition(".")[0] == module and not alias.asname for alias in imported):
            return []
        return [f"import {module}  # at the top of the file"]


def is_installed(location: Location) -> bool:
    """The line is a library's, which the user should not edit."""
    return not {"site-packages", "dist-packages"}.isdisjoint(PurePath(location.file).parts)


def call_site(location: Location | None, name: str | None = None) -> CallSite | None:
    """None if the source is gone, or the line has no such call or several. With a name, only one that can log it."""
    if location is None or (tree := parsed(location.file)) is None:
        return None
    calls = [call for call in logging_calls(location.file) if call.lineno <= location.line <= (call.end_lineno or 0)]
    calls = calls if name is None else likeliest(calls, name)
    if len(calls) != 1:
        return None
    parents = _parents(tree, calls[0]) or []
    scope = next((node for node in reversed(parents) if isinstance(node, ast.FunctionDef | ast.Lambda)), None)
    owner = next((node for node in reversed(parents) if isinstance(node, ast.ClassDef)), None)
    return CallSite(
        copy.deepcopy(calls[0]), scope if isinstance(scope, ast.FunctionDef) else None, owner, tree, parents
    )


def _parents(node: ast.AST, call: ast.Call) -> list[ast.AST] | None:
    for child in ast.iter_child_nodes(node):
        if child is call:
            return [node]
        first = getattr(child, "decorator_list", None) or [child]
        holds_line = getattr(first[0], "lineno", 0) <= call.lineno <= getattr(child, "end_lineno", call.lineno)
        if holds_line and (inner := _parents(child, call)):
            return [node, *inner]
    return None


def parameters(function: ast.FunctionDef) -> list[str]:
    return [parameter.arg for parameter in (*function.args.posonlyargs, *function.args.args)]


def simple_statements(scope: ast.AST) -> Iterator[ast.stmt]:
    """Those with no block of their own, which one line of a fix can replace."""
    return (node for node in ast.walk(scope) if isinstance(node, ast.stmt) and not hasattr(node, "body"))


def calls_of(scope: ast.AST, *callees: str) -> list[ast.Call]:
    """The calls of any of these expressions, such as "self.acc.reset"."""
    return [node for node in ast.walk(scope) if isinstance(node, ast.Call) and ast.unparse(node.func) in callees]


def expression(code: str) -> ast.expr:
    return ast.parse(code, mode="eval").body


def substituted(node: ast.AST, old: str, new: str) -> str:
    """The node's code, with one expression in place of another."""

    class Substitution(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> ast.AST:
            matches = isinstance(node, ast.expr) and ast.unparse(node) == old
            return expression(new) if matches else self.generic_visit(node)

    return ast.unparse(Substitution().visit(copy.deepcopy(node)))


def placed(code: str, where: str) -> str:
    """The statement with a comment that says where it goes."""
    first, newline, rest = code.partition("\n")
    return f"{first}  # {where}{newline}{rest}"
