"""Hands TensorBoard a whole row as one event. `TensorBoardLogger.log_metrics` makes one for each scalar."""

from collections.abc import Mapping
from typing import Any

from lightning_logfix._lightning.overriding import without_overrides
from lightning_logfix._model.values import Number

_MAKERS = {"lightning", "lightning_fabric", "lightning_utilities", "pytorch_lightning", "torch"}


def write_row(logger: Any, row: Mapping[str, Number], x: int) -> bool:
    """False, with nothing written, if anyone else's code is on the usual way and would miss the row."""
    if not _is_untouched(without_overrides(logger.log_metrics)):
        return False
    writer = logger.experiment
    if (
        not type(writer).__module__.startswith("torch.")
        or not _is_untouched(writer.add_scalar)
        or not writer.file_writer
    ):
        return False  # also another rank's stand-in, tensorboardX, and a writer that has been closed
    from tensorboard.compat.proto.summary_pb2 import Summary

    summary, prefix = Summary(), f"{logger._prefix}{logger.LOGGER_JOIN_CHAR}" if logger._prefix else ""
    for tag, value in row.items():
        summary.value.add(tag=prefix + tag, simple_value=value)
    writer.file_writer.add_summary(summary, x)
    return True


def _is_untouched(method: Any) -> bool:
    """Lightning's or torch's own, through all its decorators. A wrapper can copy `__module__`, but not its globals."""
    function = getattr(method, "__func__", None)
    while str(getattr(function, "__globals__", {}).get("__name__")).partition(".")[0] in _MAKERS:
        if (function := getattr(function, "__wrapped__", None)) is None:
            return True
    return False
