"""Keeps the sanity check out of a `MetricTracker`."""

from collections.abc import Iterable

from torch.nn import Module
from torchmetrics import MetricTracker


class TrackerSteps:
    """Remembers the steps of each `MetricTracker` among these modules, so that the sanity check's can be removed."""

    def __init__(self, modules: Iterable[Module]) -> None:
        self._before = [(m, dict(m._modules), m._increment_called) for m in modules if isinstance(m, MetricTracker)]

    def take_back(self) -> None:
        """Remove the steps that the trackers have gained since this object was made."""
        while self._before:
            tracker, steps, was_started = self._before.pop()
            vars(tracker).update(_modules=steps, _increment_called=was_started)
