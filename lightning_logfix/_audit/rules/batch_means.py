"""Rules about means that the user takes over batch means."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_logfix._audit import names
from lightning_logfix._audit.observe.base import Findings
from lightning_logfix._audit.observe.module_attributes import fields_of, lists_and_numbers
from lightning_logfix._audit.rule import Rule
from lightning_logfix._batches.sizes import BatchSizes, likely_samples
from lightning_logfix._reduce.reductions import REDUCTIONS
from lightning_logfix._torchmetrics import mean_weights
from lightning_logfix._torchmetrics.state import updates
from lightning_logfix._types import events
from lightning_logfix._types.edits import FIX_MODE
from lightning_logfix._types.keys import Key
from lightning_logfix._utils.access_paths import Path, code_for, part_at
from lightning_logfix._utils.compare_numbers import differs

_TRIES = 3  # epochs of each stage in which to look
_MOST_SUMS = 64  # among more, one has a key's number by chance


@dataclass
class _Batches:
    """The count and sizes of a training epoch's batches, or of an evaluation's over all its dataloaders."""

    sizes: BatchSizes
    loader: int | None
    count: int = 0
    samples: set[int] = field(default_factory=set)
    tokens: str | None = None  # a part of the batch whose tokens vary
    is_settled: bool = False  # later batches can show nothing new

    def add(self, batch: object) -> int | None:
        """Count a batch. Returns its number of samples, if that is known."""
        self.count, self.sizes.index = self.count + 1, self.sizes.index + 1
        samples = self.sizes.samples(batch) or likely_samples(batch)
        self.samples.update(filter(None, [samples]))
        return samples


class _OverBatches(Rule):
    """Follows the batches of a stage's first epochs, for as long as `follow` finds that worth while."""

    varies_with = "batches"

    def start(self) -> None:
        self.batches: dict[bool, _Batches] = {}  # by whether it is training
        self._tries: Counter[bool] = Counter()

    def begin(self, training: bool) -> bool:
        """Look at the module ahead of an epoch's first batch. Return False if there is nothing to look for."""
        raise NotImplementedError

    def follow(self, training: bool, samples: int | None) -> bool:
        """Look at a batch that has ended. Return False once there is nothing to look for."""
        raise NotImplementedError

    def on_batches_start(self, event: events.BatchesStarted) -> None:
        training = event.at.training
        if event.from_start or training:
            self.batches.pop(training, None)
            if event.from_start and not event.at.sanity and self._tries[training] < _TRIES and self.begin(training):
                self._tries[training] += 1
                self.batches[training] = _Batches(self.trainer.batch_sizes(training, event.loader, 0), event.loader)
        elif batches := self.batches.get(training):
            batches.sizes, batches.loader = self.trainer.batch_sizes(training, event.loader, 0), event.loader
        self.update_watch()

    def on_batch(self, event: events.BatchEnded) -> None:
        batches = self.batches.get(event.training)
        if batches and not (batches.is_settled or self.follow(event.training, batches.add(event.batch))):
            del self.batches[event.training]
        self.update_watch()

    def update_watch(self) -> None:
        self.watches_batches = not all(batches.is_settled for batches in self.batches.values())

    def on_loader_end(self, event: events.BatchesEnded) -> None:
        if batches := self.batches.get(event.at.training):
            batches.tokens = batches.tokens or self.tokens.varying(event.at.training, event.loader)

    def about_tokens(self, key: Key, what: str, batches: _Batches) -> str:
        """Return the hint's text for batches whose numbers of tokens vary."""
        return f"{key.tag!r} likely weighs all batches alike: {what}, and the tokens in `{batches.tokens}` vary."


@dataclass
class _Sums:
    """The sum of a `MeanMetric`'s values, both as it has them and weighted by the samples of their batches."""

    metric: Metric
    plain: Tensor | float = 0.0  # its own sum, after the last batch
    weighted: Tensor | float = 0.0
    weight: Tensor | float = 0.0  # its own
    samples: int = 0
    updates: int = 0

    def add(self, samples: int | None) -> bool:
        """Add a batch's value. Return False if it has updated the Metric several times, or no batch has yet."""
        added = updates(self.metric) - self.updates
        if added == 1:
            total = mean_weights.sum_of_values(self.metric).detach().clone()
            self.weighted = self.weighted + (total - self.plain) * (samples or 1)
            self.plain, self.weight = total, mean_weights.sum_of_weights(self.metric).clone()
            self.samples, self.updates = self.samples + (samples or 1), self.updates + 1
        return added in (0, 1) and self.updates > 0


