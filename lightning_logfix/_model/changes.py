"""What fix mode has done differently from stock."""

from dataclasses import dataclass
from typing import Literal

from lightning_logfix._model.keys import Key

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
        key: The logged name, with its dataloader suffix. For a change to a log file, the file's name.
        reason: What LogFix did, such as "averaged over 4 micro-batches".
    """

    key: str
    reason: str


class ChangeLog:
    """One run's changes, one for each key and kind. They also go into `store`, which outlives the run."""

    def __init__(self, store: Changes | None = None) -> None:
        self._store = {} if store is None else store
        self.of_run: Changes = {}

    def has(self, key: Key, kind: Kind) -> bool:
        return (key.tag, kind) in self.of_run

    def note(self, key: Key, kind: Kind, reason: str) -> None:
        self.of_run[key.tag, kind] = self._store[key.tag, kind] = Change(key.tag, reason)

    def note_file(self, name: str, reason: str) -> None:
        self.of_run[name, "file"] = self._store[name, "file"] = Change(name, reason)

    def adopt(self, changes: Changes) -> None:
        """Rank 0's, since the loggers get its values."""
        for slot in self.of_run.keys() - changes.keys():
            del self._store[slot]
        self.of_run = dict(changes)
        self._store.update(changes)
