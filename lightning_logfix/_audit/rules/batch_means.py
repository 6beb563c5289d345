"""Rules about means that the user takes over batch means."""

import ast
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product
from typing import NamedTuple

from torch import Tensor

from lightning_logfix._audit import tallies, weighing
from lightning_logfix._audit.flow import edits, meaning
from lightning_logfix._audit.flow import expressions as ex
from lightning_logfix._audit.flow.meaning import Kind
from lightning_logfix._audit.flow.trace import Logged, Trace
from lightning_logfix._audit.rule import Rule
from lightning_logfix._audit.tallies import Feed, Irregular, ListTally, MetricTally, Path, SumTally, Tally
from lightning_logfix._audit.watcher import Findings, differs, words
from lightning_logfix._audit.weighing import Counter, Means, Scalar, Weighing
from lightning_logfix._metrics.means import is_plain_mean
from lightning_logfix._metrics.state import updates
from lightning_logfix._model import events
from lightning_logfix._model.keys import Key
from lightning_logfix._reduce.reductions import REDUCTIONS

_TRIES = 5  # epochs of each stage in which to look
_SCALES = (1, 100)  # a mean may be logged in percent


@dataclass(eq=False)
class _Suspect:
    """A tally that may be one of batch means, over the dataloaders so far."""

    tally: Tally
    feed: Feed | None  # None if the source does not show one statement
    kind: Kind
    counter: Counter
    weighing: Weighing
    loaders: set[int | None] = field(default_factory=set)


class _Measured(NamedTuple):
    """A suspect's two means at the end of a dataloader."""

    suspect: _Suspect
    means: Means
    loaders: int
    scale: int = 1


