"""Rules about Metrics that are reset too late, too early, or by another stage."""

from contextlib import ExitStack
from dataclasses import replace

from torch import Tensor
from torchmetrics import Metric

from lightning_logfix._audit import names
from lightning_logfix._audit.fixes import add_reset_or_swap_arguments
from lightning_logfix._audit.observe.base import Findings
from lightning_logfix._audit.observe.metric_updates_and_keys import Origin, Span, Use
from lightning_logfix._audit.rule import Rule
from lightning_logfix._torchmetrics import state as metric_state
from lightning_logfix._torchmetrics.compute_groups import ParallelCopy, can_copy
from lightning_logfix._torchmetrics.state import updates
from lightning_logfix._torchmetrics.value_in_result import entry_in
from lightning_logfix._types import events
from lightning_logfix._types.edits import FIX_MODE, Fix, SetOption
from lightning_logfix._types.findings import Finding
from lightning_logfix._types.keys import Key
from lightning_logfix._types.metric_state import MetricState
from lightning_logfix._user_code.editing import with_fix
from lightning_logfix._utils.compare_numbers import differs

_NO_SANITY_CHECK = Fix((SetOption("Trainer", "num_sanity_val_steps", "0"),))


class _Postponed(Rule):
    """Holds a finding back until the epoch's value is published."""

    def start(self) -> None:
        self._waiting: dict[Key, Finding] = {}

    def postpone(self, key: Key, message: str, fix: Fix, correct: float | None, is_certain: bool = True) -> None:
        if key not in self._waiting and self.is_open(key):
            found = self.finding(key, message, fix, None, self.if_alone(correct)) if is_certain else None
            self._waiting[key] = found or self.hint(key, message)

    def on_epoch_end(self, event: events.EpochEnded) -> Findings:
        for key in [key for key in self._waiting if key.training == event.at.training]:
            finding, logged = self._waiting.pop(key), event.published.get(key)
            if not event.has_mended(key, "sharing", "reset"):
                yield replace(finding, logged=float(logged)) if finding.certain and logged is not None else finding


