"""Who judges which key, and when: checkpoints, early stopping and plateau schedulers."""

import re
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


def late_hooks_may_log(view: TrainerView) -> bool:
    """A monitor or the bar, which run last at the training epoch's end, has the user's own code there."""
    trainer, libraries = view.trainer, (f"{view.namespace.name}.", "lightning_logfix.")
    callbacks = (*trainer.checkpoint_callbacks, *trainer.early_stopping_callbacks, trainer.progress_bar_callback)
    hooks = (callback.on_train_epoch_end for callback in callbacks if callback is not None)
    return any(not getattr(hook, "__module__", "").startswith(libraries) for hook in hooks)


def clear_deferred_save(checkpoint: Any, trainer: Any) -> None:
    """From 2.5 on a checkpoint notes a save that it owes, and would keep the note after LogFix has had it made."""
    if checkpoint._last_global_step_saved == trainer.global_step and hasattr(
        checkpoint, "_defer_save_until_validation"
    ):
        checkpoint._defer_save_until_validation = False
