"""Fix mode: after a resume, keeps monitors from judging a value that is missing, or that they have judged before.

An epoch's value is missing, or "withheld", when only a part of that epoch is known.
"""

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING

from torch import Tensor

from lightning_logfix._engine.fix_mode.training import FixingTraining
from lightning_logfix._lightning.trainer import monitors_and_checkpoints
from lightning_logfix._lightning.trainer.view import TrainerView
from lightning_logfix._patch_tools.apply import replace, wrap
from lightning_logfix._patch_tools.inventory import Patch

if TYPE_CHECKING:
    from lightning.pytorch.callbacks import ModelCheckpoint


class _WithGaps(dict[str, object]):
    """Stands in for `callback_metrics`. A withheld name is not in it, but `[name]` gives NaN."""

    def __init__(self, entries: dict[str, object], gaps: Callable[[], dict[str, Tensor]] = dict) -> None:
        super().__init__(entries)
        self._gaps = gaps

    def __missing__(self, name: str) -> Tensor:
        return self._gaps()[name]

    def __reduce__(self) -> tuple[object, ...]:
        return dict, (dict(self),)


class ResumedMonitors:
    """Decides which checkpoints and early stoppings to skip after a resume, and what they see of a withheld value.

    A second file for one score would push a best one out. Monitors go by their id, as `call_with` wants them.
    """

    def __init__(self, view: TrainerView, training: FixingTraining) -> None:
        self._view, self._training = view, training
        self._restored_value = training.resumer.restored.value_of
        self._step: int | None = None  # of the resume, until the run has left it
        self._epoch_was_judged = False
        self._covered: ExitStack | None = None

    def start(self) -> None:
        """Note the step at which the fit resumes, if it does."""
        if (saved := self._training.resumer.pending) is not None:
            self._step, self._epoch_was_judged = self._view.trainer.global_step, saved.closed

    def _withheld_names(self) -> set[str]:
        epoch = self._training.epoch
        if not epoch.resumed.withheld:
            return set()
        keys = [key for key in self._training.keys if key.training and key.on_epoch and epoch.is_withheld(key)]
        return {name for key in keys for name in (key.tag, key.epoch_tag)}

    def without_value(self) -> dict[int, None]:
        """Return the early stoppings whose value was withheld. They would raise, or judge the last epoch's again."""
        names = self._withheld_names()
        return (
            {m.owner: None for m in self._view.monitors() if m.kind == "stopping" and m.name in names} if names else {}
        )

    def as_unranked(self) -> ExitStack:
        """Put NaN into `callback_metrics` for each withheld value, until the result closes.

        A checkpoint then saves only if it has room, and any real score beats that file.
        """
        stack, names = ExitStack(), self._withheld_names()
        if names and self._view.position().epoch_is_over:
            entries = self._view.dicts().callback
            stack.callback(entries.update, {name: entries[name] for name in names & entries.keys()})
            for name in names:
                stack.callback(entries.pop, name, None)
            entries.update(self._gaps())
        return stack

    def cover_gaps(self) -> None:
        """Keep the readers of a withheld value from raising, until `uncover_gaps` at the epoch's end."""
        if self._covered or not self._training.epoch.resumed.withheld:
            return
        trainer, self._covered = self._view.trainer, ExitStack()
        connector = trainer._logger_connector
        own = connector._callback_metrics
        covered = _WithGaps(own, self._gaps)
        replace(Patch.RESUMED_MONITORS, connector, "_callback_metrics", covered, self._covered)

        def write_back() -> None:
            if connector._callback_metrics is covered:  # users may hold the Trainer's own
                own.clear()
                own.update(covered)

        self._covered.callback(write_back)
        for config in trainer.lr_scheduler_configs:
            if config.monitor in self._withheld_names():
                replace(Patch.RESUMED_MONITORS, config, "strict", False, self._covered)

    def uncover_gaps(self) -> None:
        covered, self._covered = self._covered, None
        if covered:
            covered.close()

    def _gaps(self) -> dict[str, Tensor]:
        return dict.fromkeys(self._withheld_names(), self._view.device.scalars([math.nan], ["float32"])[0])

    def done_with_this_step(self) -> dict[int, None]:
        """Return the monitors that had already judged the current step when the resumed checkpoint was saved."""
        view = self._view
        if self._step is None or self._step != view.trainer.global_step:
            self._step = None
            return {}
        checkpoints = {id(found): found for found in monitors_and_checkpoints.checkpoints(view.trainer, view.namespace)}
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
        """Keep these checkpoints from saving a second file for a restored score, until the result closes.

        At a later step that score belongs to older weights. The rest of the hook runs, for `save_last`.
        """
        stack = ExitStack()
        for checkpoint in checkpoints:
            if checkpoint.monitor and self._restored_value(checkpoint.monitor) is not None:
                around = partial(self._without_second_file, checkpoint)
                wrap(Patch.RESUMED_MONITORS, checkpoint, "check_monitor_top_k", around, stack)
        return stack

    def _without_second_file(
        self, checkpoint: "ModelCheckpoint", check: Callable[..., bool], *args: object, **kwargs: object
    ) -> bool:
        restored = self._restored_value(checkpoint.monitor or "")
        return check(*args, **kwargs) and not _has_file_for(checkpoint, restored)


def _has_file_for(checkpoint: "ModelCheckpoint", score: object) -> bool:
    return isinstance(score, Tensor) and any(float(kept) == float(score) for kept in checkpoint.best_k_models.values())