class UnweightedMeanMetric(_OverBatches):
    """A `MeanMetric` is given each batch's mean, and no weight.

    It then weighs all batches alike, so each sample of a short last batch counts for more than the others.
    Fix mode weighs each batch by its samples, and audit mode reports the difference. If the number of tokens in a
    sequence varies, the value may be a mean over those, and you get a hint in both modes.
    """

    name = "unweighted-mean-metric"
    bad = 'self.val_loss(loss)\nself.log("val_loss", self.val_loss)'
    good = 'self.val_loss(loss, weight=len(y))\nself.log("val_loss", self.val_loss)'

    def start(self) -> None:
        super().start()
        self._sums: dict[bool, list[_Sums]] = {}

    def begin(self, training: bool) -> bool:
        # A batch from several dataloaders has several sizes.
        found = () if training and len(self.trainer.dataloaders(True)) > 1 else self.metrics.metrics.values()
        self._sums[training] = [_Sums(m) for m in found if mean_weights.is_plain_mean(m) and not updates(m)]
        return bool(self._sums[training])

    def follow(self, training: bool, samples: int | None) -> bool:
        if self.batches[training].count > 2 and self._is_weighed(training):
            self.batches[training].is_settled = True  # the first ones have shown which Metrics get no weight
            return True
        self._sums[training] = [sums for sums in self._sums[training] if sums.add(samples) or not sums.updates]
        return any(sums.updates for sums in self._sums[training]) or bool(self.trainer.dataloaders(training)[1:])

    def _is_weighed(self, training: bool) -> bool:
        logged = self.metrics.logged_as_objects
        return (
            self.options.fixes
            and self.options.mends
            and all(id(s.metric) in logged for s in self._sums[training] if s.updates)
        )

    def on_epoch_end(self, event: events.EpochEnded) -> Findings:
        training = event.at.training
        if (batches := self.batches.pop(training, None)) is None:
            return
        self.update_watch()
        keys: dict[int, list[tuple[Key, bool]]] = {}  # by Metric, each with whether it is the result itself
        for key, metric, _ in event.metrics:
            keys.setdefault(id(metric), []).append((key, True))
        for use in self.metrics.uses(training):
            keys.setdefault(id(use.origin.metric), []).append((use.key, use.origin.entry is not None))
        for sums in self._sums.pop(training):
            own = [found for found in keys.get(id(sums.metric), ()) if found[0] in event.published]
            # A Metric that serves several dataloaders is another rule's.
            if own and sums.updates > 1 and float(sums.weight) == sums.updates and len({k.loader for k, _ in own}) == 1:
                yield from self._judge(*own[0], sums, batches, event)

    def _judge(self, key: Key, is_result: bool, sums: _Sums, batches: _Batches, event: events.EpochEnded) -> Findings:
        plain, right = float(sums.plain) / sums.updates, float(sums.weighted) / sums.samples
        what = "its MeanMetric gets one value a batch, and no weight"
        mends = self.options.fixes and self.options.mends
        is_mended = mends and (event.has_mended(key, "weight") or not key.training)
        if differs(plain, right) and not is_mended and is_result:
            message = f"{key.tag!r} weighs all batches alike, although their numbers of samples differ: {what}."
            fix = self.fixes.in_words(key, "give the MeanMetric each batch's size as `weight`") if mends else FIX_MODE
            yield self.finding(key, message, fix, event.published[key], self.if_alone(right))
        elif differs(plain, right) and not is_mended:
            yield self.hint(key, f"{key.tag!r} likely weighs all batches alike, although their sizes differ: {what}.")
        elif batches.tokens and names.is_about_the_data(key.name):
            yield self.hint(key, self.about_tokens(key, what, batches))


