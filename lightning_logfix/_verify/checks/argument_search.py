"""Looks for the `reduce_fx` and `batch_size` that give the right value from the calls that were recorded."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from lightning_logfix._reduce.reductions import REDUCTIONS
from lightning_logfix._types.keys import Key
from lightning_logfix._types.values import Number
from lightning_logfix._verify.checks.rounding_tolerance import Rounding, gap, is_half
from lightning_logfix._verify.trials.recorder import Measurement


class Remedy(NamedTuple):
    """The `reduce_fx` and `batch_size` that may make a key's value right."""

    reduce_fx: str
    batch_size: str | None = None  # an expression of `batch`

    def new_constants(self, key: Key) -> dict[str, object]:
        """Return the arguments besides `batch_size` that the key's call does not have yet."""
        return {} if self.reduce_fx == key.reduction else {"reduce_fx": self.reduce_fx}


def find_remedy(key: Key, runs: Sequence[Measurement], correct: float, rounding: Rounding, skip: bool) -> Remedy | None:
    """Find the simplest `reduce_fx` and `batch_size` that give the correct value in all the runs, or None."""
    if not all(key.id in run.calls for run in runs):
        return None
    error = max(gap(run.values[key.id], correct) for run in runs)
    allowed, finest = rounding.allowed(key.id, correct), rounding.finest(key.id, correct)
    is_coarse = rounding.is_measured or all(is_half(call.value) for run in runs for call in run.calls[key.id])
    fitting: list[tuple[bool, int, Remedy]] = []
    for remedy in _candidates(key, runs[0], correct):
        left = max(gap(_apply(remedy, key, run, skip), correct) for run in runs)
        if left <= _room(remedy, error, allowed, finest, is_coarse):
            fitting.append((left > error / 100, len(fitting), remedy))
    return min(fitting)[2] if fitting else None


def _room(remedy: Remedy, error: float, allowed: float, finest: float, is_coarse: bool) -> float:
    """Return how much of the error a remedy may leave. Among many candidates, some come near by chance.

    `is_coarse`: the logged values themselves are rounded to half precision, or by the device.
    """
    is_additive = REDUCTIONS[remedy.reduce_fx].additive
    if allowed == finest:
        return min(allowed, max(allowed / 20, error / 100 * is_additive))
    if error <= allowed and not (is_additive and remedy.batch_size is None):  # the error may be rounding itself
        return -1
    return min(allowed / 2, error / (3 if is_coarse and error > allowed / 2 else 30))


def reductions_for(correct: float) -> list[str]:
    """Return the names of the reductions that are worth trying for this correct value.

    A perfect or a worst score is also the best or the worst batch's, which proves nothing.
    """
    names = [name for name, reduction in REDUCTIONS.items() if reduction.additive or abs(correct) not in (0, 1, 100)]
    return [name for name in names if name != "cumsum"]  # over one evaluation it only looks like a sum


def reduced(name: str, values: Sequence[Number], weights: Sequence[Number], skip: bool = False) -> float:
    """Reduce the values with the reduction of this name. NaN if the weights do not suit it."""
    reduction = REDUCTIONS[name]
    try:
        return float(reduction.result(reduction.add(values, weights, range(1, len(values) + 1), skip)))
    except (OverflowError, ValueError):  # weights that are no counts
        return float("nan")


def _candidates(key: Key, run: Measurement, correct: float) -> Iterator[Remedy]:
    names = sorted(reductions_for(correct), key=lambda name: name != key.reduction)
    yield from (Remedy(name) for name in names if name != key.reduction)
    sizes = run.sizes[run.calls[key.id][0].batch]
    yield from (Remedy(name, size) for name in names if REDUCTIONS[name].weighted for size in sizes)


def _apply(remedy: Remedy, key: Key, run: Measurement, skip: bool) -> float:
    calls = run.calls[key.id]
    weights = [call.weight for call in calls]
    if remedy.batch_size is not None:
        weights = [run.sizes[call.batch].get(remedy.batch_size, -1) for call in calls]
    elif not REDUCTIONS[key.reduction].weighted and set(weights) == {1}:  # Lightning had no cause to guess the size
        weights = [next(iter(run.sizes[call.batch].values()), 1) for call in calls]
    if not all(weight >= 0 for weight in weights):
        return float("nan")
    return reduced(remedy.reduce_fx, [call.value for call in calls], weights, skip)
