"""Tracks how often each key is logged, so that a resume can tell a key that is gone from one that is only rare."""

import math
from typing import NamedTuple

from lightning_logfix._types.packed_log_calls import Layout

_MAX_LAYOUTS = 64


class _Seen(NamedTuple):
    """The first and last batch that logged a key, counted from 1, and the number of batches that did."""

    first: int
    last: int
    batches: int

    def plus(self, other: "_Seen | None") -> "_Seen":
        if other is None:
            return self
        return _Seen(min(self.first, other.first), max(self.last, other.last), self.batches + other.batches)


class KeyFrequency:
    """Records in which batches of an epoch each key was logged.

    It counts by layout (a batch's sequence of calls), so that a batch costs the same whatever its number of keys.
    """

    def __init__(self) -> None:
        self._layouts: dict[Layout, list[int]] = {}
        self._keys: dict[str, _Seen] = {}

    def note(self, layout: Layout, order: int) -> None:
        if (seen := self._layouts.get(layout)) is not None:
            seen[1:] = order, seen[2] + 1
            return
        if len(self._layouts) >= _MAX_LAYOUTS:
            self._by_key()
        self._layouts[layout] = [order, order, 1]

    def note_key(self, key_id: str, order: int) -> None:
        first, _, batches = self._keys.get(key_id, (order, order, 0))
        self._keys[key_id] = _Seen(first, order, batches + 1)

    def logged_in(self, order: int) -> set[str]:
        """Return the ids of the keys that were last logged in this batch, counted from 1."""
        return {key_id for key_id, seen in self._by_key().items() if seen.last == order}

    def due(self, batches: int) -> dict[str, int]:
        """Return the batch by which each key should come again at its pace so far, or 0 if that has passed."""
        due = {}
        for key_id, (first, last, count) in self._by_key().items():
            gap = math.ceil((last - first) / (count - 1)) if last > first else last
            due[key_id] = last + gap if last + gap > batches else 0
        return due

    def _by_key(self) -> dict[str, _Seen]:
        layouts, self._layouts = self._layouts, {}
        for layout, seen in layouts.items():
            for key_id in {call.signature.key.id for call in layout.calls if call.signature.key.metric is None}:
                self._keys[key_id] = _Seen(*seen).plus(self._keys.get(key_id))
        return self._keys