class MeanOfBatchMeans(_OverBatches):
    """Batch means are kept in a list or added up, and their plain mean is logged at the epoch's end.

    That weighs all batches alike, so each sample of a short last batch counts for more than the others.
    You get a hint if the logged number is the plain mean of a list or a sum on the module that got one number from
    each batch, and the batches differ in their samples or tokens, or the key is named like a score such as F1.
    """

    name = "mean-of-batch-means"
    bad = (
        'self.losses.append(loss)\nself.log("val_loss", torch.stack(self.losses).mean())  # in on_validation_epoch_end'
    )
    good = 'self.log("val_loss", loss, batch_size=len(y))  # in validation_step'

    def start(self) -> None:
        super().start()
        self._before: dict[bool, dict[Path, tuple[object, object]]] = {}
        self._growing: dict[bool, list[Path]] = {}
        self._means: dict[bool, dict[str, tuple[float, float, _Batches]]] = {True: {}, False: {}}
        self._counted: dict[bool, int] = {}  # the batches of the earlier dataloaders

    def begin(self, training: bool) -> bool:
        self._before[training] = {path: _mark(held) for path, held in lists_and_numbers(self.trainer.module).items()}
        self._growing[training], self._means[training], self._counted[training] = [], {}, 0
        return True

    def follow(self, training: bool, samples: int | None) -> bool:
        if self.batches[training].count == self._counted[training] + 1:  # a dataloader's first batch
            before, now = self._before[training], lists_and_numbers(self.trainer.module)
            changed = {path: None for path, held in now.items() if _has_grown(before.get(path), held)}
            outermost = [path for path in changed if not any(path[:n] in changed for n in range(len(path)))]
            self._growing[training] = sorted(outermost, key=len)[:_MOST_SUMS]
        return bool(self._growing[training])

    def on_batches_end(self, event: events.BatchesEnded) -> None:
        training = event.at.training
        if (batches := self.batches.get(training)) is None:
            return
        batches.tokens = batches.tokens or self.tokens.varying(training, event.loader)
        counts, self._counted[training] = {batches.count, batches.count - self._counted[training]}, batches.count
        for path in self._growing[training]:
            with suppress(AttributeError, LookupError, RuntimeError, TypeError, ValueError):  # it holds other things
                for code, mean, precision in _plain_means(self.trainer.module, path, counts):
                    self._means[training][code] = mean, precision, batches

    def on_epoch_end(self, event: events.EpochEnded) -> Findings:
        self.batches.pop(event.at.training, None)
        self.update_watch()
        keys = [key for key in event.totals if key.hook.endswith("epoch_end") and names.is_about_the_data(key.name)]
        logged = {key: REDUCTIONS[key.reduction].result(event.totals[key]) for key in keys}
        for means in (self._means[event.at.training], self._means[False]):  # a training hook may log the validation's
            for code, (mean, precision, batches) in list(means.items()):
                same = [k for k in keys if any(not differs(logged[k], s * mean, tolerance=precision) for s in (1, 100))]
                # Other keys with the same number, such as a best-so-far, follow from the one that is named like it.
                if same and mean:
                    del means[code]
                    key = max(same, key=lambda key: len({*names.words(key.name)} & {*names.words(code)}))
                    yield from self._judge(key, f"it is the plain mean of `{code.strip()}`", batches)

    def _judge(self, key: Key, what: str, batches: _Batches) -> Findings:
        if len(batches.samples) > 1:
            yield self.hint(key, f"{key.tag!r} likely weighs all batches alike, although their sizes differ: {what}.")
        elif batches.tokens:
            yield self.hint(key, self.about_tokens(key, what, batches))
        elif score := names.score_of(key.name):
            yield self.hint(key, f"{key.tag!r} is likely {score.description}, and no mean of the batches' is: {what}.")


def _mark(held: Any) -> tuple[object, object]:
    """Return a marker that tells later, without reading the device, whether a list or a number has changed."""
    if isinstance(held, Tensor):
        return held, None if held.is_inference() else held._version
    return None, len(held) if isinstance(held, list) else held


def _has_grown(before: tuple[object, object] | None, held: Any) -> bool:
    if isinstance(held, list):
        return bool(held) and (before is None or len(held) != before[1])
    if isinstance(held, Tensor):
        return before is None or before[0] is not held or held.is_inference() or held._version != before[1]
    return not isinstance(held, int) and (before is None or bool(held != before[1]))


def _plain_means(module: object, path: Path, counts: set[int]) -> Iterator[tuple[str, float, float]]:
    """Yield the code, the mean and the precision of a sum, or of each column of a list with one entry a batch."""
    held, code = part_at(module, path), code_for(path, "self")
    if not isinstance(held, list):
        yield from (
            (code + " " * at, float(held) / count, _precision(held)) for at, count in enumerate(counts) if count > 1
        )
    elif len(held) in counts:
        for name in fields_of(held[0]):
            column = held if name is None else [entry[name] for entry in held]
            numbers = [float(value.detach() if isinstance(value, Tensor) else value) for value in column]
            if len(set(numbers)) > 1:
                yield code + f"[...][{name!r}]" * (name is not None), sum(numbers) / len(numbers), _precision(column[0])


def _precision(value: object) -> float:
    return max(1e-5, 2 * torch.finfo(value.dtype).eps if isinstance(value, Tensor) else 0)
