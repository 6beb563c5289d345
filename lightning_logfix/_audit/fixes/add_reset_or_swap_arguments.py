"""Builds the two fixes that edit a Metric's use: add a `reset()`, or swap its predictions and targets."""

from collections.abc import Sequence

from lightning_logfix._audit.fixes.call_edits import CallEdits
from lightning_logfix._types.edits import AppendLine, Fix, SetArgument
from lightning_logfix._types.keys import Key, Location
from lightning_logfix._user_code import calls
from lightning_logfix._user_code.user_or_library import is_installed

_END_HOOKS = {"training": "on_train_epoch_end", "validation": "on_validation_epoch_end", "test": "on_test_epoch_end"}


def reset_each_epoch(fixes: CallEdits, key: Key, path: str, is_submodule: bool, stage: str) -> Fix:
    """Return a fix that adds a `reset()` to the epoch-end hook of `stage`, the stage that updates the Metric.

    It is an edit if that hook logs the key, and otherwise advice.
    """
    call, hook = fixes.call(key), _END_HOOKS[stage]
    if call is not None and call.function_name == hook == key.hook and call.function_runs_to_its_end:
        code = f"{call.receiver if is_submodule else 'self'}.{path}"
        if is_submodule or call.function_mentions(code):
            return Fix((AppendLine(call.file.path, call.position, f"{code}.reset()"),))
    return fixes.in_words(key, f"call `self.{path}.reset()` in `{hook.replace('_end', '_start')}`")


def with_arguments_swapped(fixes: CallEdits, key: Key, path: str, stack: Sequence[Location]) -> Fix:
    """Return a fix that swaps the two arguments of the Metric's call. `stack` is the call stack of its `update`."""
    for place in stack:
        file = calls.read(place.file) if key.location and place.file == key.location.file else None
        for call in file.calls_at(place.line) if file and not is_installed(file.path) else ():
            is_metrics = call.file.code(call.node.func).removesuffix(".update").partition(".")[2] == path
            if is_metrics and call.statement and call.arguments.keys() == {"0", "1"}:
                swapped = zip("01", map(call.file.code, reversed(call.node.args)), strict=True)
                return Fix(tuple(SetArgument(place.file, call.position, *argument) for argument in swapped))
    return fixes.in_words(key, f"pass the predictions to `self.{path}` first, and the targets second")
