"""Audit mode: compares stock Lightning's numbers with those that fix mode would give. The rules name the cause.

A value that covers several ranks is only noted, and the ranks compare their notes when the run has ended.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torch import Tensor

from lightning_logfix._audit.observe.base import Watcher
from lightning_logfix._audit.rules import EXPLAINERS
from lightning_logfix._reduce.reductions import NEAREST_IN_STOCK, REDUCTIONS, Extreme
from lightning_logfix._reduce.totals import Totals
from lightning_logfix._sync.merge import SentSteps, columns_of, merged_number, merged_steps, once_per_replica
from lightning_logfix._types import events
from lightning_logfix._types.errors_and_warnings import warn
from lightning_logfix._types.findings import Finding
from lightning_logfix._types.keys import AXIS, Key, Location
from lightning_logfix._types.packed_log_calls import BatchValues
from lightning_logfix._types.trainer_records import LoopPosition
from lightning_logfix._types.values import NonFiniteCount, Number, StepValue, Total
from lightning_logfix._utils.compare_numbers import differs

FLOAT32_EXACT = 2**24
FLOAT32_ERROR = 2**-24  # of one operation, relative to its result
_MAX_NOTES = 64  # of each stage's epochs, and of writes; after that, only of the monitored keys
_PATIENCE = 16  # accumulated steps, in which the reducer may yet find that a key is a counter
Answers = Iterator[Finding | events.Event]


class EpochNote(NamedTuple):
    """One rank's totals of one epoch: of all keys, or only of the monitored ones."""

    totals: dict[str, Total]
    all_keys: bool


@dataclass
class Notes:
    """The values that one rank sends to the others at the run's end, to compare with stock's."""

    epochs: dict[tuple[str, int, int], EpochNote] = field(default_factory=dict)  # by stage, epoch and count in it
    writes: dict[int, list[StepValue]] = field(default_factory=dict)  # by step
    nonfinite: dict[str, NonFiniteCount] = field(default_factory=dict)


class _Stock(NamedTuple):
    """Stock's side of a note, which stays on its rank."""

    at: LoopPosition
    numbers: Mapping[Key, Number]
    scales: Mapping[Key, Total]  # the largest magnitude, and the number of values


class _Peak(Extreme):
    """A reduction to the largest finite magnitude. Rounding noise scales with it, even where the values cancel."""

    def add(self, values: Sequence[Number], sizes: Sequence[Number], stamps: Sequence[int], skip: bool) -> Total:
        return super().add([abs(value) for value in values], sizes, stamps, True)

    def terms(self, values: Tensor, sizes: Tensor, stamps: Tensor, skip: bool) -> tuple[Tensor, Tensor]:
        return super().terms(values.abs(), sizes, stamps, True)


