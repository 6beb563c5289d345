"""The Metric objects that one stage has logged."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torchmetrics import Metric

from lightning_logfix._torchmetrics import state as metric_state
from lightning_logfix._torchmetrics.over_epoch_metric import OverEpochMetric
from lightning_logfix._torchmetrics.state import Mark
from lightning_logfix._types.events import LoggedMetric
from lightning_logfix._types.keys import OVER_EPOCH, Key
from lightning_logfix._types.metric_state import MetricState


class SyncStatus(NamedTuple):
    """What the other ranks must know of a Metric before it syncs."""

    updates: int
    cached: bool
    filled: bool = True


@dataclass(eq=False)
class Entry:
    """One Metric under one key."""

    key: Key
    metric: Metric
    in_epoch: bool = False  # logged since the last reset
    stale: bool = False  # and since its result was last computed
    held: MetricState | None = None  # to compute, in place of what the Metric has
    at_call: tuple[MetricState, Mark] | None = None  # the same, but only if the Metric is reset before then
    has_step_value: bool | None = None  # at the last call in this epoch
    filled: bool | None = None  # in an evaluation, whether this key's batches have updated the Metric

    def keep_state(self) -> None:
        """Copy the Metric's state, in case it is reset before its result is computed."""
        self.at_call = metric_state.snapshot(self.metric), Mark(self.metric)

    def was_reset_early(self) -> bool:
        """Tell whether the Metric was reset after `keep_state`, and if so hold the kept state for `compute`.

        More updates than at that call are a later addition, which stock Lightning would include too.
        """
        if self.at_call is None or not self.stale:
            return False
        state, mark = self.at_call
        if self.held is None and 0 < mark.updates >= metric_state.updates(self.metric) and not mark.is_current():
            self.held = state
        return self.held is state

    @property
    def status(self) -> SyncStatus:
        self.was_reset_early()
        if self.held is not None:
            return SyncStatus(max(part["count"] for part in self.held.values()), False, self.filled is not False)
        cached = metric_state.cached_result(self.metric) is not None
        return SyncStatus(metric_state.updates(self.metric), cached, self.filled is not False)


class LoggedMetrics:
    """One stage's logged Metrics, by key id.

    As in stock Lightning, a Metric that was logged once stays, and is reset at each epoch's end.
    """

    def __init__(self) -> None:
        self.entries: dict[str, Entry] = {}

    def log(self, key: Key, metric: Metric, counts: bool = True) -> Entry:
        entry = self.entries.get(key.id)
        if entry is None or entry.metric is not metric:
            entry = self.entries[key.id] = Entry(key, metric)
        if counts and key.on_epoch:
            entry.in_epoch, entry.stale, entry.held, entry.at_call = True, True, None, None
        return entry

    def score(self, key: Key, device: torch.device) -> OverEpochMetric:
        """Return the Metric of a key that is logged with `over_epoch`, or a new one if it has none."""
        known = self.entries[key.id].metric if key.id in self.entries else None
        score = known if isinstance(known, OverEpochMetric) else OverEpochMetric(key, device)
        score.key = key  # in place of one from a checkpoint or another rank
        return score

    def scores(self) -> dict[str, OverEpochMetric]:
        """Return the `over_epoch` Metrics that this epoch has logged, by key id."""
        return {i: e.metric for i, e in self.entries.items() if e.in_epoch and isinstance(e.metric, OverEpochMetric)}

    def objects(self) -> list[Metric]:
        return list({id(entry.metric): entry.metric for entry in self.entries.values()}.values())

    def in_epoch(self) -> list[LoggedMetric]:
        return [LoggedMetric(e.key, e.metric, e.held is not None) for e in self.entries.values() if e.in_epoch]

    def hold(self, which: Callable[[Entry], bool]) -> None:
        """Keep the present state for a later `compute`: the user may reset or refill the Metric before then."""
        for entry in self.entries.values():
            if entry.stale and which(entry) and not entry.was_reset_early() and entry.held is None:
                entry.held = metric_state.snapshot(entry.metric)

    def note_filled(self, loader: int | None, filled: set[int]) -> None:
        """Note which entries a finished dataloader has fed. `filled` has the ids of the Metrics that it updated."""
        for entry in self.entries.values():
            if entry.key.per_batch and entry.key.loader in (None, loader) and not entry.filled:
                holders = map(id, metric_state.holders([entry.metric]))
                entry.filled = entry.was_reset_early() or not filled.isdisjoint(holders)

    def due(self, batches_only: bool) -> dict[str, SyncStatus]:
        """Return the status of each Metric whose result is to be computed, by key id.

        `batches_only` means that one dataloader has ended, and more may follow.
        """

        def is_whole(key: Key) -> bool:
            return key.per_batch and (key.metric != OVER_EPOCH or key.loader is not None)

        return {i: e.status for i, e in self.entries.items() if e.stale and (not batches_only or is_whole(e.key))}

    def end_epoch(self) -> None:
        self.entries = {key_id: Entry(entry.key, entry.metric) for key_id, entry in self.entries.items()}
