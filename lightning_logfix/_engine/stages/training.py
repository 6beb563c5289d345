"""Follows a training epoch, in either mode."""

from abc import abstractmethod
from collections.abc import Sequence

from lightning_logfix._engine.stages.atomic_changes import changes_everything, changes_step_values
from lightning_logfix._engine.stages.base import Stage, Wanted
from lightning_logfix._engine.stages.epoch_state import Phase, TrainingEpoch
from lightning_logfix._engine.stages.interfaces import Inputs
from lightning_logfix._reduce.accumulation_mean_or_last import Trends
from lightning_logfix._reduce.batches_to_steps import Step
from lightning_logfix._types import events
from lightning_logfix._types.values import StepValue


class TrainingStage(Stage):
    """Follows the training loop, and groups its batches into optimizer steps."""

    training = True
    epoch_class = TrainingEpoch
    epoch: TrainingEpoch
    step = 0  # of the current batch
    next_step: int | None = None  # None until this run has ended a batch

    def __init__(self, inputs: Inputs) -> None:
        super().__init__(inputs)
        self.trends = Trends(self.device)

    @changes_everything
    def start_batch(self, batch: object, loader: int | None) -> None:
        self._leave_batch()
        index = self.loop.batch_idx()
        is_first = self.phase is not Phase.BETWEEN_BATCHES
        if is_first:
            self.locate()
        self.capture.states.batch += 1
        self.prepare_batch(index, is_first)
        epoch = self.epoch
        epoch.batch_idx, self.step = index, self.loop.step()
        if is_first:
            epoch.resumed.missing_batches += 0 if epoch.batches else index
            self.audit.emit(events.BatchesStarted(self.at, None, from_start=not (index or epoch.batches)))
        if self.steps.open is None:
            self.steps.open = Step(self.step, self.at.epoch)
        self.steps.open.trends = self.trends
        self.move_to(Phase.SKIPPED_BATCH if index < epoch.resumed.replay_below else Phase.BATCH)
        self.capture.batch = batch

    def prepare_batch(self, index: int, is_first: bool) -> None:
        """Let a subclass act before a batch is opened."""

    def step_of(self, batch_idx: int | None) -> int:
        size = self.at.accumulate_grad_batches
        return self.step if batch_idx is None else self.step - (self.epoch.batch_idx // size - batch_idx // size)

    @abstractmethod
    def wanted_steps(self) -> Wanted | None:
        """Return a filter for the keys whose step values a write needs, or None if it needs none."""

    @abstractmethod
    def start_validation(self) -> None: ...

    def end_validation(self) -> None:
        """Go back to training after a validation."""

    @abstractmethod
    def end_module_hooks(self) -> None:
        """Make the epoch's values final. All `on_train_epoch_end` hooks are over, except the monitors'."""

    @abstractmethod
    def end_training(self) -> None: ...

    @changes_everything
    def end_batch(self) -> None:
        ends_step = not self.loop.accumulating()
        self.next_step, self.epoch.finished = self.step + ends_step, self.loop.saw_all_batches()
        self.capture.log_recorded()
        self._close_batch()
        if ends_step:
            self.seal_step()

    @property
    def step_has_ended(self) -> bool:
        """Whether the last batch completed an optimizer step."""
        return self.next_step != self.step

    def seal_step(self) -> None:
        """Close the open optimizer step, and keep its values for the next write."""
        if (step := self.steps.seal()) is not None and (step.batches or step.earlier):
            if step.accumulates:
                self.trends.add(step)
            self.unwritten.add(step, None if self.options.step_values == "latest" else self.wanted_steps())
            if len(step.batches) > 1 and step.ran:
                self.audit.emit(events.StepEnded(step.batches))

    def write_is_due(self, interval: int | None = None) -> bool:
        """Tell whether this step is one to write, by `interval` or else by this rank's `log_every_n_steps`."""
        # Stock also writes while `should_stop` is set, but ranks may differ on that. The last write covers it.
        interval = self.loop.log_every_n_steps() if interval is None else interval
        return interval != 0 and (self.step + 1) % interval == 0

    @changes_step_values
    def report_batches_ended(self) -> None:
        if self.steps.open is not None and self.epoch.finished:  # DeepSpeed does not step for leftover batches
            self.steps.open.ran = False
        self.seal_step()
        self.trends.fold()
        self.audit.emit(events.BatchesEnded(self.locate(), None, self.metrics.in_epoch()))

    def report_write(self, points: Sequence[StepValue]) -> None:
        self.audit.emit(events.StepsWritten(self.at, points, self.phase < Phase.END_HOOKS, self.step))

    def row_position(self) -> tuple[int, int]:
        """Return the epoch and step at which the epoch's values are written."""
        return self.at.epoch, max(self.at.step - 1, 0)
