"""What a callback keeps from one run to the next."""

import weakref
from dataclasses import dataclass, field
from typing import Any

from torchmetrics import Metric

from lightning_logfix._checkpoint import v1, v2
from lightning_logfix._checkpoint.codec import Encoder
from lightning_logfix._checkpoint.state import Logs, Progress, RankSums, SavedState
from lightning_logfix._model.axes import Axes
from lightning_logfix._model.changes import Changes
from lightning_logfix._model.findings import Finding
from lightning_logfix._model.history import History
from lightning_logfix._model.loop import Weights


@dataclass
class CallbackState:
    """One experiment: the runs of one Trainer."""

    axes: Axes = field(default_factory=Axes)
    history: History = field(default_factory=dict)
    findings: dict[tuple[str, str], Finding] = field(default_factory=dict)  # by rule and key
    progress: Progress | None = None  # where the last fit stopped, for a checkpoint saved after it
    has_fitted: bool = False
    loaded_by_hand: bool = False  # outside a run, for the next one
    trainer: weakref.ref[object] | None = None
    unreset: list[weakref.ref[Metric]] = field(default_factory=list)  # Metrics that an exception left half filled
    encoder: Encoder = field(default_factory=Encoder)
    changes: Changes = field(default_factory=dict)
    spawned_fit: Weights | None = None  # where it ended; the parent's Trainer has not counted along
    logs: Logs = field(default_factory=Logs)  # of the checkpoint that was resumed, or of the last fit's end

    def for_run(self, trainer: object, fitting: bool) -> "CallbackState":
        """Another Trainer is another experiment. Only a test of the model keeps the fit's history."""
        if self.loaded_by_hand:
            self.trainer = weakref.ref(trainer)
        if self.trainer is not None and self.trainer() is trainer:
            return self
        state = CallbackState(trainer=weakref.ref(trainer), unreset=self.unreset)
        if not fitting:
            state.history, state.spawned_fit = self.history, self.spawned_fit
        return state

    def saved(self, progress: Progress | None) -> SavedState:
        return SavedState(self.axes, self.history, progress, self.logs)

    def load(self, saved: SavedState) -> None:
        """In place, because a run's parts hold the axes and the history."""
        self.axes.load(saved.axes)
        self.history.clear()
        self.history.update(saved.history)
        self.logs = saved.logs

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "trainer": None, "unreset": [], "encoder": Encoder()}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(vars(CallbackState()), **attributes)
        if isinstance(progress := attributes["progress"], dict):  # pickled by 0.1.0
            self.progress = v2.decode(v1.migrate({"axes": {}, "history": {}, "progress": progress})).progress
        elif progress is not None:  # fields that are newer than the pickle get their defaults
            self.progress = Progress(**{**vars(progress), "sums": [RankSums(**vars(part)) for part in progress.sums]})
