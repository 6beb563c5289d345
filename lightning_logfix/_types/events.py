"""The events that a run sends to the audit's rules, roughly in the order in which they happen."""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

from torchmetrics import Metric

from lightning_logfix._types.changes import Kind
from lightning_logfix._types.keys import Key
from lightning_logfix._types.mesh import Mesh
from lightning_logfix._types.packed_log_calls import BatchValues
from lightning_logfix._types.sampler_padding import Padding
from lightning_logfix._types.trainer_records import FileNaming, LoopPosition, MetricRead, When
from lightning_logfix._types.values import NonFiniteCount, Number, StepValue, Total


class LoggedMetric(NamedTuple):
    """A Metric object whose epoch value will be published."""

    key: Key
    metric: Metric
    held: bool  # its state was set aside, so a later reset cannot harm the value


class PaddingFound(NamedTuple):
    """An evaluation's repeated samples are known. It comes before the evaluation's epoch ends."""

    counted_twice: Mapping[int, Padding]  # by dataloader
    is_in_outputs: bool = False  # what the hooks have kept or gathered has a repeat


class BatchesStarted(NamedTuple):
    """The first batch of a training epoch, or of an evaluation's dataloader, is about to run."""

    at: LoopPosition
    loader: int | None
    from_start: bool  # not after another dataloader, or after a resume in mid-epoch


class ValueLogged(NamedTuple):
    """A value was logged: the first from a batch-level call site, or any from an epoch-level hook."""

    at: LoopPosition
    key: Key
    value: object


class MetricLogged(NamedTuple):
    """A Metric object was logged: in a loop's first batches, in an epoch-level hook, or in a new way."""

    at: LoopPosition
    key: Key
    metric: Metric
    has_step_value: bool
    first_batch: bool


class BatchEnded(NamedTuple):
    """A batch has ended. Sent only while a rule sets `watches_batches`. A rule may not read the device here."""

    training: bool
    batch_idx: int
    values: Sequence[BatchValues]
    batch: object
    inferred_size: Number | None


class StepEnded(NamedTuple):
    """An optimizer step of several micro-batches has ended. A rule may not read the device here."""

    values: Sequence[BatchValues]


class StepsWritten(NamedTuple):
    """Training step values were written. In audit mode they are this rank's, as fix mode would have them."""

    at: LoopPosition
    values: Sequence[StepValue]
    on_schedule: bool  # due by `log_every_n_steps`, and not the last write of a run
    step: int


class EvaluationStepsWritten(NamedTuple):
    """Fix mode: step values of a validation or a test have gone to the loggers."""

    values: Sequence[StepValue]
    batches: Mapping[int, int] | None  # by dataloader, with the evaluation's last write


class CheckpointsRanked(NamedTuple):
    """Checkpoints that save by step have had their `on_train_batch_end`."""

    global_step: int
    names: Sequence[str]  # the monitored names by which a file was ranked just now


class CheckpointSaved(NamedTuple):
    """Rank 0 has saved a file during a fit."""

    path: str
    namings: Sequence[FileNaming]  # of the checkpoint callbacks that have a `filename`
    names: frozenset[str]  # those in `callback_metrics`


class NonFiniteFound(NamedTuple):
    """The count of a key's NaN and inf has grown."""

    key: Key
    found: NonFiniteCount


class ValidationStarted(NamedTuple):
    """Training pauses for a validation."""

    at: LoopPosition
    values: Mapping[Key, Number]  # the training epoch's, if its batches are over


class BatchesEnded(NamedTuple):
    """The last batch of a training epoch, or of an evaluation's dataloader, has ended."""

    at: LoopPosition
    loader: int | None
    metrics: Sequence[LoggedMetric]


class MetricsRead(NamedTuple):
    """Callbacks have read these values in `on_train_epoch_end`. The module's own hook runs next."""

    reads: Sequence[MetricRead]


class EpochHooksEnded(NamedTuple):
    """The epoch-end hooks are over, and these keys have a new epoch value."""

    at: LoopPosition
    keys: Sequence[Key]


class MonitorsRun(NamedTuple):
    """Checkpoints, early stopping or plateau schedulers are about to read their monitored values."""

    at: LoopPosition
    when: When


class EpochEnded(NamedTuple):
    """An epoch's values are final, and no Metric has been reset."""

    at: LoopPosition
    batches: int
    missing_batches: int  # those that ran before a resume, and are not in the values
    published: Mapping[Key, Number]  # what the user gets. In audit mode that is stock's, unless a key needs fix mode
    totals: Mapping[Key, Total]  # this rank's
    metrics: Sequence[LoggedMetric]
    mends: frozenset[tuple[str, Kind]]  # what fix mode has mended, by key id

    def has_mended(self, key: Key, *kinds: Kind) -> bool:
        """Tell whether fix mode has corrected the key in one of these ways."""
        return any((key.root, kind) in self.mends for kind in kinds)


class RankTotals(NamedTuple):
    """Each rank's totals of one epoch. In audit mode these come when the run ends."""

    at: LoopPosition
    by_rank: Sequence[Mapping[str, Total]]  # by key id
    published: Mapping[Key, Number]
    mesh: Mesh

    def of(self, key: Key) -> list[Total]:
        """Return the totals of the data-parallel ranks that have the key."""
        ranks = self.mesh.one_of_each(rank for rank, totals in enumerate(self.by_rank) if key.id in totals)
        return [self.by_rank[rank][key.id] for rank in ranks]


class EvaluationEnded(NamedTuple):
    """An evaluation is over, and its Metrics have been reset."""

    at: LoopPosition


class KeyShadowed(NamedTuple):
    """A nested module's key is left out, because another key has its name."""

    key: Key
    winner: Key
    was_logged: bool  # before the other


class AxisFault(NamedTuple):
    """The key that `x_axis` names is missing, or has a value that cannot serve as x."""

    kind: Literal["missing", "falls", "fraction", "unusable"]
    step: int
    before: Number = 0
    after: Number = 0


class Changed(NamedTuple):
    """Fix mode has done something that stock does not. `name` is a key's tag, a file or a Metric's path."""

    name: str
    kind: Kind
    reason: str


class Difference(NamedTuple):
    """Audit mode: stock's number is not the one that fix mode would give."""

    at: LoopPosition
    key: Key
    stock: Number
    right: Number
    per_step: bool
    rounded: bool  # too small for any cause but float32, and yet it matters


_BatchEvent = BatchesStarted | ValueLogged | MetricLogged | BatchEnded | StepEnded | StepsWritten | BatchesEnded
_EpochEvent = ValidationStarted | EpochHooksEnded | EpochEnded | RankTotals | EvaluationStepsWritten | EvaluationEnded
_CallbackEvent = CheckpointsRanked | CheckpointSaved | MetricsRead | MonitorsRun
_OtherEvent = PaddingFound | NonFiniteFound | AxisFault | KeyShadowed | Changed | Difference
Event = _BatchEvent | _EpochEvent | _CallbackEvent | _OtherEvent
Emit = Callable[[Event], None]
