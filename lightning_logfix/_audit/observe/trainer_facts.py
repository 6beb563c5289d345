"""What a rule may ask of the Trainer."""

from collections.abc import Iterable
from typing import Protocol

from torchmetrics import Metric

from lightning_logfix._batches.sizes import BatchSizes
from lightning_logfix._reduce.device_transfers import Device
from lightning_logfix._types.trainer_records import Destination, Monitor, ScaledGradients
from lightning_logfix._types.values import Number


class TrainerFacts(Protocol):
    """The read-only view of the Trainer that rules get. Nothing here starts a collective."""

    module: object
    rank: int
    world_size: int
    fast_dev_run: bool
    device: Device

    def has_logger(self) -> bool: ...
    def log_every_n_steps(self) -> int: ...
    def all_metrics(self) -> dict[str, Metric]: ...
    def dataloaders(self, training: bool) -> list[object]: ...
    def batch_sizes(self, training: bool, loader: int | None, index: int) -> BatchSizes: ...
    def loader_names(self) -> dict[int, str]: ...
    def monitors(self) -> list[Monitor]: ...
    def names_in_filenames(self) -> set[str]: ...
    def read_callback_metrics(self, names: Iterable[str]) -> dict[str, Number]: ...
    def destinations(self) -> list[Destination]: ...
    def has_scaled_gradients(self, hook: str) -> bool: ...

    def scaled_gradients(self, hook: str) -> ScaledGradients | None:
        """Return the gradients that a GradScaler has scaled in this hook. Reads the scale from the device."""

    def identity(self) -> object:
        """Return a token that is equal for the runs of one Trainer, and does not keep it alive."""
