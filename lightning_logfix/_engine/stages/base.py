"""Follows one loop, and gathers what this rank logs in it. Both modes build on this."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar

from torchmetrics import Metric

from lightning_logfix._checkpoint.state import ALL_BATCH_KEYS, ALL_END_KEYS, BATCH_END_KEYS, METRIC
from lightning_logfix._engine.stages.atomic_changes import changes_everything, changes_step_values
from lightning_logfix._engine.stages.epoch_state import IN_BATCH, MOVES, Changing, EpochState, Phase
from lightning_logfix._engine.stages.interfaces import Inputs
from lightning_logfix._over_epoch import OverEpoch
from lightning_logfix._reduce.batches_to_steps import Steps
from lightning_logfix._reduce.device_transfers import fetch
from lightning_logfix._reduce.reductions import REDUCTIONS, FirstNonFinite, Reduction
from lightning_logfix._reduce.totals import Totals
from lightning_logfix._reduce.unwritten import UnwrittenSteps
from lightning_logfix._torchmetrics import state as metric_state
from lightning_logfix._torchmetrics.logged_registry import LoggedMetrics
from lightning_logfix._types import events
from lightning_logfix._types.changes import Kind
from lightning_logfix._types.errors_and_warnings import report_fault, warn
from lightning_logfix._types.keys import Key
from lightning_logfix._types.packed_log_calls import BatchValues, CallSignature
from lightning_logfix._types.trainer_records import LoopPosition
from lightning_logfix._types.values import NonFiniteCount, Number, Total

Wanted = Callable[[Key], bool]
_FIRST_NONFINITE = FirstNonFinite()
_GROUPS = {ALL_BATCH_KEYS: "the training keys", ALL_END_KEYS: "the keys of `on_train_epoch_end`", BATCH_END_KEYS: ""}


def _epoch_reduction(signature: CallSignature) -> Reduction | None:
    key = signature.key
    return REDUCTIONS[key.reduction] if key.on_epoch and key.metric is None else None


class Stage(ABC):
    """Gathers what this rank logs in one loop: training or evaluation.

    The loop calls these methods, in this order. The phase is the one that follows.

    | when                                     | method             | phase           |
    |------------------------------------------|--------------------|-----------------|
    | before the start hooks                   | `start_epoch`      | START_HOOKS     |
    | before a batch's hooks                   | `start_batch`      | BATCH           |
    | after them                               | `end_batch`        | BETWEEN_BATCHES |
    | where stock writes step values           | `end_step`         |                 |
    | after the last batch                     | `end_batches`      | END_HOOKS (*)   |
    | evaluation: after the last dataloader    | `end_loaders`      | END_HOOKS       |
    | training: after the module's epoch hook  | `end_module_hooks` | VALUES_FINAL    |
    | after all epoch-end hooks, monitors' too | `end_epoch_hooks`  | VALUES_FINAL    |
    | where stock writes epoch values          | `write_epoch`      | WRITTEN         |
    | when no hook needs them any more         | `end_epoch`        |                 |

    (*) An evaluation is BETWEEN_LOADERS after each dataloader, and gets there with `end_loaders`.
    """

    training: ClassVar[bool]
    epoch_class: ClassVar[type[EpochState]]

    def __init__(self, inputs: Inputs) -> None:
        self.capture, self.keys, self.device, self.loop, self.options, self.nonfinite, self.history = inputs[:7]
        self.audit = inputs.audit
        self.skip = self.options.nonfinite == "skip"
        self.phase, self.changing = Phase.NOT_STARTED, Changing.NOTHING
        self.epoch = self.epoch_class()
        self.metrics = LoggedMetrics()
        self.steps = Steps()
        mode = self.options.step_values if self.training else "all"
        self.unwritten = UnwrittenSteps(self.steps, mode, self.skip, self.keys.__getitem__)
        self.unreported: dict[str, NonFiniteCount] = {}
        self._totals = Totals(self.device, _epoch_reduction, self.skip)
        self._bad = Totals(self.device, lambda _: _FIRST_NONFINITE, stamp=lambda batch: batch.index)
        self.locate()

    @abstractmethod
    def start_batch(self, batch: object, loader: int | None) -> None: ...

    @abstractmethod
    def end_step(self) -> None: ...

    @abstractmethod
    def end_batches(self) -> None: ...

    @abstractmethod
    def end_epoch_hooks(self) -> None: ...

    def step_of(self, batch_idx: int | None) -> int:
        """Return the step of a batch of this epoch, or with None the current step."""
        return self.at.step

    def locate(self) -> LoopPosition:
        """Read the loop's position into `at`."""
        at = self.loop.position()
        self.capture.watches_state |= at.accumulate_grad_batches > 1  # never unset, which would compile again
        self.at = (
            at if at.training == self.training else at._replace(stage="training" if self.training else "validation")
        )
        return self.at

    def move_to(self, phase: Phase) -> None:
        if phase not in MOVES[self.phase]:
            report_fault(f"LogFix did not expect {self.at.stage} to go from {self.phase.name} to {phase.name}.")
        self.phase = phase

    def start_epoch(self) -> None:
        if Phase.START_HOOKS not in MOVES[self.phase]:  # someone caught an exception, and runs the loop again
            self.discard()
            self.phase = Phase.NOT_STARTED
        self.move_to(Phase.START_HOOKS)
        self.locate()

    def value_logged(self, key: Key, value: object) -> None:
        self.audit.emit(events.ValueLogged(self.at, key, value))

    def follows(self, key: Key, value: object, original: object) -> bool:
        """Tell whether the stage must see each of this key's calls. Only fix mode ever needs to."""
        return False

    def score_logged(self, key: Key, call: OverEpoch) -> object:
        """Take an `over_epoch` call, and return its step value, if any.

        Only fix mode gets these: in audit mode the value arrives as a Metric that stock Lightning keeps.
        """
        return None

    def metric_logged(self, key: Key, metric: Metric, has_step_value: bool) -> None:
        epoch, skipped = self.epoch, self.phase is Phase.SKIPPED_BATCH
        # In the sanity check stock computes no Metric of one dataloader among several.
        entry = self.metrics.log(key, metric, counts=not (skipped or (epoch.loader is not None and self.at.sanity)))
        epoch.hooks_logged |= not key.per_batch
        epoch.note_loader(key)
        if self.phase is Phase.BATCH:
            epoch.frequency.note_key(key.id, epoch.batches + 1)
        is_news = epoch.batch_idx < 4 or not key.per_batch or entry.has_step_value is not has_step_value
        entry.has_step_value = has_step_value
        if is_news and not skipped:
            self.audit.emit(events.MetricLogged(self.at, key, metric, has_step_value, epoch.batches == 0))

    @changes_everything
    def collect(self) -> None:
        """Take in the `self.log` calls that have been made since the last time."""
        self._collect()

    def _collect(self) -> None:
        values = self.capture.pack()
        if values is None or self.phase is Phase.SKIPPED_BATCH:
            return
        epoch = self.epoch
        if self.phase is Phase.BATCH:
            values.index, values.order = epoch.batch_idx, epoch.batches + 1
            epoch.open.append(values)
            epoch.frequency.note(values.layout, values.order)
            self.steps.add(values)
        else:
            self.add_values([values])
            epoch.hooks_logged = True

    @changes_everything
    def leave_batch(self) -> None:
        """Take what was logged, and close a batch that the loop has left without its end."""
        self._leave_batch()

    def _leave_batch(self) -> None:
        if self.phase in IN_BATCH:
            if self.training and self.steps.open is not None:
                self.steps.open.ran = False
            self._close_batch()
        if self.capture.buffer.calls or self.capture.traced is not None:
            self._collect()
            self.capture.buffer.rewind()

    @changes_everything
    def end_batch(self) -> None:
        self.capture.log_recorded()
        self._close_batch()

    def _close_batch(self) -> None:
        self._collect()
        self.capture.buffer.rewind()
        epoch = self.epoch
        if epoch.rollbacks:
            for metric, state, below in epoch.rollbacks:
                if epoch.batch_idx < below:
                    metric_state.load(metric, state)
            epoch.rollbacks = [rollback for rollback in epoch.rollbacks if epoch.batch_idx + 1 < rollback.below]
        self.commit_batch()
        self.forget_batch()
        epoch.batches += self.phase is Phase.BATCH
        self.move_to(Phase.BETWEEN_BATCHES)
        self.capture.batch = self.capture.size = None

    def forget_batch(self) -> None:  # noqa: B027 - only fix mode keeps anything of it
        """Drop what was kept for the batch that has just ended."""

    def commit_batch(self) -> None:
        """Add the current batch's values to the epoch's totals."""
        epoch, capture = self.epoch, self.capture
        if self.audit.watches_batches:
            self.audit.emit(events.BatchEnded(self.training, epoch.batch_idx, epoch.open, capture.batch, capture.size))
        if values := epoch.open:
            epoch.open = []
            self.add_values(values)

    def add_values(self, values: Sequence[BatchValues]) -> None:
        """Add the values of a whole batch, or of an epoch-level hook, to the totals."""
        self._totals.add(values)
        self._bad.add(values)

    def fetch_totals(self, also: Sequence[BatchValues] = ()) -> None:
        """Bring the totals to the host. `also` rides along in the one transfer."""
        self._fetch_totals([self._totals] if self.changing is Changing.STEP_VALUES else [self._totals, self._bad], also)

    @changes_everything
    def _fetch_totals(self, holders: list[Totals], also: Sequence[BatchValues]) -> None:
        for holder in holders:
            holder.fold()
        fetch([*holders, *also])
        epoch = self.epoch
        for key, total in self._totals.take().items():
            epoch.totals[key.id] = REDUCTIONS[key.reduction].merge((epoch.totals.get(key.id, Total()), total))
            epoch.changed[key.id] = None

    def total(self, key_id: str) -> Total:
        """Return this rank's total for a key, including the part from before a resume."""
        key, total = self.keys[key_id], self.epoch.totals.get(key_id)
        # Some releases run the epoch's start hooks again after a resume.
        if key_id not in self.epoch.resumed.restored or (total is not None and not key.per_batch):
            return total or Total()
        reduction, earlier = self.epoch.resumed.restored[key_id]
        if reduction != key.reduction:
            self.withhold(key_id, f"its reduce_fx changed from {reduction!r} to {key.reduction!r}")
            return total or Total()
        return REDUCTIONS[reduction].merge((earlier, total or Total()))

    def totals(self) -> dict[Key, Total]:
        return {self.keys[key_id]: self.total(key_id) for key_id in (*self.epoch.resumed.restored, *self.epoch.totals)}

    def withhold(self, mark: str, reason: str) -> None:
        """Leave out a resumed epoch's value that would cover only a part of the epoch, and warn.

        `mark` is a key's id, a group such as `ALL_BATCH_KEYS`, or `METRIC` followed by a Metric's path.
        """
        withheld = self.epoch.resumed.withheld
        if mark.startswith(METRIC):
            what = f"the Metric `self.{mark.removeprefix(METRIC)}`"
        else:
            what = _GROUPS[mark] if mark in _GROUPS else repr(self.keys[mark].tag)
        if what and mark not in withheld and ALL_BATCH_KEYS not in withheld:
            warn(f"LogFix publishes no value of {what} for the resumed epoch, because {reason}. Later ones are whole.")
        withheld.add(mark)

    def review_restored(self) -> None:
        """Leave out the keys that cover only a part of the epoch, now that it is known what the resumed run logs."""
        epoch = self.epoch
        if BATCH_END_KEYS in epoch.resumed.withheld:
            for key in self.keys:
                if key.hook == "on_train_batch_end" and key.on_epoch:
                    self.withhold(key.root, "the checkpoint was saved before that hook's first call")
        for key_id, due in epoch.resumed.due.items():
            if 0 < due <= epoch.batches and not (self.keys.is_logged(key_id) or key_id in epoch.resumed.gone):
                epoch.resumed.gone.add(key_id)
                if (key := self.keys[key_id]).on_epoch and self.keys.rank == 0:
                    warn(f"{key.tag!r} was not logged again after the resume, so it has no value for this epoch.")

    @changes_step_values
    def fetch_steps(self, wanted: Wanted | None) -> None:
        """Bring the unwritten step values to the host."""
        if self.options.nonfinite == "raise":
            self._bad.fold()
            fetch([self._bad, *(values for step in self.steps.recent[-1:] for values in step.batches)])
        self.unwritten.read(wanted, also=[self._bad])

    @changes_step_values
    def read_steps(self, wanted: Wanted | None) -> None:
        """Bring the unwritten step values to the host, but leave the counts of NaN and inf on the device."""
        self.unwritten.read(wanted)

    def hand_over_nonfinite(self) -> Totals:
        return self._bad.hand_over()

    def take_back_nonfinite(self, part: Totals) -> None:
        self._bad.take_back(part)

    def count_nonfinite(self) -> dict[str, NonFiniteCount]:
        """Return the counts of NaN and inf that have been fetched, and not yet reported."""
        for key, (first, count) in self._bad.take().items():
            if count and not self.at.sanity:
                step = self.step_of(int(first) if key.per_batch else None)
                found = NonFiniteCount(self.at.epoch, step, int(first), int(count))
                self.unreported[key.id] = found.plus(self.unreported.get(key.id))
        return self.unreported

    @changes_step_values
    def take_nonfinite(self) -> dict[str, NonFiniteCount]:
        counts, self.unreported = self.count_nonfinite(), {}
        return counts

    def report_nonfinite(self, counts: Mapping[str, NonFiniteCount]) -> None:
        for key_id, count in counts.items():
            key = self.keys[key_id]
            self.audit.emit(events.NonFiniteFound(key, self.nonfinite.add(key, count)))

    def report_last_nonfinite(self) -> None:
        """Report the NaN and inf after an exception, including those of the failed batch."""
        self._bad.add(self.epoch.open)
        self.fetch_totals()
        self.report_nonfinite(self.take_nonfinite())

    def report_hooks_ended(self, keys: Sequence[Key]) -> None:
        self.move_to(Phase.VALUES_FINAL)
        self.audit.emit(events.EpochHooksEnded(self.at, [*keys, *(logged.key for logged in self.metrics.in_epoch())]))

    def report_epoch(self, published: Mapping[Key, Number], mends: frozenset[tuple[str, Kind]] = frozenset()) -> None:
        epoch, metrics = self.epoch, self.metrics.in_epoch()
        self.audit.emit(
            events.EpochEnded(
                self.at, epoch.batches, epoch.resumed.missing_batches, published, self.totals(), metrics, mends
            )
        )

    def write_epoch(self) -> None:
        self.move_to(Phase.WRITTEN)

    def end_epoch(self) -> None:
        self.metrics.end_epoch()
        self.steps.end_epoch()
        self.epoch = self.epoch_class()

    @changes_everything
    def discard(self) -> None:
        """Drop whatever the epoch has gathered."""
        self.capture.pack()
        self.fetch_totals()
        self._bad.take()
        self.unwritten.drop()
        self.end_epoch()
