"""Rules about plain logged values."""

import math
from collections import Counter

from torchmetrics import Metric

from lightning_logfix._audit import advice_plain
from lightning_logfix._audit.advice import has_code
from lightning_logfix._audit.metric_watch import Origin
from lightning_logfix._audit.rule import Rule
from lightning_logfix._audit.watcher import Findings, differs, words
from lightning_logfix._metrics.state import updates
from lightning_logfix._model import events
from lightning_logfix._model.batches import Layout
from lightning_logfix._model.keys import AXIS, Key
from lightning_logfix._model.values import Number
from lightning_logfix._reduce.reductions import REDUCTIONS

_NOT_MEANS = {
    **dict.fromkeys(("auroc", "auc", "rocauc", "aucroc", "auprc", "prauc"), "an area under a curve"),
    **dict.fromkeys(("f1", "f1score", "fbeta", "fscore"), "an F-score"),
    **dict.fromkeys(("rmse", "nrmse", "rmsle"), "an RMSE"),
    **dict.fromkeys(("perplexity", "ppl"), "a perplexity"),
    **dict.fromkeys(("r2", "r2score", "rsquared"), "an R2"),
    **dict.fromkeys(("mcc", "pearson", "spearman"), "a correlation"),
}
_SOMETHING_ELSE = {"loss", "best", "threshold", "weight", "lr", "penalty", "reg", "lambda", "coef", "time", "batch"}
_SOMETHING_ELSE |= {"log", "rouge"}  # a log-perplexity is a plain mean
_BESIDE_MAP = {
    "train",
    "val",
    "valid",
    "validation",
    "test",
    "eval",
    "metric",
    "metrics",
    "bbox",
    "box",
    "segm",
    "coco",
}
TRY_VERIFY = "# `LogFix(verify=True)` measures whether it is wrong, and prints the whole call.\n"
_EXACT_REDUCTIONS = {"an RMSE": ("root", "rms"), "a perplexity": ("exponential", "geomean")}


def named_like(name: str) -> str | None:
    """The kind of score that a name suggests, if that is no mean over samples."""
    parts = words(name)
    if _SOMETHING_ELSE & set(parts):
        return None
    # "map" is an everyday word, as in `attention_map`.
    others = [part for part in parts if part not in _BESIDE_MAP and not part.isdigit()]
    if ("mAP" in name and "map" in parts) or (len(others) == 1 and others[0].rstrip("0123456789") == "map"):
        return "a mean average precision"
    return next((_NOT_MEANS[part] for part in parts if part in _NOT_MEANS), None)


