"""Computes the epoch values of logged Metric objects, on all ranks together."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_logfix._reduce.device_transfers import Device
from lightning_logfix._reduce.result_entries import expand
from lightning_logfix._torchmetrics import state as metric_state
from lightning_logfix._torchmetrics.duplicate_states import DuplicateRankFilter
from lightning_logfix._torchmetrics.logged_registry import Entry, LoggedMetrics, SyncStatus
from lightning_logfix._torchmetrics.over_epoch_metric import OverEpochMetric, Ranks
from lightning_logfix._types.errors_and_warnings import LogFixError, warn
from lightning_logfix._types.keys import OVER_EPOCH, Key
from lightning_logfix._types.keys_across_ranks import KeyTable
from lightning_logfix._types.rank_message_topics import Topic
from lightning_logfix._types.values import EpochValue


class MetricResults:
    """Computes the results of one stage's logged Metrics.

    `find` gives the module's Metrics by attribute path. `on_logged` is told of one that only other ranks have logged.
    """

    def __init__(
        self,
        logged: LoggedMetrics,
        keys: KeyTable,
        device: Device,
        ranks: Ranks,
        find: Callable[[], dict[str, Metric]],
        on_logged: Callable[[Key, Metric], None],
    ) -> None:
        self._logged = logged
        self._keys = keys
        self._device = device
        self._ranks = ranks
        self._find, self._on_logged = find, on_logged
        self.failure: LogFixError | None = None  # of `over_epoch`; it waits until the other keys are published

    def compute(
        self, due: list[dict[str, SyncStatus]], final: bool, is_sanity_check: bool
    ) -> tuple[dict[Key, EpochValue], list[Key]]:
        """Compute what is due on any rank. Return the values, and the keys that are NaN or inf despite having data.

        Each rank takes the same path in the same order, so none waits alone.
        """
        ranks = self._ranks
        ids = list(dict.fromkeys(key_id for statuses in due for key_id in statuses))
        if joined := [
            i for i in ids if any(i not in statuses for statuses in due) and not self._keys[i].rank_zero_only
        ]:
            answers = ranks.send(Topic.METRIC, {i: e.status for i in joined if (e := self._adopt(i)) is not None})
            due = [{**answer, **statuses} for answer, statuses in zip(answers, due, strict=True)]
        results, filled = {}, []
        for key_id in filter(due[ranks.rank].__contains__, ids):
            entry = self._logged.entries[key_id]
            statuses = [by_id[key_id] for by_id in due if key_id in by_id]
            with _lenient_if_nested(entry.key):
                if not isinstance(score := entry.metric, OverEpochMetric):
                    results[entry.key] = self._compute(entry, statuses, len(statuses) == ranks.size, final)
                elif (result := self._finish(score, statuses, is_sanity_check)) is not None:
                    results[entry.key] = result
            entry.stale = not final
            if len(statuses) == ranks.size and any(status.updates for status in statuses):
                filled.append(entry.key)
        values = self._values(results)
        return values, [key for key in filled if key in values and not math.isfinite(values[key].number or 0)]

    def compute_locally(self, which: Callable[[Key], bool]) -> dict[Key, EpochValue]:
        """Compute this rank's results for a read of the Trainer's dicts, which must not start a collective."""
        alone = self._ranks.size == 1
        results = {}
        for entry in self._logged.entries.values():
            if entry.stale and which(entry.key):
                entry.was_reset_early()
                with _lenient_if_nested(entry.key):
                    if not isinstance(score := entry.metric, OverEpochMetric):
                        results[entry.key] = self._compute(entry, [], together=alone)
                    elif (result := self._finish(score, [entry.status]) if alone else score.alone()) is not None:
                        results[entry.key] = result
                entry.stale = not alone
        return self._values(results)

    def _adopt(self, key_id: str) -> Entry | None:
        """Log this rank's copy of a Metric that another rank has logged, and return its entry. None without a copy."""
        if key_id in self._logged.entries:
            return self._logged.entries[key_id]
        key = self._keys[key_id]
        is_score = key.metric == OVER_EPOCH
        metric = self._logged.score(key, self._device.device) if is_score else self._find().get(key.metric or "")
        if metric is None:
            return None
        self._on_logged(key, metric)
        return self._logged.log(key, metric)

    def _finish(self, score: OverEpochMetric, statuses: list[SyncStatus], is_sanity_check: bool = False) -> object:
        ranks = self._ranks if len(statuses) == self._ranks.size and not score.key.rank_zero_only else None
        again = not all(status.cached for status in statuses)
        try:
            return score.finish(ranks, DuplicateRankFilter(self._keys.mesh), is_sanity_check, again)
        except LogFixError as error:
            if score.key.owner:
                raise
            self.failure = self.failure or error
            return None

    def _compute(self, entry: Entry, statuses: list[SyncStatus], together: bool, final: bool = True) -> object:
        metric = entry.metric
        if not together:
            return metric_state.compute_aside(metric, entry.held)
        if len(statuses) > 1 and not all(status.cached for status in statuses):
            metric_state.forget_result(metric)  # a rank with a cached result would skip the sync
        has_idle_rank = len(statuses) > 1 and not all(status.updates for status in statuses)
        if len({status.filled for status in statuses}) > 1:
            has_idle_rank = True
            if entry.filled is False:  # what it holds is another stage's or dataloader's
                entry.held = metric_state.empty(metric)
        # A preview must leave the states as they are. With data outside them, the cache spares a second `compute`.
        is_live = entry.held is None and (final or not metric_state.has_only_states(metric))
        with metric_state.gathering_with(metric, self._gather_ragged) if has_idle_rank else nullcontext():
            return metric.compute() if is_live else metric_state.compute_aside(metric, entry.held, sync=True)

    def _gather_ragged(self, tensor: Tensor, group: object = None) -> list[Tensor]:
        """Gather tensors of any shape, as a `dist_sync_fn`.

        torchmetrics' own fails if a rank has no data to take a shape from.
        """
        tensors = [other.to(tensor.device) for other in self._ranks.send(Topic.METRIC, tensor.detach().cpu())]
        return [other for other in tensors if other.numel()] or tensors

    def _values(self, results: dict[Key, object]) -> dict[Key, EpochValue]:
        blocks = []
        for key, result in results.items():
            with _lenient_if_nested(key):
                blocks += expand(key, result)
        numbers = iter(self._device.read([block.tensor for block in blocks if not block.whole]))
        values = {}
        with torch.inference_mode(False):
            for keys, tensor, whole in blocks:
                tensor = tensor.clone()  # a result can be the Metric's own state
                if whole:
                    values[keys[0]] = EpochValue(None, tensor)
                else:
                    values.update({k: EpochValue(next(numbers), part) for k, part in zip(keys, tensor, strict=True)})
        return values


@contextmanager
def _lenient_if_nested(key: Key) -> Iterator[None]:
    """Turn an error of a nested module's Metric into a warning.

    Stock Lightning never computes that Metric, so it must not end a run.
    """
    try:
        yield
    except Exception as error:
        if not key.owner:
            raise
        warn(f"LogFix leaves out {key.tag!r} of the nested module `{key.owner}`. {error}", never_raise=True)
