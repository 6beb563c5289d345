"""Notes what a module, its callbacks and its Metrics hold before a batch, to see its changes or take them back."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module
from torchmetrics import Metric

from lightning_logfix._torchmetrics import state as metric_state
from lightning_logfix._user_code.held_values import held_by
from lightning_logfix._user_code.user_or_library import is_helper

_MAX_TALLY = 1000  # elements of a tensor that is copied, as it may be changed in place


class AttributeSnapshot:
    """A snapshot of some objects before a batch: their attributes, and the lists, dicts and small tensors there."""

    def __init__(self, owners: Iterable[object]) -> None:
        self._lists: list[tuple[list[Any], list[Any]]] = []
        self._dicts: list[tuple[dict[Any, Any], dict[Any, Any]]] = []
        self._tensors: list[tuple[Tensor, Tensor]] = []
        for owner in owners:
            buffers = owner._buffers if isinstance(owner, Module) else None
            for value in (vars(owner), buffers, *(value for _, value in held_by(owner))):
                self._note(vars(value) if is_helper(value) else value)

    def _note(self, value: object) -> None:
        if isinstance(value, list):
            self._lists.append((value, list(value)))
        elif isinstance(value, dict):
            self._dicts.append((value, dict(value)))
        elif type(value) is Tensor and value.numel() <= _MAX_TALLY and value.layout is torch.strided:
            self._tensors += [(value, value.clone())] if value.is_contiguous() and not value.is_meta else []

    def _replaced(self) -> Iterator[tuple[object, object]]:
        """Yield each value that is new in a dict or in a list's old places, with the one before it or None."""
        for now, before in self._dicts:
            yield from ((new, before.get(name)) for name, new in now.items() if new is not before.get(name))
        for entries, earlier in self._lists:
            yield from ((new, old) for new, old in zip(entries, earlier, strict=False) if new is not old)

    def has_changed(self) -> bool:
        """Tell whether a list has grown, or anything else that may hold the samples has changed."""
        has_grown = any(len(now) > len(before) for now, before in self._lists)
        has_new_list = any(isinstance(new, list) and new for new, _ in self._replaced())
        return has_grown or has_new_list or self.has_changed_tally()

    def has_changed_tally(self) -> bool:
        """Tell whether a number, a tensor or an array has changed, or a dict has got one."""
        return any(_is_tally(new) for new, _ in self._replaced()) or not all(
            torch.allclose(now, old, 0, 0, equal_nan=True) for now, old in self._tensors
        )

    def has_longer_tensor(self) -> bool:
        """Tell whether a tensor or an array has been replaced by one with more rows, as by `torch.cat`."""
        pairs = ((new, old) for new, old in self._replaced() if _is_tally(new))
        return any(getattr(new, "shape", ())[:1] > getattr(old, "shape", ())[:1] for new, old in pairs)

    def has_odd_entry(self) -> bool:
        """Tell whether a list's new tensor has fewer dimensions than the one before.

        `squeeze()` does that to a batch of one.
        """
        pairs = ((before[-1], now[-1]) for now, before in self._lists if 0 < len(before) < len(now))
        return any(a.ndim > b.ndim for old, new in pairs for a, b in zip(_tensors(old), _tensors(new), strict=False))

    def put_back(self) -> None:
        """Restore the objects to the snapshot."""
        for entries, earlier in self._lists:
            entries[:] = earlier
        for now, before in self._dicts:
            for name in now.keys() - before.keys():
                del now[name]
            now.update(before)
        for tensor, old in self._tensors:
            tensor.data.copy_(old)


def _is_tally(value: object) -> bool:
    return isinstance(value, int | float | Tensor | np.ndarray | np.number) and not isinstance(value, bool)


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
