"""Decorators that keep a signal handler, an interrupt or another thread from using a half-changed stage."""

from collections.abc import Callable
from functools import wraps
from typing import Protocol, TypeVar, cast

from lightning_logfix._capture.capture import Capture
from lightning_logfix._engine.stages.epoch_state import Changing, EpochState

Method = TypeVar("Method", bound=Callable[..., object])


class _Stage(Protocol):
    capture: Capture
    changing: Changing
    epoch: EpochState


def changes_everything(method: Method) -> Method:
    """Mark a method during which neither the stage's totals nor its step values may be read."""
    return _one_move(method, Changing.EVERYTHING)


def changes_step_values(method: Method) -> Method:
    """Mark a method that changes only step values.

    It may wait for the device, and a checkpoint that is saved meanwhile still gets the totals.
    """
    return _one_move(method, Changing.STEP_VALUES)


def _one_move(method: Method, what: Changing) -> Method:
    """Wrap a method so that it holds the lock, and sets `stage.changing` while it runs.

    Another thread waits for the lock. A signal handler cannot, so it looks at `changing`, and keeps away.
    """

    @wraps(method)
    def guarded(stage: _Stage, *args: object, **kwargs: object) -> object:
        with stage.capture.lock:
            before = stage.changing
            try:
                stage.changing = what if what > before else before
                return method(stage, *args, **kwargs)
            except BaseException:
                stage.epoch.torn |= what is Changing.EVERYTHING
                raise
            finally:
                stage.changing = before

    return cast(Method, guarded)
