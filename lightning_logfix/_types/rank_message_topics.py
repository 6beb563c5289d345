"""The topics on which the ranks exchange messages, and the envelope of one. The engine defines what is inside."""

from dataclasses import dataclass
from enum import Enum
from typing import Generic, TypeVar

from lightning_logfix._types.findings import Finding
from lightning_logfix._types.keys import Key

Body = TypeVar("Body")


class Topic(Enum):
    """The points of a run at which the ranks exchange messages."""

    JOIN = "the first batch inside `Join`"
    WRITE = "a write of step values"
    TRAINING_BATCHES = "the end of a training epoch's batches"
    TRAINING_HOOKS = "the end of `on_train_epoch_end`"
    EVALUATION_BATCHES = "the end of an evaluation's batches"
    OUTPUTS = "the collected outputs of an evaluation"
    EVALUATION_HOOKS = "the end of an evaluation's hooks"
    LAST_HOOKS = "the end of `on_train_end`, or of a hook like it"
    METRIC = "the result of a Metric"
    CHECKPOINT = "a checkpoint"
    END = "the end of the run"


@dataclass(frozen=True)
class RankMessage(Generic[Body]):
    """One rank's part of an exchange. New keys and findings travel with any."""

    topic: Topic
    sequence: int
    body: Body
    keys: list[Key]
    findings: list[Finding]
    run_id: str  # rank 0's names the run
