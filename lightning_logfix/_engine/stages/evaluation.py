"""Follows an evaluation, in either mode."""

from lightning_logfix._engine.stages.atomic_changes import changes_everything
from lightning_logfix._engine.stages.base import Stage
from lightning_logfix._engine.stages.epoch_state import EvaluationEpoch, Phase
from lightning_logfix._engine.stages.interfaces import Inputs
from lightning_logfix._engine.stages.training import TrainingStage
from lightning_logfix._reduce.batches_to_steps import Step
from lightning_logfix._types import events


class EvaluationStage(Stage):
    """Follows a validation, a test or the sanity check. Each batch is a step, and dataloaders run in turn."""

    training = False
    epoch_class = EvaluationEpoch
    epoch: EvaluationEpoch

    def __init__(self, inputs: Inputs, training: TrainingStage) -> None:
        super().__init__(inputs)
        self._training = training

    def may_be_repeated(self) -> bool:
        """Tell whether this validation may have run already.

        Before 2.5 a resume runs the validation that saved the checkpoint again.
        """
        return self.at.fitting and self._training.next_step is None

    @changes_everything
    def start_batch(self, batch: object, loader: int | None) -> None:
        self._leave_batch()
        epoch = self.epoch
        if is_first := loader != epoch.loader or self.phase is not Phase.BETWEEN_BATCHES:
            self.end_loader()
            if self.phase is Phase.START_HOOKS:
                epoch.resumed.missing_batches = self.locate().evaluated_batches
            epoch.loader = loader
            self.capture.enter(self, False, loader)
        self.prepare_batch(is_first)
        if is_first:
            self.audit.emit(events.BatchesStarted(self.at, loader, from_start=epoch.batches == 0))
        place = loader or 0
        epoch.batch_idx = epoch.batch_counts.get(place, 0)
        epoch.batch_counts[place] = epoch.batch_idx + 1
        self.steps.open = Step(epoch.batch_idx, self.at.epoch, place)
        self.move_to(Phase.BATCH if self.counts(place, epoch.batch_idx) else Phase.SKIPPED_BATCH)
        self.capture.batch = batch

    def prepare_batch(self, is_first: bool) -> None:
        """Let a subclass act before a batch is opened. `is_first` says whether it is its dataloader's first."""

    def counts(self, loader: int, index: int) -> bool:
        """Tell whether this batch's values count towards the epoch."""
        return True

    def end_batches(self) -> None:
        self.leave_batch()
        self.end_loader()

    def end_loader(self) -> None:
        """End one dataloader, if it has had a batch."""
        if self.phase is Phase.BETWEEN_BATCHES:
            self.move_to(Phase.BETWEEN_LOADERS)
            self.audit.emit(events.BatchesEnded(self.at, self.epoch.loader, self.metrics.in_epoch()))

    def end_loaders(self) -> None:
        """End the batches of all dataloaders. The epoch-end hooks follow."""
        self.epoch.loader = None
        self.capture.enter(self, False, None)
        self.steps.seal()
        self.settle_batch_values()

    def settle_batch_values(self) -> None:
        """Make the epoch values of what the batches have logged. Only fix mode has any to publish."""
        self.move_to(Phase.END_HOOKS)

    def end_epoch(self) -> None:
        super().end_epoch()
        self.unwritten.drop()
