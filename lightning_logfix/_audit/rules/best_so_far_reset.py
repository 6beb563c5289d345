"""The rule about a logged best-so-far, such as a `MaxMetric`, which Lightning resets in each epoch."""

import math
from itertools import chain

from torch import Tensor
from torchmetrics import MaxMetric, Metric, MinMetric

from lightning_logfix._audit.observe.base import Findings
from lightning_logfix._audit.observe.first_update import FirstUpdate, Update
from lightning_logfix._audit.rule import Rule
from lightning_logfix._torchmetrics import state as metric_state
from lightning_logfix._types import events
from lightning_logfix._types.findings import Finding
from lightning_logfix._types.keys import Key
from lightning_logfix._utils.compare_numbers import differs


class BestSoFarReset(Rule):
    """A `MaxMetric` or `MinMetric` gets one value an epoch, and is logged as an object.

    Lightning resets a logged Metric after each epoch, so it gives that one value back, and not the best so far.
    Log what its `compute()` returns, which resets nothing. One that gets a value from each batch, or a tensor
    of many, is an epoch's extreme, and is not reported.
    """

    name = "best-so-far-reset"
    bad = 'self.best(self.acc.compute())\nself.log("best_acc", self.best)'
    good = 'self.best(self.acc.compute())\nself.log("best_acc", self.best.compute())'

    def start(self) -> None:
        self._suspects: dict[Key, MaxMetric | MinMetric] = {}
        self._values: dict[Key, list[float]] = {}
        self._listening: dict[Key, FirstUpdate] = {}
        self._saw_sanity_check: set[Key] = set()

    def on_metric(self, event: events.MetricLogged) -> None:
        key, metric = event.key, event.metric
        if isinstance(metric, MaxMetric | MinMetric) and key.hook.endswith("epoch_end") and key not in self._values:
            self._suspects[key], self._values[key] = metric, []
            if event.at.sanity:
                self._saw_sanity_check.add(key)

    def on_batches_end(self, event: events.BatchesEnded) -> None:
        for key, metric in self._suspects.items():
            if key.training == event.at.training and key not in self._listening and not metric_state.updates(metric):
                self._listening[key] = FirstUpdate(metric)

    def on_epoch_end(self, event: events.EpochEnded) -> Findings:
        for key, metric in list(self._suspects.items()):
            if key.training != event.at.training:
                continue
            update = self._listening.pop(key).take() if key in self._listening else None
            if event.at.sanity or key not in event.published:
                continue
            (values := self._values[key]).append(logged := float(event.published[key]))
            best = (max if isinstance(metric, MaxMetric) else min)(values)
            if len(values) > 1 and not (update and self._is_one_value(update, key, event)):
                del self._suspects[key]
            elif math.isfinite(logged - best) and differs(logged, best):
                del self._suspects[key]
                yield self._report(key, metric, logged, best)

    def _is_one_value(self, update: Update, key: Key, event: events.EpochEnded) -> bool:
        given = next(chain(update.arguments, update.keywords.values()), None)
        if metric_state.updates(self._suspects[key]) != 1 or (isinstance(given, Tensor) and given.numel() != 1):
            return False
        # The extreme over the ranks may be meant, unless the value is a score of them all.
        shared = (n for other, n in event.published.items() if other is not key and (other.pools or other.metric))
        is_alone = self.trainer.world_size == 1 or any(not differs(n, event.published[key]) for n in shared)
        return is_alone and isinstance(given, Tensor | int | float)

    def _report(self, key: Key, metric: Metric, logged: float, best: float) -> Finding:
        code, value = f"self.{self.metrics.path(metric, key)}", self.fixes.value(key)
        fix = self.fixes.with_value(
            key, value and f"{value}.compute()", f"log `{code}.compute()` in place of the Metric"
        )
        if key in self._saw_sanity_check and not self.options.fixes:  # stock would count that too
            fix = self.fixes.in_fix_mode(fix)
        message = f"{key.tag!r} is each epoch's one value, not the best so far: Lightning resets `{code}`."
        return self.finding(key, message, fix, logged, best)

    def close(self) -> None:
        while self._listening:
            self._listening.popitem()[1].take()
