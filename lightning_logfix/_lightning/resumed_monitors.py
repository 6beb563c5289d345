"""Fix mode: after a resume, keeps monitors from judging a value that is missing, or that they have judged before."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from torch import Tensor

from lightning_logfix._engine.training import Training
from lightning_logfix._lightning import monitors
from lightning_logfix._lightning.view import TrainerView

if TYPE_CHECKING:
    from lightning.pytorch.callbacks import ModelCheckpoint


class ResumedMonitors:
    """Monitors go by their id, as `call_with` wants them. A second file for one score would push a best one out."""

    def __init__(self, view: TrainerView, training: Training) -> None:
        self._view, self._training = view, training
        self._restored_value = training.resumer.restored.value_of
        self._step: int | None = None  # of the resume, until the run has left it
        self._epoch_was_judged = False

    def start(self) -> None:
        if (saved := self._training.resumer.pending) is not None:
            self._step, self._epoch_was_judged = self._view.trainer.global_step, saved.closed

    def without_value(self) -> dict[int, None]:
        """A monitor whose value was withheld would raise, or judge the previous epoch's again."""
        epoch = self._training.epoch
        if not epoch.withheld:
            return {}
        keys = [key for key in self._training.keys if key.training and key.on_epoch and epoch.is_withheld(key)]
        names = {name for key in keys for name in (key.tag, key.epoch_tag)}
        return {monitor.owner: None for monitor in self._view.monitors() if monitor.name in names}

    def done_with_this_step(self) -> dict[int, None]:
        """Those that had judged the step of the resume before its checkpoint."""
        view = self._view
        if self._step is None or self._step != view.trainer.global_step:
            self._step = None
            return {}
        checkpoints = {id(found): found for found in monitors.checkpoints(view.trainer, view.namespace)}
        scores = view.dicts().callback  # restored, or from a validation that has run again
        return {
            monitor.owner: None
            for monitor in view.monitors()
            if (
                _has_file_for(checkpoints[monitor.owner], scores.get(monitor.name))
                if monitor.owner in checkpoints
                else self._epoch_was_judged and self._restored_value(monitor.name) is not None
            )
        }

    def ranking_once(self, checkpoints: "list[ModelCheckpoint]") -> ExitStack:
        """At a later step a restored score belongs to older weights. The rest of the hook runs, for `save_last`."""
        stack = ExitStack()
        for checkpoint in checkpoints:
            if checkpoint.monitor and self._restored_value(checkpoint.monitor) is not None:
                stack.enter_context(self._without_second_file(checkpoint, checkpoint.monitor))
        return stack

    @contextmanager
    def _without_second_file(self, checkpoint: "ModelCheckpoint", name: str) -> Iterator[None]:
        method = "check_monitor_top_k"
        check, own = getattr(checkpoint, method), vars(checkpoint).get(method)

        def check_once(*args: object, **kwargs: object) -> bool:
            return check(*args, **kwargs) and not _has_file_for(checkpoint, self._restored_value(name))

        try:
            vars(checkpoint)[method] = check_once
            yield
        finally:
            vars(checkpoint).pop(method, None)
            vars(checkpoint).update({method: own} if own else {})


def _has_file_for(checkpoint: "ModelCheckpoint", score: object) -> bool:
    return isinstance(score, Tensor) and any(float(kept) == float(score) for kept in checkpoint.best_k_models.values())
