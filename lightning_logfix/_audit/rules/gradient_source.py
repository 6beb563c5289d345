"""Reads from the user's source how a logged value grows with the gradients."""

import ast
import math
import re
from collections.abc import Iterable
from functools import lru_cache

from lightning_logfix._audit.source import CallSite
from lightning_logfix._audit.watcher import words

# Calls whose result grows as their input does.
_PROPORTIONAL = """
    abs add amax amin append array asarray cat clone concat cpu detach dict double extend flatten float get_total_norm
    item items linalg list matrix_norm max mean median min nan_to_num nanmean norm numpy quantile reshape round stack
    std sum tensor to tolist total_norm update values vector_norm view _foreach_norm
"""
_POWERS = {**dict.fromkeys(_PROPORTIONAL.split(), 1.0), "sqrt": 0.5, "square": 2.0, "var": 2.0}
_NO_NORM = {"penalty", "loss", "reg", "ratio", "relative", "unscaled", "threshold", "limit"}
_MAX_DEPTH = 40


def value_argument(site: CallSite) -> ast.expr | None:
    """What `log` or `log_dict` is given to log."""
    return site.argument("dictionary" if site.method == "log_dict" else "value")


def gradient_power(site: CallSite, name: str) -> float:
    """If all gradients doubled, the value logged as `name` would grow by 2 to this power.

    It is 1 for a norm, 2 for a variance, and 0 for a ratio of norms or for what shows no gradient. It is NaN for a
    value that is divided by something called a scale, or that is a constant in the call.
    """
    value = value_argument(site)
    if value is None or site.function is None:
        return 0
    if isinstance(value, ast.Constant):
        return math.nan
    return _Reader(_functions(site.tree), name).power(value, site.function)


@lru_cache(maxsize=4)
def _functions(tree: ast.Module) -> dict[str, ast.FunctionDef]:
    """Those whose name occurs once in the file."""
    found = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    names = [function.name for function in found]
    return {function.name: function for function in found if names.count(function.name) == 1}


