"""Shows the best monitored score as `hp_metric` in TensorBoard's HParams tab.

The tab shows the last point of `hp_metric`, where stock writes -1 at the start of each run.
"""

import math
import struct
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from lightning_logfix._lightning.trainer import monitors_and_checkpoints
from lightning_logfix._lightning.trainer.view import TrainerView
from lightning_logfix._patch_tools.apply import wrap
from lightning_logfix._patch_tools.inventory import Patch
from lightning_logfix._types.errors_and_warnings import contained

TAG = "hp_metric"
_STORED_PLACEHOLDER = TAG.encode() + b"\x15" + struct.pack("<f", -1)  # a scalar's tag and value, as protobuf


class HpMetric:
    """Holds back one logger's -1, on rank 0, and puts a real value in its place."""

    def __init__(self, logger: Any, undo: ExitStack) -> None:
        self._logger = logger
        self.is_users = False  # they have written to the tag
        self._in_default_call = False
        self._has_column = bool(logger._default_hp_metric and logger.hparams and self._has_placeholder())
        self._shown: float | None = None
        wrap(Patch.HP_METRIC, logger, "log_hyperparams", self._around_hyperparams, undo)
        wrap(Patch.HP_METRIC, logger, "log_metrics", self._around_metrics, undo)

    def show(self, value: float) -> None:
        if self._has_column and value != self._shown:
            self._shown = value
            # At the placeholder's x, so that each value hides the one before, whatever the axis and after a rewind.
            self._logger.experiment.add_scalar(TAG, value, 0)
            self._logger.experiment.flush()

    def _around_hyperparams(self, log: Callable[..., object], *args: object, **kwargs: object) -> object:
        self._in_default_call = (args[1] if len(args) > 1 else kwargs.get("metrics")) is None
        try:
            return log(*args, **kwargs)
        finally:
            self._in_default_call = False

    def _around_metrics(self, log: Callable[..., object], *args: Any, **kwargs: Any) -> object:
        metrics = args[0] if args else kwargs.get("metrics")
        if isinstance(metrics, Mapping) and TAG in metrics:
            if self._in_default_call and metrics == {TAG: -1}:
                self._has_column = True
                return None
            self.is_users = True
            if self._logger._prefix and self._has_column:  # the tab's column has no prefix
                with contained(f"copy {TAG} to TensorBoard's HParams tab"):
                    step = args[1] if len(args) > 1 else kwargs.get("step")
                    self._logger.experiment.add_scalar(TAG, metrics[TAG], step)
        return log(*args, **kwargs)

    def _has_placeholder(self) -> bool:
        """Tell whether the event files already have the -1, among their first events.

        It comes from a call of `log_hyperparams` ahead of the run, which templates make.
        """
        fs, folder = self._logger._fs, self._logger.log_dir
        self._logger.experiment.flush()
        paths = [path for path in fs.ls(folder, detail=False) if "tfevents" in path] if fs.isdir(folder) else []
        return any(_STORED_PLACEHOLDER in fs.head(path, 2**16) for path in paths if fs.isfile(path))


def best_score(view: TrainerView) -> float | None:
    """Return the best score of the first checkpoint that monitors a logged value, else of the first `EarlyStopping`."""
    trainer = view.trainer
    ranking = [
        found for found in monitors_and_checkpoints.checkpoints(trainer, view.namespace) if found.save_top_k != 0
    ]
    # `monitor="step"` is the usual way to keep the latest few files.
    scores = [found.best_model_score for found in ranking if found.monitor not in (None, "step", "epoch")]
    scores += [stopper.best_score for stopper in trainer.early_stopping_callbacks]
    return best if scores and scores[0] is not None and math.isfinite(best := float(scores[0])) else None
