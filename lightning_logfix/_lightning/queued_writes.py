"""`writes="background"`: makes a write that runs later, in another thread, act as if it had run at once."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any, NamedTuple

from lightning_logfix._lightning.interruptions import present_moment
from lightning_logfix._lightning.overriding import override
from lightning_logfix._lightning.view import TrainerView
from lightning_logfix._output.writer import PATIENCE_SECONDS


class WriteState(NamedTuple):
    """All of the Trainer that a write may look at."""

    loggers: list[Any]
    total_batch_idx: int
    global_step: int
    batch: tuple[int, int]  # the epoch, and the index in it


_queued_at: ContextVar[WriteState | None] = ContextVar("logfix_write_state", default=None)


def write_state(view: TrainerView) -> WriteState:
    """As it is now, or as it was when the running write was queued."""
    trainer = view.trainer
    return _queued_at.get() or WriteState(
        list(trainer.loggers),
        view.epoch_loop.total_batch_idx,
        trainer.global_step,
        (trainer.current_epoch, view.batch_idx()),
    )


def loggers_to_write(view: TrainerView) -> list[Any]:
    """`write_state(view).loggers`, at less cost."""
    return (_queued_at.get() or view.trainer).loggers


class QueuedWrites:
    """Also makes the training thread's own calls of a logger wait their turn. `CSVLogger` would lose rows."""

    def __init__(self, view: TrainerView, wait: Callable[[float | None], None]) -> None:
        self._view, self._wait = view, wait
        self._thread = threading.get_ident()
        self._loggers: dict[int, object] = {}
        self.undo = ExitStack()

    def prepare(self, work: Callable[[], Any]) -> Callable[[], Any]:
        state, context = write_state(self._view), copy_context()
        for logger in state.loggers:
            if id(logger) not in self._loggers:
                self._loggers[id(logger)] = logger
                for name in ("log_metrics", "log_hyperparams", "save", "finalize"):
                    override(logger, name, self._in_turn, self.undo)
        context.run(_queued_at.set, state)
        return partial(context.run, work)

    def _in_turn(self, method: Callable[..., object], *args: object, **kwargs: object) -> object:
        if threading.get_ident() == self._thread:
            self._wait(PATIENCE_SECONDS if present_moment().abrupt else None)
        return method(*args, **kwargs)
