"""Follows a logged value back through the user's source, to the expression that has made it."""

import ast
import builtins
from collections.abc import Callable
from typing import NamedTuple

from lightning_logfix._audit.source import CallSite, calls_of, parameters
from lightning_logfix._capture.location import name_fit, written_parts

UNSEEN = "<unseen>"  # stands for code that is not in the class
_CONVERSIONS = {"item", "detach", "cpu", "float", "double", "clone", "to"}


class Made(NamedTuple):
    """An expression, and where it stands."""

    value: ast.expr
    function: ast.FunctionDef | None
    statement: ast.stmt | None  # None inside the logging call
    scale: str = "{}"  # what is done to it afterwards, such as "100 * {}"
    picked: bool = False  # it was found by the key's name, among values that the call logs alike


def made_by(site: CallSite, name: str, until: Callable[[Made], bool] | None = None) -> Made | None:
    """Looks through local variables, dict entries, conversions such as `.item()`, and what a method returns.

    It stops at an expression that `until` accepts.
    """
    entry = site.entry(name)
    start = entry[1] if entry else site.argument("dictionary")
    made = follow(site, Made(start, site.function, None), until) if start else None
    if made and (isinstance(made.value, ast.Name | ast.Dict | ast.DictComp) or _is_dict_call(made.value)):
        found = _entry(made.function, name) if entry is None or site.in_loop else None
        return found and follow(site, found._replace(picked=True), until)
    return made


def follow(site: CallSite, made: Made, until: Callable[[Made], bool] | None = None) -> Made:
    """As `made_by`, from any expression."""
    for _ in range(16):
        if (until and until(made)) or (earlier := _step_back(site, made)) is None:
            break
        made = earlier
    return made


def _step_back(site: CallSite, made: Made) -> Made | None:
    match made.value:
        case ast.Call(ast.Attribute(inner, method)) if method in _CONVERSIONS:
            return made._replace(value=inner)
        case ast.Call(ast.Name("float"), [inner]):
            return made._replace(value=inner)
        case ast.BinOp(ast.Constant(int(n) | float(n)), ast.Mult(), inner) | ast.BinOp(
            inner, ast.Mult(), ast.Constant(int(n) | float(n))
        ):
            return made._replace(value=inner, scale=made.scale.format(f"{n!r} * {{}}"))
        case ast.Name(variable):
            return _assigned(site, made, variable)
        case ast.Subscript(ast.Name(), ast.Constant(str(label))):
            holder = follow(site, made._replace(value=made.value.value))
            is_dict = isinstance(holder.value, ast.Dict) or _is_dict_call(holder.value)
            found = _entry(holder.function, label) if is_dict else None
            return found and found._replace(scale=made.scale, picked=made.picked)
        case ast.Call():
            return _returned(site, made)
    return None


def _assigned(site: CallSite, made: Made, variable: str) -> Made | None:
    line = (made.statement or site.call).lineno
    earlier = [node for node in _bindings(made.function, variable) if node.lineno < line]
    if made.function is None or len(earlier) != 1 or variable in parameters(made.function):
        return None
    for statement in ast.walk(made.function):
        if not isinstance(statement, ast.Assign | ast.AnnAssign) or statement.value is None:
            continue
        here = made._replace(value=statement.value, statement=statement)
        for target in statement.targets if isinstance(statement, ast.Assign) else [statement.target]:
            if target is earlier[0]:
                return here
            if isinstance(target, ast.Tuple) and earlier[0] in target.elts:
                whole = _returned(site, here) or here
                if isinstance(whole.value, ast.Tuple) and len(whole.value.elts) == len(target.elts):
                    return whole._replace(value=whole.value.elts[target.elts.index(earlier[0])])
    return None


def _returned(site: CallSite, made: Made) -> Made | None:
    """What a method of the class returns, if it has one `return` and this is its only call here."""
    match made.value:
        case ast.Call(ast.Attribute(ast.Name("self"), name)) if made.function and name in site.methods:
            returns = [node for node in ast.walk(site.methods[name]) if isinstance(node, ast.Return)]
            if len(returns) == 1 and returns[0].value and len(calls_of(made.function, f"self.{name}")) == 1:
                return made._replace(value=returns[0].value, function=site.methods[name], statement=returns[0])
    return None


def _is_dict_call(node: ast.expr) -> bool:
    return isinstance(node, ast.Call) and ast.unparse(node.func) == "dict"


