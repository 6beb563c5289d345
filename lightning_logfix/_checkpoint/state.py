"""What LogFix keeps in a checkpoint."""

from dataclasses import dataclass, field

from lightning_logfix._types.counters import RankCounters
from lightning_logfix._types.epoch_history import History
from lightning_logfix._types.keys import Key
from lightning_logfix._types.mesh import Mesh
from lightning_logfix._types.metric_state import MetricState
from lightning_logfix._types.values import NonFiniteCount, Number, StepValue, Total
from lightning_logfix._types.x_per_key import Axes

# What can be withheld, besides a key by its id: the training keys of all batch-level hooks, of `on_train_batch_end`
# or of `on_train_epoch_end`, and METRIC followed by a Metric's path.
ALL_BATCH_KEYS, BATCH_END_KEYS, ALL_END_KEYS, METRIC = "*batches", "*batch_end", "*end", "metric:"
SavedResult = tuple[str, list[str | int], MetricState]  # the Metric's path, the entry of its result, and the state


@dataclass(frozen=True)
class RankSums:
    """One rank's totals and Metric states, over the batches that a resume does not have to train again."""

    totals: dict[str, tuple[str, Total]] = field(default_factory=dict)  # by key id, with the reduction's name
    nonfinite: dict[str, NonFiniteCount] = field(default_factory=dict)  # not yet reported
    logged: list[str] = field(default_factory=list)  # the ids of the keys that are Metric objects
    metrics: dict[str, MetricState] = field(default_factory=dict)  # by attribute path
    ahead: list[str] = field(default_factory=list)  # Metrics that the batch which is owed has already updated
    # For each key of this epoch, the number of batches by which it should be logged again; 0 if it has ceased.
    due: dict[str, int] = field(default_factory=dict)
    lost: list[str] = field(default_factory=list)  # what is known only in part, and must be withheld
    means: dict[str, list[float]] = field(default_factory=dict)  # a `MeanMetric`'s two sums, weighed by samples
    results: dict[str, SavedResult] = field(default_factory=dict)  # for the keys that get a Metric's own result


@dataclass(frozen=True)
class RankSteps:
    """One rank's step values that have not been written to the loggers yet."""

    unwritten: list[StepValue] = field(default_factory=list)
    open: list[StepValue] = field(default_factory=list)  # the micro-batches of an unfinished step


@dataclass(frozen=True)
class Published:
    """The numbers in the Trainer's three dicts; those of tensors come with their dtype."""

    callback: dict[str, tuple[float, str]] = field(default_factory=dict)
    logged: dict[str, tuple[float, str]] = field(default_factory=dict)
    bar: dict[str, Number] = field(default_factory=dict)


@dataclass(frozen=True)
class Progress:
    """How far a fit had come at a checkpoint, and what it had logged in the current epoch."""

    epoch: int
    batches: int  # that the sums cover
    next_step: int
    closed: bool = False  # the epoch's batches were over, and its values published
    finished: bool = False  # all of them had run
    validating: bool = False
    complete: bool = True  # every rank's part is here, and whole
    sums: list[RankSums] = field(default_factory=list)
    steps: list[RankSteps] = field(default_factory=list)
    keys: list[Key] = field(default_factory=list)
    withheld: list[str] = field(default_factory=list)
    evaluation_metrics: list[str] = field(default_factory=list)  # to reset before a cut validation runs again
    nonfinite: dict[str, NonFiniteCount] = field(default_factory=dict)
    published: Published = field(default_factory=Published)
    counters: list[RankCounters] = field(default_factory=list)
    guessed: list[str] = field(default_factory=list)  # counters of which the other ranks' last steps are not known
    records: dict[str, dict[str, float]] = field(default_factory=dict)  # each best-so-far, by attribute path
    trends: dict[str, dict[str, list[float]]] = field(default_factory=dict)  # what tells a sample from a counter
    replicas: list[int] = field(default_factory=list)  # each rank's data-parallel rank

    def mesh(self, now: Mesh) -> Mesh:
        """Return the mesh of the run that saved this.

        If none is stored, the same number of ranks is taken to mean the same mesh.
        """
        if self.replicas:
            return Mesh(tuple(self.replicas))
        ranks = max(len(self.sums), len(self.steps), len(self.counters))
        return now if ranks == len(now.replicas) else Mesh.data_parallel(ranks)


@dataclass(frozen=True)
class Logs:
    """What the loggers' folders held when the checkpoint was saved."""

    marks: list[list[int]] = field(default_factory=list)  # the checkpoint's place in each CSV file
    users_hp_metric: bool | None = None  # whether the user logs `hp_metric`, if that is known


@dataclass(frozen=True)
class SavedState:
    """All of `checkpoint["callbacks"]["LogFix"]`. Before any fit, and in audit mode, there is no progress."""

    axes: Axes
    history: History
    progress: Progress | None
    logs: Logs = field(default_factory=Logs)
