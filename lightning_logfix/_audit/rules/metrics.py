"""Rules about the life of Metric objects."""

from torch import Tensor
from torchmetrics import Metric

from lightning_logfix._audit.advice_calls import attribute
from lightning_logfix._audit.metric_watch import Origin, Span, Use
from lightning_logfix._audit.rule import Rule
from lightning_logfix._audit.watcher import FIX_MODE, Findings, differs, words
from lightning_logfix._metrics import state as metric_state
from lightning_logfix._metrics.groups import Shadow, can_shadow, close_shadows
from lightning_logfix._metrics.own_results import entry_in
from lightning_logfix._metrics.state import updates
from lightning_logfix._model import events
from lightning_logfix._model.keys import OVER_EPOCH, Key
from lightning_logfix._model.values import MetricState

_CUMULATIVE = {"best", "total", "seen", "cumulative", "cum", "running", "lifetime", "far"}
_STAGES = {"training": "train", "validation": "val", "test": "test"}
_NO_SANITY_CHECK = "Trainer(num_sanity_val_steps=0)"


class _Postponed(Rule):
    """For what is found before the epoch's value is published."""

    def start(self) -> None:
        self._waiting: dict[Key, tuple[str, str, float | None]] = {}

    def postpone(self, key: Key, message: str, fix: str, correct: float | None) -> None:
        self._waiting.setdefault(key, (message, fix, self.if_alone(correct)))

    def on_epoch_end(self, event: events.EpochEnded) -> Findings:
        for key in [key for key in self._waiting if key.training == event.at.training]:
            message, fix, correct = self._waiting.pop(key)
            if not event.has_mended(key, "sharing", "reset"):
                yield self.finding(key, message, fix, event.published.get(key), correct)


class MetricNeverReset(_Postponed):
    """A Metric's `compute()` is logged at the epoch's end, and the Metric is not reset.

    Lightning resets only Metrics that are logged as objects. Any other keeps the data of all earlier
    epochs. A best-so-far, such as a `MaxMetric`, is meant to last, and is not reported. Stock also leaves
    the sanity check's data in all of them, which fix mode takes out and audit mode reports.
    """

    name = "metric-never-reset"
    varies_with = "evaluations"
    bad = 'def on_validation_epoch_end(self):\n    self.log("acc", self.acc.compute())'
    good = 'def on_validation_epoch_end(self):\n    self.log("acc", self.acc.compute())\n    self.acc.reset()'

    def start(self) -> None:
        super().start()
        self._counts: dict[int, int] = {}  # each Metric's updates when its result was last taken
        self._sanity_records: list[tuple[str, Tensor]] = []
        self._unchecked: dict[int, Shadow] = {}  # each best-so-far as it would be without the sanity check

    def on_evaluation_end(self, event: events.EvaluationEnded) -> None:
        close_shadows(self.keys, list(self._unchecked.values()))
        self._unchecked = {}
        if event.at.sanity:
            for metric in self.metrics.metrics.values():
                if updates(metric) and metric_state.keeps_extremes(metric) and can_shadow(metric):
                    self._unchecked[id(metric)] = Shadow(metric, metric, self.keys, empty=True)
            self._sanity_records = [
                (path, record)
                for path, metric in self.metrics.metrics.items()
                for record in metric_state.extras(metric)[""].values()
                if isinstance(record, Tensor) and record.isfinite().all()
            ]

    def on_value(self, event: events.ValueLogged) -> None:
        # A `MinMaxMetric` keeps its records through a `reset`.
        for path, record in self._sanity_records:
            if not event.at.sanity and entry_in(record, event.value):  # torchmetrics 0.11 returns a view
                message = f"{event.key.tag!r} is the sanity check's value, which `self.{path}` keeps as its record."
                self.postpone(event.key, message, _NO_SANITY_CHECK, None)

    def on_batches_end(self, event: events.BatchesEnded) -> None:
        # An object that is updated in the sanity check but not logged there is not reset either.
        watch = self.metrics
        for key, metric, _ in event.metrics:
            span = watch.loops[event.at.training].get(id(metric))
            if span and span.carries and span.from_sanity_check and not event.at.sanity and self.is_open(key):
                origin = Origin(watch.path(metric, key), metric, True)
                self._judge(Use(key, origin, True, span, updates(metric), watch.result_over(metric, span)))

    def on_epoch_end(self, event: events.EpochEnded) -> Findings:
        uses = self.metrics.uses(event.at.training)
        if not event.at.sanity:
            for use in uses:
                self._judge(use)
        computed = (m for m in self.metrics.metrics.values() if metric_state.cached_result(m) is not None)
        self._counts.update({id(metric): updates(metric) for metric in computed if updates(metric)})
        self._counts.update({id(use.origin.metric): use.updates for use in uses if use.updates})
        yield from super().on_epoch_end(event)

    def _judge(self, use: Use) -> None:
        key, metric, span = use.key, use.origin.metric, use.span
        only_in_hooks = span.after_first_batch == span.end == span.start and 0 < span.start < use.updates
        shared = span.other_user or id(metric) in self.metrics.changed_by_validation
        if not (span.carries or only_in_hooks) or shared or type(metric).__name__.startswith("Running"):
            return
        if not self.is_open(key):
            return
        advice = self.advice_on(key, metric)
        includes = f"{key.tag!r} includes" if use.certain else f"{key.tag!r} likely includes"
        if only_in_hooks or self._is_meant_to_last(key, metric):
            if span.from_sanity_check:
                message = f"{includes} the sanity check's value, from before any training."
                resets = not metric_state.extras(metric)[""]  # a `MinMaxMetric` would keep its records
                shadow = self._unchecked.get(id(metric)) if use.certain else None
                alone = None if shadow is None or shadow.metric is None else self.metrics.result(shadow.metric, None)
                self.postpone(key, message, (resets and advice.reset_before_training()) or _NO_SANITY_CHECK, alone)
        elif span.from_sanity_check or span.start >= self._counts.get(id(metric), span.start + 1):
            source = "the sanity check" if span.from_sanity_check else "earlier epochs"
            message = f"{includes} data from {source}, because `{advice.code}` is not reset."
            self.postpone(key, message, advice.reset_each_epoch(_STAGES[span.user[0]]), use.alone)

    @staticmethod
    def _is_meant_to_last(key: Key, metric: Metric) -> bool:
        kind = type(metric)
        is_sum, named = kind.__name__ == "SumMetric", bool(_CUMULATIVE & set(words(key.name)))
        own_class = not kind.__module__.startswith("torchmetrics.")
        counter = (is_sum and (key.training or named)) or (own_class and key.training and named)
        return counter or kind.__name__ == "MinMaxMetric" or metric_state.keeps_extremes(metric)


