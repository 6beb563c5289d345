"""What earlier evaluations have left in the module's lists and sums, such as outputs that are never cleared."""

from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from lightning_logfix._audit.tallies import Path, Step, is_scalar, lists_and_numbers, source_of

_MOST_ENTRIES = 2**20


class Leftovers:
    """Those that were not empty at the start, and to which an evaluation adds."""

    def __init__(self, module: object) -> None:
        self._module = module
        self._start = {path: size for path, size in self._sizes().items() if size > 0}
        self._grown: dict[Path, None] = {}

    def note(self) -> None:
        """After an evaluation, before the module is put back."""
        if self._start:
            sizes = self._sizes()
            self._grown |= {path: None for path, size in self._start.items() if sizes.get(path, 0) > size}

    def names(self) -> list[str]:
        return list(map(source_of, self._grown))

    @contextmanager
    def emptied(self) -> Iterator[None]:
        with ExitStack() as undo:
            for *way, last in self._grown:
                owner = reduce(_entry, way, self._module)
                held = _entry(owner, last)
                with suppress(AttributeError, TypeError):  # a tuple, or a frozen dataclass
                    _put(owner, last, held * 0)
                    undo.callback(_put, owner, last, held)
            yield

    def _sizes(self) -> dict[Path, float]:
        found: dict[Path, Any] = lists_and_numbers(self._module, _can_add_up)
        return {path: _size(held) for path, held in found.items()}


def _can_add_up(value: Any) -> bool:
    """Such as a confusion matrix."""
    if type(value) is Tensor:
        is_plain = value.layout == torch.strided and not (value.is_meta or value.is_nested or value.is_quantized)
        return is_plain and value.dtype != torch.bool and value.numel() <= _MOST_ENTRIES
    if type(value).__name__ == "ndarray":
        return value.dtype.kind in "iuf" and value.size <= _MOST_ENTRIES
    return isinstance(value, deque) or is_scalar(value)


def _size(held: Any) -> float:
    if isinstance(held, list | deque):
        return len(held)
    return float(abs(held).sum() if hasattr(held, "sum") else abs(held))


def _entry(owner: Any, step: Step) -> Any:
    return getattr(owner, step.name) if step.is_attribute else owner[step.name]


def _put(owner: Any, step: Step, value: object) -> None:
    if step.is_attribute:
        setattr(owner, step.name, value)
    else:
        owner[step.name] = value
