"""Lets a write that runs later in another thread (`writes="background"`) see the Trainer as it was when queued."""

from collections.abc import Callable
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any, NamedTuple

from lightning_logfix._lightning.trainer.view import TrainerView


class WriteState(NamedTuple):
    """The parts of the Trainer's state that a write may look at."""

    loggers: list[Any]
    total_batch_idx: int
    global_step: int
    batch: tuple[int, int]  # the epoch, and the index in it


_queued_at: ContextVar[WriteState | None] = ContextVar("logfix_write_state", default=None)


def write_state(view: TrainerView) -> WriteState:
    """Return the Trainer's state as it is now, or as it was when the running write was queued."""
    trainer = view.trainer
    return _queued_at.get() or WriteState(
        list(trainer.loggers),
        view.epoch_loop.total_batch_idx,
        trainer.global_step,
        (trainer.current_epoch, view.batch_idx()),
    )


def loggers_to_write(view: TrainerView) -> list[Any]:
    """Return `write_state(view).loggers`, at less cost."""
    return (_queued_at.get() or view.trainer).loggers


def as_of_now(view: TrainerView, write: Callable[[], Any]) -> Callable[[], Any]:
    """Wrap a write so that, whenever it runs, `write_state` gives it the Trainer's state of this moment."""
    context = copy_context()
    context.run(_queued_at.set, write_state(view))
    return partial(context.run, write)
