"""A stage's state: its phase, and what it has gathered in the current epoch."""

from dataclasses import dataclass, field
from enum import IntEnum, auto
from typing import NamedTuple

from torchmetrics import Metric

from lightning_logfix._checkpoint.state import ALL_BATCH_KEYS, ALL_END_KEYS, METRIC
from lightning_logfix._engine.stages.key_frequency import KeyFrequency
from lightning_logfix._torchmetrics.over_epoch_arguments import Batch
from lightning_logfix._torchmetrics.over_epoch_metric import ArgumentCopies, OverEpochMetric
from lightning_logfix._torchmetrics.used_in_epoch import MetricUsage
from lightning_logfix._types.keys import Key
from lightning_logfix._types.metric_state import MetricState
from lightning_logfix._types.packed_log_calls import BatchValues
from lightning_logfix._types.values import EpochValue, Number, Total


class Phase(IntEnum):
    """How far a training epoch or an evaluation has come. The members are in the order of the loop."""

    NOT_STARTED = auto()
    START_HOOKS = auto()
    BATCH = auto()
    SKIPPED_BATCH = auto()  # it runs, but does not count: it is padding, or a checkpoint has it already
    BETWEEN_BATCHES = auto()
    BETWEEN_LOADERS = auto()
    END_HOOKS = auto()
    VALUES_FINAL = auto()
    WRITTEN = auto()


IN_BATCH = frozenset({Phase.BATCH, Phase.SKIPPED_BATCH})
MOVES = {
    Phase.NOT_STARTED: {Phase.START_HOOKS},
    Phase.START_HOOKS: {Phase.START_HOOKS, *IN_BATCH, Phase.END_HOOKS},
    Phase.BATCH: {Phase.BETWEEN_BATCHES},
    Phase.SKIPPED_BATCH: {Phase.BETWEEN_BATCHES},
    Phase.BETWEEN_BATCHES: {*IN_BATCH, Phase.BETWEEN_LOADERS, Phase.END_HOOKS},
    Phase.BETWEEN_LOADERS: {*IN_BATCH, Phase.END_HOOKS},
    Phase.END_HOOKS: {Phase.VALUES_FINAL},
    Phase.VALUES_FINAL: {Phase.VALUES_FINAL, Phase.WRITTEN},
    Phase.WRITTEN: {Phase.START_HOOKS},
}


class Changing(IntEnum):
    """What a stage is in the middle of changing, so that nothing may read it."""

    NOTHING = 0
    STEP_VALUES = 1
    EVERYTHING = 2


class Rollback(NamedTuple):
    """A state that a Metric gets back after each batch whose index is less than `below`."""

    metric: Metric
    state: MetricState
    below: int


@dataclass
class Resumed:
    """What is known of the part of an epoch that ran before a resume."""

    missing_batches: int = 0  # they ran before it, and no sums of them were saved
    replay_below: int = 0
    restored: dict[str, tuple[str, Total]] = field(default_factory=dict)  # with the reduction that made each
    withheld: set[str] = field(default_factory=set)  # only a part of the epoch is known of these
    due: dict[str, int] = field(default_factory=dict)  # by which batch each key from before it should come again
    gone: set[str] = field(default_factory=set)  # those that did not


@dataclass
class EpochState:
    """What a stage has gathered in the current epoch. It is replaced at the epoch's end, so nothing outlives that."""

    batches: int = 0  # that count
    batch_idx: int = 0  # of the current or last batch
    open: list[BatchValues] = field(default_factory=list)  # what the current batch has logged
    open_scores: list[tuple[OverEpochMetric, Batch]] = field(default_factory=list)  # and given to `over_epoch`
    copies: ArgumentCopies = field(default_factory=ArgumentCopies)  # of those arguments
    totals: dict[str, Total] = field(default_factory=dict)  # this rank's, as far as they have been fetched
    changed: dict[str, None] = field(default_factory=dict)  # totals that the other ranks have not seen
    hooks_logged: bool = False  # an epoch-level hook has logged since the values were last worked out
    rank_totals: dict[int, dict[str, Total]] = field(default_factory=dict)
    values: dict[Key, EpochValue] = field(default_factory=dict)
    rollbacks: list[Rollback] = field(default_factory=list)
    torn: bool = False  # an exception has cut a change of the totals short

    resumed: Resumed = field(default_factory=Resumed)
    frequency: KeyFrequency = field(default_factory=KeyFrequency)
    loader: int | None = None  # of the current batch, if there are several
    loaders_of: dict[str, set[int]] = field(default_factory=dict)  # for keys without the dataloader suffix
    repeat: int = 0  # the size of the current batch, if it has to keep a repeated sample

    def note_loader(self, key: Key) -> None:
        if key.loader is None and self.loader is not None:
            self.loaders_of.setdefault(key.root, set()).add(self.loader)

    def numbers(self) -> dict[Key, Number]:
        return {key: value.number for key, value in self.values.items() if value.number is not None}

    def is_withheld(self, key: Key) -> bool:
        """Tell whether the key gets no value in this epoch, because a resume has lost a part of it."""
        marks = {key.root, f"{METRIC}{key.metric}"}
        if key.per_batch or key.hook.endswith("epoch_end"):
            marks.add(ALL_BATCH_KEYS if key.per_batch else ALL_END_KEYS)
        return not marks.isdisjoint(self.resumed.withheld)


@dataclass
class TrainingEpoch(EpochState):
    """The state of a training epoch."""

    counted: int | None = None  # the last batch whose samples were counted
    finished: bool = False  # its last batch has ended
    usage: MetricUsage = field(default_factory=MetricUsage)
    row_at: tuple[int, int] | None = None  # the epoch and step of the row, while it is due
    end_hooks_began: bool = False  # until then a resume runs them, and needs the totals
    late_hooks: bool = False  # a monitor or the bar may still log after the values are final


@dataclass
class EvaluationEpoch(EpochState):
    """The state of an evaluation, with each dataloader's batch count and place on the x axis."""

    batch_counts: dict[int, int] = field(default_factory=dict)
    first_x: dict[int, int] = field(default_factory=dict)
