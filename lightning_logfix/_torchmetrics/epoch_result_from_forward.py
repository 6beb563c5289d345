"""Logs a Metric's result over the whole epoch, when the user has logged what its `forward` returned for each batch.

The mean of each batch's F1 is not the F1 of the data. So the batches' states are merged beside the Metric, which
stays as it is, and their result takes the place of the mean. The mean is still kept, for when that cannot be done.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_logfix._torchmetrics import state as metric_state
from lightning_logfix._torchmetrics.calls import Arguments, BatchResult, MetricCalls
from lightning_logfix._torchmetrics.duplicate_states import DuplicateRankFilter
from lightning_logfix._torchmetrics.mean_weights import is_plain_mean
from lightning_logfix._torchmetrics.over_epoch_metric import Ranks
from lightning_logfix._torchmetrics.value_in_result import (
    Entry,
    ResultIndex,
    entry_in,
    is_altered,
    number_at,
    tensors_in,
)
from lightning_logfix._types.errors_and_warnings import warn
from lightning_logfix._types.keys import Key
from lightning_logfix._types.metric_state import MetricState
from lightning_logfix._types.rank_message_topics import Topic
from lightning_logfix._utils.random_state import random_state_kept


class Source(NamedTuple):
    """The number of a Metric's result that a key stands for, and the state to compute it from."""

    metric: Metric
    entry: Entry
    state: MetricState | None = None


class _Call(NamedTuple):
    """One logged batch value."""

    key: Key
    result: BatchResult


@dataclass(frozen=True)
class RankResult:
    """What one rank tells the others about a key that can get its Metric's own result."""

    state: str  # the first key that has the same state
    over_ranks: bool
    needs_all: bool  # the value was computed over all ranks, also those that did not log it


class ComputedResults:
    """Finds the Metric whose `compute()` has returned a value that an epoch-level hook logs."""

    def __init__(self, calls: MetricCalls) -> None:
        self._calls = calls
        self._index: ResultIndex[tuple[Metric, object, object]] = ResultIndex()

    def source_of(self, value: object) -> Source | None:
        """Return the Metric and entry that a value came from, or None if unknown or changed since. Reads the device."""
        computed, self._calls.computed = self._calls.computed, []
        for found in computed:
            for _, tensor in tensors_in(found[1]):
                self._index.add(tensor, found)
        if not isinstance(value, Tensor) or (known := self._index.find(value)) is None:
            return None
        metric, result, copy = known
        entry = entry_in(result, value)
        return None if entry is None or is_altered(value, copy, entry) else Source(metric, entry)

    def clear(self) -> None:
        self._index, self._calls.computed = ResultIndex(), []


class MergedBatchResults:
    """Tracks one stage's keys that log a Metric's batch results, and merges the batches' states for each."""

    def __init__(self, calls: MetricCalls) -> None:
        self._calls = calls
        self.plain: set[str] = set()  # the keys that have had any other value, in any epoch
        self.sources: dict[str, Source] = {}
        self.partial: set[str] = set()  # their states lack a batch of this epoch
        self.void: set[int] = set()  # the ids of the Metrics to which this batch has given only a repeated sample
        self._open: list[_Call] = []
        self._several: set[str] = set()  # the keys of a `MeanMetric` that has got several values, or a weight, at once
        self._altered: dict[str, Tensor] = {}  # whether the user changed the value in place before logging it
        self._looked_at = 0

    def add_call(self, key: Key, value: object, original: object, counts: bool) -> bool:
        """Note a logged value, and tell whether all of the key's values so far were one Metric's batch results.

        `value` may be a copy of `original`.
        """
        found = None if key.id in self.plain else self._find(original)
        source = self.sources.get(key.id)
        if found is None or (source and (source.metric is not found[1][0] or source.entry != found[0])):
            self.plain.add(key.id)
            self.sources.pop(key.id, None)
            return False
        if counts and isinstance(value, Tensor):
            entry, result = found
            metric, altered = result[0], is_altered(value, result[2], entry)
            self._altered[key.id] = altered | self._altered[key.id] if key.id in self._altered else altered
            self.sources.setdefault(key.id, Source(metric, entry))
            self._open.append(_Call(key, result))
            if is_plain_mean(metric) and result[4] is None:
                self._several.add(key.id)
        return True

    def take_over(self, key_id: str, source: Source) -> None:
        """Continue a key from a checkpoint's state."""
        self.sources[key_id] = source
        self._several.add(key_id)

    def drop_batch(self) -> None:
        self._open = []

    def _find(self, value: object) -> tuple[Entry, BatchResult] | None:
        results = self._calls.results
        for offset in range(len(results)):  # a collection's results are logged in their order
            at = (self._looked_at + offset) % len(results)
            if (entry := entry_in(results[at][1], value)) is not None:
                self._looked_at = at
                return entry, results[at]
        return None

    def end_batch(self) -> None:
        """Merge the batch's states into the epoch's. Keys that come from the same calls keep sharing one."""
        calls, self._open, self._looked_at = self._open, [], 0
        merged: dict[tuple[int, int], tuple[MetricState | None, MetricState]] = {}
        void, self.void = self.void, set()
        for key, result in calls:
            if (source := self.sources.get(key.id)) is None or key.id in self.partial or id(source.metric) in void:
                continue
            try:
                if (slot := (id(source.state), id(result))) not in merged:
                    merged[slot] = source.state, _with_batch(source, *result[3:])
                self.sources[key.id] = source._replace(state=merged[slot][1])
            except Exception as error:
                self.partial.add(key.id)
                _warn_of_mean(key, error)

    def whole(self) -> dict[str, Source]:
        """Return the keys whose merged state covers all that was logged under them. Reads the device."""
        ids = [i for i, source in self.sources.items() if source.state is not None and i not in self.partial]
        # One value a batch may be the batch's mean, and the key's own weights are then right.
        ids = [i for i in ids if i in self._several or not is_plain_mean(self.sources[i].metric)]
        flags = [self._altered[i] for i in ids if i in self._altered]
        altered = iter(torch.stack([flag.to(flags[0].device) for flag in flags]).tolist() if flags else ())
        return {i: self.sources[i] for i in ids if not (i in self._altered and next(altered))}

    def end_epoch(self) -> None:
        self.sources, self.partial, self._open, self._altered = {}, set(), [], {}


