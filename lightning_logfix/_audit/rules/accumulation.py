"""Rules about step values under gradient accumulation."""

from itertools import pairwise

from lightning_logfix._audit import advice_plain
from lightning_logfix._audit.rising import RisingValues
from lightning_logfix._audit.rule import Rule
from lightning_logfix._audit.watcher import FIX_MODE, Findings, differs
from lightning_logfix._model import events
from lightning_logfix._model.keys import AXIS, Key
from lightning_logfix._model.values import Number
from lightning_logfix._reduce.reductions import REDUCTIONS


class LastMicroBatch(Rule):
    """A step's value is that of its last micro-batch only.

    With gradient accumulation stock logs the last micro-batch, which is noisier than the step. LogFix
    averages floating tensors, but keeps the last Python number, because most are counters and learning
    rates. So in fix mode this rule finds Python floats that rise and fall inside steps.
    """

    name = "last-micro-batch"
    order = 30
    bad = 'self.log("loss", loss.item())'
    good = 'self.log("loss", loss)'
    _STEPS = 200  # a loss shows itself within a few

    def start(self) -> None:
        self._directions: dict[Key, set[bool]] = {}
        self._steps = 0

    def on_step(self, event: events.StepEnded) -> Findings:
        self._steps += 1
        if self._steps > self._STEPS:
            return
        series: dict[Key, dict[int, tuple[Number, Number]]] = {}
        for batch in event.values:
            for key, call in batch.layout.steps.items():
                if (
                    not (call.signature.on_device or call.signature.integer or key.name == AXIS)
                    and key.reduction == "mean"
                ):
                    series.setdefault(key, {})[batch.order] = batch.value(call), batch.step_weight(call)
        for key, by_batch in series.items():
            values, weights = zip(*by_batch.values(), strict=True)
            directions = self._directions.setdefault(key, set())
            directions.update(after > before for before, after in pairwise(values) if differs(before, after))
            mean = REDUCTIONS["mean"]
            right = mean.result(mean.add(values, weights, list(by_batch), skip=False))
            if len(directions) == 2 and differs(values[-1], right) and self.is_open(key):
                message = f"{key.tag!r} is a Python float, so a step keeps only its last micro-batch's value."
                yield self.finding(key, message, advice_plain.as_tensor(self.advice, key), values[-1], right)

    def on_difference(self, event: events.Difference) -> Findings:
        _, key, stock, right, *_ = event
        if event.per_step and not event.rounded and event.at.accumulate_grad_batches > 1:
            message = f"The step value of {key.tag!r} is its last micro-batch's, not the whole step's."
            yield self.for_counters(key, self.finding(key, message, FIX_MODE, stock, right))


class AveragedRunningTotal(Rule):
    """A running total is averaged over the micro-batches of a step.

    With gradient accumulation LogFix averages floating tensors, unless it can see that they are state:
    a buffer, one tensor that is logged again, or a Metric's `compute()`. A copy of those looks like any
    other tensor. This rule finds one that only ever rises, has no gradient, and is not named a loss.
    The fix is `reduce_fx="cumsum"` if the source shows a counter that is only added to, and else `"last"`.
    """

    name = "averaged-running-total"
    modes = ("fix",)
    bad = 'self.tokens += mask.sum()\nself.log("tokens_seen", self.tokens.float())'
    good = 'self.log("tokens_seen", mask.sum(), reduce_fx="cumsum", sync_dist=True)'

    def start(self) -> None:
        self._rising = RisingValues()

    def on_value(self, event: events.ValueLogged) -> None:
        self._rising.note_call(event)

    def on_step(self, event: events.StepEnded) -> None:
        self._rising.note_step(event)

    def on_write(self, event: events.StepsWritten) -> Findings:
        self._rising.look_at_written()
        yield from self._report([key for key in self._rising.last_step if not self._rising.is_undecided(key)])

    def on_epoch_end(self, event: events.EpochEnded) -> Findings:
        if event.at.training:
            self._rising.end_epoch()
            yield from self._report(list(self._rising.last_step))

    def _report(self, keys: list[Key]) -> Findings:
        for key in keys:
            values = self._rising.last_step.pop(key)
            if self._rising.is_total(key):
                message = f"{key.tag!r} is likely a running total, but a step's value is the mean of its micro-batches."
                # "last" would change how the ranks are merged, too.
                if key.sync_dist:
                    fix = advice_plain.as_number(self.advice, key)
                else:
                    fix = self.advice.with_arguments(key, reduce_fx="last")
                finding = self.finding(key, message, fix, sum(values) / len(values), values[-1])
                yield self.for_counters(key, finding, self.if_alone(values[-1]))
