"""Rules about the life of Metric objects."""

from typing import TYPE_CHECKING, Any

from torch import Tensor
from torchmetrics import Metric

from lightning_logfix._audit.metric_watch import Origin, Span
from lightning_logfix._audit.rule import Rule, differs, log_line, words
from lightning_logfix._compat import metric_state
from lightning_logfix._compat.metric_state import State, updates
from lightning_logfix._keys import Key
from lightning_logfix._reduce.points import Point

if TYPE_CHECKING:
    from lightning_logfix._run.stage import Stage

_CUMULATIVE = {"best", "total", "seen", "cumulative", "cum", "running", "lifetime", "far"}


class _Postponed(Rule):
    """For what is found before the epoch's value is published."""

    def start(self) -> None:
        self._waiting: dict[Key, tuple[str, str, float | None]] = {}

    def postpone(self, key: Key, message: str, fix: str, correct: float | None) -> None:
        self._waiting.setdefault(key, (message, fix, self.audit.metrics.if_alone(correct)))

    def epoch_ended(self, stage: "Stage") -> None:
        for key in [key for key in self._waiting if key.training == stage.training]:
            message, fix, correct = self._waiting.pop(key)
            self.report(key, message, fix, self.audit.published(stage).get(key), correct)


class MetricNeverReset(_Postponed):
    """A Metric's `compute()` is logged at the epoch's end, and the Metric is not reset.

    Lightning resets only Metrics that are logged as objects. Any other keeps the data of all earlier
    epochs, and of the sanity check. A best-so-far, such as a `MaxMetric`, is meant to last, so it is
    reported only if the sanity check's value is in it.
    """

    name = "metric-never-reset"
    bad = 'def on_validation_epoch_end(self):\n    self.log("acc", self.acc.compute())'
    good = 'def on_validation_epoch_end(self):\n    self.log("acc", self.acc.compute())\n    self.acc.reset()'

    def start(self) -> None:
        super().start()
        self._counts: dict[int, int] = {}  # each Metric's updates when its result was last logged

    def value_logged(self, key: Key, value: Any) -> None:
        origin = None if key.per_batch else self.audit.metrics.origin(value) or self._origin_of_number(value)
        if origin is not None and origin.computed:
            self._judge(key, origin)
            self._counts[id(origin.metric)] = updates(origin.metric)

    def batches_ended(self, stage: "Stage") -> None:
        # An object that is updated in the sanity check but not logged there is not reset either.
        for entry in stage.metrics.entries.values() if not self.in_sanity_check(stage) else ():
            span = self.audit.metrics.loops[stage.training].get(id(entry.metric))
            if entry.in_epoch and span and span.carries and span.from_sanity_check:
                self._judge(entry.key, Origin(entry.key.metric or "metric", entry.metric, True))

    def _origin_of_number(self, value: Any) -> Origin | None:
        """For `compute().item()`."""
        for path, metric in self.audit.metrics.metrics.items() if isinstance(value, float) else ():
            result = metric_state.cached_result(metric)
            if isinstance(result, Tensor) and result.numel() == 1 and float(result) == value:
                return Origin(path, metric, True)
        return None

    def _judge(self, key: Key, origin: Origin) -> None:
        watch, metric = self.audit.metrics, origin.metric
        span = watch.loops[key.training].get(id(metric))
        if span is None or not 0 < span.start < updates(metric) or not self.is_open(key):
            return
        only_in_hooks = span.start == span.after_first_batch == span.end
        if not (span.carries or only_in_hooks) or type(metric).__name__.startswith("Running"):
            return
        if only_in_hooks or self._is_meant_to_last(key, metric):
            if span.from_sanity_check:
                message = f"{key.tag!r} includes the sanity check's value, from before any training."
                self.postpone(key, message, f"def on_train_start(self): self.{origin.path}.reset()", None)
        elif span.from_sanity_check or span.start >= self._counts.get(id(metric), span.start + 1):
            source = "the sanity check" if span.from_sanity_check else "earlier epochs"
            message = f"{key.tag!r} includes data from {source}, because `self.{origin.path}` is not reset."
            fix = f"{log_line(key, f'self.{origin.path}.compute()')}; self.{origin.path}.reset()"
            self.postpone(key, message, fix, watch.result_over(metric, span, origin.part))

    @staticmethod
    def _is_meant_to_last(key: Key, metric: Metric) -> bool:
        kind = type(metric).__name__
        counter = key.training and (kind == "SumMetric" or _CUMULATIVE & set(words(key.name)))
        return bool(counter) or kind == "MinMaxMetric" or metric_state.keeps_extremes(metric)