class MetricNeverReset(_Postponed):
    """A Metric's `compute()` is logged at the epoch's end, and the Metric is not reset.

    Lightning resets only Metrics that are logged as objects. Any other keeps the data of all earlier
    epochs. A best-so-far, such as a `MaxMetric`, is meant to last, and is not reported. Stock also leaves
    the sanity check's data in all of them, which fix mode takes out and audit mode reports.
    """

    name = "metric-never-reset"
    varies_with = "evaluations"
    revises = True
    bad = 'def on_validation_epoch_end(self):\n    self.log("acc", self.acc.compute())'
    good = 'def on_validation_epoch_end(self):\n    self.log("acc", self.acc.compute())\n    self.acc.reset()'

    def start(self) -> None:
        super().start()
        self._counts: dict[int, int] = {}  # each Metric's updates when its result was last taken
        self._reset_after: dict[int, Key] = {}  # by Metric, the key in whose hook a fix resets it
        self._sanity_records: list[tuple[str, Tensor]] = []
        self._unchecked: dict[int, ParallelCopy] = {}  # each best-so-far as it would be without the sanity check
        self._undo = ExitStack()

    def close(self) -> None:
        self._undo.close()

    def on_evaluation_end(self, event: events.EvaluationEnded) -> None:
        self._undo.close()
        self._unchecked = {}
        if event.at.sanity:
            for metric in self.metrics.metrics.values():
                if updates(metric) and metric_state.keeps_extremes(metric) and can_copy(metric):
                    self._unchecked[id(metric)] = ParallelCopy(metric, metric, self._undo, empty=True)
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
                self._judge(Use(key, origin, span, updates(metric), watch.result_over(metric, span)))

    def on_epoch_end(self, event: events.EpochEnded) -> Findings:
        uses = self.metrics.uses(event.at.training)
        if not event.at.sanity:
            for use in uses:
                self._judge(use)
        computed = (m for m in self.metrics.metrics.values() if metric_state.cached_result(m) is not None)
        self._counts.update({id(metric): updates(metric) for metric in computed if updates(metric)})
        self._counts.update({id(use.origin.metric): use.updates for use in uses if use.updates})
        yield from super().on_epoch_end(event)
        yield from self._with_later_readers(uses)

    def _with_later_readers(self, uses: list[Use]) -> Findings:
        """Take back a `reset()` that would empty the Metric before another hook reads it."""
        for use in uses:
            key = self._reset_after.get(id(use.origin.metric))
            if key and key.hook != use.key.hook and (found := self.findings.get(self.name, key.tag)) and found.edits:
                advice = f"Reset `self.{use.origin.path}` when its epoch starts, since `{use.key.hook}` reads it too."
                yield with_fix(found, Fix(advice=advice))

    def _judge(self, use: Use) -> None:
        key, metric, span = use.key, use.origin.metric, use.span
        only_in_hooks = span.after_first_batch == span.end == span.start and 0 < span.start < use.updates
        shared = span.other_user or id(metric) in self.metrics.changed_by_validation
        if not (span.carries or only_in_hooks) or shared or type(metric).__name__.startswith("Running"):
            return
        if not self.is_open(key):
            return
        path, is_submodule = self.metrics.unit(metric, key)
        includes = f"{key.tag!r} includes" if use.certain else f"{key.tag!r} likely includes"
        if only_in_hooks or self._is_meant_to_last(key, metric):
            if span.from_sanity_check:
                message = f"{includes} the sanity check's value, from before any training."
                copy = self._unchecked.get(id(metric)) if use.origin.entry == () else None
                alone = None if copy is None or copy.metric is None else self.metrics.result(copy.metric, None)
                self.postpone(key, message, _NO_SANITY_CHECK, alone, use.certain)
        elif span.from_sanity_check or span.start >= self._counts.get(id(metric), span.start + 1):
            source = "the sanity check" if span.from_sanity_check else "earlier epochs"
            message = f"{includes} data from {source}, because `self.{path}` is not reset."
            fix = add_reset_or_swap_arguments.reset_each_epoch(self.fixes, key, path, is_submodule, span.user[0])
            self._reset_after |= {id(metric): key} if fix.edits else {}
            self.postpone(key, message, fix, use.alone, use.certain)

    @staticmethod
    def _is_meant_to_last(key: Key, metric: Metric) -> bool:
        kind = type(metric)
        is_sum, named = kind.__name__ == "SumMetric", names.has(key.name, names.CUMULATIVE)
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

    def _fix(self, key: Key, metric: Metric, outlived_batches: bool) -> Fix:
        if key.per_batch and outlived_batches:  # fix mode computes it before the epoch-end hooks
            return FIX_MODE
        what = f"leave `self.{self.metrics.path(metric, key)}.reset()` out: Lightning resets a Metric that is logged"
        value = None if key.per_batch else self.fixes.value(key)
        return self.fixes.with_value(key, value and f"{value}.compute()", what)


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
            self._judge(Use(key, origin, span, updates(metric), alone))

    def _judge(self, use: Use) -> None:
        key, (path, metric, _, entry), watch = use.key, use.origin, self.metrics
        if not self.is_open(key):
            return
        subject = repr(key.tag) if use.certain else f"{key.tag!r} likely"
        if key.training and id(metric) in watch.changed_by_validation:
            state = watch.before_validation.get(id(metric))
            message = f"{subject} loses or mixes its data, because validation uses `self.{path}` too."
            alone = watch.result(metric, state, entry) if state else None
            self.postpone(key, message, self._fix(use, "stage"), alone, use.certain)
        elif use.span.other_user and not metric_state.keeps_extremes(metric):
            stage, loader = use.span.other_user
            if stage != use.span.user[0] or key.loader is not None:  # else the key pools its dataloaders
                other = stage if loader is None else f"{stage} dataloader {loader}"
                message = f"{subject} includes data from {other}, which uses `self.{path}` too."
                self.postpone(
                    key,
                    message,
                    self._fix(use, "dataloader" if stage == use.span.user[0] else "stage"),
                    use.alone,
                    use.certain,
                )

    def _fix(self, use: Use, user: str) -> Fix:
        metric = use.origin.metric
        if not (self.options.fixes and self.options.mends) and metric_state.has_only_states(metric):
            return FIX_MODE
        return self.fixes.in_words(
            use.key, f"give each {user} its own `self.{self.metrics.unit(metric, use.key)[0]}.clone()`"
        )
