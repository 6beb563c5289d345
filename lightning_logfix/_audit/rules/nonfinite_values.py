"""The rule about NaN and inf."""

import math

from lightning_logfix._audit.observe.base import Findings
from lightning_logfix._audit.rule import Rule
from lightning_logfix._torchmetrics.state import updates
from lightning_logfix._types import events
from lightning_logfix._types.edits import Fix


class NonFiniteValue(Rule):
    """A logged value is NaN or inf.

    One such batch makes the whole epoch's mean NaN, and a checkpoint or early stopping cannot rank it.
    The finding names the first epoch and batch, and counts them. Batches with `batch_size=0` are exempt.
    """

    name = "nonfinite-value"
    revises = True
    bad = 'self.log("error", errors[mask].mean())'
    good = 'self.log("error", errors[mask].mean(), batch_size=mask.sum())'

    def on_nonfinite(self, event: events.NonFiniteFound) -> Findings:
        key, count = event
        if self.options.nonfinite != "skip":
            times = "1 time" if count.values == 1 else f"{count.values} times"
            fix = self.fixes.in_words(key, f"find out why, and log {key.name!r} only where it is defined")
            if key.per_batch:
                advice = "Look for the cause. The mean of an empty selection needs batch_size=mask.sum()."
                fix = Fix(advice=f"{advice}\nIf such batches are expected, LogFix(nonfinite='skip') leaves them out.")
            yield self.finding(key, f"{key.tag!r} was NaN or inf {times}, first in {count.place(key)}.", fix)

    def on_epoch_end(self, event: events.EpochEnded) -> Findings:
        for key, metric, _ in event.metrics:
            if (
                not (event.at.sanity or math.isfinite(event.published.get(key, 0)))
                and updates(metric)
                and self.is_open(key)
            ):
                message = f"The Metric logged as {key.tag!r} gave NaN or inf in epoch {event.at.epoch}."
                what = (
                    f"find out why, and keep NaN and inf out of what `self.{self.metrics.path(metric, key)}` is given"
                )
                yield self.finding(key, message, self.fixes.in_words(key, what), event.published[key])
