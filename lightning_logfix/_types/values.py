"""The types of step values, epoch values and totals."""

from typing import NamedTuple

from torch import Tensor

from lightning_logfix._types.keys import Key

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
    scale: Number = 1  # multiplies the weight when the ranks' values are merged


class EpochValue(NamedTuple):
    """One key's value for an epoch. A Metric's result that is published unsplit has no number."""

    number: Number | None
    tensor: Tensor


class NonFiniteCount(NamedTuple):
    """The place of a key's first NaN or inf, and the number of such values."""

    epoch: int
    step: int
    batch: int
    values: int

    def plus(self, other: "NonFiniteCount | None") -> "NonFiniteCount":
        """Add two counts, and keep the earlier place."""
        return self if other is None else min(self, other)._replace(values=self.values + other.values)

    def place(self, key: Key) -> str:
        """Describe the place of the first one, for a message."""
        batch = f", batch {self.batch}" if key.per_batch else ""
        return f"epoch {self.epoch}{batch} (step {self.step})"


def plain(number: Number) -> Number:
    """Convert a number to a float, as stock does, unless that could round an integer."""
    return number if isinstance(number, int) and abs(number) > 2**53 else float(number)
