"""Makes sure that the profiler's report is seen."""

import logging

from lightning_logfix._lightning.trainer.view import TrainerView
from lightning_logfix._patch_tools.apply import replace
from lightning_logfix._patch_tools.inventory import Patch


def print_if_silenced(view: TrainerView) -> None:
    """Have the profiler print its report if no one would see it.

    The report goes to Lightning's Python logger at INFO level, which many scripts turn off.
    """
    profiler = view.trainer.profiler
    if (profiler.filename and profiler.dirpath) or profiler._write_stream is not None or profiler.local_rank != 0:
        return
    if not _is_heard(view.namespace.module("profilers.profiler").log):
        replace(Patch.PROFILER, profiler, "_write_stream", print, None)  # Lightning clears it after the report


def _is_heard(logger: logging.Logger | None) -> bool:
    if logger is not None and not logger.isEnabledFor(logging.INFO):
        return False
    while logger is not None:
        if any(h.level <= logging.INFO and not isinstance(h, logging.NullHandler) for h in logger.handlers):
            return True
        logger = logger.parent if logger.propagate else None
    return False
