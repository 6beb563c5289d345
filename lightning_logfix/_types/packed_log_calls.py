"""The `self.log` calls of one batch in packed form: the input of every reduction.

A batch nearly always makes the same calls as the one before. So the work per key is done once, for a
`Layout`, and each batch adds only a `BatchValues`: one device row and two short lists.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from torch import Tensor

from lightning_logfix._types.keys import Key
from lightning_logfix._types.values import Number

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
    # The tensor is state, not a sample: a buffer or a Metric holds it, or the last batch logged the same object.
    # "restarted" is the result of a Metric that has been reset since the last batch.
    state: Literal["held", "restarted", "repeated"] | None = None
    has_gradient: bool = False  # then it was computed in this batch. Noted only under accumulation.


class Call(NamedTuple):
    """One call of a batch, with the places of its value and its `batch_size` in the `BatchValues`."""

    signature: CallSignature
    at: int  # in the row if the value is on the device, else in the numbers
    size_at: int  # in the row or in the sizes, by `signature.sizing`


class Layout:
    """The sequence of calls in a batch, shared by all batches that make the same calls.

    A batch's device row has a place for each value, then one for each size if any is a tensor.
    """

    def __init__(self, signatures: Sequence[CallSignature]) -> None:
        self.calls = [Call(s, at, at + len(signatures) * (s.sizing == "tensor")) for at, s in enumerate(signatures)]
        self.sizings = {signature.sizing for signature in signatures}
        self.has_row = any(signature.on_device for signature in signatures)
        self.has_numbers = not all(signature.on_device for signature in signatures)
        # Of repeated calls in a batch, the last is the step value.
        self.steps = {call.signature.key: call for call in self.calls if call.signature.key.on_step}
        self.axis = next((call for key, call in self.steps.items() if key.is_axis), None)


@dataclass(eq=False, slots=True)
class Verdicts:
    """Says for each key whether an accumulated step keeps its last value, as for a counter, or reduces them all.

    It has only the keys that are judged by their values; see `_reduce/accumulation_mean_or_last.py`.
    """

    on_host: dict[Key, bool]
    places: dict[Key, int]  # of the other keys, in the row
    row: Tensor | None  # None until someone wants it
    _host: Sequence[float] = ()

    def __contains__(self, key: Key) -> bool:
        return key in self.on_host or key in self.places

    def lacks_row(self) -> bool:
        return self.row is None and bool(self.places)

    def is_on_host(self) -> bool:
        return bool(self._host) or not self.places

    def unread(self) -> Tensor | None:
        return None if self._host else self.row

    def receive(self, values: list[float]) -> None:
        self._host = values

    def keeps_last(self, key: Key) -> bool:
        """Tell whether the step keeps this key's last value. The row must have been fetched."""
        return bool(self._host[self.places[key]]) if key in self.places else self.on_host.get(key, False)


@dataclass(eq=False, slots=True)
class BatchValues:
    """The values that one batch or hook logged. Reading `callback_metrics` in mid-batch splits a batch in several."""

    layout: Layout
    row: Tensor | None
    numbers: Sequence[Number]
    sizes: Sequence[Number]
    size: Number  # the inferred batch size, or 1
    index: int = 0  # the batch's index in its dataloader
    order: int = 1  # the batch's place in the epoch, from 1
    serial: int = 0  # rises with each one that has step values
    verdicts: Verdicts | None = None  # on the step up to this batch, once it has been judged
    _host: Sequence[float] = ()

    def unread(self) -> Tensor | None:
        return None if self._host else self.row

    def receive(self, values: list[float]) -> None:
        self._host = values

    def value(self, call: Call) -> Number:
        """Return a call's value. The row must have been fetched."""
        return self._host[call.at] if call.signature.on_device else self.numbers[call.at]

    def step_weight(self, call: Call) -> Number:
        """Return a call's explicit `batch_size`, or else 1. The row must have been fetched."""
        if call.signature.sizing == "implicit":
            return 1
        return self.sizes[call.size_at] if call.signature.sizing == "number" else self._host[call.size_at]
