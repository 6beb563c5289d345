"""The state that a `LogFix` callback keeps from one run to the next."""

import copy
import weakref
from dataclasses import dataclass, field
from typing import Any

from torchmetrics import Metric

from lightning_logfix._checkpoint import codec, v1, v2
from lightning_logfix._checkpoint.state import Logs, Progress, RankSums, SavedState
from lightning_logfix._types.changes import Changes
from lightning_logfix._types.epoch_history import History
from lightning_logfix._types.findings import Finding
from lightning_logfix._types.trainer_records import Weights
from lightning_logfix._types.x_per_key import Axes

_PLAIN = ("history", "findings", "changes", "has_fitted", "loaded_by_hand")


@dataclass
class CallbackState:
    """The history, findings and progress of one experiment, that is, of the runs of one Trainer."""

    axes: Axes = field(default_factory=Axes)
    history: History = field(default_factory=dict)
    findings: dict[tuple[str, str], Finding] = field(default_factory=dict)  # by rule and key
    progress: Progress | None = None  # where the last fit stopped, for a checkpoint saved after it
    has_fitted: bool = False
    loaded_by_hand: bool = False  # outside a run, for the next one
    trainer: weakref.ref[object] | None = None
    unreset: list[weakref.ref[Metric]] = field(default_factory=list)  # Metrics that an exception left half filled
    encoder: codec.Encoder = field(default_factory=codec.Encoder)
    changes: Changes = field(default_factory=dict)
    spawned_fit: Weights | None = None  # where it ended; the parent's Trainer has not counted along
    logs: Logs = field(default_factory=Logs)  # of the checkpoint that was resumed, or of the last fit's end
    logging_callbacks: dict[str, set[int]] = field(default_factory=dict)  # their ids, for each stage that has logged

    def for_run(self, trainer: object, fitting: bool) -> "CallbackState":
        """Return the state for a new run: this one for the same Trainer, else a fresh one.

        A fresh one keeps the history, unless the run is a fit.
        """
        if self.loaded_by_hand:
            self.trainer = weakref.ref(trainer)
        if self.trainer is not None and self.trainer() is trainer:
            return self
        state = CallbackState(trainer=weakref.ref(trainer), unreset=self.unreset)
        if not fitting:
            state.history, state.spawned_fit = self.history, self.spawned_fit
        return state

    def saved(self, progress: Progress | None) -> SavedState:
        """Return the part of the state that goes into a checkpoint."""
        return SavedState(self.axes, self.history, progress, self.logs)

    def load(self, saved: SavedState) -> None:
        """Take over a checkpoint's state. Done in place, because a run's parts hold the axes and the history."""
        self.axes.load(saved.axes)
        self.history.clear()
        self.history.update(saved.history)
        self.logs = saved.logs

    def to_plain(self) -> dict[str, object]:
        """Return what a pickle keeps: plain data and public classes, with the checkpoint's format for the rest."""
        return {
            "checkpoint": codec.Encoder().encode(SavedState(self.axes, {}, self.progress, self.logs)),
            "spawned_fit": self.spawned_fit and tuple(self.spawned_fit),
            **{name: getattr(self, name) for name in _PLAIN},
        }

    @classmethod
    def of(cls, plain: dict[str, Any]) -> "CallbackState":
        """Rebuild the state from what `to_plain` has returned."""
        saved, fit = codec.decode(plain["checkpoint"]), plain["spawned_fit"]
        kept = {name: copy.deepcopy(plain[name]) for name in _PLAIN}
        return cls(saved.axes, progress=saved.progress, logs=saved.logs, spawned_fit=fit and Weights(*fit), **kept)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        """Read a pickle of 0.1.0 or 0.2.0, which names this class."""
        vars(self).update(vars(CallbackState()), **attributes)
        if isinstance(progress := attributes["progress"], dict):  # pickled by 0.1.0
            self.progress = v2.decode(v1.migrate({"axes": {}, "history": {}, "progress": progress})).progress
        elif progress is not None:  # fields that are newer than the pickle get their defaults
            self.progress = Progress(**{**vars(progress), "sums": [RankSums(**vars(part)) for part in progress.sums]})
