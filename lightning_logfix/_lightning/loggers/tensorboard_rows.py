"""Hands TensorBoard a whole row as one event. `TensorBoardLogger.log_metrics` makes one for each scalar."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from lightning_utilities.core.rank_zero import rank_zero_only

from lightning_logfix._patch_tools.apply import is_untouched
from lightning_logfix._types.values import Number


def write_row(logger: Any, row: Mapping[str, Number], x: int) -> bool:
    """Write a row as one event, and tell whether that was done.

    Nothing is written if anyone else's code is on the usual way, and would miss the row.
    """
    if getattr(rank_zero_only, "rank", 0) != 0 or not is_untouched(logger.log_metrics):
        return False  # on another rank, `log_metrics` drops the row
    writer = logger.experiment
    if (
        not type(writer).__module__.startswith("torch.")
        or not is_untouched(writer.add_scalar)
        or not writer.file_writer
    ):
        return False  # also tensorboardX, and a writer that has been closed
    summary, prefix = _summary_class()(), f"{logger._prefix}{logger.LOGGER_JOIN_CHAR}" if logger._prefix else ""
    for tag, value in row.items():
        summary.value.add(tag=prefix + tag, simple_value=value)
    writer.file_writer.add_summary(summary, x)
    return True


@cache
def _summary_class() -> Any:
    from tensorboard.compat.proto.summary_pb2 import Summary

    return Summary
