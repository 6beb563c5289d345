"""Reads and calls the private parts of a Trainer, its loops and its module, for the layers above.

These functions work outside a run, where there is no `TrainerView`.
"""

from typing import Any


def trainer_of(module: object) -> Any:
    """Return the Trainer that a module last had, or None. The `trainer` property would raise."""
    return getattr(module, "_trainer", None)


def fit_or_own_loop(trainer: Any, stage: str, fitting: bool) -> Any:
    """Return the loop that runs "train", "validate" or "test". A fit validates in a loop of its own."""
    if stage == "validate" and fitting:
        return trainer.fit_loop.epoch_loop.val_loop
    return trainer.fit_loop if stage == "train" else getattr(trainer, f"{stage}_loop")


def combined_loader(loop: Any) -> Any:
    """Return the `CombinedLoader` that a loop has set up, or None."""
    return loop._combined_loader


def runs_loaders_in_turn(combined: Any) -> bool:
    """Tell whether a `CombinedLoader` finishes each dataloader before the next, and so mixes none."""
    return combined._mode == "sequential"


def names_logged(trainer: Any, stage: str) -> set[str]:
    """Return the names that stock Lightning has recorded in this stage, in a fit or outside one."""
    loops = (fit_or_own_loop(trainer, stage, fitting) for fitting in (True, False))
    return {entry.meta.name for loop in loops for entry in getattr(loop, "epoch_loop", loop)._results.values()}


def callback_metrics(trainer: Any) -> dict[str, object]:
    """Return `callback_metrics` as it is. The Trainer's property can start one of stock's collectives."""
    return trainer._logger_connector._callback_metrics


def attach_module_callbacks(trainer: Any) -> None:
    """Add the callbacks of the module's `configure_callbacks` to the Trainer's, as a run's start does."""
    trainer._callback_connector._attach_model_callbacks()


def validate_once_an_epoch(trainer: Any) -> None:
    """Turn off whatever makes a fit validate more or less often."""
    trainer.val_check_interval, trainer.check_val_every_n_epoch = 1.0, 1
    vars(trainer)["_val_check_time_interval"] = None
