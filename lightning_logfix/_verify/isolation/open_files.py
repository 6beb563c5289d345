"""Keeps the hooks in `verify`'s runs from writing to the files and databases that their object already has open."""

import csv
import io
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import cached_property
from typing import Any

import numpy as np
from torch.nn import Module

from lightning_logfix._patch_tools.apply import replace
from lightning_logfix._patch_tools.inventory import Patch
from lightning_logfix._user_code.user_or_library import is_helper, is_users_module

_MAX_DEPTH, _MAX_WIDTH = 5, 100
_CSV_WRITER = type(csv.writer(io.StringIO()))


def set_aside(owners: Sequence[object], undo: ExitStack) -> None:
    """Replace the open files that these objects can reach with twins, whose changes go nowhere.

    It looks into their attributes, containers and helper objects, and into the globals of the user's own modules.
    """
    twins: dict[int, Any] = {}
    for holder, name, held in _held_by(owners):
        if isinstance(held, csv.DictWriter):
            replace(Patch.TRIALS, held, "writer", csv.writer(io.StringIO()), undo)
        elif (twin := _twin(held, twins, undo)) is not None:
            undo.callback(holder.__setitem__, name, held)
            holder[name] = twin


def _held_by(owners: Sequence[object]) -> Iterator[tuple[Any, object, object]]:
    """Yield each dict or list within reach, with the place and the value of each of its entries."""
    holders: list[Any] = [vars(owner) for owner in owners]
    homes = {base.__module__ for owner in owners for base in type(owner).__mro__} & sys.modules.keys()
    holders += [vars(sys.modules[home]) for home in homes if is_users_module(home)]
    seen = set()
    for _ in range(_MAX_DEPTH):
        holders, outer = [], holders
        for holder in (holder for holder in outer if id(holder) not in seen):
            seen.add(id(holder))
            for name, held in list(holder.items() if isinstance(holder, dict) else enumerate(holder)):
                yield holder, name, held
                if isinstance(held, dict | list) and len(held) <= _MAX_WIDTH and not str(name).startswith("__"):
                    holders.append(held)
                elif is_helper(held) or (isinstance(held, Module) and is_users_module(held.__module__)):
                    holders.append(vars(held))


def _twin(held: Any, twins: dict[int, Any], undo: ExitStack) -> Any:
    """Return a scratch stand-in for an open file or database, or None for anything that cannot write.

    `twins` has those of the connections, which their cursors share.
    """
    sqlite, h5py = sys.modules.get("sqlite3"), sys.modules.get("h5py")
    if type(held) is _CSV_WRITER:
        return csv.writer(io.StringIO())
    if isinstance(held, io.IOBase) and held not in (sys.stdout, sys.stderr) and _is_open_to_write(held):
        return _scratch_file("w+" if isinstance(held, io.TextIOBase) else "w+b", undo)
    if isinstance(held, np.memmap) and held.mode in ("r+", "w+"):
        return _private_map(held)
    if sqlite and isinstance(held, sqlite.Cursor):
        return _OnFirstUse(held, lambda: _twin(held.connection, twins, undo).cursor())
    if sqlite and isinstance(held, sqlite.Connection):
        return twins.setdefault(id(held), _OnFirstUse(held, lambda: _database_copy(held, sqlite, undo)))
    if h5py and isinstance(held, h5py.File) and held and held.mode != "r":
        twin = undo.enter_context(h5py.File(_scratch_file("w+b", undo), "w"))
        for name in held:
            held.copy(name, twin)
        return twin
    return None


def _is_open_to_write(file: io.IOBase) -> bool:
    try:
        return file.writable() and file.fileno() > 2  # not a buffer in memory, or the terminal
    except (OSError, ValueError):
        return False


def _scratch_file(mode: str, undo: ExitStack) -> Any:
    return undo.enter_context(tempfile.TemporaryFile(mode))


def _private_map(held: Any) -> Any:
    """Map the same file, copy-on-write. A slice does not know its offset, so it is copied."""
    if isinstance(held.base, np.ndarray) or held.filename is None:
        return np.array(held).view(np.memmap)
    return np.memmap(held.filename, held.dtype, "c", held.offset, held.shape, "F" if np.isfortran(held) else "C")


class _OnFirstUse:
    """Stands in for a connection or a cursor. A database that no hook uses, as a data set's may be, is not copied."""

    def __init__(self, held: object, make: Callable[[], Any]) -> None:
        self._kind, self._make = type(held), make

    @cached_property
    def _twin(self) -> Any:
        return self._make()

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # pandas asks `isinstance`
        return self._kind

    def __getattr__(self, name: str) -> object:
        return getattr(self._twin, name)

    def __iter__(self) -> Iterator[object]:
        return iter(self._twin)

    def __enter__(self) -> object:
        return self._twin.__enter__()

    def __exit__(self, *error: object) -> object:
        return self._twin.__exit__(*error)


def _database_copy(held: Any, sqlite: Any, undo: ExitStack) -> Any:
    twin = undo.enter_context(closing(sqlite.connect("")))  # a temporary file
    if held.in_transaction:  # a backup would wait for its end
        twin.executescript("\n".join(held.iterdump()))
    else:
        held.backup(twin)
    twin.row_factory = held.row_factory
    return twin
