"""Follows the module's Metric objects by their update counts, for the rules that need their past."""

import warnings
import weakref
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

from torch import Tensor
from torchmetrics import Metric

from lightning_logfix._audit import names
from lightning_logfix._audit.observe.base import Watcher
from lightning_logfix._audit.observe.metric_behind_value import HookResults
from lightning_logfix._audit.observe.metric_paths import python_path, route, unit
from lightning_logfix._audit.observe.results_changed_in_place import InPlaceChanges
from lightning_logfix._torchmetrics import state as metric_state
from lightning_logfix._torchmetrics.state import updates
from lightning_logfix._torchmetrics.value_in_result import Entry, number_at
from lightning_logfix._types import events
from lightning_logfix._types.keys import Key
from lightning_logfix._types.metric_state import MetricState
from lightning_logfix._utils.random_state import random_state_kept

_MAX_COPIED = 1_000_000
_MAX_SEARCHES = 8  # epochs in which to look for a key among the numbers of the results
User = tuple[str, int | None]  # "training", "validation" or "test", and the dataloader
# Who last updated each Metric. For the whole process, because a model goes from a fit to a test.
_users: dict[int, User] = {}


class Origin(NamedTuple):
    """The Metric that a logged value came out of."""

    path: str  # the code after `self.`
    metric: Metric
    computed: bool  # by `compute()`, not by `forward`
    entry: Entry | None = ()  # its place in the result: empty for all of that, None if it was worked out from it


@dataclass
class Span:
    """What happened to one Metric's update count during one pass over the batches."""

    start: int
    state: MetricState | None  # at the start, unless it was empty or too large
    previous_user: User | None
    user: User
    from_sanity_check: bool
    after_first_batch: int | None = None
    end: int | None = None
    mark: int | None = None  # the count when this stage last had the Metric to itself
    was_updated: bool = False

    @property
    def other_user(self) -> User | None:
        """The other stage or dataloader whose data was still in the Metric when these batches added to it."""
        return self.previous_user if self.carries and self.previous_user != self.user else None

    def observe(self, count: int) -> None:
        """Note the Metric's update count, and whether this stage has updated it."""
        self.was_updated |= count not in (0, self.start if self.mark is None else self.mark)
        self.mark = count

    @property
    def carries(self) -> bool:
        """Whether the batches added to data that the Metric already had.

        An equal count may be a reset and one update.
        """
        return self.after_first_batch is not None and self.after_first_batch > self.start > 0


class Use(NamedTuple):
    """A plain value that came out of a Metric, and that an epoch-end hook logged."""

    key: Key
    origin: Origin
    span: Span
    updates: int
    alone: float | None  # the result over the span's batches alone
    certain: bool = True  # else it is known only that the Metric was computed ahead of the call


