"""Hands the logged values to the stage that is running."""

from typing import Generic, TypeVar

from lightning_logfix._engine.stages.base import Stage
from lightning_logfix._engine.stages.evaluation import EvaluationStage
from lightning_logfix._engine.stages.training import TrainingStage
from lightning_logfix._types.events import EvaluationEnded

T = TypeVar("T", bound=TrainingStage, covariant=True)
E = TypeVar("E", bound=EvaluationStage, covariant=True)


class Engine(Generic[T, E]):
    """Switches between the training and evaluation stages of one `fit`, `validate` or `test`.

    The loop's events for a batch or an epoch go to `active`.
    """

    def __init__(self, training: T, evaluation: E) -> None:
        self.training, self.evaluation = training, evaluation
        self.fitting = training.at.fitting
        self._activate(training if self.fitting else evaluation)

    def start_training(self) -> None:
        self.active.collect()
        self._activate(self.training)

    def start_evaluation(self) -> None:
        self.active.collect()
        if self.fitting and not self.evaluation.loop.position().sanity:
            self.training.start_validation()
        self._activate(self.evaluation)
        self.evaluation.start_epoch()

    def write_epoch(self) -> None:
        self.active.write_epoch()
        if self.active is self.training:  # an evaluation's end hooks still see its values
            self.training.end_epoch()

    def end_evaluation(self) -> None:
        if self.active is self.evaluation:
            self.evaluation.collect()
            self.evaluation.end_epoch()
            self.evaluation.audit.emit(EvaluationEnded(self.evaluation.at))
            if self.fitting:
                self._activate(self.training)
                self.training.end_validation()

    def discard(self) -> None:
        self.training.discard()
        self.evaluation.discard()

    def _activate(self, stage: Stage) -> None:
        self.active = stage
        stage.capture.enter(stage, stage.training, None)
