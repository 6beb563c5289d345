"""What an engine is given. Both modes get `Inputs`. Only fix mode gets `Outputs`, so only it can change a run."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

from torch.nn import Module
from torchmetrics import Metric

from lightning_logfix._batches.sizes import BatchSizes
from lightning_logfix._capture.capture import Capture
from lightning_logfix._engine.stages.nonfinite import NonFiniteLog
from lightning_logfix._output.place_and_write_rows import Row, RowWriter
from lightning_logfix._output.trainer_metrics import MetricDicts
from lightning_logfix._reduce.device_transfers import Device
from lightning_logfix._sync.exchange import Exchange
from lightning_logfix._torchmetrics.calls import MetricCalls
from lightning_logfix._types.epoch_history import History
from lightning_logfix._types.events import Event
from lightning_logfix._types.keys_across_ranks import KeyTable
from lightning_logfix._types.options import Options
from lightning_logfix._types.trainer_records import LoopPosition, Weights
from lightning_logfix._types.values import Number


class Loop(Protocol):
    """Read-only access to the Trainer. The small methods are for each batch, where `position` would cost too much."""

    def position(self) -> LoopPosition: ...
    def step(self) -> int: ...
    def batch_idx(self) -> int: ...
    def accumulating(self) -> bool: ...
    def saw_all_batches(self) -> bool: ...
    def log_every_n_steps(self) -> int: ...
    def read_callback_metrics(self, names: Iterable[str]) -> dict[str, Number]: ...


class LoopControl(Protocol):
    """What fix mode corrects in the Trainer's loops, and what it must know for that."""

    def set_step(self, step: int) -> None: ...
    def repeat_validation(self) -> None: ...
    def set_evaluation_results(self, results: list[Row]) -> None: ...
    def loaders_have_state(self) -> bool: ...
    def validates(self) -> bool: ...
    def late_hooks_may_log(self) -> bool: ...
    def stock_validation_batches(self, loader: int) -> int: ...
    def samples_in(self, batch: object, sizes: BatchSizes | None) -> int | None: ...
    def modules(self) -> list[Module]: ...
    def batch_sizes(self, training: bool, loader: int | None, index: int) -> BatchSizes: ...
    def tested_weights(self) -> Weights: ...
    def metrics(self) -> dict[str, Metric]: ...
    def all_metrics(self) -> dict[str, Metric]: ...


class Audit(Protocol):
    """Receives the run's events, and checks them for logging mistakes."""

    @property
    def watches_batches(self) -> bool: ...

    def emit(self, event: Event) -> None: ...


class Inputs(NamedTuple):
    """What a stage needs to follow a run on one rank."""

    capture: Capture
    keys: KeyTable
    device: Device
    loop: Loop
    options: Options
    nonfinite: NonFiniteLog
    history: History
    audit: Audit
    metric_calls: MetricCalls


class Outputs(NamedTuple):
    """What fix mode acts on: the other ranks, the loggers, the Trainer's dicts and its loops."""

    exchange: Exchange
    writer: RowWriter
    dicts: Callable[[], MetricDicts]
    control: LoopControl
