"""What a callback keeps from one run to the next."""

import copy
import weakref
from dataclasses import dataclass, field
from typing import Any

from lightning_logfix._model.axes import Axes
from lightning_logfix._model.findings import Finding
from lightning_logfix._model.history import History


@dataclass
class Memory:
    axes: Axes = field(default_factory=Axes)
    history: History = field(default_factory=dict)
    findings: dict[tuple[str, str], Finding] = field(default_factory=dict)
    progress: dict[str, Any] | None = None  # where the last fit stopped, for a checkpoint saved after it
    loaded_by_hand: bool = False  # outside a run, for the next one
    trainer: weakref.ref[Any] | None = None
    unreset: list[weakref.ref[Any]] = field(default_factory=list)  # Metrics that an exception left half filled

    def for_run(self, trainer: Any, fitting: bool) -> "Memory":
        """Another Trainer is another experiment. Only a test of the model keeps the fit's history."""
        if self.loaded_by_hand:
            self.trainer = weakref.ref(trainer)
        if self.trainer is not None and self.trainer() is trainer:
            return self
        history = {} if fitting else self.history
        return Memory(history=history, trainer=weakref.ref(trainer), unreset=self.unreset)

    def copy(self) -> "Memory":
        return copy.deepcopy(self)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "trainer": None, "unreset": []}
