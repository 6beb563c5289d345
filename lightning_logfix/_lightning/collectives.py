"""Collectives over the Trainer's ranks."""

import time
from collections import deque
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_logfix._lightning.view import TrainerView

_recent: deque[object] = deque(maxlen=4)
_GATHER_INTO_ONE = ("nccl", "fake")  # backends that are known to fill one tensor in every release of torch
_STORE_BYTES = 2**22  # of each rank; a TCPStore refuses more than 8 MiB
_STORE_SECONDS = 5  # that a checkpoint waits for the other ranks' parts


def keep_alive(*parts: object) -> None:
    """Gloo's worker thread lets go of a collective some time after its end.

    If it is the last owner of the tensors, it needs the GIL to free them, and a process whose interpreter is shutting
    down by then dies of SIGABRT.
    """
    _recent.append(parts)


def uses_torch(view: TrainerView) -> bool:
    """False for a strategy with an `all_gather` of its own, such as XLA's."""
    return _inherits(view.trainer.strategy, view.namespace.module("strategies").ParallelStrategy, "all_gather")


class StrategyCollectives:
    """Serves as the exchange's `Collectives`. A strategy with an `all_gather` of its own, such as XLA's, keeps it."""

    def __init__(self, view: TrainerView) -> None:
        self._strategy, stock = view.trainer.strategy, view.namespace.module("strategies")
        self.rank, self.size, self.device = view.rank, view.world_size, view.device.device
        self._uses_torch = uses_torch(view)
        self._read: list[str] = []  # the store's keys of the last checkpoint
        # DeepSpeed, for one, writes a file on each rank.
        writers = (stock.Strategy, stock.FSDPStrategy)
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
        """It spares the host a tensor for each rank."""
        if dist.get_backend() not in _GATHER_INTO_ONE:
            return None
        return getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # its name before torch 2.13

    def gather_for_checkpoint(self, tensor: Tensor) -> Tensor | None:
        if not (self._uses_torch and self._rank_zero_writes):
            return self.gather(tensor)
        parts = [torch.empty_like(tensor) for _ in range(self.size)] if self.rank == 0 else None
        dist.gather(tensor, parts, dst=0)
        return None if parts is None else torch.stack(parts)

    def pass_to_rank_zero(self, label: str, payload: bytes) -> list[bytes] | None:
        """Through the process group's key-value store. An empty entry stands for one that is too large."""
        find_store = getattr(dist.distributed_c10d, "_get_default_store", None)
        if find_store is None or not (self._uses_torch and self._rank_zero_writes):
            return None
        store, keys = find_store(), [f"logfix/{label}/{rank}" for rank in range(1, self.size)]
        if self.rank != 0:
            store.set(keys[self.rank - 1], payload if len(payload) <= _STORE_BYTES else b"")
            return None
        deadline = time.monotonic() + _STORE_SECONDS
        while not store.check(keys):
            if time.monotonic() > deadline:
                return None
            time.sleep(0.02)
        payloads = [payload, *map(store.get, keys)]
        for key in set(self._read) - set(keys):  # only now, because a second save at one place finds no new entries
            store.delete_key(key)
        self._read = keys
        return payloads if all(payloads) else None


def _inherits(thing: object, base: type, method: str) -> bool:
    return getattr(getattr(thing, method), "__func__", None) is getattr(base, method)
