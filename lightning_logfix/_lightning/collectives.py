"""Collectives through the Trainer's strategy."""

from torch import Tensor

from lightning_logfix._lightning.view import TrainerView


class StrategyCollectives:
    """Serves as the exchange's `Collectives`."""

    def __init__(self, view: TrainerView) -> None:
        self._strategy = view.trainer.strategy
        self.rank, self.size, self.device = view.rank, view.world_size, view.device.device

    def gather(self, tensor: Tensor) -> Tensor:
        return self._strategy.all_gather(tensor)
