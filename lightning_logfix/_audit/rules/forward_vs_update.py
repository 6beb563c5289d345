"""Rules about the difference between calling a Metric and calling its `update`."""

from torchmetrics import Metric

from lightning_logfix._audit.observe.base import Findings
from lightning_logfix._audit.rule import Rule
from lightning_logfix._torchmetrics import state as metric_state
from lightning_logfix._torchmetrics.state import updates
from lightning_logfix._types import events
from lightning_logfix._types.keys import OVER_EPOCH, Key


class MetricWithoutStepValue(Rule):
    """A Metric object is logged with `on_step=True`, but only its `update` is called.

    The step value of a Metric is what its last `forward` returned. `update` returns nothing, so no
    step is ever written.
    """

    name = "metric-without-step-value"
    bad = 'self.acc.update(preds, y)\nself.log("acc", self.acc, on_step=True)'
    good = 'self.acc(preds, y)\nself.log("acc", self.acc, on_step=True)'

    def start(self) -> None:
        self._has_value: dict[Key, bool] = {}
        self._logged: dict[Key, Metric] = {}

    def on_metric(self, event: events.MetricLogged) -> None:
        key = event.key
        if key.metric == OVER_EPOCH:  # it makes its own step values
            return
        if key.on_step and not self._has_value.get(key) and (event.has_step_value or updates(event.metric)):
            self._has_value[key], self._logged[key] = event.has_step_value, event.metric

    def on_write_or_epoch_end(self, event: events.StepsWritten | events.EpochEnded) -> Findings:
        for key, has_value in self._has_value.items():
            if not has_value and self.is_open(key):
                message = f"{key.tag!r} is logged on_step, but has no step value, because only `update` is called."
                code = f"self.{self.metrics.unit(self._logged[key], key)[0]}"
                fix = self.fixes.in_words(key, f"call `{code}(...)` in place of its `update`")
                if self.fixes.call(key) is None:
                    fix = self.fixes.with_arguments(key, on_step=False, on_epoch=True)
                yield self.finding(key, message, fix)


class MetricLosesBatches(Rule):
    """Calling a Metric that wraps another empties the inner one, so the result covers the last batch only.

    To get a batch's value, `forward` resets the Metric, and then puts its states back. It does not put
    back those of a Metric inside, as in `MinMaxMetric` or `BootStrapper`. `update` is not affected.
    """

    name = "metric-loses-batches"
    varies_with = "batches"
    bad = "self.best = MinMaxMetric(MeanMetric())\nself.best(loss)"
    good = "self.best.update(loss)"

    def start(self) -> None:
        # By whether it is training: each wrapper, and what its last call returned while the inner one had one update.
        self._wrappers: dict[bool, dict[int, tuple[Metric, object]]] = {}
        self._losing: dict[int, Metric] = {}  # each wrapper, by its own id and those of the Metrics inside
        self._computed: dict[Key, Metric] = {}

    def on_batches_start(self, event: events.BatchesStarted) -> None:
        wrappers = (m for m in self.metrics.metrics.values() if len(metric_state.parts(m)) > 1)
        self._wrappers[event.at.training] = {id(metric): (metric, None) for metric in wrappers}
        self.watches_batches = any(self._wrappers.values())

    def on_batch(self, event: events.BatchEnded) -> None:
        wrappers = self._wrappers.get(event.training, {})
        for metric, earlier in list(wrappers.values()):
            value, inner = metric_state.step_value(metric), list(metric_state.parts(metric).values())[1:]
            count = max(map(updates, inner))
            if count == 1 and earlier is not None and value is not earlier:
                self._losing |= dict.fromkeys(map(id, (metric, *inner)), metric)
            wrappers[id(metric)] = metric, value if count == 1 else None
            if count > 1 or id(metric) in self._losing or event.batch_idx >= 8:
                del wrappers[id(metric)]
        self.watches_batches = any(self._wrappers.values())

    def on_value(self, event: events.ValueLogged) -> None:
        # With one batch inside, `compute()` returns the very tensor that the last call did.
        if self._losing and not event.key.per_batch and (origin := self.metrics.origin(event.value)):
            self._computed[event.key] = origin.metric

    def on_epoch_end(self, event: events.EpochEnded) -> Findings:
        logged = [(key, metric) for key, metric, _ in event.metrics]
        # A wrapper keeps no result of its own, so a computed value leads to the Metric inside.
        computed = [(use.key, use.origin.metric) for use in self.metrics.uses(event.at.training)]
        for key, metric in [*logged, *self._computed.items(), *computed]:
            if (wrapper := self._losing.get(id(metric))) is not None and not event.at.sanity:
                yield from self._report(key, wrapper)

    def _report(self, key: Key, wrapper: Metric) -> Findings:
        if self.is_open(key):
            code = f"self.{self.metrics.path(wrapper, key)}"
            message = f"{key.tag!r} covers the last batch only: each call of `{code}` empties the Metric inside."
            yield self.finding(
                key, message, self.fixes.in_words(key, f"use `{code}.update` in place of each call of it")
            )
