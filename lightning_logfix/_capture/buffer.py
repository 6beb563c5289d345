"""Holds the current batch's calls until they are packed."""

from collections.abc import Callable

import torch
from torch import Tensor

from lightning_logfix._reduce.device_transfers import Device
from lightning_logfix._types.packed_log_calls import BatchValues, CallSignature, Layout
from lightning_logfix._types.values import Number

MAX_CACHED = 64  # a program that logs a random subset of its keys makes a new layout each batch


class CallBuffer:
    """Stores the values and batch sizes of the current batch's calls, in slots that are allocated ahead.

    Call number n owns slot n of `cells`, `numbers` and `sizes`. A call fills its slots, then counts by being appended
    to `calls`. That one move keeps a call whole for a signal handler or an exception that lands in between.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self.calls: list[CallSignature] = []
        self.cells: list[Tensor] = []  # 0-dim views of the first row of `_staging`
        self.copiers: list[Callable[[Tensor], object]] = []  # their `copy_`, looked up once
        self.size_copiers: list[Callable[[Tensor], object]] = []  # the same for the second row
        self.numbers: list[Number] = []
        self.sizes: list[Number] = []
        self._staging = device.zeros(2, 0)  # values, and tensor batch sizes
        self._packed = 0
        self._layouts: dict[tuple[CallSignature, ...], Layout] = {}
        self._spans: dict[tuple[int, int, int], Tensor] = {}

    def reserve(self, count: int) -> int:
        """Make room for `count` more calls, and return the first free slot."""
        start, width = len(self.calls), len(self.cells)
        if start + count > width:
            staging = self._device.zeros(2, 2 * (start + count) + 64)
            staging[:, :width] = self._staging
            with torch.inference_mode(False):
                cells, size_cells = ([row[slot] for slot in range(len(row))] for row in (staging[0], staging[1]))
            self.numbers += [0] * (len(cells) - len(self.numbers))
            self.sizes += [0] * (len(cells) - len(self.sizes))
            copiers: list[Callable[[Tensor], object]] = [cell.copy_ for cell in cells]
            self._staging, self._spans, self.size_copiers = staging, {}, [cell.copy_ for cell in size_cells]
            self.cells, self.copiers = cells, copiers
        return start

    def add(self, signatures: list[CallSignature], values: Tensor | Number, size: Tensor | Number | None) -> None:
        """Add one call, or one for each element of a vector."""
        start = self.reserve(len(signatures))
        end = start + len(signatures)
        if isinstance(values, Tensor):
            values = values.detach() if values.requires_grad else values
            # Converted first, because float64 cannot even move to some devices.
            target = self.cells[start] if end == start + 1 and not values.ndim else self._span(start, end)
            target.copy_(values.to(self._device.dtype) if values.dtype == torch.float64 else values)
        elif signatures[0].on_device:
            self.cells[start].fill_(values)
        else:
            self.numbers[start] = values
        if isinstance(size, Tensor):
            self._staging[1, start:end] = size.detach()
        elif size is not None:
            self.sizes[start:end] = [size] * len(signatures)
        self.calls += signatures

    def pack(self, inferred_size: Number | None) -> BatchValues | None:
        """Return the calls made since the last `pack` as one `BatchValues`, or None if there are none."""
        if (start := self._packed) == len(self.calls):
            return None
        signatures = tuple(self.calls[start:])
        end = start + len(signatures)
        layout = self._layouts.get(signatures)
        if layout is None:
            if len(self._layouts) > MAX_CACHED:
                self._layouts.clear()
            layout = self._layouts[signatures] = Layout(signatures)
        if "tensor" in layout.sizings:
            row: Tensor | None = torch.cat((self._span(start, end), self._span(start, end, row=1)))
        else:
            row = self._span(start, end).clone() if layout.has_row else None
        numbers = self.numbers[start:end] if layout.has_numbers else ()
        sizes = self.sizes[start:end] if "number" in layout.sizings else ()
        self._packed = end
        return BatchValues(layout, row, numbers, sizes, 1 if inferred_size is None else inferred_size)

    def rewind(self) -> None:
        """Free the slots if all calls are packed. Only the loop may call it, as it never interrupts a `log` call."""
        if self._packed == len(self.calls):
            self._packed, self.calls = 0, []

    def _span(self, start: int, end: int, row: int = 0) -> Tensor:
        if (span := self._spans.get((row, start, end))) is None:
            if len(self._spans) > MAX_CACHED:
                self._spans.clear()
            with torch.inference_mode(False):
                span = self._spans[row, start, end] = self._staging[row, start:end]
        return span