class _MeanOfMeans(Rule, ABC):
    """Looks for tallies after a dataloader's first batch, and follows only those that may hold batch means."""

    varies_with = "batches"

    def start(self) -> None:
        self._suspects: dict[bool, list[_Suspect]] = {True: [], False: []}  # all by whether it is training
        self._measured: dict[bool, list[_Measured]] = {True: [], False: []}
        self._starting: dict[bool, events.BatchesStarted] = {}
        self._loader: dict[bool, int | None] = {}
        self._epochs = {True: 0, False: 0}
        self._traces: dict[str, Trace] = {}
        self._done: set[tuple[bool, str]] = set()

    def before_first_batch(self, training: bool) -> bool:
        """False if there is nothing to look for."""
        return True

    def is_weighed(self, tally: Tally) -> bool:
        """Fix mode weighs its batches by their samples."""
        return False

    @abstractmethod
    def new_tallies(self, training: bool) -> Iterator[Tally]:
        """Those that the first batch has begun."""

    @abstractmethod
    def keys_of(self, measured: _Measured, event: events.EpochEnded) -> list[Key]:
        """The keys that have the plain mean."""

    @abstractmethod
    def account(self, measured: _Measured, key: Key) -> tuple[str, str]:
        """The cause, and the fix."""

    def on_batches_start(self, event: events.BatchesStarted) -> None:
        training = event.at.training
        self._loader[training] = event.loader
        self._starting.pop(training, None)
        if event.from_start or training:
            self._suspects[training], self._measured[training] = [], []
        is_whole = event.from_start or not training
        if is_whole and not event.at.sanity and self._epochs[training] < _TRIES and self.before_first_batch(training):
            self._starting[training] = event
        self._update_watch()

    def _update_watch(self) -> None:
        self.watches_batches = bool(self._starting) or any(self._suspects.values())

    def on_batch(self, event: events.BatchEnded) -> None:
        suspects = self._suspects[event.training]
        if (started := self._starting.pop(event.training, None)) is not None:
            suspects += self._new_suspects(started, event.batch)
            self._update_watch()
        for suspect in list(suspects):
            try:
                if (value := suspect.tally.take()) is not None:
                    if (count := suspect.counter.of(event.batch)) is None:
                        raise Irregular
                    suspect.weighing.add(value, count)
                    suspect.loaders.add(self._loader[event.training])
            except Irregular:
                suspects.remove(suspect)
                self._update_watch()

    def _new_suspects(self, started: events.BatchesStarted, batch: object) -> Iterator[_Suspect]:
        at, loader = started.at, weighing.loader_of(self.trainer, started.at.training, started.loader)
        samples_matter = started.loader is not None or not weighing.has_equal_batches(loader)
        if not (samples_matter or weighing.has_sequences(batch)):
            return
        for tally in self.new_tallies(at.training):
            if (at.training, tally.name) in self._done:
                continue
            if at.stage not in self._traces:
                self._traces[at.stage] = Trace.of_batches(self.trainer.module, at.stage)
            feeds = tally.feeds(self._traces[at.stage])
            kinds = {meaning.kind_of(feed.value) for feed in feeds} or {Kind.UNKNOWN}
            if not kinds & {Kind.MEAN, Kind.UNKNOWN} or (isinstance(tally, SumTally) and not feeds):
                continue
            feed = feeds[0] if len(feeds) == 1 else None
            tokens = meaning.tokens_of(feed.value) if feed else None
            counter = weighing.token_counter(tokens, batch)
            if counter is None and tokens is not None and tokens.is_selection:  # such as the pixels with a label
                counter = weighing.entry_counter(tokens, batch, "targets")
            elif counter is None and samples_matter:
                counter = weighing.sample_counter(batch, loader)
            if counter is not None and not (counter.unit == "samples" and counter.is_sure and self.is_weighed(tally)):
                kind = Kind.MEAN if kinds == {Kind.MEAN} else Kind.UNKNOWN
                yield _Suspect(tally, feed, kind, counter, Weighing(self.trainer.device, tally.start))

    def on_batches_end(self, event: events.BatchesEnded) -> None:
        training = event.at.training
        for suspect in self._suspects[training]:
            means = suspect.weighing.means() if event.loader in suspect.loaders else None
            if means is not None and means.differ() and suspect.tally.is_unweighted():
                self._measured[training].append(_Measured(suspect, means, len(suspect.loaders)))

    def on_epoch_end(self, event: events.EpochEnded) -> Findings:
        training = event.at.training
        if event.at.sanity:
            return
        self._epochs[training] += 1
        self._suspects[training] = []
        self._update_watch()
        for stage in (training, False) if training else (False,):  # a training hook may log the validation's mean
            for scale, measured in product(_SCALES, reversed(self._measured[stage])):
                if (stage, measured.suspect.tally.name) not in self._done:
                    yield from self._judge(
                        measured._replace(means=measured.means.times(scale), scale=scale), stage, event
                    )

    def _judge(self, measured: _Measured, stage: bool, event: events.EpochEnded) -> Findings:
        suspect = measured.suspect
        # Other keys with the same number, such as a best-so-far, follow from the first.
        for key in self.keys_of(measured, event)[:1]:
            names = (key.name, suspect.tally.name)
            is_sure = suspect.kind is Kind.MEAN and suspect.counter.is_sure
            is_likely = suspect.kind is Kind.MEAN or any(map(meaning.named_like_a_loss, names))
            is_shared = key.loader is not None and measured.loaders > 1  # another rule's mistake
            if not is_likely or is_shared or meaning.named_like_no_mean(key.name):
                continue
            self._done.add((stage, suspect.tally.name))
            cause, fix = self.account(measured, key)
            message = (
                f"{key.tag!r} {'' if is_sure else 'likely '}weighs all batches alike, although their numbers of"
                f" {suspect.counter.unit} differ: {cause}."
            )
            correct = self.if_alone(measured.means.weighted) if suspect.counter.is_sure else None
            yield self.finding(key, message, fix, event.published.get(key), correct)


def _with_the_plain_mean(means: Means, event: events.EpochEnded) -> list[Key]:
    """The keys of epoch-end hooks under which this rank has logged it."""
    keys = [key for key in event.totals if key.hook.endswith("epoch_end") and key.reduction != "cumsum"]
    return [key for key in keys if means.is_plain(REDUCTIONS[key.reduction].result(event.totals[key]))]