def _callee(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def _highest(powers: Iterable[float]) -> float:
    found = list(powers)
    return math.nan if any(map(math.isnan, found)) else max(found, default=0)


class _Reader:
    """Follows local names, and helpers in the same file."""

    def __init__(self, functions: dict[str, ast.FunctionDef], name: str) -> None:
        self._functions, self._name = functions, name
        self._known: dict[tuple[int, str], float] = {}
        self._depth = 0

    def power(self, node: ast.AST | None, scope: ast.FunctionDef) -> float:
        if node is None or self._depth > _MAX_DEPTH:
            return 0
        self._depth += 1
        try:
            return self._power(node, scope)
        finally:
            self._depth -= 1

    def _power(self, node: ast.AST, scope: ast.FunctionDef) -> float:
        match node:
            case ast.Attribute(attr="grad"):
                return 1
            case ast.Attribute(attr="data" | "T") | ast.Subscript() | ast.Starred() | ast.NamedExpr():
                return self.power(node.value, scope)
            case ast.Name():
                return self._of_name(node.id, scope)
            case ast.UnaryOp(op=ast.USub()):
                return self.power(node.operand, scope)
            case ast.BinOp():
                return self._combined(self.power(node.left, scope), node.op, node.right, scope)
            case ast.Call():
                return self._of_call(node, scope)
            case ast.IfExp():
                return _highest(self.power(part, scope) for part in (node.body, node.orelse))
            case ast.List() | ast.Tuple():
                return _highest(self.power(part, scope) for part in node.elts)
            case ast.ListComp() | ast.GeneratorExp():
                return self.power(node.elt, scope)
            case ast.DictComp():
                return self.power(node.value, scope) if self._may_be_the_key(node.key) else 0
            case ast.Dict():
                entries = list(zip(node.keys, node.values, strict=True))
                own = [value for key, value in entries if self._is_the_key(key)]
                return _highest(self.power(v, scope) for v in own or [v for k, v in entries if self._may_be_the_key(k)])
        return 0

    def _combined(self, left: float, operator: ast.operator, node: ast.expr, scope: ast.FunctionDef) -> float:
        if isinstance(operator, ast.Pow):
            return left * _exponent(node) if left else 0
        right = self.power(node, scope)
        if not isinstance(operator, ast.Mult | ast.MatMult | ast.Div):
            return _highest((left, right))
        if left and not right and self._is_a_scale(node, scope):
            return math.nan
        return left - right if isinstance(operator, ast.Div) else left + right

    def _is_a_scale(self, node: ast.expr, scope: ast.FunctionDef) -> bool:
        names = {name.id for name in ast.walk(node) if isinstance(name, ast.Name)}
        sources = [given.value for given in ast.walk(scope) if isinstance(given, ast.Assign) and _sets(given, names)]
        return any("scale" in ast.unparse(part).lower() for part in (node, *sources))

    def _of_call(self, call: ast.Call, scope: ast.FunctionDef) -> float:
        name, owner = _callee(call), getattr(call.func, "value", None)
        own = self.power(owner, scope)
        inputs = _highest((own, *(self.power(argument, scope) for argument in call.args)))
        if name in ("pow", "div", "mul") and call.args:
            operator = {"pow": ast.Pow, "div": ast.Div, "mul": ast.Mult}[name]()
            return self._combined(own or self.power(call.args[0], scope), operator, call.args[-1], scope)
        if name in self._functions and (owner is None or getattr(owner, "id", None) == "self"):
            return self._of_name("return", self._functions[name])
        if name in _POWERS:
            return inputs * _POWERS[name]
        parts = words(name)
        is_a_norm = "norm" in name and any(part.startswith("grad") for part in parts)
        return float(is_a_norm and not inputs and _NO_NORM.isdisjoint(parts))

    def _of_name(self, name: str, scope: ast.FunctionDef) -> float:
        """By the statements that set it, in their order. The name "return" stands for the function's result."""
        slot = id(scope), name
        if slot in self._known:
            return self._known[slot]
        self._known[slot] = 0
        nodes = [node for node in ast.walk(scope) if isinstance(node, ast.stmt | ast.comprehension | ast.NamedExpr)]
        for node in sorted(nodes, key=lambda node: getattr(node, "lineno", 0)):
            known = self._known[slot]
            match node:
                case ast.Assign(targets=[ast.Subscript(value=ast.Name(id=held), slice=key)]) if held == name:
                    if self._is_the_key(key):
                        self._known[slot] = self.power(node.value, scope)
                        break
                    if self._may_be_the_key(key):
                        known = _highest((known, self.power(node.value, scope)))
                case ast.Assign() | ast.AnnAssign() | ast.NamedExpr() if _sets(node, {name}):
                    power = self.power(node.value, scope)
                    known = known if isinstance(node.value, ast.Constant) else power
                case ast.AugAssign() if _sets(node, {name}):
                    known = self._combined(known, node.op, node.value, scope)
                case ast.For() | ast.comprehension() if _sets(node, {name}):
                    known = _highest((known, self.power(node.iter, scope)))
                case ast.Expr(value=ast.Call(func=ast.Attribute(value=ast.Name(id=held))) as call) if held == name:
                    known = self._of_call(call, scope) if _callee(call) in ("append", "extend", "update") else known
                case ast.Return() if name == "return":
                    known = _highest((known, self.power(node.value, scope)))
            self._known[slot] = known
        return self._known[slot]

    def _is_the_key(self, key: ast.expr | None) -> bool:
        """A constant or an f-string with text of its own, which spells the logged name."""
        parts = key.values if isinstance(key, ast.JoinedStr) else [key]
        texts = [re.escape(str(part.value)) if isinstance(part, ast.Constant) else ".*" for part in parts]
        return set(texts) != {".*"} and re.fullmatch("".join(texts), self._name) is not None

    def _may_be_the_key(self, key: ast.expr | None) -> bool:
        parts = key.values if isinstance(key, ast.JoinedStr) else [key]
        return self._is_the_key(key) or not any(isinstance(part, ast.Constant) for part in parts)


def _sets(node: ast.AST, names: set[str]) -> bool:
    targets = getattr(node, "targets", None) or [getattr(node, "target", node)]
    parts = (part for target in targets for part in ast.walk(target))
    return any(isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store) and part.id in names for part in parts)


def _exponent(node: ast.expr) -> float:
    """One that is not spelled out is taken for the p of a p-norm, which its own root undoes."""
    match node:
        case ast.Constant(value=int(number) | float(number)):
            return number
        case ast.BinOp(op=ast.Div()):
            return _exponent(node.left) / (_exponent(node.right) or math.nan)
    return 2