class StockComparison(Watcher):
    """Yields a `Difference` wherever stock's number is not the right one."""

    name = "comparison with stock"
    watches_batches = revises = True

    def start(self) -> None:
        peak = _Peak(largest=True)
        self.notes = Notes()
        self._stock: dict[object, _Stock] = {}
        self._counts: Counter[object] = Counter()
        self._peaks = Totals(self.trainer.device, lambda signature: peak if signature.key.on_epoch else None)
        self._scales: dict[Key, Total] = {}
        self._whole: set[str] = set()
        self._told: set[Location | None] = set()
        self._series: dict[Key, list[tuple[int, Number, Number]]] = {}
        self._step: Sequence[BatchValues] = ()  # the last one with several micro-batches
        self._counters: dict[Key, bool] = {}  # whether the reducer takes each key for one by now
        self._waiting: dict[Key, tuple[int, list[events.Difference]]] = {}  # a difference, and its step
        self._messages: dict[tuple[str, str], str] = {}

    def on_value(self, event: events.ValueLogged) -> None:
        _, key, value = event
        if key.reduction in NEAREST_IN_STOCK and key.location not in self._told and self.trainer.rank == 0:
            self._told.add(key.location)
            problem = f"Stock has no reduce_fx={key.reduction!r}, so in audit mode {key.name!r} is not logged as that."
            warn(f"{problem} The audit judges it as fix mode would log it.", never_raise=True, at=key.location)
        if not value.is_floating_point() if isinstance(value, Tensor) else value % 1 == 0:  # type: ignore[operator]
            self._whole.add(key.id)

    def on_step(self, event: events.StepEnded) -> None:
        self._step = event.values

    def on_batch(self, event: events.BatchEnded) -> None:
        self._peaks.add(event.values)

    def on_nonfinite(self, event: events.NonFiniteFound) -> None:
        self.notes.nonfinite[event.key.id] = event.found

    def on_write(self, event: events.StepsWritten) -> Answers:
        right = {self.keys[point.key]: point.value for point in event.values}
        claims = Counter(tag for key in self.keys for tag in key.tags)
        found = self.trainer.read_callback_metrics(key.step_tag for key in right if claims[key.step_tag] == 1)
        stock = {key: found[key.step_tag] for key in right if key.step_tag in found}
        if (verdicts := self._step[-1].verdicts if self._step else None) is not None and verdicts.is_on_host():
            self._counters |= {key: verdicts.keeps_last(key) for key in right if key in verdicts}
        for key, number in stock.items():
            if key.shares_steps or key in self._waiting:
                continue
            if differences := list(self._compare(event.at, key, number, right[key], True, Total())):
                self._waiting[key] = event.step, differences
        yield from self._release(event)
        synced = [point for point in event.values if self.keys[point.key].shares_steps]
        if synced and len(self.notes.writes) < _MAX_NOTES:
            step = max(point.step for point in synced)
            self.notes.writes[step], self._stock[step] = synced, _Stock(event.at, stock, {})

    def _release(self, event: events.StepsWritten) -> Answers:
        patience = _PATIENCE if event.on_schedule and event.at.accumulate_grad_batches > 1 else 0
        for key in [key for key, (step, _) in self._waiting.items() if step + patience <= event.step]:
            yield from self._unless_counter(self._waiting.pop(key)[1])

    def _unless_counter(self, differences: Iterable[events.Difference]) -> Answers:
        """Drop the differences of counters: stock rightly keeps their last value, even before we recognize them."""
        return (found for found in differences if found.rounded or not self._counters.get(found.key))

    def on_epoch_end(self, event: events.EpochEnded) -> Answers:
        at = event.at
        self._scales.update(self._peaks.take_all())
        if at.sanity:
            return
        stock = _Stock(at, event.published, self._scales)
        alone = self.trainer.world_size == 1
        own = {k: REDUCTIONS[k.reduction].result(total) for k, total in event.totals.items() if alone or not k.pools}
        yield from self._compare_epoch(stock, own)
        if not alone:
            self._counts.update([at.stage, (at.stage, at.epoch)])
            all_keys, names = self._counts[at.stage] <= _MAX_NOTES, {m.name for m in self.trainer.monitors()}
            keys = [key for key in event.totals if all_keys or key.tags & names]
            place = at.stage, at.epoch, self._counts[at.stage, at.epoch]
            self.notes.epochs[place] = EpochNote({key.id: event.totals[key] for key in keys}, all_keys)
            numbers = {key: event.published[key] for key in keys if key in event.published}
            self._stock[place] = _Stock(at, numbers, {key: self._scales.get(key, Total()) for key in keys})

    def compare_ranks(self, by_rank: list[Notes]) -> Answers:
        """Merge all ranks' notes, and compare the values that cover several ranks with stock's."""
        keys = self.keys
        counts: dict[str, NonFiniteCount] = {}
        for key_id, count in [
            e for own in once_per_replica([n.nonfinite for n in by_rank], keys.mesh) for e in own.items()
        ]:
            counts[key_id] = count.plus(counts.get(key_id))
        yield from (events.NonFiniteFound(keys[key_id], count) for key_id, count in counts.items())
        for step in self.notes.writes:
            if all(step in notes.writes for notes in by_rank):
                stock = self._stock[step]
                columns = columns_of([SentSteps.of(notes.writes[step]) for notes in by_rank])
                for point in merged_steps(keys, columns, len(by_rank), "latest", skip=False):
                    if (key := keys[point.key]) in stock.numbers and key.id not in keys.conflicts:
                        found = self._compare(stock.at, key, stock.numbers[key], point.value, True, Total(1e-2, 1))
                        yield from self._unless_counter(found)
        for place in self.notes.epochs:
            parts = [notes.epochs.get(place, EpochNote({}, True)) for notes in by_rank]
            if len({part.all_keys for part in parts if part.totals}) < 2:
                stock, totals = self._stock[place], [part.totals for part in parts]
                yield events.RankTotals(stock.at, totals, stock.numbers, keys.mesh)
                pooled = (key for key in stock.numbers if key.pools and key.id not in keys.conflicts)
                right = {key: number for key in pooled if (number := merged_number(key, keys, totals)) is not None}
                yield from self._compare_epoch(stock, right)

    def _compare_epoch(self, stock: _Stock, right: Mapping[Key, Number]) -> Answers:
        claims = Counter(key.epoch_tag for key in stock.numbers if key.metric is None)
        modes = {monitor.name: monitor.mode for monitor in reversed(self.trainer.monitors())}
        for key, number in stock.numbers.items():
            if key in right and claims[key.epoch_tag] == 1:
                yield from self._compare(stock.at, key, number, right[key], False, stock.scales.get(key, Total()))
                if names := key.tags & modes.keys():
                    self._series.setdefault(key, []).append((stock.at.epoch, number, right[key]))
                    yield from self._compare_best(key, modes[min(names)])

    def _compare(
        self, at: LoopPosition, key: Key, stock: Number, right: Number, per_step: bool, peak: Total
    ) -> Iterator[events.Difference]:
        if key.needs_fix_mode or (self.options.nonfinite == "skip" and not math.isfinite(stock)):
            return  # the user has asked for another number than stock's
        if differs(stock, right, peak.total) or self._rounding_matters(key, stock, right):
            rounded = abs(stock - right) <= self._rounding_bound(key, right, peak)
            yield events.Difference(at, key, stock, right, per_step, rounded)
        elif (
            key.id in self._whole and key.reduction == "sum" and abs(stock - right) >= 1 and abs(right) < FLOAT32_EXACT
        ):
            yield events.Difference(at, key, stock, right, per_step, rounded=False)

    def _rounding_bound(self, key: Key, right: Number, peak: Total) -> float:
        """Return how far stock's arithmetic can be off: each addition rounds a sum of at most all values so far."""
        if not math.isfinite(right):
            return -1
        ranks = self.trainer.world_size if key.pools or key.shares_steps else 1
        count = max(peak.weight, 1) * ranks if REDUCTIONS[key.reduction].additive else 1
        largest = max(abs(right), peak.total * (count if key.reduction == "sum" else 1))
        if key.reduction == "sum" and key.id in self._whole and right % 1 == 0 and largest <= FLOAT32_EXACT:
            return 0
        # Stock converts a Python number, or a tensor of another type, to the default one before it adds.
        return largest * (3 * FLOAT32_ERROR + count * (FLOAT32_ERROR if key.epoch_dtype == "float32" else 2**-53))

    def _rounding_matters(self, key: Key, stock: Number, right: Number) -> bool:
        if not float(right).is_integer() or stock == right:
            return False
        if key.name == AXIS:
            return int(stock) != right
        stuck = key.reduction == "sum" and float(stock).is_integer() and int(stock).bit_count() == 1
        return abs(right) > FLOAT32_EXACT and (key.id in self._whole or stuck)

    def _compare_best(self, key: Key, mode: str) -> Answers:
        """Add to a finding's message that a monitor would pick another epoch."""
        if series := [entry for entry in self._series[key] if entry[1] == entry[1] and entry[2] == entry[2]]:
            best = min if mode == "min" else max
            by_stock, by_right = best(series, key=lambda entry: entry[1]), best(series, key=lambda entry: entry[2])
            moved = by_stock[0] != by_right[0] and differs(by_stock[2], by_right[2])
            note = f" The best epoch would differ: stock picks {by_stock[0]}, the right values {by_right[0]}." * moved
            for rule in EXPLAINERS:
                if finding := self.findings.get(rule, key.tag):
                    yield replace(finding, message=self._messages.setdefault((rule, key.tag), finding.message) + note)