class BatchAveragedMetric(Rule):
    """A score such as F1, AUROC or RMSE is averaged over batches.

    The mean of per-batch scores is not the score of the data set. It depends on the batch size and on
    the order of the rows, and can be far off when rows are sorted by label. The mean of a running
    `compute()` is wrong too. Where the value is the very tensor that a Metric of the module has returned
    for the batch, fix mode logs the true score, and audit mode measures it. For any other value, LogFix
    goes by the name, and says "likely". A name does not tell a batch's score from a mean of the samples' own
    scores, which is right, nor what the value is a mean over. `verify` measures both, and prints the whole call.
    """

    name = "batch-averaged-metric"
    varies_with = "batches"
    bad = 'self.log("f1", f1_score(preds, y, task="binary"))'
    good = 'self.log("f1", over_epoch(f1_score, preds, y, task="binary"))'
    _TRIES = 3  # epochs in which to measure; `compute` can be costly

    def start(self) -> None:
        self._suspects: dict[Key, Origin | None] = {}
        self._origins: dict[Key, Origin] = {}  # also of the keys that are no longer suspects
        self._tries: Counter[Key] = Counter()
        self._layouts: Counter[Layout] = Counter()
        self._measured: dict[Key, float] = {}

    def on_value(self, event: events.ValueLogged) -> None:
        _, key, value = event
        if not (key.per_batch and key.on_epoch and key.reduction == "mean" and self.is_open(key)):
            return
        origin = self.metrics.origin(value)
        if origin and not origin.computed and type(origin.metric).__module__ == "torchmetrics.aggregation":
            origin = None  # it only passes a batch's value through
        if origin:
            self._origins[key] = origin
        if origin or named_like(key.name):
            self._suspects[key] = origin
            self.watches_batches = True

    def on_batch(self, event: events.BatchEnded) -> None:
        if len(self._layouts) < 1024:
            self._layouts.update(values.layout for values in event.values)

    def _calls(self, key: Key) -> int:
        return sum(n for layout, n in self._layouts.items() if any(call.signature.key is key for call in layout.calls))

    def on_batches_end(self, event: events.BatchesEnded) -> None:
        watch = self.metrics
        for key, origin in self._suspects.items():
            if event.at.sanity or origin is None or key.training != event.at.training or key.loader != event.loader:
                continue
            span = watch.spans[event.at.training].get(id(origin.metric))
            added = updates(origin.metric) - (span.start if span and span.carries else 0)
            if (
                span
                and added == self._calls(key)
                and (result := watch.result_over(origin.metric, span, origin.part)) is not None
            ):
                self._measured[key] = result

    def on_epoch_end(self, event: events.EpochEnded) -> Findings:
        keys = [key for key in self._suspects if key.training == event.at.training]
        published = event.published if keys and not event.at.sanity else {}
        for key in keys:
            if event.has_mended(key, "result"):
                del self._suspects[key]
            # `fast_dev_run` shows one batch of a loop that has more.
            elif key in published and self._calls(key) > (not self.trainer.fast_dev_run):
                yield from self._judge(event, key, published[key])
        self._measured = {key: number for key, number in self._measured.items() if key.training != event.at.training}
        self._layouts = Counter(
            {k: n for k, n in self._layouts.items() if k.calls[0].signature.key.training != event.at.training}
        )
        self.watches_batches = bool(self._suspects)

    def _judge(self, event: events.EpochEnded, key: Key, logged: Number) -> Findings:
        origin = self._suspects[key]
        self._tries[key] += 1
        if origin and key in self._measured and self._calls(key) > 1:
            own = REDUCTIONS["mean"].result(event.totals[key])
            if differs(own, self._measured[key], tolerance=1e-3):
                what = "running results" if origin.computed else "per-batch results"
                kind = type(origin.metric).__name__
                message = f"{key.tag!r} is the mean of {kind}'s {what}, not its result over all the data."
                yield self.finding(key, message, self._fix(key, None), logged, self.if_alone(self._measured[key]))
        elif score := named_like(key.name) or (origin and named_like(type(origin.metric).__name__)):
            message = (
                f"{key.tag!r} is likely {score}, going by its name. The mean over batches is then not the data set's"
                " score, unless each sample is scored by itself."
            )
            yield self.finding(key, message, self._fix(key, score), logged)
        if not self.is_open(key) or self._tries[key] >= self._TRIES:
            del self._suspects[key]

    def _fix(self, key: Key, score: str | None) -> str:
        origin, objects = self._origins.get(key), self.advice.objects(key)
        metric = origin.metric if origin else self._metric_at(objects.callee if objects else None)
        if metric is not None and not (origin and origin.part):
            others = [other for other, found in self._origins.items() if found.metric is metric and other is not key]
            fix = self.advice_on(key, metric).log_object(is_shared=bool(others) or self._serves_others(key, metric))
        else:
            fix = self.advice.with_own_metric(key)
        # The name of a Metric's class is as good as that of the key, unless the key is a running result.
        kind = score or (origin and named_like(type(origin.metric).__name__)) or named_like(key.name)
        if has_code(fix) or (origin and origin.computed) or kind not in _EXACT_REDUCTIONS:
            return fix
        function, reduce_fx = _EXACT_REDUCTIONS[kind]
        # As code, the reduction would spoil a mean of the samples' scores, or hide that the weights are wrong.
        return TRY_VERIFY + (
            f"# The {function} of a batch's mean needs reduce_fx={reduce_fx!r}, and as batch_size the number of\n"
            "# samples or tokens that the mean is over. A mean of each sample's own score is right as it is."
        )

    def _metric_at(self, code: str | None) -> Metric | None:
        """For a value such as `self.f1(preds, y).item()`, which is not the Metric's own tensor."""
        return self.metrics.metrics.get((code or "").removeprefix("self.").removesuffix(".compute"))

    def _serves_others(self, key: Key, metric: Metric) -> bool:
        other_stage = self.metrics.loops[not key.training].get(id(metric))
        return key.loader is not None or bool(other_stage and other_stage.was_updated)