class MetricHistory(Watcher):
    """Keeps each Metric's updates by stage, and the keys that come out of it. It hears each event before the rules."""

    name = "Metric objects"

    def start(self) -> None:
        self.metrics: dict[str, Metric] = {}  # by the code after `self.`
        self._dotted: dict[int, str] = {}  # each one's name among the submodules
        self._all: list[Metric] = []
        self._paths: dict[int, str] = {}
        self._hook_results = HookResults()
        self._unexplained: dict[Key, int] = {}  # the hooks' other keys, each with the number of results ahead of it
        self._searches: Counter[Key] = Counter()
        self._numbers: dict[Key, object] = {}  # the first of each of those keys
        self._last_origin = 0
        self.loops: dict[bool, dict[int, Span]] = {True: {}, False: {}}  # by whether it is training, then by Metric
        self.spans: dict[bool, dict[int, Span]] = {True: {}, False: {}}  # the same for the current dataloader
        self.changed_by_validation: set[int] = set()
        self.before_validation: dict[int, MetricState | None] = {}
        self._uses: list[Use] = []
        self.batch_origins: dict[Key, Origin] = {}  # by each key's first value
        self._in_place = InPlaceChanges(lambda: self._hook_results.is_listening)
        self._objects: dict[Key, Metric] = {}
        self.logged_as_objects: set[int] = set()
        self._measured: Counter[Key] = Counter()
        self._aside: dict[int, tuple[metric_state.Mark, Span | None, object]] = {}  # `result_over`'s last, by Metric
        self._sanity_counts: dict[int, int] = {}
        self._paused: dict[int, int] = {}

    def on_batches_start(self, event: events.BatchesStarted) -> None:
        self._forget_results()
        found, self.metrics, self._paths = self.trainer.all_metrics(), {}, {}
        self._dotted = {id(metric): dotted for dotted, metric in found.items()}
        for dotted, metric in found.items():
            path = self._paths[id(metric)] = python_path(self.trainer.module, dotted, metric)
            while path in self.metrics:  # a callback's attribute of the same name
                path += " "
            self.metrics[path] = metric
        self._all = list(self.metrics.values())
        user = "validation" if event.at.sanity else event.at.stage, event.loader
        spans = self.spans[event.at.training] = {}
        self.watches_batches = False
        if event.at.training and not event.from_start:  # what came before the resume is unknown
            self.loops[True], self._uses = spans, []
            return
        for metric in self.metrics.values():
            count = updates(metric)
            if count < self._sanity_counts.get(id(metric), 0):
                del self._sanity_counts[id(metric)]
            state = self.copy(metric) if count else None
            spans[id(metric)] = Span(count, state, _users.get(id(metric)), user, id(metric) in self._sanity_counts)
        if event.at.training:
            self.changed_by_validation, self.before_validation = set(), {}
        if event.from_start:
            self.loops[event.at.training] = spans
        self._uses, self._unexplained = [], {}
        self.watches_batches = bool(spans)

    def path(self, metric: Metric, key: Key) -> str:
        """Return the code for a Metric, after `self.`."""
        return self._paths.get(id(metric)) or python_path(self.trainer.module, key.metric or "metric", metric)

    def unit(self, metric: Metric, key: Key) -> tuple[str, bool]:
        """Return the code for a Metric or for the collection or wrapper around it, and whether that is a submodule."""
        steps = route(self.trainer.module, self._dotted.get(id(metric), ""), metric)
        return unit(steps).path if steps else self.path(metric, key), bool(steps)

    def on_batch(self, event: events.BatchEnded) -> None:
        self.watches_batches = False
        for metric in self.metrics.values():
            if (span := self.spans[event.training].get(id(metric))) is not None:
                span.after_first_batch = updates(metric)
                span.observe(span.after_first_batch)

    def on_batches_end(self, event: events.BatchesEnded) -> None:
        for metric in self.metrics.values():
            if (span := self.spans[event.at.training].get(id(metric))) is not None:
                span.end = updates(metric)
        for key, origin in self.batch_origins.items():
            if self._in_place.is_changed_before_logging(key):
                self.batch_origins[key] = origin._replace(entry=None)
        self._note_user(event.at.training)
        self._hook_results.listen(self.metrics)

    def _note_user(self, training: bool) -> None:
        for metric in self.metrics.values():
            span = self.spans[training].get(id(metric))
            if span is None:
                continue
            count, mark = updates(metric), span.mark
            span.observe(count)
            if span.was_updated and (count != mark or id(metric) not in self.changed_by_validation):
                if id(metric) not in _users:
                    weakref.finalize(metric, _users.pop, id(metric), None)
                _users[id(metric)] = span.user

    def on_validation_start(self, event: events.ValidationStarted) -> None:
        self._note_user(True)
        spans, whole = self.spans[True], event.at.epoch_is_over
        used = [m for m in self.metrics.values() if id(m) in spans and spans[id(m)].was_updated and updates(m)]
        self._paused = {id(metric): updates(metric) for metric in used}
        self.before_validation = {
            id(m): self.copy(m) if whole and id(m) not in self.changed_by_validation else None for m in used
        }

    def on_value(self, event: events.ValueLogged) -> None:
        _, key, value = event
        if not key.hook.endswith("epoch_end"):
            if key.per_batch and (origin := self.origin(value)):
                self.batch_origins[key] = origin
                self._in_place.watch(key, origin.metric, cast(Tensor, value))
            return
        found = self._hook_results.by_identity(value)
        if found is None and (origin := self.origin(value, all_of_them=False)) and origin.computed:
            self._use(key, origin.metric, origin.entry)  # from before these hooks
            return
        if found is None and self._hook_results.all and self._searches[key] < _MAX_SEARCHES:
            self._searches[key] += 1
            number = self.trainer.device.read([value])[0] if type(value) is Tensor else value
            found = self._hook_results.by_number(number) if isinstance(number, float) else None
            # Too many constants are these.
            found = None if number in (0, 1, 100) and (found is None or found[1] is None) else found
            if found is None and self._numbers.setdefault(key, number) != number:  # a constant comes from no Metric
                self._unexplained[key] = len(self._hook_results.all)
        if found is not None:
            found[0].is_logged = True
            self._use(key, found[0].metric, found[1])

    def _use(self, key: Key, metric: Metric, entry: Entry | None, certain: bool = True) -> None:
        spans = [span for stage in (key.training, not key.training) if (span := self.loops[stage].get(id(metric)))]
        # A hook may log the other stage's Metric.
        if (span := next((span for span in spans if span.was_updated), spans[0] if spans else None)) is None:
            return
        alone, is_whole = None, updates(metric) >= (span.end or 0)
        if entry is not None and span.carries and is_whole and self._measured[key] < 3:  # `compute` can be costly
            self._measured[key] += 1
            alone = self.result_over(metric, span, entry)
        origin = Origin(self.path(metric, key), metric, True, entry)
        self._uses.append(Use(key, origin, span, updates(metric), alone, certain))

    def on_metric(self, event: events.MetricLogged) -> None:
        self.logged_as_objects.add(id(event.metric))
        self._objects[event.key] = event.metric

    def on_hooks_end(self, event: events.EpochHooksEnded) -> None:
        """Guess where each unlogged result went: into the first key after it that no result explains."""
        unexplained, self._unexplained = self._unexplained, {}
        known = {id(use.origin.metric) for use in self._uses} | self.logged_as_objects
        start = 0
        for key, stop in unexplained.items():
            for result in self._hook_results.all[start:stop] if names.is_about_the_data(key.name) else ():
                if id(result.metric) not in known:
                    known.add(id(result.metric))
                    self._use(key, result.metric, None, certain=False)
                start = stop

    def on_epoch_end(self, event: events.EpochEnded) -> None:
        self._forget_results()

    def close(self) -> None:
        self._forget_results()
        self._in_place.close()

    def _forget_results(self) -> None:
        self._hook_results.close()
        self._aside.clear()

    def uses(self, training: bool) -> list[Use]:
        """Return the Metric results that this stage's epoch-end hooks have logged as plain values."""
        return [use for use in self._uses if use.key.training == training]

    def results(self, training: bool) -> dict[Key, Metric]:
        """Return, at an epoch's end, the stage's keys whose value is a Metric's whole result, with their Metrics."""
        origins = self.batch_origins | {use.key: use.origin for use in self._uses}
        found = {key: origin.metric for key, origin in origins.items() if origin.entry == ()} | self._objects
        return {key: metric for key, metric in found.items() if key.training == training}

    def on_evaluation_end(self, event: events.EvaluationEnded) -> None:
        for metric in self.metrics.values():
            count, span = updates(metric), self.loops[False].get(id(metric))
            if id(metric) in self.spans[True]:
                self.spans[True][id(metric)].mark = count
            if self._paused.get(id(metric), count) != count:
                self.changed_by_validation.add(id(metric))
            if event.at.sanity and span is not None and count > span.start:
                self._sanity_counts[id(metric)] = count
        self._paused, self._uses = {}, []

    def origin(self, value: object, all_of_them: bool = True) -> Origin | None:
        """Find the Metric that has just returned this tensor. Unless `all_of_them`, it looks at a few hundred."""
        count = len(self._all) if isinstance(value, Tensor) else 0
        for offset in range(count if all_of_them else min(count, 256)):  # a collection's are logged in their order
            metric = self._all[at := (self._last_origin + offset) % count]
            if (found := metric_state.find_in_last_results(metric, value)) is not None:
                self._last_origin = at
                return Origin(self._paths[id(metric)], metric, *found)
        return None

    @staticmethod
    def copy(metric: Metric) -> MetricState | None:
        """Return a copy of the Metric's state, or None if that is too large."""
        return metric_state.snapshot(metric) if metric_state.elements(metric) <= _MAX_COPIED else None

    def result_over(self, metric: Metric, span: Span, entry: Entry | None = ()) -> float | None:
        """Compute this rank's result over the span's batches alone, if that can be measured.

        The entries of one result, such as a score for each class, share a `compute`.
        """
        if entry is None:
            return None
        since = span if span.carries else None
        if (known := self._aside.get(id(metric))) is None or known[1] is not since or not known[0].is_current():
            if since is None:
                state: MetricState | None = metric_state.snapshot(metric)
            else:
                state = None if since.state is None else metric_state.since(metric, since.state)
            result = None if state is None else self._compute(metric, state)
            known = self._aside[id(metric)] = metric_state.Mark(metric), since, result
        return _number(known[2], entry)

    def result(self, metric: Metric, state: MetricState | None, entry: Entry | None = ()) -> float | None:
        """Compute this rank's result from `state`, or the present state. None if that does not give one number."""
        return None if entry is None else _number(self._compute(metric, state or metric_state.snapshot(metric)), entry)

    def _compute(self, metric: Metric, state: MetricState) -> object:
        """Compute a state's result without changing the Metric. None if that fails, or may start a collective."""
        if self.trainer.world_size > 1 and metric_state.has_users_code(metric):
            return None
        # Some Metrics draw random numbers in `compute`, and some refuse small data.
        with random_state_kept(self.trainer.device.device), warnings.catch_warnings(), suppress(Exception):
            warnings.simplefilter("ignore")
            with self._hook_results.paused():
                return metric_state.compute_aside(metric, state)
        return None


def _number(result: Any, entry: Entry) -> float | None:
    with suppress(AttributeError, LookupError, TypeError):  # other data may give other entries
        result = number_at(result, entry) if entry else result
        return float(result) if isinstance(result, Tensor) and result.numel() == 1 else None
    return None
