"""Follows one loop, and gathers what this rank logs in it. Both modes build on this."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar

from torchmetrics import Metric

from lightning_logfix._checkpoint.state import ALL_BATCH_KEYS, ALL_END_KEYS, METRIC
from lightning_logfix._engine.parts import Inputs
from lightning_logfix._engine.state import IN_BATCH, MOVES, EpochState, Phase
from lightning_logfix._metrics import state as metric_state
from lightning_logfix._metrics.logged import LoggedMetrics
from lightning_logfix._model import events
from lightning_logfix._model.batches import BatchValues, CallSignature
from lightning_logfix._model.errors import report_fault, warn
from lightning_logfix._model.keys import Key
from lightning_logfix._model.loop import LoopPosition
from lightning_logfix._model.values import NonFiniteCount, Number, StepValue, Total
from lightning_logfix._reduce.device import fetch
from lightning_logfix._reduce.reductions import REDUCTIONS, FirstNonFinite, Reduction
from lightning_logfix._reduce.steps import Step, Steps
from lightning_logfix._reduce.totals import Totals
from lightning_logfix._reduce.unwritten import UnwrittenSteps

Wanted = Callable[[Key], bool]
_FIRST_NONFINITE = FirstNonFinite()


def _epoch_reduction(signature: CallSignature) -> Reduction | None:
    key = signature.key
    return REDUCTIONS[key.reduction] if key.on_epoch and key.metric is None else None


class Stage(ABC):
    """The loop calls `start_epoch`; `start_batch`, `end_batch` and `end_step` for each batch; then `end_batches`,
    `end_epoch_hooks`, `write_epoch` and `end_epoch`. Before `end_epoch_hooks`, training also gets
    `end_module_hooks`, and an evaluation `end_loaders`.
    """

    training: ClassVar[bool]

    def __init__(self, inputs: Inputs) -> None:
        self.capture, self.keys, self.device, self.loop, self.options, self.nonfinite, self.history, self.audit = inputs
        self.skip = self.options.nonfinite == "skip"
        self.phase = Phase.NOT_STARTED
        self.epoch = EpochState()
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
        """The step of a batch of this epoch, or the current one."""
        return self.at.step

    def locate(self) -> LoopPosition:
        """Read the loop's position into `at`."""
        at = self.loop.position()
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

    def metric_logged(self, key: Key, metric: Metric, has_step_value: bool) -> None:
        epoch, skipped = self.epoch, self.phase is Phase.SKIPPED_BATCH
        # In the sanity check stock computes no Metric of one dataloader among several.
        entry = self.metrics.log(key, metric, counts=not (skipped or (epoch.loader is not None and self.at.sanity)))
        epoch.hooks_logged |= not key.per_batch
        epoch.note_loader(key)
        is_news = epoch.batch_idx < 4 or not key.per_batch or entry.has_step_value is not has_step_value
        entry.has_step_value = has_step_value
        if is_news and not skipped:
            self.audit.emit(events.MetricLogged(self.at, key, metric, has_step_value, epoch.batches == 0))

    def collect(self) -> None:
        """Take the calls that have been made since the last time."""
        values = self.capture.pack()
        if values is None or self.phase is Phase.SKIPPED_BATCH:
            return
        epoch = self.epoch
        if self.phase is Phase.BATCH:
            values.index, values.order = epoch.batch_idx, epoch.batches + 1
            epoch.open.append(values)
            self.steps.add(values)
        else:
            self._totals.add([values])
            self._bad.add([values])
            epoch.hooks_logged = True

    def leave_batch(self) -> None:
        """Take what was logged, and end a batch that the loop has left without its end."""
        if self.phase in IN_BATCH:
            self.end_batch()
        self.collect()
        self.capture.buffer.rewind()

    def end_batch(self) -> None:
        self.collect()
        self.capture.buffer.rewind()
        epoch = self.epoch
        if epoch.rollbacks:
            for metric, state, below in epoch.rollbacks:
                if epoch.batch_idx < below:
                    metric_state.load(metric, state)
            epoch.rollbacks = [rollback for rollback in epoch.rollbacks if epoch.batch_idx + 1 < rollback.below]
        self.commit_batch()
        epoch.batches += self.phase is Phase.BATCH
        self.move_to(Phase.BETWEEN_BATCHES)
        self.capture.batch = self.capture.size = None

    def commit_batch(self) -> None:
        """Let the current batch's calls count."""
        epoch, capture = self.epoch, self.capture
        if self.audit.watches_batches:
            self.audit.emit(events.BatchEnded(self.training, epoch.batch_idx, epoch.open, capture.batch, capture.size))
        if values := epoch.open:
            epoch.open = []
            self._totals.add(values)
            self._bad.add(values)

    def fetch_totals(self, also: Sequence[BatchValues] = ()) -> None:
        """Bring the totals to the host. `also` rides along in the one transfer."""
        self._totals.fold()
        self._bad.fold()
        fetch([self._totals, self._bad, *also])
        epoch = self.epoch
        for key, total in self._totals.take().items():
            epoch.totals[key.id] = REDUCTIONS[key.reduction].merge((epoch.totals.get(key.id, Total()), total))
            epoch.changed[key.id] = None

    def total(self, key_id: str) -> Total:
        """This rank's total, with the part from before a resume."""
        key, total = self.keys[key_id], self.epoch.totals.get(key_id)
        # Some releases run the epoch's start hooks again after a resume.
        if key_id not in self.epoch.restored or (total is not None and not key.per_batch):
            return total or Total()
        reduction, earlier = self.epoch.restored[key_id]
        if reduction != key.reduction:
            self.withhold(key_id, f"its reduce_fx changed from {reduction!r} to {key.reduction!r}")
            return total or Total()
        return REDUCTIONS[reduction].merge((earlier, total or Total()))

    def totals(self) -> dict[Key, Total]:
        return {self.keys[key_id]: self.total(key_id) for key_id in (*self.epoch.restored, *self.epoch.totals)}

    def withhold(self, mark: str, reason: str) -> None:
        """Publish no value in this epoch, rather than one of a part."""
        if mark not in self.epoch.withheld and mark != ALL_END_KEYS:
            if mark.startswith(METRIC):
                what = f"the Metric `self.{mark.removeprefix(METRIC)}`"
            else:
                what = "the training keys" if mark == ALL_BATCH_KEYS else repr(self.keys[mark].tag)
            warn(f"LogFix publishes no value of {what} for the resumed epoch, because {reason}. Later ones are whole.")
        self.epoch.withheld.add(mark)

    def fetch_steps(self, wanted: Wanted | None) -> None:
        """Bring the unwritten step values to the host."""
        if self.options.nonfinite == "raise":
            self._bad.fold()
            fetch([self._bad, *(values for step in self.steps.recent[-1:] for values in step.batches)])
        self.unwritten.read(wanted, also=[self._bad])

    def count_nonfinite(self) -> dict[str, NonFiniteCount]:
        """The NaN and inf that have been fetched, and not yet reported."""
        for key, (first, count) in self._bad.take().items():
            if count and not self.at.sanity:
                step = self.step_of(int(first) if key.per_batch else None)
                found = NonFiniteCount(self.at.epoch, step, int(first), int(count))
                self.unreported[key.id] = found.plus(self.unreported.get(key.id))
        return self.unreported

    def take_nonfinite(self) -> dict[str, NonFiniteCount]:
        counts, self.unreported = self.count_nonfinite(), {}
        return counts

    def report_nonfinite(self, counts: Mapping[str, NonFiniteCount]) -> None:
        for key_id, count in counts.items():
            key = self.keys[key_id]
            self.audit.emit(events.NonFiniteFound(key, self.nonfinite.add(key, count)))

    def report_last_nonfinite(self) -> None:
        """After an exception: count the failed batch too."""
        self._bad.add(self.epoch.open)
        self.fetch_totals()
        self.report_nonfinite(self.take_nonfinite())

    def report_hooks_ended(self, keys: Sequence[Key]) -> None:
        self.move_to(Phase.VALUES_FINAL)
        self.audit.emit(events.EpochHooksEnded(self.at, [*keys, *(logged.key for logged in self.metrics.in_epoch())]))

    def report_epoch(self, published: Mapping[Key, Number]) -> None:
        epoch, metrics = self.epoch, self.metrics.in_epoch()
        self.audit.emit(
            events.EpochEnded(self.at, epoch.batches, epoch.missing_batches, published, self.totals(), metrics)
        )

    def write_epoch(self) -> None:
        self.move_to(Phase.WRITTEN)

    def end_epoch(self) -> None:
        self.metrics.end_epoch()
        self.steps.end_epoch()
        self.epoch = EpochState()

    def discard(self) -> None:
        """Drop whatever the epoch has gathered."""
        self.capture.pack()
        self.fetch_totals()
        self._bad.take()
        self.unwritten.drop()
        self.end_epoch()


