"""Plain records of the Trainer's state: its position in the loops, its monitors, and the samples that it repeats."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from torch import Tensor

from lightning_logfix._types.keys import Location

StageName = Literal["training", "sanity_check", "validation", "test"]
When = Literal["step", "validation", "epoch"]


class LoopPosition(NamedTuple):
    """The Trainer's stage, epoch and step at one moment."""

    stage: StageName = "training"
    fitting: bool = True
    epoch: int = 0
    step: int = 0  # Lightning's x axis: optimizer steps, or batches under manual optimization
    global_step: int = 0
    total_batch_idx: int = -1
    accumulate_grad_batches: int = 1
    batch_trained: bool = False  # the current batch's `training_step` is over, so a resume will not owe it
    saw_all_batches: bool = False
    epoch_is_over: bool = False  # no training batch follows in this epoch
    is_last_epoch: bool = False  # by `max_steps` or `max_epochs`
    validates_in_mid_epoch: bool = False
    from_checkpoint: bool = False
    evaluated_batches: int = 0  # of the open evaluation, by Lightning's count

    @property
    def training(self) -> bool:
        return self.stage == "training"

    @property
    def sanity(self) -> bool:
        return self.stage == "sanity_check"


class Weights(NamedTuple):
    """The point of the training that a module's weights come from."""

    epoch: int
    step: int
    x: int  # on the run's x axis
    from_checkpoint: bool = False


class Monitor(NamedTuple):
    """A checkpoint, an early stopping or a plateau scheduler, and the name that it judges."""

    owner: int  # the id of the callback, or of the scheduler's config
    kind: Literal["checkpoint", "stopping", "plateau"]
    label: str
    name: str
    mode: str
    when: When
    frequency: int = 1


class FileNaming(NamedTuple):
    """The settings by which a `ModelCheckpoint` names its files."""

    label: str
    folder: str
    template: str  # its `filename`
    inserts_names: bool
    equals: str  # between an inserted name and its value
    extension: str
    monitor: str | None
    reads_callback_metrics: bool  # and no subclass adds values of its own


class Destination(NamedTuple):
    """A logger object, and where it writes at the moment."""

    logger: object
    settings: str  # changes with its version, its prefix and the like


class MetricRead(NamedTuple):
    """A value of `callback_metrics` or `logged_metrics` that a callback has used or kept."""

    name: str
    value: Tensor
    reader: str  # the callback's class
    line: Location


class ScaledGradients(NamedTuple):
    """Gradients that a `GradScaler` has multiplied by its scale, and not yet divided."""

    scale: float
    by_optimizer: list[dict[str, Tensor]]  # by the parameter's name
    only_these: bool  # there is no other optimizer


class Padding(NamedTuple):
    """The samples that `DistributedSampler` repeats in one dataloader."""

    repeats: int  # over all ranks
    mine: bool = False  # this rank's last sample is one of them
    batches: int = 0
    last_batch_size: int = 0
    batch_size: int = 0
    rank: int = 0  # the sampler's
    source: int = 0  # the rank whose first sample this one repeats
    obstacle: str | None = None  # why the repeat cannot be left out
    spared: Mapping[str, bool] = {}  # by path, whether a Metric has left it out all the same

    @property
    def short_batch(self) -> int:
        """The index of the batch that loses a sample: the one before the last, if that spares a batch of one."""
        return self.batches - 1 - (self.last_batch_size == 2 and self.batch_size > 2 and self.batches > 1)

    @property
    def samples(self) -> int:
        """The number of samples that stock gives each rank."""
        return (self.batches - 1) * self.batch_size + self.last_batch_size

    def size_of(self, index: int) -> int:
        """Return the number of samples in stock's batch with this index."""
        return self.last_batch_size if index == self.batches - 1 else self.batch_size

    def spares(self, metric: str) -> bool:
        """Tell whether the Metric at this path, with those inside it, has left the repeated sample out."""
        found = [is_spared for path, is_spared in self.spared.items() if f"{path}.".startswith(f"{metric}.")]
        return bool(found) and all(found)


@dataclass
class Repeats:
    """Records whether an evaluation's repeated samples were left out or counted twice, on one rank or on all."""

    mended: set[int] = field(default_factory=set)  # the dataloaders whose repeats were left out
    counted_twice: dict[int, Padding] = field(default_factory=dict)
    is_short: bool = False  # a batch has lost a sample
    is_in_outputs: bool = False  # what the hooks have kept has a repeat
    may_be_paired: bool = False  # the module collects samples in a list, and has a `CatMetric`

    @staticmethod
    def merged(by_rank: Sequence["Repeats"]) -> "Repeats":
        twice = {index: padding for own in by_rank for index, padding in own.counted_twice.items()}
        mended = {index for own in by_rank for index in own.mended} - twice.keys()
        flags = zip(*((own.is_short, own.is_in_outputs, own.may_be_paired) for own in by_rank), strict=True)
        return Repeats(mended, twice, *map(any, flags))


class SaveMoment(NamedTuple):
    """The circumstances in which a checkpoint's contents were asked for."""

    abrupt: bool = False  # a signal handler, another thread or an exception: it can be between any two lines
    in_handler: bool = False  # in a signal handler, which the other ranks are likely to be in too
    in_metric: bool = False  # it has interrupted a Metric's code
    before_batch_end: bool = False  # the module's `on_train_batch_end` has yet to run
