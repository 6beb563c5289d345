"""Fixes for a monitor that judges more often than its key is logged."""

import ast
import copy

from lightning_logfix._audit.advice import Advice, contained_advice
from lightning_logfix._audit.source import CallSite, expression, placed, simple_statements
from lightning_logfix._model.keys import Key
from lightning_logfix._model.loop import Monitor


@contained_advice
def fresh_value_for(advice: Advice, key: Key, monitor: Monitor) -> str:
    """Log the key in each epoch if a condition keeps it from that, else judge it when it is logged."""
    site = advice.site(key)
    if site and (fix := _without_epoch_condition(site)):
        return fix
    if monitor.kind == "stopping" and key.training == (monitor.when == "validation"):
        return f"EarlyStopping(check_on_train_epoch_end={key.training})"
    on_schedule = monitor.when == "step" or not key.training
    if monitor.kind == "plateau" and on_schedule and site and (fix := _scheduler_in_step(site, key)):
        return fix
    if monitor.kind == "plateau":
        return advice.in_words(key, f'set the scheduler\'s "frequency" to how often {monitor.name!r} is logged')
    return f"# Have {monitor.label} check {monitor.name!r} only as often as it is logged, by `check_val_every_n_epoch`."


def _without_epoch_condition(site: CallSite) -> str | None:
    blocks = (node for node in ast.walk(site.function) if isinstance(node, ast.If)) if site.function else ()
    guards = [block for block in blocks if _is_periodic(block.test) and not block.orelse]
    around = [block for block in guards if block in site.parents]
    exits = [block for block in guards if block.lineno < site.call.lineno and isinstance(block.body[-1], ast.Return)]
    if len({*around, *exits}) != 1:
        return None
    (block,) = {*around, *exits}
    body = map(ast.unparse, block.body) if around else ["pass"]
    return "\n".join(placed(code, f"in place of line {block.lineno} and its block") for code in body)


def _is_periodic(test: ast.expr) -> bool:
    """It is only about the epoch's number, as `self.current_epoch % 3 == 0` is."""
    if isinstance(test, ast.BoolOp):
        return False
    remainders = (node for node in ast.walk(test) if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod))
    return any("epoch" in ast.unparse(node.left) for node in remainders)


def _scheduler_in_step(site: CallSite, key: Key) -> str | None:
    method, lines = site.methods.get("configure_optimizers"), []
    frequency = "1" if key.training else "self.trainer.check_val_every_n_epoch"
    for statement in map(copy.deepcopy, simple_statements(method) if method else ()):
        for literal in [node for node in ast.walk(statement) if isinstance(node, ast.Dict)]:
            entries = {
                k.value: v for k, v in zip(literal.keys, literal.values, strict=True) if isinstance(k, ast.Constant)
            }
            if {"scheduler", "monitor"} <= entries.keys() and len(entries) == len(literal.keys):
                entries |= {"interval": ast.Constant("epoch"), "frequency": expression(frequency)}
                literal.keys, literal.values = [*map(ast.Constant, entries)], [*entries.values()]
                lines.append(placed(ast.unparse(statement), f"in place of line {statement.lineno}"))
    return lines[0] if len(lines) == 1 else None
