"""Gathers tensors from all of the Trainer's ranks, for LogFix's own messages."""

from collections import deque
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_logfix._lightning.distributed.store import RankStore
from lightning_logfix._lightning.trainer.view import TrainerView

_recent: deque[object] = deque(maxlen=4)
_GATHER_INTO_ONE = ("nccl", "fake")  # backends that are known to fill one tensor in every release of torch


def keep_alive(*parts: object) -> None:
    """Hold on to the work and tensors of the last few collectives.

    Gloo's worker thread lets go of a collective some time after its end. If it is the last owner of the tensors, it
    needs the GIL to free them, and a process whose interpreter is shutting down by then dies of SIGABRT.
    """
    _recent.append(parts)


def uses_torch(view: TrainerView) -> bool:
    """Tell whether the strategy gathers with `torch.distributed`, and not its own `all_gather`, as XLA's does."""
    return _inherits(view.trainer.strategy, view.namespace.module("strategies").ParallelStrategy, "all_gather")


class StrategyCollectives:
    """Gathers from all ranks of the Trainer's strategy.

    Implements the exchange's `Collectives`. A strategy with an `all_gather` of its own, such as XLA's, keeps it.
    """

    def __init__(self, view: TrainerView) -> None:
        self._strategy, stock = view.trainer.strategy, view.namespace.module("strategies")
        self.rank, self.size, self.device = view.rank, view.world_size, view.device.device
        self._uses_torch = uses_torch(view)
        self.store = RankStore(self.rank, self.size)
        # These keep rank 0's callback states alone. DeepSpeed, for one, writes a file on each rank.
        writers = (stock.Strategy, stock.FSDPStrategy, getattr(stock, "ModelParallelStrategy", stock.Strategy))
        self._rank_zero_writes = any(_inherits(self._strategy, base, "save_checkpoint") for base in writers)

    def is_connected(self) -> bool:
        return not self._uses_torch or dist.is_initialized()

    def gather(self, tensor: Tensor) -> Tensor:
        if not self._uses_torch:
            return self._strategy.all_gather(tensor).reshape(self.size, *tensor.shape)  # XLA concatenates
        # Not through the strategy, which calls a function that torch has deprecated.
        if self._gather_into_one is not None:
            gathered = tensor.new_empty(self.size, *tensor.shape)
            self._gather_into_one(gathered.view(-1), tensor.reshape(-1))
            return gathered
        parts = [torch.empty_like(tensor) for _ in range(self.size)]
        work = dist.all_gather(parts, tensor, async_op=True)
        keep_alive(work, tensor, parts)
        work.wait()
        return torch.stack(parts)

    @cached_property
    def _gather_into_one(self) -> Any:
        """Torch's gather into one tensor, or None for other backends. It spares the host a tensor for each rank."""
        if dist.get_backend() not in _GATHER_INTO_ONE:
            return None
        return getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # its name before torch 2.13

    def gather_for_checkpoint(self, tensor: Tensor) -> Tensor | None:
        """Gather to the ranks that write checkpoints. The others get None."""
        if not (self._uses_torch and self._rank_zero_writes):
            return self.gather(tensor)
        parts = [torch.empty_like(tensor) for _ in range(self.size)] if self.rank == 0 else None
        dist.gather(tensor, parts, dst=0)
        return None if parts is None else torch.stack(parts)

    def pass_aside(self, label: str, payload: bytes) -> list[bytes] | None:
        """Send bytes to the ranks that write checkpoints, through the store and so without a collective."""
        return self.store.share(label, payload, reads=self.rank == 0 or not self._rank_zero_writes)


def _inherits(thing: object, base: type, method: str) -> bool:
    return getattr(getattr(thing, method), "__func__", None) is getattr(base, method)
