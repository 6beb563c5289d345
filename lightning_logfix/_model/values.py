"""The numbers that travel between the layers."""

from typing import Any, NamedTuple, TypedDict

from torch import Tensor

from lightning_logfix._model.keys import Key

Number = int | float


class Total(NamedTuple):
    """A reduction's running state. Weight 0 means that nothing was added."""

    total: Number = 0
    weight: Number = 0


class StepValue(NamedTuple):
    """One key's value at one optimizer step or evaluation batch, on the host."""

    key: str  # the key's id
    step: int
    epoch: int
    loader: int
    value: Number
    weight: Number
    sized: bool = True  # the weight is a sum of explicit batch sizes, not a count of micro-batches
    counter: bool = False  # not to be averaged over steps
    x: int | None = None  # the user's `step` key at that step
    scale: Number = 1  # of the weight, among ranks


class EpochValue(NamedTuple):
    """One key's value for an epoch. A Metric's result that is published unsplit has no number."""

    number: Number | None
    tensor: Tensor


class MetricPart(TypedDict):
    """The state of one Metric, without that of the Metrics inside it."""

    count: int  # of updates
    states: dict[str, Any]  # tensors, or lists of what the user's Metric appends
    extras: dict[str, Tensor | int]


MetricState = dict[str, MetricPart]  # by the path of each Metric inside, and "" for the Metric itself


class NonFiniteCount(NamedTuple):
    """Where a key was first NaN or inf, and how often it has been."""

    epoch: int
    step: int
    batch: int
    values: int

    def plus(self, other: "NonFiniteCount | None") -> "NonFiniteCount":
        return self if other is None else min(self, other)._replace(values=self.values + other.values)

    def place(self, key: Key) -> str:
        batch = f", batch {self.batch}" if key.per_batch else ""
        return f"epoch {self.epoch}{batch} (step {self.step})"


def plain(number: Number) -> Number:
    """A float, as in stock, unless that would round an integer."""
    return number if isinstance(number, int) and abs(number) > 2**53 else float(number)
