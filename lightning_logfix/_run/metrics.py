"""The Metric objects logged in one stage: when they are computed, and that they are reset."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torchmetrics import Metric

from lightning_logfix._compat import metric_state
from lightning_logfix._model.keys import Key
from lightning_logfix._model.values import EpochValue
from lightning_logfix._reduce.expand import expand

if TYPE_CHECKING:
    from lightning_logfix._run.run import Run

Status = tuple[int, bool]  # updates since the last reset, and whether a result is cached


@dataclass(eq=False)
class Logged:
    key: Key
    metric: Metric
    in_epoch: bool = False  # logged since the last reset
    stale: bool = False  # and since its result was last computed
    held: metric_state.State | None = None
    has_step_value: bool | None = None  # at the last call in this epoch

    @property
    def status(self) -> Status:
        if self.held is not None:
            return max(part["count"] for part in self.held.values()), False
        return metric_state.updates(self.metric), metric_state.cached_result(self.metric) is not None


class LoggedMetrics:
    def __init__(self, run: "Run") -> None:
        self._run = run
        self.entries: dict[str, Logged] = {}

    def log(self, key: Key, metric: Metric, counts: bool = True) -> Logged:
        entry = self.entries.get(key.id)
        if entry is None or entry.metric is not metric:
            entry = self.entries[key.id] = Logged(key, metric)
        if counts and key.on_epoch:
            entry.in_epoch, entry.stale, entry.held = True, self._run.options.fixes, None
        return entry

    def hold(self, which: Callable[[Key], bool]) -> None:
        """Keep the present state for a later `compute`: the user may reset or refill the Metric before then."""
        for entry in self.entries.values():
            if entry.stale and entry.held is None and which(entry.key):
                entry.held = metric_state.snapshot(entry.metric)

    def announce(self, batches_only: bool) -> dict[str, Status]:
        return {i: e.status for i, e in self.entries.items() if e.stale and (e.key.per_batch or not batches_only)}

    def compute(self, announced: list[dict[str, Status]], final: bool) -> dict[Key, EpochValue]:
        """Compute what any rank has logged. Each rank takes the same path in the same order, so none waits alone."""
        ranks = self._run.ranks
        ids = list(dict.fromkeys(key_id for statuses in announced for key_id in statuses))
        lopsided = [i for i in ids if any(i not in statuses for statuses in announced)]
        if joined := [i for i in lopsided if not self._run.table[i].rank_zero_only]:
            answers = ranks.exchange({i: e.status for i in joined if (e := self._adopt(i)) is not None}, "metrics")
            announced = [{**answer, **statuses} for answer, statuses in zip(answers, announced, strict=True)]
        results, filled = {}, []
        for key_id in ids:
            if key_id not in announced[ranks.rank]:
                continue
            entry = self.entries[key_id]
            statuses = [by_id[key_id] for by_id in announced if key_id in by_id]
            results[entry.key] = self._compute(entry, statuses, together=len(statuses) == ranks.size)
            entry.stale = not final
            if len(statuses) == ranks.size and any(updates for updates, _ in statuses):
                filled.append(entry.key)
        values = self._values(results)
        for key in filled if not (self._run.view.trainer.sanity_checking or self._run.is_trial) else ():
            if key in values and not math.isfinite(values[key].number or 0):
                self._run.nonfinite.note_result(key, self._run.view.trainer.current_epoch)
        return values

    def local_results(self, which: Callable[[Key], bool]) -> dict[Key, EpochValue]:
        """Results for a read, which must not start a collective."""
        alone = self._run.ranks.size == 1
        results = {}
        for entry in self.entries.values():
            if entry.stale and which(entry.key):
                results[entry.key] = self._compute(entry, [], together=alone)
                entry.stale = not alone
        return self._values(results)

    def reset(self) -> None:
        if self._run.options.fixes:
            for metric in {id(entry.metric): entry.metric for entry in self.entries.values()}.values():
                metric.reset()
        for entry in self.entries.values():
            entry.in_epoch, entry.stale, entry.held, entry.has_step_value = False, False, None, None

    def _adopt(self, key_id: str) -> Logged | None:
        """This rank's copy of a Metric that another rank logged."""
        key = self._run.table[key_id]
        if key_id in self.entries:
            return self.entries[key_id]
        metric = self._run.view.metrics().get(key.metric or "")
        return None if metric is None else self.log(key, metric)

    def _compute(self, entry: Logged, statuses: list[Status], together: bool) -> Any:
        metric = entry.metric
        if not together:
            return metric_state.compute_aside(metric, entry.held)
        if len(statuses) > 1 and not all(cached for _, cached in statuses):
            metric_state.forget_result(metric)  # a rank with a cached result would skip the sync
        has_idle_rank = len(statuses) > 1 and not all(updates for updates, _ in statuses)
        with metric_state.gathering_with(metric, self._run.ranks.gather_ragged) if has_idle_rank else nullcontext():
            return metric.compute() if entry.held is None else metric_state.compute_aside(metric, entry.held, sync=True)

    def _values(self, results: dict[Key, Any]) -> dict[Key, EpochValue]:
        blocks = [block for key, result in results.items() for block in expand(key, result)]
        numbers = iter(self._run.device.read([block.tensor for block in blocks if not block.whole]))
        values = {}
        with torch.inference_mode(False):
            for keys, tensor, whole in blocks:
                tensor = tensor.clone()  # a result can be the Metric's own state
                if whole:
                    values[keys[0]] = EpochValue(None, tensor)
                else:
                    values.update(
                        {key: EpochValue(next(numbers), part) for key, part in zip(keys, tensor, strict=True)}
                    )
        return values
