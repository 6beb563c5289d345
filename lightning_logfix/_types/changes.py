"""Records what fix mode has done differently from stock."""

from dataclasses import dataclass
from typing import Literal

from lightning_logfix._types.keys import Key

Kind = Literal[
    "accumulation",
    "axis",
    "file",
    "name",
    "nonfinite",
    "override",
    "padding",
    "precision",
    "ranks",
    "refused",
    "repeats",
    "reset",
    "result",
    "resume",
    "sanity",
    "sharing",
    "steps",
    "weight",
]
SHARED_BATCHES = "ranks that share their batches count once"
Changes = dict[tuple[str, Kind], "Change"]


@dataclass(frozen=True)
class Change:
    """One way in which a key differs from what stock Lightning would have given.

    Attributes:
        key: The logged name, with its dataloader suffix. Or the name of a log file, or the attribute
            of a Metric that is not logged itself.
        reason: What LogFix did, such as "averaged over 4 micro-batches".
    """

    __module__ = "lightning_logfix"  # where a pickle finds it

    key: str
    reason: str


class ChangeLog:
    """One run's changes, one for each key and kind. They also go into `store`, which outlives the run."""

    def __init__(self, store: Changes) -> None:
        self._store = store
        self.of_run: Changes = {}

    def has(self, key: Key, kind: Kind) -> bool:
        return (key.tag, kind) in self.of_run

    def note(self, name: str, kind: Kind, reason: str) -> None:
        self.of_run[name, kind] = self._store[name, kind] = Change(name, reason)

    def adopt(self, changes: Changes) -> None:
        """Replace this run's changes with rank 0's, since the loggers get its values."""
        for slot in self.of_run.keys() - changes.keys():
            del self._store[slot]
        self.of_run = dict(changes)
        self._store.update(changes)
