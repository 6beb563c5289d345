"""Each key's epoch values, kept for the user."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from lightning_logfix._types.errors_and_warnings import contained
from lightning_logfix._types.keys import Key
from lightning_logfix._types.values import Number, plain


class HistoryPoint(NamedTuple):
    """One epoch value. `step` is the global step at which it was written."""

    epoch: int
    step: int
    value: float


HistoryPoint.__module__ = "lightning_logfix"  # where a pickle finds it
History = dict[str, list[HistoryPoint]]


def record(history: History, numbers: Mapping[Key, Number], epoch: int, step: int, replace: bool = True) -> None:
    """Append a point for each key. With `replace` it takes the place of one at the same epoch and step."""
    with contained("extend its history"):  # users hold these lists, and may have changed them
        for name, number in {name: n for key, n in numbers.items() for name in (key.tag, key.epoch_tag)}.items():
            points, point = history.setdefault(name, []), HistoryPoint(epoch, step, plain(number))
            if replace and points and points[-1][:2] == (epoch, step):
                points[-1] = point
            else:
                points.append(point)


def retract(history: History, keys: Iterable[Key], epoch: int, step: int) -> None:
    """Remove each key's last point, if it is of this epoch and step."""
    for name in {name for key in keys for name in (key.tag, key.epoch_tag)}:
        if (points := history.get(name)) and points[-1][:2] == (epoch, step):
            points.pop()
