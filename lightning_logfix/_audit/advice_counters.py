"""The fix for a counter that is kept by hand: log what it gains, with `reduce_fx="cumsum"`."""

import ast
import re
from dataclasses import replace

from lightning_logfix._audit import advice_hooks as hooks
from lightning_logfix._audit.advice import Advice, Change
from lightning_logfix._audit.advice_values import is_rebound
from lightning_logfix._audit.counters import Counter, counter_of
from lightning_logfix._audit.source import CallSite, expression, parameters, placed, simple_statements, substituted
from lightning_logfix._audit.watcher import ABOUT_A_RANK, words
from lightning_logfix._model.keys import AXIS, Key

_OVER_RANKS = re.compile(r"world_size|num_devices|num_nodes|device_count|all_reduce|all_gather|\.reduce\(|global_batch")
# Calls that are cheap and give the same number again.
_REPEATABLE = {"sum", "numel", "size", "len", "item", "int", "float", "long", "detach", "ne", "eq", "count_nonzero"}


def as_cumsum(advice: Advice, key: Key, synced: bool) -> str | None:
    """None unless the source shows that this gives the counter's total. The counter stays, for its other uses."""
    site = advice.site(key)
    if site is None or key.metric or key.name == AXIS or key.reduction not in ("mean", "sum", "max", "last"):
        return None
    counter = counter_of(site, key.name)
    if counter is None or not _is_own_share(site, key, counter) or (hook := _only_hook(site, key, counter)) is None:
        return None
    arguments: dict[str, object] = {"reduce_fx": "cumsum"}
    if synced:
        arguments |= {"sync_dist": True} | ({"rank_zero_only": False} if key.rank_zero_only else {})
    if hook != key.hook:
        arguments |= {"on_step": key.on_step, "on_epoch": key.on_epoch}
    gain, lines = _gain_once(site, counter)
    value = substituted(expression(counter.scale.format("gain")), "gain", gain)
    fix = advice.changed(key, Change(arguments, value=lambda _: value))
    if fix and not _runs_with_addition(site, counter):
        fix = _moved(site, counter, fix)
    return fix and advice.in_fix_mode("\n".join([*lines, fix]))


def _is_own_share(site: CallSite, key: Key, counter: Counter) -> bool:
    """Adding up the ranks would be wrong for a count of steps, a time, or a gain that covers them all already."""
    gain = ast.unparse(counter.gain)
    if gain in ("1", "1.0") or ".compute(" in gain or ABOUT_A_RANK & {*words(key.name), *words(counter.attribute.attr)}:
        return False
    used = {node.attr for node in ast.walk(counter.function) if isinstance(node, ast.Attribute)}
    code: list[ast.AST] = [site.function or site.call, *hooks.callers(site, counter.function)]
    code += [method for name, method in site.methods.items() if name in used]
    for statement in simple_statements(site.tree):
        if isinstance(statement, ast.Assign) and any(getattr(t, "attr", None) in used for t in statement.targets):
            code.append(statement)
    return not any(_OVER_RANKS.search(ast.unparse(node)) for node in code)


def _only_hook(site: CallSite, key: Key, counter: Counter) -> str | None:
    """The hook that adds to the counter. A total is one key's, so one stage and one name must get all the gains."""
    found = [f for f in hooks.callers(site, counter.function) if f.name in hooks.STEPS or f.name.startswith("on_")]
    entry = site.entry(key.name)
    if len(found) != 1 or key.loader is not None or (entry and not isinstance(entry[0], ast.Constant)):
        return None
    hook = found[0]
    if hook.name == key.hook:
        return hook.name
    is_later = key.hook.endswith("_epoch_end") or (key.hook.endswith("_batch_end") and hook.name in hooks.STEPS)
    same_stage = hooks.stage_of(hook.name) == hooks.stage_of_key(key)
    has_loaders = hooks.hook_parameter(hook, "dataloader_idx", site.in_callback)
    return hook.name if is_later and same_stage and not has_loaders else None


def _gain_once(site: CallSite, counter: Counter) -> tuple[str, list[str]]:
    """The code for the gain, and the lines that keep it in a variable if it must not be evaluated twice."""
    gain = ast.unparse(counter.gain)
    calls = (ast.unparse(node.func) for node in ast.walk(counter.gain) if isinstance(node, ast.Call))
    if all(callee.rpartition(".")[2] in _REPEATABLE for callee in calls):
        return gain, []
    name = replace(site, function=counter.function).unused("gain")
    line, addition = counter.statement.lineno, substituted(counter.statement, gain, name)
    return name, [placed(f"{name} = {gain}", f"before line {line}"), placed(addition, f"in place of line {line}")]


def _runs_with_addition(site: CallSite, counter: Counter) -> bool:
    """Each addition is followed by the call, at which the gain is still the same."""
    at = max(i for i, node in enumerate(site.parents) if isinstance(node, ast.stmt))
    holder, statement = site.parents[at - 1 : at + 1]
    for block in (getattr(holder, field, ()) for field in ("body", "orelse")):
        if statement in block and counter.statement in block:
            between = block[block.index(counter.statement) + 1 : block.index(statement)]
            leaves = any(isinstance(n, ast.Return | ast.Continue | ast.Break) for s in between for n in ast.walk(s))
            reads_state = any(getattr(n, "id", None) in ("self", site.receiver) for n in ast.walk(counter.gain))
            rebound = is_rebound(site.function, counter.gain, counter.statement.lineno, site.call.lineno)
            return not (leaves or rebound or (reads_state and between))
    return False


def _moved(site: CallSite, counter: Counter, fix: str) -> str | None:
    """Puts the new call beside the addition. What the old call logs besides stays where it is."""
    *staying, call = ast.parse(fix).body
    if not (site.is_statement and isinstance(call, ast.Expr) and isinstance(call.value, ast.Call)):
        return None
    options = call.value.args[2:] + [given.value for given in call.value.keywords if given.arg != "value"]
    names = {node.id for option in options for node in ast.walk(option) if isinstance(node, ast.Name)}
    # A conditional addition would leave the key out of some epochs.
    is_reached = counter.statement in counter.function.body and site.receiver in parameters(counter.function)
    if not is_reached or names - {"self", site.receiver}:
        return None
    beside = placed(ast.unparse(call), f"before line {counter.statement.lineno}")
    return "\n".join([beside, *(map(ast.unparse, staying) if staying else ["pass  # in place of the old call"])])
