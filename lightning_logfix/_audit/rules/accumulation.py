"""Rules about step values under gradient accumulation."""

from lightning_logfix._audit.observe.base import Findings
from lightning_logfix._audit.rule import Rule, StockFault
from lightning_logfix._types import events
from lightning_logfix._types.edits import FIX_MODE


class LastMicroBatch(StockFault):
    """A step's value is that of its last micro-batch only.

    With gradient accumulation stock logs the last micro-batch, which is noisier than the step. LogFix
    averages a sample, such as a loss, whether it is a tensor or a Python number. A counter or a schedule
    keeps its last value, and gets no finding.
    """

    name = "last-micro-batch"
    order = 30
    bad = "Trainer(accumulate_grad_batches=4)"
    good = "Trainer(accumulate_grad_batches=4, callbacks=[LogFix()])"

    def on_difference(self, event: events.Difference) -> Findings:
        _, key, stock, right, *_ = event
        if event.per_step and not event.rounded and event.at.accumulate_grad_batches > 1:
            message = f"The step value of {key.tag!r} is its last micro-batch's, not the whole step's."
            yield self.finding(key, message, FIX_MODE, stock, right)


class AveragedRunningTotal(Rule):
    """LogFix now keeps a running total's last value under gradient accumulation."""

    name = "averaged-running-total"
    modes = ()
