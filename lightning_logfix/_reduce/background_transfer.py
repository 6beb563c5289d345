"""A copy to the host that one thread starts, and another waits for."""

from collections.abc import Iterable

import torch

from lightning_logfix._reduce.device_transfers import Readable


class Transfer:
    """A `fetch` in two halves: the constructor starts the copy to the host, and `finish` delivers the values.

    Only CUDA can copy without blocking, so on other accelerators the first half waits.
    """

    def __init__(self, holders: Iterable[Readable]) -> None:
        wanted = [(holder, tensor) for holder in dict.fromkeys(holders) if (tensor := holder.unread()) is not None]
        self._sizes = [(holder, tensor.numel()) for holder, tensor in wanted]
        packed = torch.cat([tensor for _, tensor in wanted]) if wanted else torch.empty(0, device="cpu")
        self._host = packed.to("cpu", non_blocking=packed.is_cuda)  # torch pins the target of such a copy
        self._done = torch.cuda.current_stream(packed.device).record_event() if packed.is_cuda else None

    def finish(self) -> None:
        if self._done is not None:
            self._done.synchronize()
        values, start = self._host.tolist(), 0
        for holder, size in self._sizes:
            holder.receive(values[start : start + size])
            start += size
