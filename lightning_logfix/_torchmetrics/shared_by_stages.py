"""Keeps the data of training, of the sanity check and of each dataloader apart in a Metric that they share.

A Metric has one state. So what it holds is set aside while the next stage or dataloader fills it, and comes back
afterwards. Only Metrics that serve one epoch at a time are emptied: a running statistic may be meant to last.
"""

import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torchmetrics import Metric

from lightning_logfix._torchmetrics import state as metric_state
from lightning_logfix._torchmetrics.calls import Arguments, MetricCalls
from lightning_logfix._torchmetrics.state import Mark, holders, updates
from lightning_logfix._torchmetrics.value_in_result import entry_in
from lightning_logfix._types.metric_state import MetricState

# By id, the updates that training has left in a Metric. For the whole process, as a model goes from a fit to a test.
_left_by_training: dict[int, int] = {}


@dataclass
class _Held:
    """What a Metric held at one moment."""

    metric: Metric
    state: MetricState
    mark: Mark

    @classmethod
    def of(cls, metric: Metric) -> "_Held":
        return cls(metric, metric_state.snapshot(metric), Mark(metric))

    def put_back(self) -> None:
        if not self.mark.is_current():
            metric_state.load(self.metric, self.state)
            self.mark = Mark(self.metric)


@dataclass
class _Trained(_Held):
    """What training had put into a Metric when an evaluation began."""

    is_inside: bool = True  # the Metric still has that data
    is_used: bool = False  # the evaluation has updated it
    reads: int = 0  # as in `MetricCalls`


