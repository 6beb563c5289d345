"""Who judges which key, and when: checkpoints, early stopping and plateau schedulers."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

from lightning_logfix._compat.view import TrainerView

When = Literal["step", "validation", "epoch"]


@dataclass(frozen=True)
class Monitor:
    owner: Any
    kind: Literal["checkpoint", "stopping", "plateau"]
    name: str
    mode: str

    @property
    def label(self) -> str:
        return type(self.owner.scheduler if self.kind == "plateau" else self.owner).__name__

    def when(self, trainer: Any) -> When:
        if self.kind == "plateau":
            return "step" if self.owner.interval == "step" else "epoch"
        if self.kind == "stopping":
            return "epoch" if self.owner._check_on_train_epoch_end else "validation"
        if saves_by_step(self.owner):
            return "step"
        return "epoch" if self.owner._should_save_on_train_epoch_end(trainer) else "validation"


def checkpoints(view: TrainerView) -> list[Any]:
    kind = view.namespace.root.callbacks.ModelCheckpoint
    return [callback for callback in view.trainer.callbacks if isinstance(callback, kind)]


def monitors(view: TrainerView) -> list[Monitor]:
    if not view.fitting:
        return []
    trainer = view.trainer
    found = [Monitor(cb, "checkpoint", cb.monitor, cb.mode) for cb in checkpoints(view) if cb.monitor]
    found += [Monitor(cb, "stopping", cb.monitor, cb.mode) for cb in trainer.early_stopping_callbacks]
    plateaus = [c for c in trainer.lr_scheduler_configs if c.reduce_on_plateau and view.module.automatic_optimization]
    return found + [Monitor(c, "plateau", c.monitor, getattr(c.scheduler, "mode", "min")) for c in plateaus]


def saves_by_step(checkpoint: Any) -> bool:
    return checkpoint._every_n_train_steps >= 1 or checkpoint._train_time_interval is not None


def last_judged(checkpoint: Any, trainer: Any) -> bool:
    """The checkpoint's `on_train_batch_end` has just ranked this step, and not put that off."""
    interval = checkpoint._every_n_train_steps
    due = trainer.global_step % interval == 0 if interval else checkpoint._last_global_step_saved == trainer.global_step
    return due and not trainer.fast_dev_run and not getattr(checkpoint, "_defer_save_until_validation", False)


def names_in_filename(checkpoint: Any) -> list[str]:
    return re.findall(r"\{([^:}]*)", checkpoint.filename or "")


def monitors_may_log(view: TrainerView) -> bool:
    """A checkpoint or early-stopping callback runs the user's own code at the training epoch's end."""
    callbacks = (*view.trainer.checkpoint_callbacks, *view.trainer.early_stopping_callbacks)
    return any(not is_stock(view, callback, "on_train_epoch_end") for callback in callbacks)


def is_stock(view: TrainerView, callback: Any, hook: str) -> bool:
    return getattr(getattr(callback, hook), "__module__", "").startswith(f"{view.namespace.name}.")


@contextmanager
def replaced(callbacks: Iterable[Any], hook: str, by: Callable[[Any], Any] | None = None) -> Iterator[None]:
    """Replace a hook on some callbacks for one call. Without `by` it is None, which Lightning skips."""
    before = [(callback, vars(callback).get(hook, replaced)) for callback in callbacks]
    for callback, _ in before:
        setattr(callback, hook, by and by(callback))
    try:
        yield
    finally:
        for callback, own in before:
            if own is replaced:
                delattr(callback, hook)
            else:
                setattr(callback, hook, own)
