"""Notes what a module, its callbacks and its Metrics hold before a batch, to see its changes or take them back."""

import math
import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate
from typing import Any

import numpy as np
from torch import Tensor
from torchmetrics import Metric

from lightning_logfix._torchmetrics import state as metric_state
from lightning_logfix._user_code.held_values import buffers_of, held_by
from lightning_logfix._user_code.user_or_library import is_helper
from lightning_logfix._utils.nested_values import copied_tensors, is_dense

# Of the tensors and arrays, which a step may add to in place. The smallest are copied first.
_MOST_ARRAYS, _MOST_ELEMENTS = 4096, 2**22


class AttributeSnapshot:
    """A snapshot of some objects before a batch: their attributes, and the sequences, dicts and arrays there."""

    def __init__(self, owners: Iterable[object]) -> None:
        held: dict[int, Any] = {}
        for owner in owners:
            inside = (vars(value) if is_helper(value) else value for _, value in held_by(owner))
            held |= {id(value): value for value in (vars(owner), buffers_of(owner), *inside)}
        self._lists = [(value, list(value)) for value in held.values() if isinstance(value, list | deque)]
        self._dicts = [(value, dict(value)) for value in held.values() if isinstance(value, dict)]
        arrays = sorted(filter(_is_plain_array, held.values()), key=_elements)[:_MOST_ARRAYS]
        fitting = zip(arrays, accumulate(map(_elements, arrays)), strict=True)
        self._arrays = [(array, copied_tensors(array)) for array, total in fitting if total <= _MOST_ELEMENTS]

    def _replaced(self) -> Iterator[tuple[object, object]]:
        """Yield each value that is new in a dict or in a list's old places, with the one before it or None."""
        for now, before in self._dicts:
            yield from ((new, before.get(name)) for name, new in now.items() if new is not before.get(name))
        for entries, earlier in self._lists:
            if isinstance(entries, list):  # a full deque moves all its entries
                yield from ((new, old) for new, old in zip(entries, earlier, strict=False) if new is not old)

    def _changed_arrays(self) -> Iterator[tuple[Any, Any]]:
        return ((now, old) for now, old in self._arrays if not _is_equal(now, old))

    def has_changed(self) -> bool:
        """Tell whether a list has grown, or anything else that may hold the samples has changed."""
        has_grown = any(len(now) > len(before) for now, before in self._lists)
        has_new = any(_is_number(new) or (isinstance(new, list) and new) for new, _ in self._replaced())
        return has_grown or has_new or any(self._changed_arrays())

    def has_changed_tally(self) -> bool:
        """Tell whether something has changed that adds the batches up, and cannot be given one more sample later.

        A tensor with fewer rows than the one before it is only the latest batch's.
        """
        has_sum = any(_is_number(new) and not () < rows_of(new) < rows_of(old) for new, old in self._replaced())
        has_queue = any(getattr(now, "maxlen", 0) is None and len(now) > len(old) for now, old in self._lists)
        return has_sum or has_queue or any(self._changed_arrays())

    def has_longer_tensor(self) -> bool:
        """Tell whether a tensor or an array has been replaced by one with more rows, as by `torch.cat`."""
        return any(rows_of(new) > rows_of(old) for new, old in self._replaced())

    def has_odd_entry(self) -> bool:
        """Tell whether a list's new tensor has fewer dimensions than the one before.

        `squeeze()` does that to a batch of one.
        """
        pairs = ((before[-1], now[-1]) for now, before in self._lists if 0 < len(before) < len(now))
        return any(a.ndim > b.ndim for old, new in pairs for a, b in zip(_tensors(old), _tensors(new), strict=False))

    def put_back(self) -> None:
        """Restore the objects to the snapshot."""
        for entries, earlier in self._lists:
            _put_back(entries, earlier)
        for now, before in self._dicts:
            for name in now.keys() - before.keys():
                del now[name]
            for name in [name for name, old in before.items() if name not in now or now[name] is not old]:
                now[name] = before[name]
            if list(now) != list(before):
                for name in before:
                    now[name] = now.pop(name)
        for array, old in self._changed_arrays():
            if array.shape == old.shape:
                (array.data if isinstance(array, Tensor) else array)[...] = old


def _put_back(entries: list[Any] | deque[Any], earlier: list[Any]) -> None:
    """Restore a sequence. One that may have handed entries on, as to a writer, only loses its new ones."""
    if len(entries) < len(earlier) or getattr(entries, "maxlen", 0) is None:
        known = set(map(id, earlier))
        while entries and (len(entries) > len(earlier) or id(entries[-1]) not in known):
            entries.pop()
    elif len(entries) > len(earlier) or any(map(operator.is_not, entries, earlier)):
        entries.clear()
        entries.extend(earlier)


def rows_of(value: object) -> tuple[int, ...]:
    """Return the first dimension of a tensor or an array, as a tuple. It is empty for anything else."""
    if isinstance(value, Tensor) and value.is_nested:
        return (value.size(0),)
    return tuple(value.shape[:1]) if isinstance(value, Tensor | np.ndarray) else ()


def _is_number(value: object) -> bool:
    return isinstance(value, int | float | Tensor | np.ndarray | np.number) and not isinstance(value, bool)


def _is_plain_array(value: object) -> bool:
    """Tell whether it is a dense tensor or array that can be written to, which an expanded one cannot."""
    if type(value) is Tensor:
        return is_dense(value) and all(step or size < 2 for step, size in zip(value.stride(), value.shape, strict=True))
    return type(value) is np.ndarray and value.dtype.kind in "biufc" and value.flags.writeable


def _elements(array: Any) -> int:
    return math.prod(array.shape)


def _is_equal(now: Any, old: Any) -> bool:
    if isinstance(now, Tensor) and now.equal(old):  # quicker, but it does not match NaN with NaN
        return True
    return now.shape == old.shape and bool(((now == old) | ((now != now) & (old != old))).all())


def _tensors(entry: object) -> list[Tensor]:
    parts = entry.values() if isinstance(entry, dict) else entry if isinstance(entry, tuple) else [entry]
    return [part for part in parts if isinstance(part, Tensor)]


def restorer(metrics: Iterable[Metric]) -> Callable[[], None]:
    """Return a function that takes the Metrics back to their present state, also from the middle of a `forward`."""
    before = [(metric, dict(vars(metric)), metric_state.snapshot(metric)) for metric in metrics]

    def restore() -> None:
        for metric, attributes, state in before:
            vars(metric).update(attributes)
            metric_state.load(metric, state)

    return restore