def _with_batch(source: Source, states: dict[str, Any], arguments: Arguments | None) -> MetricState:
    metric, earlier = source.metric, source.state
    if earlier is not None and arguments is not None and not is_plain_mean(metric):
        return metric_state.after_updates(metric, earlier, [arguments])
    batch = metric_state.of_one_update(metric, states)
    if earlier is None:
        return metric_state.copied(batch)
    if (state := metric_state.merged(metric, [earlier, batch])) is None:
        raise TypeError(f"the states of {type(metric).__name__} cannot be merged")
    return state


def _warn_of_mean(key: Key, error: Exception) -> None:
    message = f"{key.tag!r} stays as it was logged, because its Metric has no result over all the data: {error!r}"
    warn(message, never_raise=True, at=key.location)


def rank_results_of(sources: Mapping[str, Source], keys: Callable[[str], Key]) -> dict[str, RankResult]:
    """Describe these keys for the other ranks, without their states."""
    first: dict[int, str] = {}
    return {
        i: RankResult(
            first.setdefault(id(source.state), i), keys(i).pools or not keys(i).per_batch, not keys(i).per_batch
        )
        for i, source in sources.items()
    }


def own_numbers(
    sources: Mapping[str, Source],
    offers: Sequence[Mapping[str, RankResult]],
    logged: Sequence[Iterable[str]],
    ranks: Ranks,
    keys: Callable[[str], Key],
    copies: DuplicateRankFilter,
) -> dict[Key, float]:
    """Compute each key's Metric result, over all ranks where the key covers them.

    `offers` and `logged` have, by rank, the keys that it has a state for and those that it has logged.

    All ranks decide from the same offers, so they start the same collectives, whatever a Metric does.
    """
    joint: dict[str, tuple[str | None, ...]] = {}  # for each key, the state that each rank has for it
    for key_id, offer in {i: offer for own in offers for i, offer in own.items() if offer.over_ranks}.items():
        needed = (own for own, ids in zip(offers, logged, strict=True) if offer.needs_all or key_id in ids)
        if all(key_id in own for own in needed):
            joint[key_id] = tuple(own[key_id].state if key_id in own else None for own in offers)
    sent = [{i: source.state for i, source in sources.items()}]
    if joint and ranks.size > 1:
        mine = {label for labels in joint.values() if (label := labels[ranks.rank]) is not None}
        sent = ranks.send(Topic.METRIC, {i: metric_state.copied(sources[i].state or {}, "cpu") for i in mine})
    numbers: dict[str, float] = {}
    results: dict[object, object] = {}
    for key_id, offer in offers[ranks.rank].items():
        if offer.over_ranks and key_id not in joint:
            continue
        metric, entry, state = sources[key_id]
        labels = joint.get(key_id, offer.state)
        try:
            if labels not in results:
                states = [] if state is None else [state]
                if key_id in joint:
                    states = copies.originals(
                        metric, [by[i] if i else None for by, i in zip(sent, labels, strict=True)]
                    )
                results[labels] = _result(metric, states)
            numbers[key_id] = float(number_at(results[labels], entry))
        except Exception as error:
            _warn_of_mean(keys(key_id), error)
    if any(None in labels for labels in joint.values()):  # a rank without the key may lack the Metric too
        shared = ranks.send(Topic.METRIC, {i: number for i, number in numbers.items() if i in joint})
        numbers |= {i: number for own in shared for i, number in own.items()}
    return {keys(key_id): number for key_id, number in numbers.items()}


def _result(metric: Metric, states: list[MetricState]) -> object:
    if (state := metric_state.merged(metric, states, as_ranks=True)) is None:
        raise TypeError(f"the states of {type(metric).__name__} cannot be merged")
    with random_state_kept(metric.device), torch.no_grad():
        try:
            return metric_state.compute_aside(metric, state)
        except RuntimeError:  # it may multiply a state by a buffer in half precision
            return metric_state.compute_aside(metric, metric_state.in_own_precision(metric, state))