class MetricResetEarly(Rule):
    """A Metric object is logged, and reset before its result is computed.

    Logging an object does not compute it yet. That happens after the hook, when a `reset()` has already
    emptied it. Fix mode computes what the Metric held at a call in an epoch's hook, or after the last
    batch. It cannot mend a reset in each batch. Leave the reset out: Lightning does it for you.
    """

    name = "metric-reset-early"
    bad = 'self.log("acc", self.acc)\nself.acc.reset()'
    good = 'self.log("acc", self.acc)'

    def start(self) -> None:
        self._filled: dict[Key, tuple[Metric, MetricState | None]] = {}

    def on_metric(self, event: events.MetricLogged) -> None:
        key, metric = event.key, event.metric
        if key.on_epoch and updates(metric):
            self._filled[key] = metric, None if key.per_batch else self.metrics.copy(metric)

    def on_batches_end(self, event: events.BatchesEnded) -> None:
        for key, (metric, _) in list(self._filled.items()):
            if (
                key.training == event.at.training
                and key.per_batch
                and key.loader in (None, event.loader)
                and updates(metric)
            ):
                if self.options.fixes:  # it is computed right now
                    del self._filled[key]
                else:
                    self._filled[key] = metric, self.metrics.copy(metric)

    def on_epoch_end(self, event: events.EpochEnded) -> Findings:
        watch = self.metrics
        for key in [key for key in self._filled if key.training == event.at.training]:
            metric, state = self._filled.pop(key)
            if updates(metric) or event.at.sanity or not self.is_open(key):
                continue
            held = any(logged.held for logged in event.metrics if logged.key is key)
            if held or (event.at.training and id(metric) in watch.changed_by_validation):
                continue
            logged = event.published.get(key)
            correct = None if state is None else self.if_alone(watch.result(metric, state))
            # A read before the reset saves the value. Without a measurement, only the sure case counts.
            if (
                differs(logged, correct)
                if logged is not None and correct is not None
                else not (key.per_batch and state)
            ):
                message = f"{key.tag!r} is computed from an empty Metric, because it is reset after `self.log`."
                yield self.finding(key, message, self._fix(key, metric, bool(state)), logged, correct)

    def _fix(self, key: Key, metric: Metric, outlived_batches: bool) -> str:
        advice = self.advice_on(key, metric)
        if fix := advice.without_reset():
            return fix
        if key.per_batch and outlived_batches:  # fix mode computes it before the epoch-end hooks
            return FIX_MODE
        what = f"leave `{advice.code}.reset()` out: Lightning resets a Metric that is logged"
        if key.per_batch:
            return self.advice.in_words(key, what)
        return self.advice.with_value(key, lambda value: f"{attribute(value, 'compute')}()", what)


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
                fix = self.advice_on(key, self._logged[key]).call_in_place_of_update()
                yield self.finding(key, message, fix or self.advice.with_arguments(key, on_step=False, on_epoch=True))


