"""The reductions that `reduce_fx` can name. Each keeps a (total, weight) pair and divides last; weight 0 means empty.

Each has a host form for Python numbers, which stay exact, and a device form that reduces
the rows of a matrix with one column per key. A new one is a class here, and a line in `REDUCTIONS`.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from operator import mul

import torch
from torch import Tensor

from lightning_logfix._types.values import Number, Total


class Reduction:
    """The base class of the reductions, which adds the values up. A value with `batch_size=0` never counts."""

    additive = True  # totals and weights merge by adding
    weighted = False  # by the batch size
    empty_is_zero = False  # a batch with `batch_size=0` adds a 0, rather than nothing
    pools_unasked = False  # covers all ranks without `sync_dist`, as that cannot count a value twice

    def add(self, values: Sequence[Number], sizes: Sequence[Number], stamps: Sequence[int], skip: bool) -> Total:
        """Reduce values to a `Total`, given the batch size and the order of each. `skip` leaves out NaN and inf."""
        if not math.isfinite(sum(values)) or 0 in sizes:
            finite, empty = list(map(math.isfinite, values)), [size == 0 for size in sizes]
            kept = [i for i in range(len(values)) if self._counts(finite[i], empty[i], skip)]
            values = [0 if empty[i] else values[i] for i in kept]
            sizes, stamps = [sizes[i] for i in kept], [stamps[i] for i in kept]
        return self._add(values, sizes, stamps) if values else Total()

    def _counts(self, finite: bool, empty: bool, skip: bool) -> bool:
        return finite and self.empty_is_zero if empty else finite or not skip

    def _add(self, values: Sequence[Number], sizes: Sequence[Number], stamps: Sequence[int]) -> Total:
        return Total(sum(values), len(values))

    def merge(self, totals: Iterable[Total]) -> Total:
        """Combine the totals of several batches or ranks into one."""
        filled = [total for total in totals if total.weight]
        return self._merge(filled) if filled else Total()

    def _merge(self, totals: list[Total]) -> Total:
        return Total(sum(t.total for t in totals), sum(t.weight for t in totals))

    def result(self, total: Total) -> Number:
        """Return the reduced value of a total, or NaN if it is empty."""
        return self._result(total) if total.weight else math.nan

    def _result(self, total: Total) -> Number:
        return total.total

    def terms(self, values: Tensor, sizes: Tensor, stamps: Tensor, skip: bool) -> tuple[Tensor, Tensor]:
        """Return the (total, weight) pair of each single value, on the device."""
        finite, filled = values.isfinite(), sizes != 0
        if self.empty_is_zero:
            kept, values = finite if skip else finite | filled, values.masked_fill(~filled, 0)
        else:
            kept = finite & filled if skip else filled
        terms, weights = self._terms(values, sizes, stamps)
        weights = (weights * kept).expand_as(terms)
        return terms.masked_fill(weights == 0, 0), weights

    def _terms(self, values: Tensor, sizes: Tensor, stamps: Tensor) -> tuple[Tensor, Tensor]:
        return values, torch.ones_like(values)

    def combine(self, totals: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Merge the (total, weight) pairs down each column: the device form of `merge`."""
        return totals.sum(0), weights.sum(0)

    def finish(self, total: Tensor, weight: Tensor) -> Tensor:
        """Return each column's reduced value: the device form of `result`."""
        return self._finish(total, weight).masked_fill(weight == 0, math.nan)

    def _finish(self, total: Tensor, weight: Tensor) -> Tensor:
        return total


class Sum(Reduction):
    """sum(x)"""

    empty_is_zero = True


class Mean(Reduction):
    """sum(w * x) / sum(w)"""

    weighted = pools_unasked = True

    def _add(self, values: Sequence[Number], sizes: Sequence[Number], stamps: Sequence[int]) -> Total:
        return Total(sum(map(mul, values, sizes)), sum(sizes))

    def _result(self, total: Total) -> Number:
        if isinstance(total.total, int) and isinstance(total.weight, int) and total.total % total.weight == 0:
            return total.total // total.weight
        return total.total / total.weight

    def _terms(self, values: Tensor, sizes: Tensor, stamps: Tensor) -> tuple[Tensor, Tensor]:
        return values * sizes, sizes

    def _finish(self, total: Tensor, weight: Tensor) -> Tensor:
        return total / weight


class RootMeanSquare(Mean):
    """sqrt(sum(w * x**2) / sum(w))"""

    def _add(self, values: Sequence[Number], sizes: Sequence[Number], stamps: Sequence[int]) -> Total:
        return super()._add([value * value for value in values], sizes, stamps)

    def _result(self, total: Total) -> Number:
        return math.sqrt(total.total / total.weight)

    def _terms(self, values: Tensor, sizes: Tensor, stamps: Tensor) -> tuple[Tensor, Tensor]:
        return super()._terms(values.square(), sizes, stamps)

    def _finish(self, total: Tensor, weight: Tensor) -> Tensor:
        return (total / weight).sqrt()


