"""Audit mode's stages. They compute this rank's values alongside stock Lightning, and only report them to the audit."""

from lightning_logfix._engine.stages.base import Stage, Wanted
from lightning_logfix._engine.stages.epoch_state import Phase
from lightning_logfix._engine.stages.evaluation import EvaluationStage
from lightning_logfix._engine.stages.training import TrainingStage
from lightning_logfix._reduce.reductions import REDUCTIONS
from lightning_logfix._types import epoch_history
from lightning_logfix._types.events import ValidationStarted
from lightning_logfix._types.keys import Key
from lightning_logfix._types.values import Number


def _own_numbers(stage: Stage) -> dict[Key, Number]:
    stage.collect()
    stage.fetch_totals()
    stage.report_nonfinite(stage.take_nonfinite())
    return {key: REDUCTIONS[key.reduction].result(total) for key, total in stage.totals().items()}


def _report_stocks_numbers(stage: Stage, epoch: int, step: int, replace: bool) -> None:
    own = _own_numbers(stage)
    keys = [*own, *(logged.key for logged in stage.metrics.in_epoch())]
    found = stage.loop.read_callback_metrics(key.epoch_tag for key in keys)
    published = {key: found[key.epoch_tag] for key in keys if key.epoch_tag in found}
    if not stage.at.sanity:
        epoch_history.record(stage.history, published, epoch, step, replace)
    stage.report_epoch(published | {key: number for key, number in own.items() if key.needs_fix_mode})


class ObservedTraining(TrainingStage):
    """Audit mode's training stage: reports what fix mode would write, whenever stock Lightning writes."""

    def wanted_steps(self) -> Wanted | None:
        return None if self.loop.log_every_n_steps() == 0 else lambda key: True

    def end_step(self) -> None:
        if self.step_has_ended and self.write_is_due():
            self._note_write()

    def _note_write(self) -> None:
        self.fetch_steps(self.wanted_steps())
        self.report_nonfinite(self.take_nonfinite())
        self.report_write(self.unwritten.take())

    def start_validation(self) -> None:
        self.audit.emit(ValidationStarted(self.locate(), _own_numbers(self) if self.at.epoch_is_over else {}))

    def end_batches(self) -> None:
        self.leave_batch()
        self.report_batches_ended()
        self.move_to(Phase.END_HOOKS)
        if self.at.is_last_epoch:
            self._note_write()

    def end_module_hooks(self) -> None:
        self.report_hooks_ended(list(_own_numbers(self)))

    def end_epoch_hooks(self) -> None:
        self.end_module_hooks()
        _report_stocks_numbers(self, *self.row_position(), replace=True)

    def end_training(self) -> None:
        self._note_write()


class ObservedEvaluation(EvaluationStage):
    """Audit mode's evaluation stage: reports this rank's totals next to stock Lightning's epoch values."""

    def end_step(self) -> None:
        self.steps.seal()

    def end_epoch_hooks(self) -> None:
        self.report_hooks_ended(list(_own_numbers(self)))
        _report_stocks_numbers(self, self.at.epoch, self.at.step, replace=self.may_be_repeated())