def _entry(function: ast.FunctionDef | None, name: str) -> Made | None:
    """The function's one dict entry that is called by this name, or by its last part."""
    found: list[tuple[ast.expr | None, Made]] = []
    for statement in ast.walk(function) if function else ():
        literal: ast.expr | None
        match statement:
            case ast.Assign([ast.Subscript(_, label)], value):
                found.append((label, Made(value, function, statement)))
                continue
            case ast.Assign(_, literal) | ast.AnnAssign(_, _, literal) | ast.Return(literal):
                pass
            case ast.For(_, ast.Call(ast.Attribute(literal, "items"))):
                pass
            case _:
                continue
        if isinstance(literal, ast.Dict):
            found += [(k, Made(v, function, statement)) for k, v in zip(literal.keys, literal.values, strict=True)]
        elif isinstance(literal, ast.Call) and _is_dict_call(literal):
            found += [(ast.Constant(k.arg), Made(k.value, function, statement)) for k in literal.keywords]
    endings = [name, *(name[i + 1 :] for i, letter in enumerate(name) if not letter.isalnum())]
    for ending in endings:
        if fitting := [made for label, made in found if any(written_parts(label)) and name_fit(label, ending)]:
            return fitting[0] if len(fitting) == 1 else None
    return None


def _bindings(function: ast.FunctionDef | None, variable: str) -> list[ast.Name]:
    names = (node for node in ast.walk(function) if isinstance(node, ast.Name)) if function else ()
    return [node for node in names if node.id == variable and not isinstance(node.ctx, ast.Load)]


def is_rebound(function: ast.FunctionDef | None, node: ast.AST, first_line: int, last_line: int) -> bool:
    """A variable of the expression gets another value in these lines."""
    variables = {inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name)}
    return any(first_line <= bound.lineno <= last_line for name in variables for bound in _bindings(function, name))


def holds_at_call(site: CallSite, made: Made) -> bool:
    """The expression means the same in the logging call's place."""
    if made.statement is None:
        return True
    if made.function is not site.function:
        return False
    blocks = [getattr(parent, field, None) for parent in site.parents for field in ("body", "orelse")]
    always_runs = any(isinstance(block, list) and made.statement in block for block in blocks)
    return always_runs and not is_rebound(site.function, made.value, made.statement.lineno, site.call.lineno - 1)


def uses_locals(function: ast.FunctionDef | None, node: ast.AST) -> bool:
    """The expression has no meaning in another method."""
    if function is None:
        return True
    own = {inner.arg for inner in ast.walk(function.args) if isinstance(inner, ast.arg)} - {"self"}
    names = {inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name)}
    own |= {alias.asname or alias.name for alias in ast.walk(function) if isinstance(alias, ast.alias)}
    return any(name in own or _bindings(function, name) for name in names)


def sources(site: CallSite, name: str) -> set[str]:
    """The names and attributes that a key's value may depend on, as far as the class's source shows."""
    entry, made = site.entry(name), made_by(site, name)
    waiting: list[ast.AST] = [made.value if made else entry[1] if entry else site.call]
    function = (made and made.function) or site.function
    found: set[str] = set()
    for node in waiting:
        for inner in ast.walk(node):
            if isinstance(inner, ast.Call) and _may_compute(site, inner):
                found.add(UNSEEN)
            if not isinstance(inner, ast.Name | ast.Attribute):
                continue
            word = inner.id if isinstance(inner, ast.Name) else inner.attr
            if word in found or word in ("self", site.receiver, "log", "log_dict"):
                continue
            found.add(word)
            if isinstance(inner, ast.Name):
                waiting += _flowing_into(function, word)
                found |= {UNSEEN} if function is None or word in parameters(function) else set()
            elif ast.unparse(inner.value) == "self":
                waiting += [site.methods[word]] if word in site.methods else []
                others = (method for label, method in site.methods.items() if label != "__init__")
                waiting += [value for method in others for value in _flowing_into(method, f"self.{word}")]
    return found


def _may_compute(site: CallSite, call: ast.Call) -> bool:
    """It is an inherited method, or a function that is given the module or one of its attributes."""
    owner, _, name = ast.unparse(call.func).rpartition(".")
    if owner in ("self", "super()"):
        return name not in (*site.methods, "log", "log_dict")
    given = map(ast.unparse, (*call.args, *(keyword.value for keyword in call.keywords)))
    is_known = owner.startswith(("torch", "math", "np")) or name in vars(builtins)
    return not is_known and any(code.partition(".")[0] == "self" for code in given)


def _flowing_into(function: ast.FunctionDef | None, target: str) -> list[ast.AST]:
    """What is assigned to a variable or an attribute, or added to it."""
    flows: list[ast.AST] = []
    for node in ast.walk(function) if function else ():
        changed: list[ast.expr]
        given: list[ast.expr]
        match node:
            case ast.Assign([ast.Tuple(names)], ast.Tuple(values)) if len(names) == len(values):
                flows += [value for name, value in zip(names, values, strict=True) if ast.unparse(name) == target]
                continue
            case ast.Assign(targets, value):
                changed, given = targets, [value]
            case ast.AugAssign(one, _, value) | ast.NamedExpr(one, value) | ast.For(one, value):
                changed, given = [one], [value]
            case ast.AnnAssign(one, _, ast.expr() as value):
                changed, given = [one], [value]
            case ast.Call(ast.Attribute(one, "append" | "extend" | "update"), values):
                changed, given = [one], values
            case _:
                continue
        if any(isinstance(n, ast.expr) and ast.unparse(n) == target for part in changed for n in ast.walk(part)):
            flows += given
    return flows