class UnweightedMeanMetric(_MeanOfMeans):
    """A `MeanMetric` is given each batch's mean, and no weight.

    It then weighs all batches alike, so each sample of a short last batch counts for more than the others.
    Fix mode weighs each batch by its samples; in training only if the Metric or what its `compute()` returns
    is logged. It still reports the others, and a mean over tokens. LogFix reads from your source whether the
    value is a mean over the batch, or else goes by its name and says "likely". It reports only if the right
    weights give another number.
    """

    name = "unweighted-mean-metric"
    varies_with = "batches"
    bad = 'self.val_loss(loss)\nself.log("val_loss", self.val_loss)'
    good = 'self.val_loss(loss, weight=len(y))\nself.log("val_loss", self.val_loss)'

    def start(self) -> None:
        super().start()
        self._empty: dict[bool, list[MetricTally]] = {}

    def before_first_batch(self, training: bool) -> bool:
        # A batch from several dataloaders has several sizes.
        found = () if training and len(self.trainer.dataloaders(True)) > 1 else self.metrics.metrics.items()
        self._empty[training] = [MetricTally(path, m) for path, m in found if is_plain_mean(m) and not updates(m)]
        return bool(self._empty[training])

    def is_weighed(self, tally: Tally) -> bool:
        return self.options.fixes and self.options.mends and id(vars(tally)["metric"]) in self.metrics.logged_as_objects

    def new_tallies(self, training: bool) -> Iterator[Tally]:
        return (tally for tally in self._empty.pop(training) if updates(tally.metric) == 1)

    def keys_of(self, measured: _Measured, event: events.EpochEnded) -> list[Key]:
        metric = vars(measured.suspect.tally)["metric"]
        objects = [logged.key for logged in event.metrics if logged.metric is metric]
        uses = self.metrics.uses(event.at.training)
        computed = [use.key for use in uses if use.origin.metric is metric and use.certain]
        keys = [key for key in objects + computed if key in event.published]
        weighed = [key for key in keys if event.has_mended(key, "weight")]
        if weighed and measured.suspect.counter.unit == "samples":
            return []
        if self.keys.mesh.count == 1:
            wrong = [key for key in weighed if differs(event.published[key], measured.means.weighted)]
            keys = [key for key in keys if key in wrong or measured.means.is_plain(event.published[key])]
        return keys + _with_the_plain_mean(measured.means, event)

    def account(self, measured: _Measured, key: Key) -> tuple[str, str]:
        feed, counter = measured.suspect.feed, measured.suspect.counter
        cause = "its MeanMetric gets each batch's mean, and no weight"
        weight = feed and ex.in_local_names(counter.expression, feed.place.before)
        if feed and feed.call and weight and edits.is_editable(feed.place):
            call = feed.call.written
            statement = edits.with_change(feed.place, call, edits.with_keyword(call, "weight", weight))
            return cause, edits.at("in place of", feed.place, key, statement)
        return cause, self.advice.in_words(
            key, f"pass the batch's number of {counter.unit} to the MeanMetric as `weight`"
        )


