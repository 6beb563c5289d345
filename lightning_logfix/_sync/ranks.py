"""Every collective. Each spans all ranks and goes through the Trainer's strategy."""

import pickle
import struct
import zlib
from typing import Any

import torch
from torch import Tensor

_HEADER = struct.Struct("<Q")
_MIN_CAPACITY = 16 * 1024


class Ranks:
    def __init__(self, strategy: Any, world_size: int) -> None:
        self._strategy = strategy
        self.size = world_size
        self.rank: int = strategy.global_rank if world_size > 1 else 0
        self.broken = False  # after an exception the other ranks may be anywhere
        self._capacities: dict[str, int] = {}

    @property
    def can_meet(self) -> bool:
        return self.size > 1 and not self.broken

    def gather(self, tensor: Tensor) -> Tensor:
        """The tensors of all ranks, stacked."""
        return self._strategy.all_gather(tensor)

    def wait_for_all(self) -> None:
        if self.can_meet:
            self._strategy.barrier()

    def exchange(self, message: Any, topic: str) -> list[Any]:
        """Every rank's message, in rank order.

        One collective while the messages fit the capacity that the ranks last agreed for this topic, else two.
        """
        if not self.can_meet:
            return [message]
        payload = zlib.compress(pickle.dumps(message), 1)
        payload = _HEADER.pack(len(payload)) + payload
        capacity = self._capacities.get(topic, _MIN_CAPACITY)
        received = self._gather_bytes(payload[:capacity], capacity)
        lengths = [_HEADER.size + _HEADER.unpack_from(part)[0] for part in received]
        if max(lengths) > capacity:
            rest = self._gather_bytes(payload[capacity:], max(lengths) - capacity)
            received = [first + second for first, second in zip(received, rest, strict=True)]
        self._capacities[topic] = max(_MIN_CAPACITY, max(lengths) * 3 // 2)
        parts = (part[_HEADER.size : length] for part, length in zip(received, lengths, strict=True))
        return [pickle.loads(zlib.decompress(part)) for part in parts]

    def gather_ragged(self, tensor: Tensor, group: Any = None) -> list[Tensor]:
        """A `dist_sync_fn` for Metrics. torchmetrics' own fails if a rank has no data to take a shape from."""
        tensors = [other.to(tensor.device) for other in self.exchange(tensor.detach().cpu(), "metric")]
        return [other for other in tensors if other.numel()] or tensors

    def _gather_bytes(self, data: bytes, length: int) -> list[bytes]:
        local = torch.frombuffer(bytearray(data.ljust(length, b"\0")), dtype=torch.uint8)
        received = bytearray(self.size * length)
        torch.frombuffer(received, dtype=torch.uint8).copy_(self.gather(local.to(self._strategy.root_device)).view(-1))
        return [bytes(received[start : start + length]) for start in range(0, len(received), length)]
