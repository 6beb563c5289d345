"""Notes which entries of `callback_metrics` and `logged_metrics` the callbacks ask for at a training epoch's end.

A plain dict cannot tell, and a stand-in for the length of the hook would go stale in the hands of a callback that
keeps it. So where it can matter, the Trainer's own dicts are of a subclass from the start.
"""

import copy
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from traceback import walk_stack
from typing import Any

from lightning_logfix._lightning.interruptions import module_of
from lightning_logfix._lightning.view import TrainerView
from lightning_logfix._model.errors import contained
from lightning_logfix._model.keys import Location
from lightning_logfix._model.loop import MetricRead

_HOOK = "on_train_epoch_end"
_DICTS = {"callback_metrics": "_callback_metrics", "logged_metrics": "_logged_metrics"}
_MAX_READS = 1024


class _Entries(dict[str, object]):
    """Reads and writes as fast as a dict. Nothing that is made from it refers to LogFix."""

    __slots__ = ("note",)
    note: Callable[[object], None]

    def __new__(cls, *args: Any, **entries: object) -> Any:
        return dict(*args, **entries)  # Lightning rebuilds a mapping with `type(mapping)(...)`

    def __copy__(self) -> dict[str, object]:
        return dict(self)

    def __deepcopy__(self, memo: dict[int, object]) -> dict[str, object]:
        return copy.deepcopy(dict(self), memo)

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        return OrderedDict, (), None, None, iter(self.items())  # `weights_only=True` would refuse a call of `dict`


class _NotingEntries(_Entries):
    """What the dicts are while the callbacks' hooks run."""

    __slots__ = ()

    def __getitem__(self, name: str) -> object:
        self.note(name)
        return super().__getitem__(name)

    def __contains__(self, name: object) -> bool:
        self.note(name)
        return super().__contains__(name)

    def get(self, name: str, default: object = None, /) -> object:
        self.note(name)
        return super().get(name, default)


class MetricReads:
    """Idle unless the module has an `on_train_epoch_end`, and so has a callback that runs before it."""

    def __init__(self, view: TrainerView) -> None:
        self._view = view

    def _readers(self) -> dict[int, object]:
        kinds, own = self._view.namespace.root.callbacks, (f"{self._view.namespace.name}.", "lightning_logfix.")
        return {
            id(callback): callback
            for callback in self._view.trainer.callbacks
            if not isinstance(callback, kinds.ProgressBar | kinds.Checkpoint | kinds.EarlyStopping)
            and not str(getattr(getattr(callback, _HOOK, None), "__module__", "")).startswith(own)
        }

    def prepare(self) -> None:
        """Lightning has just made new dicts, so nobody holds them yet."""
        if self._view.overrides(_HOOK) and self._readers():
            for attribute in _DICTS.values():
                connector, entries = self._view.trainer._logger_connector, dict.__new__(_Entries)
                if type(stock := getattr(connector, attribute)) is dict and not stock:
                    setattr(connector, attribute, entries)

    @contextmanager
    def noting(self) -> Iterator[list[MetricRead]]:
        """The list fills with the first read of each name by each callback."""
        connector = self._view.trainer._logger_connector
        dicts = {name: found for name, at in _DICTS.items() if type(found := getattr(connector, at)) is _Entries}
        notes = _Notes(self._readers() if dicts else {})
        for source, entries in dicts.items():
            entries.note, entries.__class__ = notes.for_dict(source, entries), _NotingEntries
        try:
            yield notes.reads
        finally:
            for entries in dicts.values():
                entries.__class__ = _Entries
                entries.note = _ignore


def _ignore(name: object) -> None:
    """For a thread that is in the middle of a read when the hooks end."""


class _Notes:
    """The reads of one epoch's end."""

    def __init__(self, readers: dict[int, object]) -> None:
        self._readers = readers
        self._seen: set[tuple[int, str, str]] = set()
        self.reads: list[MetricRead] = []

    def for_dict(self, source: str, entries: dict[str, object]) -> Callable[[object], None]:
        def note(name: object) -> None:
            if isinstance(name, str) and len(self.reads) < _MAX_READS:
                with contained("note a callback's read"):
                    self._note(source, name, dict.get(entries, name))

        return note

    def _note(self, source: str, name: str, value: object) -> None:
        reading = sys._getframe(3)
        if module_of(reading).startswith("lightning_logfix."):
            return
        calls = (frame for frame, _ in walk_stack(reading) if frame.f_code.co_name == "_call_callback_hooks")
        call = next(calls, None)
        if call is None or call.f_locals.get("hook_name") != _HOOK:
            return
        reader = self._readers.get(id(call.f_locals.get("callback")))
        if reader is not None and (id(reader), source, name) not in self._seen:
            self._seen.add((id(reader), source, name))
            line = Location(f"{reading.f_code.co_filename}:{reading.f_lineno}")
            self.reads.append(MetricRead(name, source, value, type(reader).__name__, line, _definition(reader)))


def _definition(callback: object) -> Location | None:
    """The `def` of the callback's hook, if it is a plain method that serves this class alone."""
    code = getattr(vars(type(callback)).get(_HOOK), "__code__", None)
    if code is None or code.co_name != _HOOK or _HOOK in getattr(callback, "__dict__", ()):
        return None
    return Location(f"{code.co_filename}:{code.co_firstlineno}")