class MeanOfBatchMeans(_MeanOfMeans):
    """Batch means are kept in a list or added up, and their plain mean is logged at the epoch's end.

    That weighs all batches alike, so each sample of a short last batch counts for more than the others.
    LogFix follows the lists and sums on the module. It reports only if the logged number is their plain
    mean, and the right weights give another.
    """

    name = "mean-of-batch-means"
    varies_with = "batches"
    bad = (
        'self.losses.append(loss)\nself.log("val_loss", torch.stack(self.losses).mean())  # in on_validation_epoch_end'
    )
    good = 'self.log("val_loss", loss, batch_size=len(y))  # in validation_step'

    def start(self) -> None:
        super().start()
        self._before: dict[bool, tuple[set[Path], dict[Path, Scalar]]] = {}

    def before_first_batch(self, training: bool) -> bool:
        found = tallies.lists_and_numbers(self.trainer.module)
        filled = {path for path, value in found.items() if isinstance(value, list) and value}
        numbers = {path: value for path, value in found.items() if isinstance(value, int | float | Tensor)}
        copies = {path: n.detach().clone() if isinstance(n, Tensor) else n for path, n in numbers.items()}
        self._before[training] = filled, copies
        return True

    def new_tallies(self, training: bool) -> Iterator[Tally]:
        module, (filled, numbers) = self.trainer.module, self._before.pop(training)
        found = tallies.lists_and_numbers(module)
        begun = {p: held for p, held in found.items() if isinstance(held, list) and len(held) == 1 and p not in filled}
        for path, entries in begun.items():
            yield from (ListTally(module, path, name) for name in tallies.fields_of(entries[0]))
        followed = {suspect.tally.path for suspect in self._suspects[training]}
        for path, value in found.items():
            if isinstance(value, list | int) or path[:-1] in begun or path[:-2] in begun:
                continue
            start = numbers.get(path, 0)
            if isinstance(value, Tensor) or isinstance(start, Tensor) or value != start:
                tally = SumTally(module, path, start)
                if tally.path not in followed:
                    yield tally

    def keys_of(self, measured: _Measured, event: events.EpochEnded) -> list[Key]:
        own = set(words(measured.suspect.tally.name))  # two lists may hold the same numbers
        return sorted(_with_the_plain_mean(measured.means, event), key=lambda key: -len(own & set(words(key.name))))

    def account(self, measured: _Measured, key: Key) -> tuple[str, str]:
        suspect = measured.suspect
        cause = f"it is the plain mean of the batch means in `{vars(suspect.tally)['source']}`"
        logged = Trace(self.trainer.module, [key.hook]).logged(key)
        fix = self._logged_in_step(suspect, key, logged, measured.scale) or _repeated(
            suspect, key, logged, self.trainer.module
        )
        what = f"log the value in the step, with on_epoch=True and the number of {suspect.counter.unit} as batch_size"
        return cause, fix or self.advice.in_words(key, what)

    def _logged_in_step(self, suspect: _Suspect, key: Key, logged: Logged | None, scale: int) -> str | None:
        """Lightning takes the mean, and the call in the epoch's hook goes."""
        if suspect.feed is None or logged is None or suspect.loaders != {None}:
            return None
        place, hook, call = suspect.feed.place.in_hook, logged.call.place, logged.call.written
        is_alone = isinstance(hook.statement, ast.Expr) and hook.statement.value is call and ex.called(call) == "log"
        if not is_alone or hook.in_loop or hook.caller or suspect.feed.place.in_loop:
            return None
        if isinstance(place.statement, ast.Return) or not (edits.is_editable(place) and edits.is_editable(hook)):
            return None
        size = ex.in_local_names(suspect.counter.expression, place.after)
        value = ex.in_local_names(meaning.bare(suspect.feed.value), place.after)
        source = value.id if isinstance(value, ast.Name) else getattr(suspect.tally, "last", None)
        if size is None or source is None:
            return None
        source = source if scale == 1 else f"{scale} * {source}"
        arguments = [repr(key.name), source, "on_step=False", "on_epoch=True", f"batch_size={ast.unparse(size)}"]
        arguments += ["prog_bar=True"] * key.prog_bar + ["logger=False"] * (not key.logger)
        arguments += ["sync_dist=True"] * (self.trainer.world_size > 1 or ex.keyword(call, "sync_dist") is not None)
        code = f"{next(iter(place.before))}.log({', '.join(arguments)})"
        return edits.at("after", place, key, code) + "\npass  # the step logs it now"


def _repeated(suspect: _Suspect, key: Key, logged: Logged | None, module: object) -> str | None:
    """One entry per sample, for a list that one statement fills for several keys, stages or dataloaders."""
    feed, tally = suspect.feed, suspect.tally
    if not (feed and feed.call and logged and isinstance(tally, ListTally) and tally.field is None):
        return None
    size, call = ex.in_local_names(suspect.counter.expression, feed.place.before), feed.call.written
    calls = [part for part in ex.parts(logged.value) if isinstance(part, ast.Call) and ex.called(part) == "len"]
    lengths = [argument for part in calls for argument in part.args]
    divides_by_length = ex.called(meaning.bare(logged.value)) in ("mean", "fmean", "average") or any(
        ex.may_be_at(length, module, tally.path) for length in lengths
    )
    if not (size and divides_by_length and edits.is_editable(feed.place) and isinstance(call.func, ast.Attribute)):
        return None
    size = size if suspect.counter.unit == "samples" else ex.filled("int(n)", n=size, int=ex.known("int", int))
    extended = ex.filled("owner.extend([value] * size)", owner=call.func.value, value=call.args[0], size=size)
    return edits.at("in place of", feed.place, key, edits.with_change(feed.place, call, extended))
