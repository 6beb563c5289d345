"""Keeps the hooks in `verify`'s runs from writing to the files and databases that their object already has open."""

import csv
import io
import sys
import tempfile
from contextlib import ExitStack, closing
from typing import Any

import numpy as np

_CSV_WRITER = type(csv.writer(io.StringIO()))


def set_aside(owner: object, undo: ExitStack) -> None:
    """Replace each open file among the object's attributes with a twin, whose changes go nowhere."""
    attributes, twins = vars(owner), {}  # type: ignore[var-annotated]
    for name, held in list(attributes.items()):
        if isinstance(held, csv.DictWriter):
            undo.callback(setattr, held, "writer", held.writer)
            held.writer = csv.writer(io.StringIO())
        elif (twin := _twin(held, twins, undo)) is not None:
            undo.callback(attributes.__setitem__, name, held)
            attributes[name] = twin


def _twin(held: Any, twins: dict[int, Any], undo: ExitStack) -> Any:
    """Return a scratch stand-in for an open file or database, or None for anything that cannot write.

    `twins` has those of the connections, which their cursors share.
    """
    sqlite, h5py = sys.modules.get("sqlite3"), sys.modules.get("h5py")
    if type(held) is _CSV_WRITER:
        return csv.writer(io.StringIO())
    if isinstance(held, io.IOBase) and not held.closed and held.writable():
        return _scratch_file("w+" if isinstance(held, io.TextIOBase) else "w+b", undo)
    if isinstance(held, np.memmap) and held.mode in ("r+", "w+"):
        return _private_map(held)
    if sqlite and isinstance(held, sqlite.Cursor):
        return (connection := _twin(held.connection, twins, undo)) and connection.cursor()
    if sqlite and isinstance(held, sqlite.Connection):
        if id(held) not in twins:
            twins[id(held)] = _database_copy(held, sqlite, undo)
        return twins[id(held)]
    if h5py and isinstance(held, h5py.File) and held and held.mode != "r":
        twin = undo.enter_context(h5py.File(_scratch_file("w+b", undo), "w"))
        for name in held:
            held.copy(name, twin)
        return twin
    return None


def _scratch_file(mode: str, undo: ExitStack) -> Any:
    return undo.enter_context(tempfile.TemporaryFile(mode))


def _private_map(held: Any) -> Any:
    """Map the same file, copy-on-write. A slice does not know its offset, so it is copied."""
    if isinstance(held.base, np.ndarray) or held.filename is None:
        return np.array(held).view(np.memmap)
    return np.memmap(held.filename, held.dtype, "c", held.offset, held.shape, "F" if np.isfortran(held) else "C")


def _database_copy(held: Any, sqlite: Any, undo: ExitStack) -> Any:
    twin = undo.enter_context(closing(sqlite.connect("")))  # a temporary file
    try:
        if held.in_transaction:  # a backup would wait for its end
            twin.executescript("\n".join(held.iterdump()))
        else:
            held.backup(twin)
    except sqlite.ProgrammingError:  # it is closed, or another thread's
        return None
    twin.row_factory = held.row_factory
    return twin