class KeyCollision(Rule):
    """Two hooks or stages log under one name.

    Their values land on one curve, and a monitor gets whichever was logged last: at the end of an
    epoch that is the training value, not the validation value.
    """

    name = "key-collision"
    bad = 'self.log("loss", loss, on_epoch=True)  # in training_step and in validation_step'
    good = 'self.log("train_loss", loss, on_epoch=True)\nself.log("val_loss", loss)'

    def start(self) -> None:
        self._evaluated: dict[Key, Number] = {}
        self._checked = 0

    def on_epoch_end(self, event: events.EpochEnded) -> Findings:
        keys = list({**self.keys.agreed, **self.keys.local}.values())
        if len(keys) == self._checked or event.at.sanity:
            return
        published = event.published
        if event.at.fitting and not event.at.training:
            self._evaluated = dict(published)
            return
        self._checked = len(keys)
        monitored = {monitor.name: monitor for monitor in self.trainer.monitors()}
        claims: dict[str, list[Key]] = {}
        for key in keys:
            written = {
                tag for tag, on in ((key.step_tag, key.on_step), (key.epoch_tag, key.on_epoch)) if on and key.logger
            }
            if key.name not in (AXIS, "epoch"):
                for tag in sorted(written | (key.tags & monitored.keys())):
                    claims.setdefault(tag, []).append(key)
        for tag, same in sorted(claims.items(), key=lambda claim: claim[0] not in monitored):
            if len(same) < 2:
                continue
            first, *others = sorted(same, key=lambda key: not key.training)
            places = " and ".join(f"`{key.hook}`" for key in (first, *others))
            effect = (
                f"{monitored[tag].label} gets whichever came last"
                if tag in monitored
                else "their values share one curve"
            )
            if not others[-1].training and {"train", "training"} & set(words(first.name)):
                first, others = others[-1], [first]  # the name is training's own
            gets_training = first.training and tag in monitored and monitored[tag].when == "epoch"
            measured = gets_training and first in published and others[-1] in self._evaluated
            numbers = (published[first], self._evaluated[others[-1]]) if measured else ()
            fix = advice_plain.renamed(self.advice, first, others[-1])
            yield self.finding(first, f"{tag!r} is logged from {places}, so {effect}.", fix, *numbers)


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
            known = self.findings.get(self.name, key.tag)
            fix = known.fix if known else advice_plain.without_nonfinite(self.advice, key)
            yield self.finding(key, f"{key.tag!r} was NaN or inf {times}, first in {count.place(key)}.", fix)

    def on_epoch_end(self, event: events.EpochEnded) -> Findings:
        for key, metric, _ in event.metrics:
            if (
                not (event.at.sanity or math.isfinite(event.published.get(key, 0)))
                and updates(metric)
                and self.is_open(key)
            ):
                message = f"The Metric logged as {key.tag!r} gave NaN or inf in epoch {event.at.epoch}."
                what = f"find out why, and keep NaN and inf out of what `{self.advice_on(key, metric).code}` is given"
                yield self.finding(key, message, self.advice.in_words(key, what), event.published[key])
