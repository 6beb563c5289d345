"""Keeps the list of what fix mode has changed. Some changes are reported to it; it works the rest out from events."""

from collections.abc import Sequence

import torch

from lightning_logfix._audit.observe.base import Context, Watcher
from lightning_logfix._reduce.batches_to_steps import Step, to_step_values
from lightning_logfix._reduce.reductions import REDUCTIONS
from lightning_logfix._types import events
from lightning_logfix._types.changes import SHARED_BATCHES, ChangeLog, Kind
from lightning_logfix._types.keys import AXIS, SUMS, Key
from lightning_logfix._types.packed_log_calls import BatchValues
from lightning_logfix._types.values import Number, StepValue, Total
from lightning_logfix._utils.compare_numbers import differs

_VERBS = {"mean": "averaged", "sum": "summed"}
_STOCK_REDUCTIONS = ("mean", "sum", "min", "max")
_ROUNDING = 1e-6


class ChangeWatcher(Watcher):
    """Notes each key that fix mode logs differently from stock Lightning, and why.

    It works at writes and at an epoch's end, on values that have been read anyway.
    """

    name = "list of changes"

    def __init__(self, context: Context, changes: ChangeLog) -> None:
        super().__init__(context)
        self._changes = changes
        self._step: Sequence[BatchValues] = ()  # the last one with several micro-batches
        self._longest = 0  # the most micro-batches of a step
        self._averaged: set[Key] = set()  # known to differ, in steps of that length
        self._writes = 0
        self._written_at: dict[str, int] = {}  # each key's last write in this epoch
        self._evaluated_at: dict[tuple[str, int], int] = {}  # each key's last batch in this evaluation, by dataloader
        self._most_repeats: dict[str, int] = {}

    def on_change(self, event: events.Changed) -> None:
        self._changes.note(*event)

    def on_step(self, event: events.StepEnded) -> None:
        self._step = event.values
        if len(event.values) > self._longest:
            self._longest, self._averaged = len(event.values), set()

    def on_write(self, event: events.StepsWritten) -> None:
        if not (self.trainer.has_logger() and (event.values or event.on_schedule)):
            return
        self._writes += event.on_schedule
        if event.on_schedule:
            self._note_repeats(event.values)
        for point in event.values:
            if point.step != event.step or not event.on_schedule:
                self._note_other_write(self.keys[point.key], event.on_schedule)
            if abs(point.value) > 2**24:
                self._note_precision(self.keys[point.key], point.value, self.keys[point.key].step_dtype)
        verdicts = self._step[-1].verdicts if self._step else None
        if verdicts is not None and verdicts.is_on_host() and all(values.unread() is None for values in self._step):
            self._note_accumulation()

    def on_evaluation_write(self, event: events.EvaluationStepsWritten) -> None:
        for point in sorted(event.values, key=lambda point: point.step):
            place = point.key, point.loader
            if (gap := point.step - self._evaluated_at.get(place, point.step)) > 1:
                self._note_repeat(point.key, gap)
            self._evaluated_at[place] = point.step
        if event.batches is not None:
            for (key_id, loader), step in self._evaluated_at.items():
                self._note_repeat(key_id, event.batches.get(loader, 0) - step)
            self._evaluated_at = {}

    def _note_repeats(self, points: Sequence[StepValue]) -> None:
        """Note the keys that stock would have written again: it writes each key's last value at every write."""
        self._written_at |= dict.fromkeys((point.key for point in points), self._writes)
        if len(points) < len(self._written_at):
            for key_id, at in self._written_at.items():
                self._note_repeat(key_id, self._writes - at + 1)

    def _note_repeat(self, key_id: str, count: int) -> None:
        if count > self._most_repeats.get(key_id, 1):
            self._most_repeats[key_id] = count
            self._note_written(self.keys[key_id], "repeats", f"written once, and not {count} times")

    def _note_other_write(self, key: Key, on_schedule: bool) -> None:
        if self.options.step_values == "all":
            self._note_written(key, "steps", "written at every step (step_values='all')")
        elif not self._changes.has(key, "steps"):
            where = "written at its own step, not at the next write" if on_schedule else "its last step is written too"
            self._note_written(key, "steps", where)

    def _note_written(self, key: Key, kind: Kind, reason: str) -> None:
        if key.logger and key.name != AXIS:
            self._changes.note(key.tag, kind, reason)

    def _note_accumulation(self) -> None:
        step, self._step = Step(0, 0, batches=list(self._step)), ()
        batches = step.batches
        several = {key: calls for key, calls in step.samples().items() if len(calls) > 1 and key not in self._averaged}
        undecided = {key: (step, calls) for key, calls in several.items() if key.reduction != "cumsum"}
        for point in to_step_values([undecided], self.options.nonfinite == "skip"):
            calls = undecided[key := self.keys[point.key]][1]
            values = [batch.value(call) for batch, call in calls]
            is_constant = key.reduction == "mean" and len(set(values)) == 1
            if not is_constant and differs(point.value, values[-1], tolerance=_ROUNDING):
                verb = _VERBS.get(key.reduction, f"reduced with {key.reduction!r}")
                count = self._longest if len(calls) == len(batches) else len(calls)  # an epoch's last step may be short
                self._changes.note(key.tag, "accumulation", f"{verb} over {count} micro-batches")
                self._averaged.add(key)

    def _note_precision(self, key: Key, value: Number, dtype: str) -> None:
        is_count = 2**24 < abs(value) < 2**63 and value == int(value)
        if is_count and dtype == "float32" and not self._changes.has(key, "precision") and _in_float32(value) != value:
            self._changes.note(key.tag, "precision", "kept exact, where float32 would round it")

    def on_nonfinite(self, event: events.NonFiniteFound) -> None:
        if self.options.nonfinite == "skip":
            self._changes.note(event.key.tag, "nonfinite", "NaN and inf are left out (nonfinite='skip')")

    def on_epoch_end(self, event: events.EpochEnded) -> None:
        if event.at.sanity:
            return
        if event.at.training:
            self._written_at = {}
            # No logger has had these steps, or the training thread has not. The bar and the monitors have.
            if not self._writes or self.options.writes == "background":
                self._note_accumulation()
        for key, number in event.published.items():
            self._note_precision(key, number, key.epoch_dtype)
            if key.root != key.id and key.logger:
                self._changes.note(
                    self.keys[key.root].tag, "refused", "split into one key for each entry, which stock refuses"
                )
        for key in self.keys.local.values():
            by_epoch = self.options.epoch_axis == "epoch" or not key.on_epoch
            if event.at.fitting and self.options.x_axis != "step" and ((key.training and key.on_step) or not by_epoch):
                self._note_written(key, "axis", f"plotted by {self.options.x_axis!r}")
            if key.loader_name is not None and key.root == key.id:
                self._changes.note(key.tag, "name", "named after its dataloader (loader_names=True)")
            if key.owner and key.root == key.id and not self._changes.has(key, "refused"):
                reason = f"logged by the nested module `{key.owner}`, which stock refuses or drops"
                self._changes.note(key.tag, "refused", reason)
            if key.reduction not in _STOCK_REDUCTIONS and not self._changes.has(key, "override"):
                self._changes.note(key.tag, "refused", f"reduced with {key.reduction!r}, which stock refuses")
            if (
                key.training
                and key.on_step
                and self.options.step_values == "mean"
                and self.trainer.log_every_n_steps() > 1
            ):
                self._note_written(key, "steps", "averaged over the steps between writes (step_values='mean')")

    def on_ranks(self, event: events.RankTotals) -> None:
        for key, number in event.published.items():
            if key.pools and key.reduction in SUMS and key.group is None and event.mesh.shares_batches:
                if differs(number, sum(totals[key.id].total for totals in event.by_rank if key.id in totals)):
                    self._changes.note(key.tag, "ranks", SHARED_BATCHES)
            elif key.pools and not self._changes.has(key, "ranks"):
                ranks = [event.by_rank[rank] for rank in self.keys.members(key, len(event.by_rank))]
                totals = [totals[key.id] for totals in ranks if key.id in totals]
                # Stock waits for a rank that lacks a synced key. Of any other, the loggers get rank 0's value.
                is_missing = len(totals) < len(ranks) if key.sync_dist else key.id not in ranks[0]
                if is_missing or any(differs(own, number, tolerance=_ROUNDING) for own in _stock_values(key, totals)):
                    weighted = ", each by its samples" * key.sync_dist
                    self._changes.note(key.tag, "ranks", f"merged over {len(ranks)} ranks{weighted}")


def _stock_values(key: Key, totals: list[Total]) -> list[Number]:
    """Return the value that stock would log from the ranks' totals, or no value if it is not worked out here.

    That is the first rank's own. With `sync_dist` stock divides the mean total by the mean weight, rounded down.
    """
    if not key.sync_dist:
        return list(map(REDUCTIONS[key.reduction].result, totals[:1]))
    weight = sum(total.weight for total in totals)
    if key.reduction != "mean" or weight != int(weight) or weight < len(totals):
        return []
    return [sum(total.total for total in totals) / len(totals) / (weight // len(totals))]


def _in_float32(value: Number) -> float:
    return torch.tensor(float(value), dtype=torch.float32, device="cpu").item()
