"""Clears what earlier evaluations have left in Metrics, lists and sums, such as outputs that are never cleared."""

from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_logfix._audit.observe.module_attributes import is_scalar, lists_and_numbers
from lightning_logfix._torchmetrics import state as metric_state
from lightning_logfix._utils.access_paths import Field, Path, code_for, part_at
from lightning_logfix._utils.nested_values import is_dense

_MOST_ENTRIES = 2**20


class Leftovers:
    """Finds the Metrics, lists and sums that an evaluation adds to, and empties them.

    `owners` are the module and the callbacks, and `metrics` all the Metrics that they hold.
    """

    def __init__(self, owners: Sequence[object], metrics: Sequence[Metric], module: Any) -> None:
        self._owners = owners
        self._metrics = [metric for metric in metrics if not metric_state.keeps_extremes(metric)]
        self._paths = {id(metric): f"self.{path}" for path, metric in metric_state.parts(module).items()}
        self._sizes, self._counts = self._present_sizes(), list(map(metric_state.updates, self._metrics))
        self._grown: list[tuple[int, Path]] = []
        self._stale: list[tuple[int, Path]] = []  # of those, the ones that were not empty
        self._used: list[Metric] = []
        self._kept: list[Metric] = []  # of those, the ones that nobody has reset

    def note(self) -> bool:
        """Note what the first evaluation has added to, and return True if it started from old data.

        Call it before the module is put back.
        """
        grown = {place: None for place, size in self._present_sizes().items() if size > self._sizes.get(place, 0)}
        self._grown = [(i, path) for i, path in grown if not any((i, path[:end]) in grown for end in range(len(path)))]
        changed = [(m, n) for m, n in zip(self._metrics, self._counts, strict=True) if metric_state.updates(m) != n]
        self._used = [metric for metric, _ in changed]
        self._kept = [metric for metric, count in changed if metric_state.updates(metric) > count]
        self._stale = [place for place in self._grown if self._sizes.get(place, 0) > 0]
        return bool(self._stale) or any(count for _, count in changed)

    def names(self) -> list[str]:
        """Return the code for each Metric, list and sum that kept the evaluation's data."""
        found = [self._paths.get(id(metric), type(metric).__name__) for metric in self._kept]
        for index, path in self._grown:
            found.append(code_for(path, type(self._owners[index]).__name__ if index else "self"))
        return found

    def empty(self) -> None:
        """Reset those Metrics, and empty those lists and sums. Call it before each later evaluation."""
        for metric in self._used:
            metric.reset()
        for index, (*way, last) in self._stale:
            with suppress(AttributeError, LookupError, TypeError):  # a tuple, a frozen dataclass, or in an emptied list
                owner = part_at(self._owners[index], tuple(way))
                _put(owner, last, part_at(owner, (last,)) * 0)

    def _present_sizes(self) -> dict[tuple[int, Path], float]:
        found = (lists_and_numbers(owner, _can_add_up) for owner in self._owners)
        return {(index, path): _size(held) for index, own in enumerate(found) for path, held in own.items()}


def _can_add_up(value: Any) -> bool:
    """Tell whether a hook may accumulate in this value: a number, a deque, or an array like a confusion matrix."""
    if type(value) is Tensor:
        return is_dense(value) and value.dtype != torch.bool and value.numel() <= _MOST_ENTRIES
    if type(value).__name__ == "ndarray":
        return value.dtype.kind in "iuf" and value.size <= _MOST_ENTRIES
    return isinstance(value, deque) or is_scalar(value)


def _size(held: Any) -> float:
    if isinstance(held, list | deque):
        return len(held)
    return float(abs(held).sum() if hasattr(held, "sum") else abs(held))


def _put(owner: Any, step: Any, value: object) -> None:
    if isinstance(step, Field):
        setattr(owner, step.name, value)
    else:
        owner[step] = value
