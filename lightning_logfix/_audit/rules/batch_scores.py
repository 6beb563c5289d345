"""The rule about scores that are averaged over batches."""

from collections import Counter

from lightning_logfix._audit import names
from lightning_logfix._audit.observe.base import Findings
from lightning_logfix._audit.observe.metric_updates_and_keys import Origin
from lightning_logfix._audit.rule import Rule
from lightning_logfix._reduce.reductions import REDUCTIONS
from lightning_logfix._torchmetrics.state import has_only_states, rounding_of_sums, updates
from lightning_logfix._types import events
from lightning_logfix._types.edits import FIX_MODE, Fix
from lightning_logfix._types.keys import Key
from lightning_logfix._types.packed_log_calls import Layout
from lightning_logfix._types.values import Number
from lightning_logfix._utils.compare_numbers import differs


class BatchAveragedMetric(Rule):
    """A score such as F1, AUROC or RMSE is averaged over batches.

    The mean of per-batch scores is not the score of the data set. It depends on the batch size and on
    the order of the rows, and can be far off when rows are sorted by label. The mean of a running
    `compute()` is wrong too. Where the value is the very tensor that a Metric of the module has returned
    for the batch, fix mode logs the true score, and audit mode measures it. For any other value you get
    a hint, by the key's name. A name does not tell a batch's score from a mean of the samples' own scores, which is
    right. `verify` measures that, and prints the whole call.
    """

    name = "batch-averaged-metric"
    varies_with = "batches"
    bad = 'self.log("f1", f1_score(preds, y, task="binary"))'
    good = 'self.log("f1", over_epoch(f1_score, preds, y, task="binary"))'
    _TRIES = 3  # epochs in which to measure; `compute` can be costly

    def start(self) -> None:
        self._suspects: dict[Key, Origin | None] = {}
        self._tries: Counter[Key] = Counter()
        self._layouts: Counter[Layout] = Counter()
        self._calls: Counter[Key] = Counter()  # the batches of this epoch that have logged each key
        self._measured: dict[Key, float] = {}

    def on_value(self, event: events.ValueLogged) -> None:
        key = event.key
        if not (key.per_batch and key.on_epoch and key.reduction == "mean" and self.is_open(key)):
            return
        origin = self.metrics.batch_origins.get(key)
        if origin and not origin.computed and type(origin.metric).__module__ == "torchmetrics.aggregation":
            origin = None  # it only passes a batch's value through
        if origin or names.score_of(key.name):
            self._suspects[key] = origin
            self.watches_batches = True

    def on_batch(self, event: events.BatchEnded) -> None:
        if len(self._layouts) < 1024:
            self._layouts.update(values.layout for values in event.values)

    def on_batches_end(self, event: events.BatchesEnded) -> None:
        watch, layouts, self._layouts = self.metrics, self._layouts, Counter()
        for layout, count in layouts.items():
            self._calls.update(dict.fromkeys((call.signature.key for call in layout.calls), count))
        for key in self._suspects:
            origin = self._suspects[key] and watch.batch_origins[key]  # which knows by now if the step changes it
            if event.at.sanity or origin is None or key.training != event.at.training or key.loader != event.loader:
                continue
            span = watch.spans[event.at.training].get(id(origin.metric))
            added = updates(origin.metric) - (span.start if span and span.carries else 0)
            if (
                span
                and added == self._calls[key]
                and (result := watch.result_over(origin.metric, span, origin.entry)) is not None
            ):
                self._measured[key] = result

    def on_epoch_end(self, event: events.EpochEnded) -> Findings:
        keys = [key for key in self._suspects if key.training == event.at.training]
        published = event.published if keys and not event.at.sanity else {}
        for key in keys:
            if event.has_mended(key, "result"):
                del self._suspects[key]
            # `fast_dev_run` shows one batch of a loop that has more.
            elif key in published and self._calls[key] > (not self.trainer.fast_dev_run):
                yield from self._judge(event, key, published[key])
        self._measured = {key: number for key, number in self._measured.items() if key.training != event.at.training}
        self._calls = Counter({key: count for key, count in self._calls.items() if key.training != event.at.training})
        self.watches_batches = bool(self._suspects)

    def _judge(self, event: events.EpochEnded, key: Key, logged: Number) -> Findings:
        origin = self._suspects[key]
        self._tries[key] += 1
        if origin and key in self._measured and self._calls[key] > 1:
            own = REDUCTIONS["mean"].result(event.totals[key])
            rounding = rounding_of_sums(origin.metric) * (1 + self._calls[key] / 4)
            if differs(own, self._measured[key], tolerance=max(1e-3, rounding)):
                correct = None if rounding else self.if_alone(self._measured[key])
                what = "running results" if origin.computed else "per-batch results"
                kind = type(origin.metric).__name__
                message = f"{key.tag!r} is the mean of {kind}'s {what}, not its result over all the data."
                yield self.finding(key, message, self._fix(key, origin), logged, correct)
        elif score := names.score_of(key.name) or (origin and names.score_of(type(origin.metric).__name__)):
            message = f"{key.tag!r} is likely {score.description}, and its mean over batches is not the data's."
            yield self.hint(key, message)
        if not self.is_open(key) or self._tries[key] >= self._TRIES:
            del self._suspects[key]

    def _fix(self, key: Key, origin: Origin) -> Fix:
        code = f"self.{origin.path}"
        what = f"log the Metric object as {key.name!r}, not what `{code}` returns. Each key and stage needs its own"
        if origin.computed:
            is_plain = self.fixes.value(key) == f"{code}.compute()" and self.metrics.unit(origin.metric, key)[1]
            return self.fixes.with_value(key, code if is_plain else None, what)
        is_mendable = (
            has_only_states(origin.metric) and not self.trainer.batch_sizes(key.training, key.loader, 0).one_by_one
        )
        return (
            FIX_MODE
            if is_mendable and not (self.options.fixes and self.options.mends)
            else self.fixes.in_words(key, what)
        )
