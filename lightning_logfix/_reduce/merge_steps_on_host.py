"""Merges step values on the host: over micro-batches, steps and ranks."""

from collections.abc import Sequence

from lightning_logfix._reduce.reductions import REDUCTIONS
from lightning_logfix._types.keys import Key
from lightning_logfix._types.values import Number, StepValue


def reduce_values(key: Key, values: Sequence[Number], weights: Sequence[Number], skip: bool) -> tuple[Number, Number]:
    """Reduce values with the key's reduction. Return the result and its weight, which is 0 if nothing counted."""
    reduction = REDUCTIONS[key.reduction]
    total = reduction.add(values, weights, [1] * len(values), skip)
    weight = total.weight if reduction.weighted else min(total.weight, 1)
    # A lone value is passed on untouched: x * w / w can differ from x.
    alone = len(values) == 1 and (weight or not skip or values[0] - values[0] == 0)
    return values[0] if alone else reduction.result(total), weight


def merge_step_values(key: Key, points: Sequence[StepValue], skip: bool) -> StepValue:
    """Merge the parts of a step, or several steps, into one point at the newest step."""
    if len(points) == 1:
        return points[0]
    value, weight = reduce_values(key, [p.value for p in points], [p.weight * p.scale for p in points], skip)
    return max(points, key=lambda p: p.step)._replace(value=value, weight=weight, scale=1)


def window(key: Key, points: Sequence[StepValue], skip: bool) -> StepValue:
    """Merge the steps between two writes into one point. Steps count equally unless they have a `batch_size`."""
    if len(points) == 1 or all(point.counter for point in points):
        return points[-1]
    steps = [p if p.sized else p._replace(weight=min(p.weight, 1), sized=True, scale=1) for p in points]
    return merge_step_values(key, steps, skip)._replace(counter=False)
