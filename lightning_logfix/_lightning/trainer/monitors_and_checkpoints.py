"""Finds out which key each monitor looks at and when, and how each checkpoint names and times its files."""

import re
from typing import TYPE_CHECKING

from lightning_logfix._lightning.namespace import Namespace
from lightning_logfix._types.trainer_records import FileNaming, Monitor, When

if TYPE_CHECKING:
    from lightning.pytorch import Trainer
    from lightning.pytorch.callbacks import ModelCheckpoint


def checkpoints(trainer: "Trainer", namespace: Namespace) -> "list[ModelCheckpoint]":
    """Return the Trainer's `ModelCheckpoint` callbacks."""
    return [cb for cb in trainer.checkpoint_callbacks if isinstance(cb, namespace.root.callbacks.ModelCheckpoint)]


def monitors(trainer: "Trainer", namespace: Namespace) -> list[Monitor]:
    """Describe each checkpoint, early stopping and plateau scheduler that monitors a key."""
    found = [
        Monitor(id(cb), "checkpoint", type(cb).__name__, cb.monitor, cb.mode, _when(cb, trainer))
        for cb in checkpoints(trainer, namespace)
        if cb.monitor
    ]
    for stopper in trainer.early_stopping_callbacks:
        when: When = "epoch" if stopper._check_on_train_epoch_end else "validation"
        found.append(Monitor(id(stopper), "stopping", type(stopper).__name__, stopper.monitor, stopper.mode, when))
    for config in trainer.lr_scheduler_configs:
        if config.reduce_on_plateau and config.monitor and trainer.lightning_module.automatic_optimization:
            label, mode = type(config.scheduler).__name__, getattr(config.scheduler, "mode", "min")
            when = "step" if config.interval == "step" else "epoch"
            found.append(Monitor(id(config), "plateau", label, config.monitor, mode, when, config.frequency))
    return found


def names_in_filenames(trainer: "Trainer", namespace: Namespace) -> set[str]:
    """Return the names in the `filename` templates of the checkpoints that save at a validation's end."""
    names = (cb.filename or "" for cb in checkpoints(trainer, namespace) if _when(cb, trainer) == "validation")
    return set(re.findall(r"\{([^:}]*)", "".join(names)))


def file_namings(trainer: "Trainer", namespace: Namespace) -> list[FileNaming]:
    """Describe how each `ModelCheckpoint` with a `filename` names its files."""
    stock = namespace.root.callbacks.ModelCheckpoint._monitor_candidates
    return [
        FileNaming(
            label=type(cb).__name__,
            folder=str(cb.dirpath or ""),
            template=str(cb.filename),
            inserts_names=cb.auto_insert_metric_name,
            equals=getattr(cb, "CHECKPOINT_EQUALS_CHAR", "="),
            extension=cb.FILE_EXTENSION,
            monitor=cb.monitor,
            reads_callback_metrics=type(cb)._monitor_candidates is stock,
        )
        for cb in checkpoints(trainer, namespace)
        if cb.filename
    ]


def _when(checkpoint: "ModelCheckpoint", trainer: "Trainer") -> When:
    if saves_by_step(checkpoint):
        return "step"
    return "epoch" if checkpoint._should_save_on_train_epoch_end(trainer) else "validation"


def saves_by_step(checkpoint: "ModelCheckpoint") -> bool:
    """Tell whether a checkpoint has `every_n_train_steps` or `train_time_interval`."""
    return checkpoint._every_n_train_steps >= 1 or checkpoint._train_time_interval is not None


def has_ranked(checkpoint: "ModelCheckpoint", trainer: "Trainer") -> bool:
    """Tell whether the checkpoint's `on_train_batch_end` has just ranked this step, and not put that off."""
    interval = checkpoint._every_n_train_steps
    due = trainer.global_step % interval == 0 if interval else checkpoint._last_global_step_saved == trainer.global_step
    return due and not getattr(checkpoint, "_defer_save_until_validation", False)


def clear_deferred_save(checkpoint: "ModelCheckpoint", global_step: int) -> None:
    """Clear a checkpoint's note that it owes a save, if it has saved at this step.

    Newer releases keep such a note, and would still have it after LogFix has had the save made.
    """
    if checkpoint._last_global_step_saved == global_step and hasattr(checkpoint, "_defer_save_until_validation"):
        checkpoint._defer_save_until_validation = False
