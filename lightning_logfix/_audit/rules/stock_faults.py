"""Rules about faults of stock Lightning in one process."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from lightning_logfix._audit.observe.base import Findings
from lightning_logfix._audit.rule import Rule, StockFault
from lightning_logfix._reduce.device_transfers import fetch
from lightning_logfix._reduce.reductions import REDUCTIONS, Extreme
from lightning_logfix._reduce.totals import Totals
from lightning_logfix._types import events
from lightning_logfix._types.edits import FIX_MODE, Fix, add_logfix
from lightning_logfix._types.keys import Key
from lightning_logfix._types.packed_log_calls import BatchValues, Call
from lightning_logfix._types.values import Number, Total
from lightning_logfix._utils.compare_numbers import differs


class PartialEpoch(Rule):
    """After a resume, an epoch's value covers only a part of its batches.

    Stock's checkpoints hold no sums. LogFix's do, so in fix mode this is reported only for a mid-epoch
    checkpoint that was saved without LogFix or saved in audit mode.
    """

    name = "partial-epoch"
    bad = 'trainer.fit(model, ckpt_path="saved_in_mid_epoch.ckpt")'
    good = "Trainer(callbacks=[LogFix()])  # in the run that saves the checkpoint, too"

    def on_epoch_end(self, event: events.EpochEnded) -> Findings:
        for key, number in event.published.items():
            if event.missing_batches and key.per_batch:
                message = f"{key.tag!r} lacks the batches from before the resume in epoch {event.at.epoch}."
                yield self.finding(
                    key, message, Fix((add_logfix("in the run that saves the checkpoint, too"),)), number
                )


class _SmallestSize(Extreme):
    """The minimum of the batch sizes, in place of the values."""

    def add(self, values: Sequence[Number], sizes: Sequence[Number], stamps: Sequence[int], skip: bool) -> Total:
        return Total(min(sizes), 1)

    def terms(self, values: Tensor, sizes: Tensor, stamps: Tensor, skip: bool) -> tuple[Tensor, Tensor]:
        return sizes.expand_as(values), torch.ones_like(values)


class EmptyBatchValue(StockFault):
    """The value of an empty batch spoils an epoch's value.

    A batch with `batch_size=0` has no value. But stock multiplies its NaN by zero, which is NaN, and
    counts whatever it logs in a sum, a minimum or a maximum.
    """

    name = "empty-batch-value"
    order = 10
    bad = 'self.log("error", errors[mask].mean(), batch_size=int(mask.sum()))'
    watches_batches = True

    def start(self) -> None:
        smallest = _SmallestSize(largest=False)
        self._sizes = Totals(self.trainer.device, lambda s: None if s.sizing == "implicit" else smallest)
        self._had_empty_batch: set[Key] = set()
        self._had_empty_data = False  # the size that Lightning inferred was 0

    def on_batch(self, event: events.BatchEnded) -> None:
        self._sizes.add([values for values in event.values if values.layout.sizings != {"implicit"}])
        self._had_empty_data |= event.inferred_size == 0

    def on_difference(self, event: events.Difference) -> Findings:
        _, key, stock, right, *_ = event
        counted = not (event.per_step or REDUCTIONS[key.reduction].weighted)
        spoiled = math.isfinite(right) and abs(right) <= 1e30 and not math.isfinite(stock)
        if counted or spoiled:
            self._had_empty_batch |= {key for key, smallest in self._sizes.take_all().items() if smallest.total == 0}
        # Another rank's sizes are not known here. But the right value leaves a NaN out only if its batch is empty.
        elsewhere = self._had_empty_data or (self.trainer.world_size > 1 and key.sync_dist)
        if (spoiled and elsewhere) or ((counted or spoiled) and key in self._had_empty_batch):
            yield self.finding(key, f"{key.tag!r} is spoiled by a batch with batch_size=0.", FIX_MODE, stock, right)


class LostPrecision(StockFault):
    """A count or a step is rounded.

    Stock turns every number into float32, which holds whole numbers only up to 16,777,216. A sum of
    tokens stops growing there, and a `step` key can land one step short. This is reported only if
    rounding can account for the whole difference.
    """

    name = "lost-precision"
    order = 60
    bad = 'self.log("tokens", num_tokens, reduce_fx="sum")'

    def on_difference(self, event: events.Difference) -> Findings:
        _, key, stock, right, *_ = event
        if event.rounded:
            message = f"{key.tag!r} is rounded, because stock keeps it in float32."
            yield self.finding(key, message, FIX_MODE, stock, right)


class DroppedValues(StockFault):
    """Some logged values are missing from an epoch's value.

    When two hooks log in turn inside the first batch, as they do under manual optimization, stock
    takes the change of hook for a new epoch and throws away what the first had logged.
    """

    name = "dropped-values"
    order = 70
    bad = 'self.log("n", 1.0, reduce_fx="sum", on_epoch=True)  # before and after a manual_backward that logs'

    def start(self) -> None:
        self._first: dict[bool, Sequence[BatchValues] | None] = {}  # each loop's first batch, by whether it is training
        self._totals: Mapping[Key, Total] = {}

    def on_batches_start(self, event: events.BatchesStarted) -> None:
        if event.from_start or event.at.training:
            self._first[event.at.training], self.watches_batches = None, True

    def on_batch(self, event: events.BatchEnded) -> None:
        if self._first.get(event.training, ()) is None:
            self._first[event.training] = list(event.values)
        self.watches_batches = False

    def on_epoch_end(self, event: events.EpochEnded) -> None:
        self._totals = event.totals

    def on_difference(self, event: events.Difference) -> Findings:
        _, key, stock, right, *_ = event
        if not event.per_step and key in self._totals and self._explains(key, stock, right):
            message = f"{key.tag!r} lacks some of the values that were logged for it."
            yield self.finding(key, message, FIX_MODE, stock, right)

    def _explains(self, key: Key, stock: Number, right: Number) -> bool:
        """Tell whether stock's number is what is left without the values before the hook's last turn in batch 0."""
        calls = [(batch, call) for batch in self._first.get(key.training) or () for call in batch.layout.calls]
        hooks = [call.signature.key.hook for _, call in calls]
        turns = [i for i in range(1, len(hooks)) if hooks[i] == key.hook != hooks[i - 1]]
        dropped = [(batch, call) for batch, call in calls[: max(turns, default=0)] if call.signature.key is key]
        if not dropped:
            return False
        fetch(batch for batch, _ in dropped)
        reduction, values = REDUCTIONS[key.reduction], [batch.value(call) for batch, call in dropped]
        lost = reduction.add(values, [_size(*entry) for entry in dropped], [0] * len(values), skip=False)
        if not (reduction.additive and math.isfinite(lost.total)):
            return not differs(reduction.result(lost), right)
        whole = self._totals[key]
        left = Total(whole.total - lost.total, whole.weight - lost.weight)
        return not left.weight or not differs(reduction.result(left), stock, scale=abs(right))


def _size(batch: BatchValues, call: Call) -> Number:
    return batch.size if call.signature.sizing == "implicit" else batch.step_weight(call)


class UnexplainedDifference(StockFault):
    """Stock's epoch value is not what the logged values give, and no cause was found.

    LogFix has reduced the same calls by itself, and none of stock's known faults accounts for the
    difference. Code that changes Lightning's results or `callback_metrics` can be behind it.
    """

    name = "unexplained-difference"
    order = 90
    bad = 'LogFix(mode="audit")  # stock\'s numbers'

    def on_difference(self, event: events.Difference) -> Findings:
        _, key, stock, right, *_ = event
        if not event.per_step:
            message = f"{key.tag!r} is not what its logged values give. No cause was found."
            yield self.finding(key, message, FIX_MODE, stock, right)


class RepeatedStepValue(StockFault):
    """A step value is written again at later steps.

    Stock writes every key's last value at every write, so a key that is logged now and then draws a
    flat line of points that were never measured. The finding's numbers count the writes of one value.
    """

    name = "repeated-step-value"
    revises = True
    bad = 'if batch_idx == 0:\n    self.log("sample_quality", quality)'

    def start(self) -> None:
        self._writes: dict[Key, int] = {}

    def on_write(self, event: events.StepsWritten) -> Findings:
        if not event.on_schedule or not self.trainer.has_logger():
            return
        fresh = {self.keys[point.key] for point in event.values if point.epoch == event.at.epoch}
        self._writes = {key: count + 1 for key, count in self._writes.items()} | dict.fromkeys(fresh, 1)
        for key, count in self._writes.items():
            known = self.findings.get(self.name, key.tag)
            if count > 1 and key.logger and (known is None or count > (known.logged or 0)):
                message = f"One value of {key.tag!r} is written {count} times, at steps where it was not logged."
                yield self.finding(key, message, FIX_MODE, count, 1)

    def on_epoch_end(self, event: events.EpochEnded) -> None:
        if event.at.training:
            self._writes = {}
