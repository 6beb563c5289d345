"""Follows the module's Metric objects by their update counts, for the rules that need their past."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_logfix._audit.rule import Watcher
from lightning_logfix._compat import metric_state
from lightning_logfix._compat.metric_state import State, updates
from lightning_logfix._reduce.records import Record

if TYPE_CHECKING:
    from lightning_logfix._run.stage import Stage

_MAX_COPIED = 1_000_000
User = tuple[bool, int | None]  # training or not, and the dataloader


class Origin(NamedTuple):
    """The Metric that a logged value came out of."""

    path: str
    metric: Metric
    computed: bool  # by `compute()`, not by `forward`
    part: Any = None  # the entry of a dict result


@dataclass
class Span:
    """One Metric over one run of batches."""

    start: int
    state: State | None  # at the start, unless it was empty or too large
    previous_user: User | None
    from_sanity_check: bool
    after_first_batch: int | None = None
    end: int | None = None

    @property
    def carries(self) -> bool:
        """The batches added to what was there. An equal count may be a reset and one update."""
        return self.after_first_batch is not None and self.after_first_batch > self.start > 0


class MetricWatch(Watcher):
    def start(self) -> None:
        self.metrics: dict[str, Metric] = {}
        self.loops: dict[bool, dict[int, Span]] = {True: {}, False: {}}  # by `stage.training`, then by Metric
        self.spans: dict[bool, dict[int, Span]] = {True: {}, False: {}}  # the same for the current dataloader
        self.changed_by_validation: set[int] = set()
        self.before_validation: dict[int, State | None] = {}
        self._users: dict[int, User] = {}
        self._sanity_counts: dict[int, int] = {}
        self._paused: dict[int, int] = {}

    def batches_started(self, stage: "Stage") -> None:
        self.metrics = self.view.metrics()
        resumed = stage.training and stage.batches > 0
        spans = self.spans[stage.training] = {}
        for metric in () if resumed else self.metrics.values():
            count = updates(metric)
            if count < self._sanity_counts.get(id(metric), 0):
                del self._sanity_counts[id(metric)]
            state = self.copy(metric) if count else None
            spans[id(metric)] = Span(count, state, self._users.get(id(metric)), id(metric) in self._sanity_counts)
        if stage.training:
            self.changed_by_validation, self.before_validation = set(), {}
        if stage.training or stage.batches == 0:
            self.loops[stage.training] = spans
        self.audit.watch_batches(self, bool(spans))

    def batch(self, stage: "Stage", records: list[Record]) -> None:
        self.audit.watch_batches(self, False)
        for metric in self.metrics.values():
            if (span := self.spans[stage.training].get(id(metric))) is not None:
                span.after_first_batch = updates(metric)

    def batches_ended(self, stage: "Stage") -> None:
        for metric in self.metrics.values():
            if (span := self.spans[stage.training].get(id(metric))) is not None:
                span.end = updates(metric)
        self._note_user(stage)

    def _note_user(self, stage: "Stage") -> None:
        for key, span in self.spans[stage.training].items():
            if span.after_first_batch not in (None, span.start):
                self._users[key] = stage.training, stage.loader

    def validation_started(self, training: "Stage") -> None:
        self._note_user(training)
        logged = [entry.metric for entry in training.metrics.entries.values() if entry.in_epoch and entry.key.per_batch]
        self._paused = {id(metric): updates(metric) for metric in logged}
        whole = self.view.epoch_is_over
        self.before_validation = {
            id(m): self.copy(m) if whole and id(m) not in self.changed_by_validation else None for m in logged
        }

    def evaluation_ended(self, stage: "Stage") -> None:
        for metric in self.metrics.values():
            count, span = updates(metric), self.loops[False].get(id(metric))
            if self._paused.get(id(metric), count) != count:
                self.changed_by_validation.add(id(metric))
            if self.run.evaluation.sanity and span is not None and count > span.start:
                self._sanity_counts[id(metric)] = count
        self._paused = {}

    def origin(self, value: Any) -> Origin | None:
        """Found by identity: a Metric keeps the very tensor that it last returned."""
        for path, metric in self.metrics.items() if isinstance(value, Tensor) else ():
            for computed, result in ((False, self.view.step_value(metric)), (True, metric_state.cached_result(metric))):
                for part, entry in result.items() if isinstance(result, Mapping) else [(None, result)]:
                    if entry is value:
                        return Origin(path, metric, computed, part)
        return None

    @staticmethod
    def copy(metric: Metric) -> State | None:
        return metric_state.snapshot(metric) if metric_state.elements(metric) <= _MAX_COPIED else None

    def result_over(self, metric: Metric, span: Span, part: Any = None) -> float | None:
        """This rank's result over the span's batches alone, if that can be measured."""
        if not span.carries:
            return self.result(metric, None, part)
        state = None if span.state is None else metric_state.since(metric, span.state)
        return None if state is None else self.result(metric, state, part)

    def result(self, metric: Metric, state: State | None, part: Any = None) -> float | None:
        device = self.run.device.device
        # Some Metrics draw random numbers in `compute`, and some refuse small data.
        with torch.random.fork_rng([device] if device.type == "cuda" else []), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                result = metric_state.compute_aside(metric, state or metric_state.snapshot(metric))
            except Exception:
                return None
        result = result.get(part) if isinstance(result, Mapping) else result
        return float(result) if isinstance(result, Tensor) and result.numel() == 1 else None

    def if_alone(self, number: float | None) -> float | None:
        """A rank's own result is the right one only if there is no other rank."""
        return number if self.run.ranks.size == 1 else None
