"""Each key's epoch values, kept for the user."""

from typing import NamedTuple


class HistoryPoint(NamedTuple):
    """One epoch value. `step` is the global step at which it was written."""

    epoch: int
    step: int
    value: float


History = dict[str, list[HistoryPoint]]


def record(history: History, name: str, point: HistoryPoint, replace: bool) -> None:
    """Append the point. With `replace` it takes the place of one at the same epoch and step."""
    points = history.setdefault(name, [])
    if replace and points and points[-1][:2] == point[:2]:
        points.pop()
    points.append(point)