class MetricResetEarly(Rule):
    """A Metric object is logged, and reset before its result is computed.

    Logging an object only notes it. It is computed after the hook, when a `reset()` has already
    emptied it, and is then reset for you.
    """

    name = "metric-reset-early"
    bad = 'self.log("acc", self.acc)\nself.acc.reset()'
    good = 'self.log("acc", self.acc)'

    def start(self) -> None:
        self._filled: dict[Key, tuple[Metric, State | None]] = {}

    def metric_logged(self, key: Key, metric: Metric, has_step_value: bool) -> None:
        if key.on_epoch and updates(metric):
            self._filled[key] = metric, None if key.per_batch else self.audit.metrics.copy(metric)

    def batches_ended(self, stage: "Stage") -> None:
        for key, (metric, _) in list(self._filled.items()):
            if (
                key.training == stage.training
                and key.per_batch
                and key.loader in (None, stage.loader)
                and updates(metric)
            ):
                if self.run.options.fixes:  # it is computed right now
                    del self._filled[key]
                else:
                    self._filled[key] = metric, self.audit.metrics.copy(metric)

    def epoch_ended(self, stage: "Stage") -> None:
        watch = self.audit.metrics
        for key in [key for key in self._filled if key.training == stage.training]:
            metric, state = self._filled.pop(key)
            if updates(metric) or self.in_sanity_check(stage) or not self.is_open(key):
                continue
            held = stage.metrics.entries[key.id].held is not None
            if held or (stage.training and id(metric) in watch.changed_by_validation):
                continue
            logged = self.audit.published(stage).get(key)
            correct = None if state is None else watch.if_alone(watch.result(metric, state))
            # A read between the call and the reset saves the value, so where it cannot be measured, only the sure case counts.
            if (
                differs(logged, correct)
                if logged is not None and correct is not None
                else not (key.per_batch and state)
            ):
                message = f"{key.tag!r} is computed from an empty Metric, because it is reset after `self.log`."
                self.report(key, message, f"{log_line(key, f'self.{key.metric}')}  # and no reset()", logged, correct)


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

    def metric_logged(self, key: Key, metric: Metric, has_step_value: bool) -> None:
        if key.on_step and not self._has_value.get(key) and (has_step_value or updates(metric)):
            self._has_value[key] = has_step_value

    def steps_written(self, stage: "Stage", points: list[Point]) -> None:
        self.epoch_ended(stage)

    def epoch_ended(self, stage: "Stage") -> None:
        for key, has_value in self._has_value.items():
            if not has_value and self.is_open(key):
                message = f"{key.tag!r} is logged on_step, but has no step value, because only `update` is called."
                self.report(key, message, f"self.{key.metric}(preds, target)  # instead of .update(...)")


class SharedMetric(_Postponed):
    """One Metric object serves training and validation, or several dataloaders.

    A Metric has one state. The second user's result includes the first's data, and validation's reset
    wipes what training had gathered.
    """

    name = "shared-metric"
    bad = "self.acc = Accuracy(...)  # used in training_step and in validation_step"
    good = "self.train_acc = Accuracy(...)\nself.val_acc = self.train_acc.clone()"

    def metric_logged(self, key: Key, metric: Metric, has_step_value: bool) -> None:
        if not key.per_batch and not key.training and not self.run.evaluation.sanity:
            self._judge(key, metric, self.audit.metrics.loops[False].get(id(metric)))

    def batches_ended(self, stage: "Stage") -> None:
        watch = self.audit.metrics
        for entry in stage.metrics.entries.values() if not self.in_sanity_check(stage) else ():
            key, metric = entry.key, entry.metric
            if not (entry.in_epoch and key.per_batch):
                continue
            if stage.training and id(metric) in watch.changed_by_validation and self.is_open(key):
                state = watch.before_validation.get(id(metric))
                message = f"{key.tag!r} loses or mixes its data, because validation uses `self.{key.metric}` too."
                self.postpone(key, message, self._fix(key), watch.result(metric, state) if state else None)
            elif not stage.training and key.loader == stage.loader:
                self._judge(key, metric, watch.spans[False].get(id(metric)))

    def _judge(self, key: Key, metric: Metric, span: Span | None) -> None:
        if span and span.carries and span.previous_user not in (None, (False, key.loader)) and self.is_open(key):
            training, loader = span.previous_user
            if training or key.loader is not None:
                other = "training" if training else f"dataloader {loader}"
                message = f"{key.tag!r} includes data from {other}, which uses `self.{key.metric}` too."
                self.postpone(key, message, self._fix(key), self.audit.metrics.result_over(metric, span))

    @staticmethod
    def _fix(key: Key) -> str:
        own = "train" if key.training else "eval" if key.loader is None else f"loader{key.loader}"
        return f"self.{own}_metric = self.{key.metric}.clone()  # in __init__, one for each use"
