"""Every transfer between the host and the device."""

from collections.abc import Iterable, Sequence
from typing import Protocol

import torch
from torch import Tensor


class Readable(Protocol):
    """Holds device values that the host will want."""

    def unread(self) -> Tensor | None:
        """A flat tensor, or None if the host has it all."""

    def receive(self, values: list[float]) -> None: ...


class Device:
    """Where packed state lives, and the widest float there."""

    def __init__(self, device: torch.device, dtype: torch.dtype | None = None) -> None:
        self.device = device
        self.dtype = dtype or _widest_float(device)

    def zeros(self, *shape: int) -> Tensor:
        # An inference tensor could not be updated once evaluation is over.
        with torch.inference_mode(False):
            return torch.zeros(shape, dtype=self.dtype, device=self.device)

    def upload(self, data: Sequence[object], dtype: torch.dtype | None = None) -> Tensor:
        # From pageable memory CUDA may first wait for its queue. torch keeps pinned memory until the copy is done.
        is_cuda = self.device.type == "cuda"
        host = torch.tensor(data, dtype=dtype or self.dtype, device="cpu", pin_memory=is_cuda)
        return host.to(self.device, non_blocking=is_cuda)

    def scalars(self, numbers: Sequence[float], dtypes: list[str]) -> list[Tensor]:
        return split(dtypes, self.upload([float(number) for number in numbers])) if numbers else []

    def index(self, positions: Sequence[object]) -> Tensor:
        return self.upload(positions, torch.int64)

    def read(self, tensors: Sequence[Tensor]) -> list[float]:
        """All elements of the tensors, in one transfer per device."""
        places: dict[torch.device, list[Tensor]] = {}
        for tensor in tensors:
            wide = torch.float64 if tensor.is_cpu and self.device.type != "cpu" else self.dtype
            places.setdefault(tensor.device, []).append(tensor.detach().reshape(-1).to(wide))
        numbers = {place: iter(_joined(parts).tolist()) for place, parts in places.items()}
        return [next(source) for t in tensors for source in [numbers[t.device]] * t.numel()]


def fetch(holders: Iterable[Readable]) -> None:
    """Give each holder its values on the host, in one transfer."""
    wanted = [(holder, tensor) for holder in dict.fromkeys(holders) if (tensor := holder.unread()) is not None]
    if not wanted:
        return
    values = _joined([tensor for _, tensor in wanted]).tolist()
    start = 0
    for holder, tensor in wanted:
        end = start + tensor.numel()
        holder.receive(values[start:end])
        start = end


def split(dtypes: list[str], values: Tensor) -> list[Tensor]:
    """One 0-dim tensor per value, each of its own dtype. Nothing else refers to their memory."""
    kinds = {
        name: values.dtype if name == "float64" else getattr(torch, name) for name in dtypes
    }  # it may lack float64
    with torch.inference_mode(False):
        converted = {name: values.to(kind, copy=True).unbind() for name, kind in kinds.items()}
    return [converted[name][i] for i, name in enumerate(dtypes)]


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy on the device, in float32 if that has no float64."""
    narrow = tensor.dtype == torch.float64 and _widest_float(device) != torch.float64
    return (tensor.float() if narrow else tensor).to(device, copy=True)


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _widest_float(device: torch.device) -> torch.dtype:
    if device.type == "xla":  # it accepts float64, and computes in float32
        return torch.float32
    try:
        torch.zeros(1, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return torch.float32
    return torch.float64
