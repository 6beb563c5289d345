"""Plain records of the Trainer's state, such as its position in the loops and its monitors."""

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


class SaveMoment(NamedTuple):
    """The circumstances in which a checkpoint's contents were asked for."""

    abrupt: bool = False  # a signal handler, another thread or an exception: it can be between any two lines
    in_handler: bool = False  # in a signal handler, which the other ranks are likely to be in too
    in_metric: bool = False  # it has interrupted a Metric's code
    before_batch_end: bool = False  # the module's `on_train_batch_end` has yet to run
