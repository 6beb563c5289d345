"""Captured calls in packed form: the input of every reduction.

A batch nearly always makes the same calls as the one before. So the work per key is done once, for a
`Layout`, and each batch adds only a `BatchValues`: one device row and two short lists.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from torch import Tensor

from lightning_logfix._model.keys import Key
from lightning_logfix._model.values import Number

Sizing = Literal["implicit", "number", "tensor"]


@dataclass(eq=False, slots=True)
class CallSignature:
    """A key, and the form in which a call passed its value and its `batch_size`."""

    key: Key
    on_device: bool
    sizing: Sizing
    python: bool  # a Python or NumPy number, even if it was put on the device
    integer: bool
    infers_size: bool


class Call(NamedTuple):
    signature: CallSignature
    at: int  # in the row if the value is on the device, else in the numbers
    size_at: int  # in the row or in the sizes, by `signature.sizing`


class Layout:
    """Where each call of a batch left its value."""

    def __init__(self, signatures: Sequence[CallSignature]) -> None:
        self.calls: list[Call] = []
        cells = numbers = sizes = 0
        for signature in signatures:
            if signature.on_device:
                at, cells = cells, cells + 1
            else:
                at, numbers = numbers, numbers + 1
            size_at = cells if signature.sizing == "tensor" else sizes
            cells += signature.sizing == "tensor"
            sizes += signature.sizing == "number"
            self.calls.append(Call(signature, at, size_at))
        # Of repeated calls in a batch, the last is the step value.
        self.steps = {call.signature.key: call for call in self.calls if call.signature.key.on_step}
        self.axis = next((call for key, call in self.steps.items() if key.is_axis), None)
        self.plans: dict[object, Any] = {}  # what each reader worked out about this layout


@dataclass(eq=False, slots=True)
class BatchValues:
    """The calls of one batch or hook. Reading metrics in mid-batch splits a batch into several."""

    layout: Layout
    row: Tensor | None
    numbers: list[Number]
    sizes: list[Number]
    size: Number  # the inferred batch size, or 1
    index: int = 0  # the batch's index in its dataloader
    order: int = 1  # the batch's place in the epoch, from 1
    serial: int = 0
    _host: list[float] = field(default_factory=list)

    def unread(self) -> Tensor | None:
        return None if self._host else self.row

    def receive(self, values: list[float]) -> None:
        self._host = values

    def value(self, call: Call) -> Number:
        """A call's value; the record must have been fetched."""
        return self._host[call.at] if call.signature.on_device else self.numbers[call.at]

    def step_weight(self, call: Call) -> Number:
        """The explicit `batch_size`, else 1; the record must have been fetched."""
        if call.signature.sizing == "implicit":
            return 1
        return self.sizes[call.size_at] if call.signature.sizing == "number" else self._host[call.size_at]
