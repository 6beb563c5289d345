"""The fix that logs `over_epoch(f, ...)` in place of what `f(...)` has returned for one batch or one rank."""

import ast
import inspect
from collections.abc import Sequence
from functools import partial

from lightning_logfix._audit import advice_hooks as hooks
from lightning_logfix._audit.advice_calls import Change, Code, rewritten, serves_one_score
from lightning_logfix._audit.advice_values import Made, follow, holds_at_call, made_by, uses_locals
from lightning_logfix._audit.source import CallSite, parameters, placed
from lightning_logfix._model.keys import Key

_IMPORT = "from lightning_logfix import over_epoch"
# These take a score that is already made, as in `torch.sqrt(mse)` or `np.mean(f1_by_class)`.
_ARITHMETIC = {"abs", "add", "as_tensor", "clamp", "div", "exp", "log", "log10", "log2", "max", "min", "mul"}
_ARITHMETIC |= {"int", "len", "nan_to_num", "pow", "round", "sqrt", "sub", "tensor"}
_ARITHMETIC |= {"average", "dict", "float", "mean", "nanmean", "stack", "sum"}
_REDUCTIONS = {"sum", "mean", "norm", "std", "var"}


def fix_for(site: CallSite, key: Key, siblings: Sequence[Key], module: object, needs_note: bool) -> str | None:
    """None unless the value is one call of a function of the samples. `siblings` are all keys from that line."""
    made = made_by(site, key.name, until=partial(_is_score, site, key, module))
    entry = site.entry(key.name)
    if made is None or not _is_score(site, key, module, made) or not (entry or made.picked):
        return None
    assert isinstance(made.value, ast.Call)
    # Whatever a call logs from one expression is the same score, so one change serves all those keys.
    alone = bool(entry and not made.picked) or serves_one_score(site, key, siblings)
    function = ast.unparse(made.value.func)
    if made.scale != "{}":
        function = f"lambda *args, **kwargs: {made.scale.format(f'{function}(*args, **kwargs)')}"
    value = f"over_epoch({', '.join([function, *map(ast.unparse, (*made.value.args, *made.value.keywords))])})"
    has_import = any(isinstance(node, ast.ImportFrom) and ast.unparse(node) == _IMPORT for node in site.tree.body)
    lines = [] if has_import else [placed(_IMPORT, "at the top of the file" + "; it needs LogFix()" * needs_note)]
    # Where its arguments may be others by the time of the logging call, it is made beside the old value.
    if made.statement and (not holds_at_call(site, made) or _changes_in_place(site, made.statement.lineno)):
        stem = "_".join(["score", *filter(str.isidentifier, [ast.unparse(made.value.func).rpartition(".")[2]])])
        stem += f"_{made.value.lineno}_{made.value.col_offset}" * (_calls_alike(site, made.value) > 1)
        name = site.unused(stem) if made.function is site.function else f"self.{site.unused(stem, attribute=True)}"
        lines.append(placed(f"{name} = {value}", f"before line {made.statement.lineno}"))
        value = name
    served = [other for other in siblings if alone or other.name == key.name]
    fix = rewritten(site, key, Change(_levels(site, key, served), value=lambda _: value), alone)
    return fix and "\n".join([*lines, fix])


def _changes_in_place(site: CallSite, line: int) -> bool:
    """A statement between that line and the call may change some object, as `self.preds.clear()` does."""
    for node in ast.walk(site.function or site.tree):
        if isinstance(node, ast.Attribute | ast.Subscript) and line < node.lineno < site.call.lineno:
            method = getattr(node, "attr", "")
            if not isinstance(node.ctx, ast.Load) or method.endswith("_") or method in ("clear", "pop", "reset"):
                return True
    return False


def _calls_alike(site: CallSite, call: ast.Call) -> int:
    """Each may get a fix of its own, and then needs a name of its own."""
    callee = ast.unparse(call.func)
    return sum(isinstance(node, ast.Call) and ast.unparse(node.func) == callee for node in ast.walk(site.tree))


def _levels(site: CallSite, key: Key, served: Sequence[Key]) -> dict[str, object]:
    """The arguments that keep the step values which training has by default, and `over_epoch` has not."""
    stepping = [other for other in served if other.on_step]
    if not stepping or site.argument("on_step") is not None:
        return {}
    if site.function is not None and site.function.name == key.hook:
        return {"on_step": True}
    training = hooks.IN_STAGE["train"].format(site.receiver)
    on_epoch = {} if any(other.on_epoch for other in stepping) else {"on_epoch": Code(f"not {training}")}
    return {"on_step": Code(training), **on_epoch}


def _is_score(site: CallSite, key: Key, module: object, made: Made) -> bool:
    """It calls a function that needs nothing but its arguments, and none of them is reduced already."""
    call = made.value
    if not isinstance(call, ast.Call) or not (given := [*call.args, *(k.value for k in call.keywords)]):
        return False
    *owners, name = ast.unparse(call.func).split(".")
    # A retrieval score takes its batch for one query.
    if name in _ARITHMETIC or name.startswith("retrieval_"):
        return False
    if not all(map(str.isidentifier, [*owners, name])) or (owners and uses_locals(made.function, call.func)):
        return False
    if owners[:1] == ["self"] and (len(owners) > 1 or not _is_plain_function(site, module, name)):
        return False
    batch = hooks.parameter_at(site, made.function, key.hook, "batch")
    return not any(ast.unparse(part) == batch or _is_reduced(site, made._replace(value=part)) for part in given)


def _is_plain_function(site: CallSite, module: object, name: str) -> bool:
    """Of an attribute. A method that uses the module, or a Metric, may hold tensors on the device."""
    if (method := site.methods.get(name)) is not None:
        return not any(
            isinstance(n, ast.Name) and n.id == "self" and n.id in parameters(method) for n in ast.walk(method)
        )
    found = getattr(module, "__dict__", {}).get(name)
    return not site.in_callback and (inspect.isfunction(found) or isinstance(found, partial))


def _is_reduced(site: CallSite, made: Made) -> bool:
    match follow(site, made).value:
        case ast.Call(ast.Attribute(_, method), [], []):
            return method in _REDUCTIONS
        case ast.Attribute() as held:  # a tally, such as a confusion matrix
            tallies = (node.target for node in ast.walk(site.tree) if isinstance(node, ast.AugAssign))
            return ast.unparse(held) in map(ast.unparse, tallies)
    return False