class GeometricMean(Mean):
    """exp(sum(w * log(x)) / sum(w))"""

    def _add(self, values: Sequence[Number], sizes: Sequence[Number], stamps: Sequence[int]) -> Total:
        return super()._add(list(map(_log, values)), sizes, stamps)

    def _result(self, total: Total) -> Number:
        return math.exp(total.total / total.weight)

    def _terms(self, values: Tensor, sizes: Tensor, stamps: Tensor) -> tuple[Tensor, Tensor]:
        return super()._terms(values.log(), sizes, stamps)

    def _finish(self, total: Tensor, weight: Tensor) -> Tensor:
        return (total / weight).exp()


class Extreme(Reduction):
    """min(x) or max(x); NaN if any x is."""

    additive, pools_unasked = False, True

    def __init__(self, largest: bool) -> None:
        self._largest = largest

    def _pick(self, values: Sequence[Number]) -> Number:
        if any(value != value for value in values):
            return math.nan
        return max(values) if self._largest else min(values)

    def _add(self, values: Sequence[Number], sizes: Sequence[Number], stamps: Sequence[int]) -> Total:
        return Total(self._pick(values), len(values))

    def _merge(self, totals: list[Total]) -> Total:
        return Total(self._pick([t.total for t in totals]), sum(t.weight for t in totals))

    def combine(self, totals: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        totals = totals.masked_fill(weights == 0, -math.inf if self._largest else math.inf)
        return totals.amax(0) if self._largest else totals.amin(0), weights.sum(0)


class Last(Reduction):
    """The newest x. The weight is its place in the order of batches; of equals, the later one wins."""

    additive = False

    def _add(self, values: Sequence[Number], sizes: Sequence[Number], stamps: Sequence[int]) -> Total:
        return self._merge(list(map(Total, values, stamps)))

    def _merge(self, totals: list[Total]) -> Total:
        return max(reversed(totals), key=lambda total: total.weight)

    def _terms(self, values: Tensor, sizes: Tensor, stamps: Tensor) -> tuple[Tensor, Tensor]:
        return values, stamps

    def combine(self, totals: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        newest = weights.amax(0)
        rows = torch.arange(len(totals), device=totals.device).unsqueeze(1)
        row = (rows * (weights == newest)).amax(0, keepdim=True)
        return totals.gather(0, row)[0], newest


class FirstNonFinite(Extreme):
    """Finds the first NaN or inf: the total is its stamp, and the weight counts them. Empty batches are exempt."""

    weighted = True

    def __init__(self) -> None:
        super().__init__(largest=False)

    def add(self, values: Sequence[Number], sizes: Sequence[Number], stamps: Sequence[int], skip: bool) -> Total:
        if math.isfinite(sum(values)):
            return Total()
        bad = [
            stamp for value, size, stamp in zip(values, sizes, stamps, strict=True) if size and not math.isfinite(value)
        ]
        return Total(min(bad, default=0), len(bad))

    def terms(self, values: Tensor, sizes: Tensor, stamps: Tensor, skip: bool) -> tuple[Tensor, Tensor]:
        return stamps.expand_as(values), (~values.isfinite() & (sizes != 0)).to(values.dtype)


def _log(value: Number) -> float:
    if value > 0:
        return math.log(value)
    return -math.inf if value == 0 else math.nan


REDUCTIONS: dict[str, Reduction] = {
    "mean": Mean(),
    "sum": Sum(),
    "min": Extreme(largest=False),
    "max": Extreme(largest=True),
    "last": Last(),
    "rms": RootMeanSquare(),
    "geomean": GeometricMean(),
    "cumsum": Sum(),  # of one step or epoch; `_engine/publish/cumsum_over_ranks.py` puts the fit's total in its place
}
# Stock refuses these. In audit mode it gets the nearest that it has.
NEAREST_IN_STOCK = {"rms": "mean", "geomean": "mean", "last": "mean", "cumsum": "sum"}
_FUNCTIONS: dict[str, tuple[Callable[..., object], ...]] = {
    "mean": (torch.mean,),
    "sum": (torch.sum, sum),
    "cumsum": (torch.cumsum,),
    "min": (torch.min, min),
    "max": (torch.max, max),
}


def for_stock(reduce_fx: object) -> object:
    """Return `reduce_fx` if stock has that reduction, and else the nearest that it has. Dynamo can trace this."""
    if isinstance(reduce_fx, str):
        return NEAREST_IN_STOCK.get(reduce_fx.lower(), reduce_fx)
    return NEAREST_IN_STOCK["cumsum"] if reduce_fx is torch.cumsum else reduce_fx


def reduction_name(reduce_fx: object) -> str | None:
    """Return the name in `REDUCTIONS` for a `reduce_fx` argument, or None if it is not supported."""
    if isinstance(reduce_fx, str):
        name = "mean" if reduce_fx.lower() == "avg" else reduce_fx.lower()
        return name if name in REDUCTIONS else None
    return next((name for name, functions in _FUNCTIONS.items() if any(reduce_fx is f for f in functions)), None)
