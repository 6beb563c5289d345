"""What training and evaluation have in common: collecting batches, and settling an epoch's values."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from lightning_logfix._model import history
from lightning_logfix._model.batches import BatchValues, CallSignature
from lightning_logfix._model.keys import Key
from lightning_logfix._model.values import EpochValue, NonFiniteCount, Number, StepValue, Total, plain
from lightning_logfix._publish.board import Board, as_values
from lightning_logfix._reduce.device import fetch
from lightning_logfix._reduce.reductions import REDUCTIONS, FirstNonFinite, Reduction
from lightning_logfix._reduce.steps import Selection, Steps, newest, to_step_values, to_tensors
from lightning_logfix._reduce.totals import Totals
from lightning_logfix._reduce.unwritten import UnwrittenSteps
from lightning_logfix._run.metrics import LoggedMetrics
from lightning_logfix._sync.merge import merged_points, merged_total

if TYPE_CHECKING:
    from lightning_logfix._run.run import Run

_FOLD_RECORDS = 256
_FOLD_CALLS = 32_768
_FIRST_NONFINITE = FirstNonFinite()
# Besides key ids, `withheld` takes these two, and METRIC followed by a Metric's path.
ALL_BATCH_KEYS, ALL_END_KEYS, METRIC = "*batches", "*end", "metric:"


def _epoch_reduction(signature: CallSignature) -> Reduction | None:
    key = signature.key
    return REDUCTIONS[key.reduction] if key.on_epoch and key.metric is None else None


class Stage(ABC):
    training: bool

    def __init__(self, run: "Run", step_values: str) -> None:
        self.run = run
        self.view = run.view
        self.capture = run.capture
        self.skip = run.options.nonfinite == "skip"
        self.step_values = step_values
        self.board = Board(run.view, shown=run.options.fixes)
        self.metrics = LoggedMetrics(run)
        self.steps = Steps()
        self.backlog = UnwrittenSteps(self.steps, step_values, self.skip, run.table.__getitem__)
        self._totals = Totals(run.device, _epoch_reduction, self.skip)
        self._bad = Totals(run.device, lambda signature: _FIRST_NONFINITE, stamp=lambda record: record.index)
        self.untold: dict[str, NonFiniteCount] = {}
        self.loader: int | None = None
        self.index = 0  # of the current batch
        self.in_batch = False
        self.muted = False  # the current batch does not count
        self.open: list[BatchValues] = []  # of the current batch
        self._pending: list[BatchValues] = []  # not yet added to the totals
        self._pending_calls = 0
        self._shown = self._shown_on_bar = 0
        self._forget_epoch()

    def _forget_epoch(self) -> None:
        self.batches = 0
        self.own: dict[str, Total] = {}
        self.earlier: dict[str, tuple[str, Total]] = {}  # from before a resume, with the reduction that made it
        self.withheld: set[str] = set()  # keys of which only a part of the epoch is known
        self.by_rank: list[dict[str, Total]] = [{} for _ in range(self.run.ranks.size)]
        self.values: dict[Key, EpochValue] = {}
        self.changed: dict[str, None] = {}
        self.hooks_logged = False

    @abstractmethod
    def start_batch(self, batch: Any, loader: int | None) -> None: ...

    @abstractmethod
    def end_batches(self) -> None: ...

    @abstractmethod
    def end_epoch_hooks(self) -> None: ...

    @abstractmethod
    def step_of(self, index: int) -> int:
        """The global step of a batch of this epoch."""

    def collect(self) -> None:
        record = self.capture.pack()
        if record is None or self.muted:
            return
        if self.in_batch:
            record.index, record.order = self.index, self.batches + 1
            self.open.append(record)
            self.steps.add(record)
        else:
            self._pending.append(record)
            self.hooks_logged = True

    def end_batch(self) -> None:
        self.collect()
        self.commit_batch()
        self.batches += not self.muted
        self.in_batch = self.muted = False
        self.capture.batch = self.capture.size = None
        self.capture.buffer.rewind()
        if len(self._pending) >= _FOLD_RECORDS or self._pending_calls >= _FOLD_CALLS:
            self._fold()

    def commit_batch(self) -> None:
        """Let the current batch's calls count."""
        records = self.open
        for watch in self.run.audit.batch_watchers:
            watch(self, records)
        if records:
            self.open = []
            self._pending += records
            self._pending_calls += len(records[-1].layout.calls)

    def _fold(self) -> None:
        records, self._pending, self._pending_calls = self._pending, [], 0
        self._totals.add(records)
        self._bad.add(records)
        self._totals.fold()
        self._bad.fold()

    def absorb(self, also: Sequence[BatchValues] = ()) -> None:
        """Bring the totals to the host."""
        self._fold()
        fetch([self._totals, self._bad, *also])
        for key, total in self._totals.take().items():
            self.own[key.id] = REDUCTIONS[key.reduction].merge((self.own.get(key.id, Total()), total))
            self.changed[key.id] = None

    def own_total(self, key_id: str) -> Total:
        key, total = self.run.table[key_id], self.own.get(key_id)
        # Some releases run the epoch's start hooks again after a resume.
        if key_id not in self.earlier or (total is not None and not key.per_batch):
            return total or Total()
        reduction, earlier = self.earlier[key_id]
        if reduction != key.reduction:
            self.run.resume.withhold(key_id, f"its reduce_fx changed from {reduction!r} to {key.reduction!r}")
            return total or Total()
        return REDUCTIONS[reduction].merge((earlier, total or Total()))

    def is_withheld(self, key: Key) -> bool:
        marks = {key.root, f"{METRIC}{key.metric}"}
        if key.per_batch or key.hook.endswith("epoch_end"):
            marks.add(ALL_BATCH_KEYS if key.per_batch else ALL_END_KEYS)
        return not marks.isdisjoint(self.withheld)

    def refresh(self, bar: bool = False) -> None:
        """Bring the Trainer's dicts up to date. Starts no collective, and reads the device only for the bar."""
        self.collect()
        if self.hooks_logged:
            self.show_hook_values()
        if self._shown < self.steps.serial:
            selection = self.local_steps(newest(self.steps.recent, since=self._shown))
            self._shown = self.steps.serial
            if selection:
                keys, values = to_tensors(selection, self.run.device, self.skip)
                self.board.set_steps(keys, values[0], selection)
        if bar and self._shown_on_bar < self.steps.serial:
            points = to_step_values([self._bar_steps()], self.skip)
            self._shown_on_bar = self.steps.serial
            for point in points:
                self.board.set_bar(self.run.table[point.key].step_tag, point.value)
        self.board.show()

    def _bar_steps(self) -> Selection:
        return self.local_steps(newest(self.steps.recent, lambda key: key.prog_bar, self._shown_on_bar))

    def local_steps(self, selection: Selection) -> Selection:
        """The part of a selection that has no value from all ranks."""
        return selection

    def show_hook_values(self) -> None:
        """Values from epoch-level hooks can be read at once. They are this rank's until the next `settle`."""
        self.hooks_logged = False
        self.absorb()
        keys = [key for key in map(self.run.table.__getitem__, self.changed) if not key.per_batch]
        numbers = {key: REDUCTIONS[key.reduction].result(self.own_total(key.id)) for key in keys}
        values = as_values(numbers, self.run.device)
        values.update(self.metrics.local_results(lambda key: key.hook.endswith("epoch_end")))
        self.values.update(values)
        self.board.set_epoch(values)

    def leave_steps(self) -> None:
        """Publish the last step values, ahead of the epoch values that follow them."""
        self.collect()
        if self.run.options.fixes:
            steps = dict.fromkeys(step for step, _ in self._bar_steps().values())
            if steps:
                self.absorb(also=[record for step in steps for record in step.batches])
            self.refresh(bar=True)

    def read_steps(self, wanted: Callable[[Key], bool] | None) -> None:
        """Fetch the unwritten step values for a write."""
        if self.run.options.nonfinite == "raise":
            self._fold()
            fetch([self._bad, *(record for step in self.steps.recent[-1:] for record in step.batches)])
        self.backlog.read(wanted, also=[self._bad])

    def wanted_steps(self) -> Callable[[Key], bool] | None:
        if not self.run.options.fixes:
            return lambda key: True
        if self.view.trainer.loggers:
            return lambda key: key.logger
        return (lambda key: key.logger and key.shares_steps) if self.run.ranks.size > 1 else None

    def meet(
        self, topic: str, points: Sequence[StepValue] = (), **news: Any
    ) -> tuple[list[StepValue], list[dict[str, Any]]]:
        """Exchange news with the other ranks. Returns the points, merged where they are synced, and all messages."""
        run, table = self.run, self.run.table
        if run.ranks.size > 1:
            news["points"] = [point for point in points if table[point.key].shares_steps]
        messages = run.meet(topic, bad=self._take_tallies(), **news)
        self._note_tallies([message["bad"] for message in messages])
        if run.ranks.size > 1:
            points = [point for point in points if not table[point.key].shares_steps]
            for stage in (run.training, run.evaluation):
                sent = [[p for p in m["points"] if table[p.key].training == stage.training] for m in messages]
                points += merged_points(table, sent, stage.step_values, self.skip)
        return list(points), messages

    def count_nonfinite(self) -> dict[str, NonFiniteCount]:
        """What this rank has fetched, and not yet told the others."""
        found = {key: total for key, total in self._bad.take().items() if total.weight}
        if found and not (self.view.trainer.sanity_checking or self.run.is_trial):
            for key, (first, count) in found.items():
                step = self.step_of(int(first) if key.per_batch else self.index)
                tally = NonFiniteCount(self.view.trainer.current_epoch, step, int(first), int(count))
                self.untold[key.id] = tally.plus(self.untold.get(key.id))
        return self.untold

    def _take_tallies(self) -> dict[str, NonFiniteCount]:
        tallies, self.untold = self.count_nonfinite(), {}
        return tallies

    def _note_tallies(self, by_rank: list[dict[str, NonFiniteCount]]) -> None:
        for tallies in by_rank:
            for key_id, tally in tallies.items():
                key = self.run.table[key_id]
                self.run.audit.tell("nonfinite", key, self.run.nonfinite.note(key, tally))

    def note_local_tallies(self) -> None:
        """For a run that cannot meet any more."""
        self._bad.add(self.open)
        self.absorb()
        self._note_tallies([self._take_tallies()])

    def settle(
        self, topic: str, points: Sequence[StepValue] = (), final: bool = True, batches_only: bool = False, **news: Any
    ) -> tuple[list[StepValue], list[dict[str, Any]]]:
        """Merge what was logged since the last call over the ranks, and publish the epoch values.

        Unless `final`, the epoch may still change, and only monitors get to see them. With `batches_only`,
        Metrics from epoch-level hooks wait for a later call.
        """
        run = self.run
        self.collect()
        self.hooks_logged = False
        self.absorb()
        totals = {key_id: self.own_total(key_id) for key_id in self.changed}
        self.changed = {}
        points, messages = self.meet(
            topic, points, totals=totals, metrics=self.metrics.announce(batches_only), withheld=self.withheld, **news
        )
        numbers: dict[Key, Number] = {}
        for by_id, message in zip(self.by_rank, messages, strict=True):
            by_id.update(message["totals"])
            self.withheld = self.withheld | message["withheld"]
        # This rank's keys come first, so that they keep the order in which they were logged.
        for key_id in dict.fromkeys([*totals, *(key_id for message in messages for key_id in message["totals"])]):
            key = run.table[key_id]
            total = merged_total(key, run.table, self.by_rank, run.ranks.rank)
            if total is not None and key_id not in run.table.conflicts:
                numbers[key] = REDUCTIONS[key.reduction].result(total)
        self.values.update(as_values(numbers, run.device))
        self.values.update(self.metrics.compute([message["metrics"] for message in messages], final))
        if self.withheld:
            self.values = {key: value for key, value in self.values.items() if not self.is_withheld(key)}
        self.board.set_epoch(self.values, monitors_only=not final)
        self.board.show()
        return points, messages

    def epoch_row(self) -> dict[str, Number]:
        return {
            key.epoch_tag: value.number for key, value in self.values.items() if key.logger and value.number is not None
        }

    def record_history(self, epoch: int, step: int, replace: bool = True) -> None:
        if self.run.is_trial:
            return
        numbers = self.run.audit.published(self)
        by_name = {name: number for key, number in numbers.items() for name in (key.tag, key.epoch_tag)}
        for name, number in by_name.items():
            point = history.HistoryPoint(epoch, step, plain(number))
            history.record(self.run.memory.history, name, point, replace)

    def ambiguous_tags(self) -> set[str]:
        """Epoch tags of this stage that get more than one value an epoch, from steps or from the other stage."""
        keys = [key for key in self.run.table if key.logger]
        others = {key.epoch_tag for key in keys if key.on_epoch and key.training != self.training}
        return others | {key.step_tag for key in keys if key.on_step}

    def end_epoch(self) -> None:
        self.metrics.reset()
        self.board.retire()
        self.steps.end_epoch()
        self._forget_epoch()

    def discard(self) -> None:
        """Drop whatever the epoch has gathered."""
        self.collect()
        self.open, self.in_batch, self.muted = [], False, False
        self.absorb()
        self._bad.take()
        self.steps.seal()
        self.backlog.read(None)
        self.backlog.take()
        self._shown = self._shown_on_bar = self.steps.serial
        self.board.clear()
        self.end_epoch()
