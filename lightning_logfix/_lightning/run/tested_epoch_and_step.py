"""Works out the epoch and step of the weights that `validate()` or `test()` is about to score."""

import weakref
from collections.abc import Mapping
from typing import Any

from lightning_logfix._checkpoint import codec
from lightning_logfix._checkpoint.state import Progress
from lightning_logfix._engine.publish.x_axis import saved_x
from lightning_logfix._lightning.state_between_runs import CallbackState
from lightning_logfix._lightning.trainer.view import TrainerView
from lightning_logfix._types.errors_and_warnings import LogFixError
from lightning_logfix._types.mesh import Mesh
from lightning_logfix._types.trainer_records import Weights

# A checkpoint's weights stay in the module after the run. By Trainer: that module, and the global step at the time.
_loaded: "weakref.WeakKeyDictionary[object, tuple[weakref.ref[object], int, Weights]]" = weakref.WeakKeyDictionary()


def note_checkpoint(view: TrainerView, checkpoint: Mapping[str, Any], x_axis: str) -> None:
    """Remember the epoch and step of a checkpoint that was loaded for an evaluation.

    Lightning restores only the weights here, and leaves the Trainer's own epoch and step as they are.
    """
    _loaded.pop(view.trainer, None)
    if view.fitting or not {"epoch", "global_step"} <= checkpoint.keys():
        return
    loop = checkpoint.get("loops", {}).get("fit_loop", {})
    step = checkpoint["global_step"]
    if not view.module.automatic_optimization and "epoch_loop.batch_progress" in loop:
        step = loop["epoch_loop.batch_progress"]["total"]["processed"]  # `global_step` counts each optimizer
    try:
        progress = codec.decode(checkpoint["callbacks"]["LogFix"]).progress
    except (KeyError, LogFixError):
        progress = None
    weights = _weights(checkpoint["epoch"], step, loop.get("epoch_progress"), progress, x_axis, view.mesh)
    _loaded[view.trainer] = weakref.ref(view.module), view.trainer.global_step, weights._replace(from_checkpoint=True)


def tested_weights(view: TrainerView, state: CallbackState, x_axis: str) -> Weights:
    """Return the epoch and step of the module's weights: a loaded checkpoint's, a spawned fit's or the Trainer's."""
    trainer = view.trainer
    module, global_step, weights = _loaded.get(trainer, (lambda: None, None, None))
    if weights is not None and module() is view.module and global_step == trainer.global_step:
        return weights
    if state.spawned_fit is not None and trainer.global_step == 0:
        return state.spawned_fit._replace(from_checkpoint=True)
    epochs = view.fit_loop.epoch_progress.state_dict()
    return _weights(trainer.current_epoch, view.step(), epochs, state.progress, x_axis, view.mesh)


def _weights(epoch: int, step: int, epochs: Any, progress: Progress | None, x_axis: str, mesh: Mesh) -> Weights:
    """Build `Weights` for the last epoch that ran. After a fit, Lightning's `epoch` is one that never ran."""
    if epochs is not None and epochs["current"]["started"] <= epochs["current"]["completed"]:
        epoch = max(epoch - 1, 0)
    x = None if progress is None else saved_x(x_axis, progress, mesh)
    return Weights(epoch, step, step if x is None else x)