class SharedMetric(_Postponed):
    """One Metric object serves training and validation, or several dataloaders.

    A Metric has one state. The second user's result includes the first's data, and validation's reset
    wipes what training had gathered. Fix mode keeps their data apart, and reports only where it cannot,
    as for a Metric with a `reset` of your own.
    """

    name = "shared-metric"
    bad = "self.acc = Accuracy(...)  # used in training_step and in validation_step"
    good = "self.train_acc = Accuracy(...)\nself.val_acc = self.train_acc.clone()"

    def on_metric(self, event: events.MetricLogged) -> None:
        key, metric = event.key, event.metric
        if not key.per_batch and not event.at.sanity:
            self._judge_object(key, metric, self.metrics.loops[key.training].get(id(metric)))

    def on_batches_end(self, event: events.BatchesEnded) -> None:
        for key, metric, _ in event.metrics:
            if key.per_batch and (key.loader == event.loader or not event.loader) and not event.at.sanity:
                self._judge_object(key, metric, self.metrics.spans[event.at.training].get(id(metric)))

    def on_epoch_end(self, event: events.EpochEnded) -> Findings:
        if not event.at.sanity:
            for use in self.metrics.uses(event.at.training):
                self._judge(use)
        yield from super().on_epoch_end(event)

    def _judge_object(self, key: Key, metric: Metric, span: Span | None) -> None:
        if span is not None and self.is_open(key):
            alone = self.metrics.result_over(metric, span) if span.other_user else None
            origin = Origin(self.metrics.path(metric, key), metric, True)
            self._judge(Use(key, origin, True, span, updates(metric), alone))

    def _judge(self, use: Use) -> None:
        key, (path, metric, _, part), watch = use.key, use.origin, self.metrics
        if not self.is_open(key):
            return
        subject = repr(key.tag) if use.certain else f"{key.tag!r} likely"
        if key.training and id(metric) in watch.changed_by_validation:
            state = watch.before_validation.get(id(metric)) if use.certain else None
            message = f"{subject} loses or mixes its data, because validation uses `self.{path}` too."
            self.postpone(
                key, message, self._fix(use, "training"), watch.result(metric, state, part) if state else None
            )
        elif use.span.other_user and not metric_state.keeps_extremes(metric):
            stage, loader = use.span.other_user
            if stage != use.span.user[0] or key.loader is not None:  # else the key pools its dataloaders
                other = stage if loader is None else f"{stage} dataloader {loader}"
                message = f"{subject} includes data from {other}, which uses `self.{path}` too."
                self.postpone(key, message, self._fix(use, stage), use.alone)

    def _fix(self, use: Use, other: str) -> str:
        """Where training is one of the users, it gets the copy, so that both keys have the same fix."""
        advice, own = self.advice_on(use.key, use.origin.metric), use.span.user[0]
        if own == other != "training":
            return advice.copy_for_each_loader(len(self.trainer.dataloaders(training=False)))
        return advice.copy_for_stage("train" if "training" in (own, other) else _STAGES[own])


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
            advice = self.advice_on(key, wrapper)
            message = f"{key.tag!r} covers the last batch only: each call of `{advice.code}` empties the Metric inside."
            fix = advice.update_in_place_of_call()
            if fix and key.on_step and key.metric:  # `update` gives no step value
                fix += "\n" + self.advice.with_arguments(key, on_step=False, on_epoch=True)
            what = f"use `{advice.code}.update` in place of each call of it"
            yield self.finding(key, message, fix or self.advice.in_words(key, what))