class TrainingStage(Stage):
    """Groups batches into optimizer steps."""

    training = True
    step = 0  # of the current batch
    next_step: int | None = None  # None until this run has ended a batch

    def start_batch(self, batch: object, loader: int | None) -> None:
        self.leave_batch()
        index = self.loop.batch_idx()
        is_first = self.phase is not Phase.BETWEEN_BATCHES
        if is_first:
            self.locate()
        self.prepare_batch(index, is_first)
        epoch = self.epoch
        epoch.batch_idx, self.step = index, self.loop.step()
        if is_first:
            epoch.missing_batches += 0 if epoch.batches else index
            self.audit.emit(events.BatchesStarted(self.at, None, from_start=not (index or epoch.batches)))
        if self.steps.open is None:
            self.steps.open = Step(self.step, self.at.epoch)
        self.move_to(Phase.SKIPPED_BATCH if index < epoch.replay_below else Phase.BATCH)
        self.capture.batch = batch

    def prepare_batch(self, index: int, is_first: bool) -> None:
        """Runs before the batch is opened."""

    def step_of(self, batch_idx: int | None) -> int:
        size = self.at.accumulate_grad_batches
        return self.step if batch_idx is None else self.step - (self.epoch.batch_idx // size - batch_idx // size)

    @abstractmethod
    def wanted_steps(self) -> Wanted | None:
        """The keys whose step values a write needs, or None for none."""

    @abstractmethod
    def start_validation(self) -> None: ...

    def end_validation(self) -> None:
        """Training goes on."""

    @abstractmethod
    def end_module_hooks(self) -> None:
        """All `on_train_epoch_end` hooks are over, except the monitors'."""

    @abstractmethod
    def end_training(self) -> None: ...

    def end_micro_batch(self) -> bool:
        """True if it was the last of its step."""
        ends_step = not self.loop.accumulating()
        self.next_step = self.step + ends_step
        if ends_step:
            self.seal_step()
        return ends_step

    def seal_step(self) -> None:
        if (step := self.steps.seal()) is not None and (step.batches or step.earlier):
            self.unwritten.add(step, None if self.options.step_values == "latest" else self.wanted_steps())
            if len(step.batches) > 1:
                self.audit.emit(events.StepEnded(step.batches))

    def write_is_due(self) -> bool:
        # Stock also writes while `should_stop` is set, but ranks may differ on that. The last write covers it.
        interval = self.loop.log_every_n_steps()
        return interval != 0 and (self.step + 1) % interval == 0

    def report_batches_ended(self) -> None:
        self.seal_step()
        self.audit.emit(events.BatchesEnded(self.locate(), None, self.metrics.in_epoch()))

    def report_write(self, points: Sequence[StepValue]) -> None:
        self.audit.emit(events.StepsWritten(self.at, points, on_schedule=self.phase < Phase.END_HOOKS))

    def row_position(self) -> tuple[int, int]:
        """The epoch and step of the epoch's row."""
        return self.at.epoch, max(self.at.step - 1, 0)


class EvaluationStage(Stage):
    """A validation, a test or the sanity check. Each batch is a step, and dataloaders follow each other."""

    training = False

    def __init__(self, inputs: Inputs, training: TrainingStage) -> None:
        super().__init__(inputs)
        self._training = training

    def may_be_repeated(self) -> bool:
        """Before 2.5 a resume runs the validation that saved the checkpoint again."""
        return self.at.fitting and self._training.next_step is None

    def start_batch(self, batch: object, loader: int | None) -> None:
        self.leave_batch()
        epoch = self.epoch
        if loader != epoch.loader or self.phase is not Phase.BETWEEN_BATCHES:
            self.end_loader()
            if self.phase is Phase.START_HOOKS:
                epoch.missing_batches = self.locate().evaluated_batches
            epoch.loader = loader
            self.capture.enter(self, False, loader)
            self.audit.emit(events.BatchesStarted(self.at, loader, from_start=epoch.batches == 0))
        place = loader or 0
        epoch.batch_idx = epoch.batch_counts.get(place, 0)
        epoch.batch_counts[place] = epoch.batch_idx + 1
        self.steps.open = Step(epoch.batch_idx, self.at.epoch, place)
        self.move_to(Phase.BATCH if self.counts(place, epoch.batch_idx) else Phase.SKIPPED_BATCH)
        self.capture.batch = batch

    def counts(self, loader: int, index: int) -> bool:
        return True

    def end_batches(self) -> None:
        self.leave_batch()
        self.end_loader()

    def end_loader(self) -> None:
        if self.phase is Phase.BETWEEN_BATCHES:
            self.move_to(Phase.BETWEEN_LOADERS)
            self.audit.emit(events.BatchesEnded(self.at, self.epoch.loader, self.metrics.in_epoch()))

    def end_loaders(self) -> None:
        self.epoch.loader = None
        self.capture.enter(self, False, None)
        self.steps.seal()
        self.finish_loaders()

    def finish_loaders(self) -> None:
        self.move_to(Phase.END_HOOKS)

    def end_epoch(self) -> None:
        super().end_epoch()
        self.unwritten.drop()
