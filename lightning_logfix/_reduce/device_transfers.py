"""Moves values between the host and the device, in as few transfers as possible."""

from collections.abc import Iterable, Sequence
from typing import Protocol

import torch
from torch import Tensor


class Readable(Protocol):
    """Holds device values that the host will want."""

    def unread(self) -> Tensor | None:
        """Return the values still to be fetched as a flat tensor, or None if the host has them all."""

    def receive(self, values: list[float]) -> None: ...


class Device:
    """The device that holds the logged values, and the widest float dtype that it supports."""

    def __init__(self, device: torch.device, dtype: torch.dtype | None = None) -> None:
        self.device = device
        self.dtype = dtype or _widest_float(device)

    def zeros(self, *shape: int) -> Tensor:
        # An inference tensor could not be updated once evaluation is over.
        with torch.inference_mode(False):
            return torch.zeros(shape, dtype=self.dtype, device=self.device)

    def upload(self, data: Sequence[object], dtype: torch.dtype | None = None) -> Tensor:
        """Copy Python numbers to the device as one tensor, without blocking on CUDA."""
        # From pageable memory CUDA may first wait for its queue. torch keeps pinned memory until the copy is done.
        is_cuda = self.device.type == "cuda"
        host = torch.tensor(data, dtype=dtype or self.dtype, device="cpu", pin_memory=is_cuda)
        return host.to(self.device, non_blocking=is_cuda)

    def scalars(self, numbers: Sequence[float], dtypes: list[str]) -> list[Tensor]:
        """Upload the numbers together, and return a 0-dim tensor of the given dtype for each."""
        return split(dtypes, self.upload([float(number) for number in numbers])) if numbers else []

    def index(self, positions: Sequence[object]) -> Tensor:
        """Upload positions as an index tensor."""
        return self.upload(positions, torch.int64)

    def read(self, tensors: Sequence[Tensor]) -> list[float]:
        """Return all elements of the tensors as Python floats, in one transfer per device."""
        places: dict[torch.device, list[Tensor]] = {}
        for tensor in tensors:
            wide = torch.float64 if tensor.is_cpu and self.device.type != "cpu" else self.dtype
            places.setdefault(tensor.device, []).append(tensor.detach().reshape(-1).to(wide))
        numbers = {place: iter(_joined(parts).tolist()) for place, parts in places.items()}
        return [next(source) for t in tensors for source in [numbers[t.device]] * t.numel()]


def fetch(holders: Iterable[Readable]) -> None:
    """Give each holder its values on the host, in one transfer."""
    if wanted := _unread(holders):
        _deliver(wanted, _joined([tensor for _, tensor in wanted]).tolist())


class Transfer:
    """A `fetch` in two halves, for two threads: the constructor starts the copy, and `finish` delivers the values.

    Only CUDA can copy without blocking, so on other accelerators the first half waits.
    """

    def __init__(self, holders: Iterable[Readable]) -> None:
        self._wanted = wanted = _unread(holders)
        packed = torch.cat([tensor for _, tensor in wanted]) if wanted else torch.empty(0, device="cpu")
        self._host = packed.to("cpu", non_blocking=packed.is_cuda)  # torch pins the target of such a copy
        self._done = torch.cuda.current_stream(packed.device).record_event() if packed.is_cuda else None

    def finish(self) -> None:
        if self._done is not None:
            self._done.synchronize()
        _deliver(self._wanted, self._host.tolist())


def _unread(holders: Iterable[Readable]) -> list[tuple[Readable, Tensor]]:
    return [(holder, tensor) for holder in dict.fromkeys(holders) if (tensor := holder.unread()) is not None]


def _deliver(wanted: list[tuple[Readable, Tensor]], values: list[float]) -> None:
    start = 0
    for holder, tensor in wanted:
        end = start + tensor.numel()
        holder.receive(values[start:end])
        start = end


def split(dtypes: list[str], values: Tensor) -> list[Tensor]:
    """Split a vector into 0-dim tensors, each of its own dtype. Nothing else refers to their memory."""
    # The device may lack float64.
    kinds = {name: values.dtype if name == "float64" else getattr(torch, name) for name in dtypes}
    with torch.inference_mode(False):
        converted = {name: values.to(kind, copy=True).unbind() for name, kind in kinds.items()}
    return [converted[name][i] for i, name in enumerate(dtypes)]


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to the device, as float32 if it is float64 and the device has none."""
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
