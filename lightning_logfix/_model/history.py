"""Each key's epoch values, kept for the user."""

from collections.abc import Mapping
from typing import NamedTuple

from lightning_logfix._model.keys import Key
from lightning_logfix._model.values import Number, plain


class HistoryPoint(NamedTuple):
    """One epoch value. `step` is the global step at which it was written."""

    epoch: int
    step: int
    value: float


History = dict[str, list[HistoryPoint]]


def record(history: History, numbers: Mapping[Key, Number], epoch: int, step: int, replace: bool = True) -> None:
    """Append a point for each key. With `replace` it takes the place of one at the same epoch and step."""
    for name, number in {name: n for key, n in numbers.items() for name in (key.tag, key.epoch_tag)}.items():
        points = history.setdefault(name, [])
        if replace and points and points[-1][:2] == (epoch, step):
            points.pop()
        points.append(HistoryPoint(epoch, step, plain(number)))