class StageSeparator:
    """Sets a shared Metric's data aside, and puts it back, as stages and dataloaders take turns.

    Metrics go by their id, since a Metric's hash changes with its state.
    """

    def __init__(self, calls: MetricCalls) -> None:
        self._calls = calls
        self.per_epoch: set[int] = set()  # Lightning or the user is known to reset them
        self.apart_by_stage: set[int] = set()
        self.apart_by_loader: set[int] = set()
        self._checked: dict[int, _Held] = {}  # what the sanity check had left in those from which it was taken out
        self._checked_records: list[Metric] = []  # of those, each `MinMaxMetric`, whose records outlast a reset
        self._marks: list[Mark] = []  # from when training last took over
        self._trained: dict[int, _Trained] = {}
        self._aside: dict[int, _Held] = {}  # for the length of one dataloader
        self._before_check: dict[int, _Held] | None = None
        self._filled: list[Metric] = []  # by the evaluation's batches
        self._to_reset: dict[int, Metric] = {}

    def start_training(self, metrics: Iterable[Metric]) -> None:
        self._marks = list(map(Mark, holders(metrics)))

    def pause_training(self) -> None:
        """Note how many updates training has left in each Metric that it has changed."""
        marks, self._marks = self._marks, []
        for metric in (mark.metric for mark in marks if not mark.is_current()):
            if id(metric) not in _left_by_training:
                weakref.finalize(metric, _left_by_training.pop, id(metric), None)
            _left_by_training[id(metric)] = updates(metric)

    def end_training_epoch(self) -> None:
        """Reset the Metrics that got training's data back after a validation.

        In stock Lightning the validation's reset would have emptied them, and the user may count on that.
        """
        while self._to_reset:
            if updates(metric := self._to_reset.popitem()[1]):
                metric.reset()
        self.pause_training()

    def trainings_state(self, metric: Metric) -> MetricState | None:
        """Return what training had put into the Metric, for a checkpoint during an evaluation. None otherwise."""
        return trained.state if (trained := self._trained.get(id(metric))) else None

    def lacks_sanity_check(self, metric: Metric) -> bool:
        """Tell whether leaving out the sanity check has changed the Metric's result. Reads the device."""
        if (held := self._checked.get(id(metric))) is None or not metric_state.keeps_extremes(metric):
            return held is not None
        own = metric_state.snapshot(metric)
        both = metric_state.merged(metric, [held.state, own]) or own
        return not all(map(torch.equal, own[""]["states"].values(), both[""]["states"].values()))

    def is_checked_record(self, value: object) -> bool:
        """Tell whether a value is a `MinMaxMetric`'s minimum or maximum from which the sanity check was taken out."""
        return any(entry_in(metric_state.extras(metric)[""], value) for metric in self._checked_records)

    def start_evaluation(self, metrics: Sequence[Metric], is_sanity_check: bool) -> None:
        """Copy what the Metrics hold from before this evaluation, ahead of its start hooks."""
        self.pause_training()
        # The user's own reset would have taken the sanity check out too.
        self._checked = {k: held for k, held in self._checked.items() if updates(held.metric) or held.mark.is_current()}
        self._before_check = {id(metric): _Held.of(metric) for metric in metrics} if is_sanity_check else None
        left = [m for m in holders(metrics) if 0 < updates(m) == _left_by_training.get(id(m)) and not is_sanity_check]
        self._trained = {
            id(m): _Trained(**vars(_Held.of(m)), reads=self._calls.reads(m))
            for m in left
            if metric_state.has_only_states(m)
        }

    def start_loader(self, metrics: Sequence[Metric], logged_by_loader: Iterable[Metric]) -> None:
        """Set aside training's data, and that of earlier dataloaders where each has a key of its own."""
        self._marks, aside = [], {}
        for known, trained in list(self._trained.items()):
            if trained.is_inside and not trained.is_used and updates(trained.metric) < trained.mark.updates:
                trained.is_inside = False
                if self._calls.reads(trained.metric) > trained.reads:  # a start hook has taken its result, and reset it
                    del self._trained[known]
                    _left_by_training[known] = 0
            if trained.is_inside and known in self.per_epoch and trained.mark.is_current():
                aside[known] = _Held.of(trained.metric)
        for metric in holders(logged_by_loader):
            can_join = metric_state.can_merge(metric) or metric_state.is_single(metric)
            if updates(metric) and can_join and metric_state.has_only_states(metric):
                aside[id(metric)] = _Held.of(metric)
        for held in aside.values():
            held.metric.reset()
            self._calls.before_empty_read(held.metric, partial(self._take_back, held.metric))
        self._aside, self._marks = aside, list(map(Mark, holders(metrics)))

    def _take_back(self, metric: Metric) -> None:
        """Put back the data that was set aside, if this dataloader has not updated the Metric."""
        if (held := self._aside.get(id(metric))) is not None and not updates(metric):
            self._release(held)
            held.put_back()
            if (trained := self._trained.get(id(metric))) is not None and trained.is_inside:
                trained.mark = held.mark

    def _give_check_back(self, metric: Metric) -> None:
        """Put the sanity check's data back when a Metric that only it has fed is read, like a reference statistic."""
        self._calls.before_empty_read(metric, None)
        if (held := self._checked.pop(id(metric), None)) is not None and held.mark.is_current():
            metric_state.load(metric, held.state)

    def _release(self, held: _Held) -> None:
        del self._aside[id(held.metric)]
        self._calls.before_empty_read(held.metric, None)

    def add_batch(self, batch: Sequence[tuple[Metric, Arguments]]) -> None:
        """Apply a batch's updates to the earlier dataloaders' states that cannot be merged later."""
        for metric, arguments in batch:
            if (held := self._aside.get(id(metric))) is not None and not self._has_trainings_data(metric):
                held.state = metric_state.after_updates(metric, held.state, [arguments])

    def _has_trainings_data(self, metric: Metric) -> bool:
        return (trained := self._trained.get(id(metric))) is not None and trained.is_inside

    def without_training(self, metric: Metric) -> MetricState | None:
        """Return the state without training's data, for a Metric that the evaluation has added to.

        None if the Metric was set aside, holds no such mix, or the data cannot be taken out.
        """
        if not self._has_trainings_data(metric) or id(metric) in self._aside:
            return None
        trained = self._trained[id(metric)]
        return metric_state.since(metric, trained.state) if updates(metric) > trained.mark.updates else None

    def take_training_out(self, metric: Metric) -> None:
        """Remove training's data from a Metric that the evaluation logs.

        Being logged shows, for the first time, that it covers one epoch at a time.
        """
        for part in metric_state.parts(metric).values() if self._trained else ():
            if (state := self.without_training(part)) is not None:
                metric_state.load(part, state)
                self._note_apart(part)

    def _note_apart(self, metric: Metric) -> None:
        if (trained := self._trained.get(id(metric))) is not None:
            trained.is_inside, trained.is_used = False, True
            self.apart_by_stage.add(id(metric))

    def filled_by_loader(self) -> set[int]:
        """Return the ids of the Metrics that the current dataloader's batches have updated."""
        return {id(mark.metric) for mark in self._marks if not mark.is_current() and updates(mark.metric)}

    def end_loader(self) -> list[Metric]:
        """End a dataloader, and return the Metrics that hold only its data. `join_loaders` must follow."""
        for held in list(self._aside.values()):
            self._take_back(held.metric)
        for held in list(self._aside.values()):
            if self._has_trainings_data(held.metric):
                self._release(held)
                self._note_apart(held.metric)
            else:
                self.apart_by_loader.add(id(held.metric))
        for metric in (mark.metric for mark in self._marks if not mark.is_current() and updates(mark.metric)):
            trained = self._trained.get(id(metric))
            if trained is None or not trained.mark.is_current():
                self._filled.append(metric)
                if trained is not None:
                    trained.is_used = True
        self._marks = []
        return [held.metric for held in self._aside.values()]

    def join_loaders(self) -> None:
        """Give the Metrics all dataloaders' data again, for a key or a hook that wants one result for them all."""
        for held in list(self._aside.values()):
            metric, state = held.metric, held.state
            self._release(held)
            if metric_state.can_merge(metric):
                state = metric_state.merged(metric, [state, metric_state.snapshot(metric)]) or state
            metric_state.load(metric, state)

    def end_evaluation(self, metrics: Sequence[Metric], still_logged: set[int], fitting: bool) -> None:
        """Undo the sanity check's updates, or give training its data back.

        The evaluation's hooks are over, and its Metrics reset. Training has yet to log those in `still_logged`.
        """
        self.per_epoch.update(id(metric) for metric in self._filled if not updates(metric))
        if (before := self._before_check) is not None:
            for metric in metrics:
                if (held := before.get(id(metric))) is None:
                    metric.reset()
                # What outlasts a `reset` is meant to last, as FID's real features are.
                elif not held.mark.is_current() and (updates(metric) or not metric_state.is_single(metric)):
                    has_records = "max_val" in vars(metric)
                    has_lasted = has_records or updates(metric) > held.mark.updates
                    self._checked_records += [metric] * has_records
                    left = metric_state.snapshot(metric)
                    held.put_back()
                    self._checked |= {id(metric): _Held(metric, left, held.mark)} if has_lasted else {}
                    if has_lasted and not (has_records or metric_state.keeps_extremes(metric)):
                        self._calls.before_empty_read(metric, partial(self._give_check_back, metric))
        returning = [
            trained
            for known, trained in self._trained.items()
            if (trained.is_used and not trained.is_inside)
            or ((trained.is_used or known in still_logged) and not updates(trained.metric))
        ]
        for trained in returning if fitting else ():
            trained.put_back()
            self._to_reset[id(trained.metric)] = trained.metric
            self.apart_by_stage.add(id(trained.metric))
        for known, trained in self._trained.items():
            if not trained.mark.is_current():
                _left_by_training[known] = 0
        self._trained, self._filled, self._before_check = {}, [], None
        self.start_training(metrics if fitting else ())
