"""Walks through what a module or a callback holds, where its hooks may collect outputs or keep totals."""

from collections import deque
from collections.abc import Collection, Iterator
from heapq import heappop, heappush
from itertools import count
from typing import Any

from torch import Tensor
from torch.nn import Module

from lightning_logfix._user_code.user_or_library import is_helper
from lightning_logfix._utils.access_paths import Field, Path

_MAX_DEPTH = 4
_MOST_VALUES = 10_000  # inside one attribute, which may hold a whole data set
_NOT_HELD = frozenset(vars(Module())) | {"_trainer"}


def held_by(owner: object) -> Iterator[tuple[Path, object]]:
    """Yield the owner's attributes and buffers, and what is inside their dicts, sequences and helper objects.

    Each comes with its path, and after what contains it. Submodules are not looked into.
    """
    seen = {id(owner)}
    for name, value in (vars(owner) | buffers_of(owner)).items():
        if name not in _NOT_HELD:
            yield from _with_contents((Field(name),), value, seen)


def buffers_of(owner: object) -> dict[str, Any]:
    """Return a module's own dict of buffers. A scripted module has none, nor has a callback."""
    return buffers if isinstance(buffers := vars(owner).get("_buffers"), dict) else {}


def _with_contents(path: Path, root: object, seen: set[int]) -> Iterator[tuple[Path, object]]:
    """Open the smallest containers first, so that large data does not hide the lists beside it."""
    closed: list[tuple[int, int, Path, object, Any]] = []
    order, left, found = count(), _MOST_VALUES, [(path, root)]
    while True:
        for path, value in found:
            yield path, value
            if len(path) < _MAX_DEPTH and (inside := _contents(value)) and id(value) not in seen:
                seen.add(id(value))
                heappush(closed, (len(inside), next(order), path, value, inside))
        if not closed or closed[0][0] > left:
            return
        size, _, path, value, inside = heappop(closed)
        left -= size
        entries: list[tuple[Any, object]] = list(inside.items() if isinstance(inside, dict) else enumerate(inside))
        found = [((*path, step if inside is value else Field(step)), child) for step, child in entries]


def _contents(value: object) -> Collection[Any]:
    if isinstance(value, dict | list | tuple | deque):
        return value
    return () if isinstance(value, int | float | str | Tensor) or not is_helper(value) else vars(value)
