"""Reads a CSV file, and copies ranges of its rows. Only a few hundred rows are in memory at a time."""

import codecs
import csv
import io
import locale
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice, takewhile
from operator import itemgetter, methodcaller
from typing import IO, NamedTuple

from lightning_logfix._output.fsspec_files import Files

Cells = dict[str, str]  # one row, without its empty cells
_ROWS_AT_ONCE, _BYTES_AT_ONCE = 256, 1 << 16
_ENCODING = locale.getpreferredencoding(False)  # CSVLogger names none


class Unreadable(Exception):
    """Raised for a file that is not as CSVLogger writes it."""


def cells(row: Mapping[str, object]) -> Cells:
    """Return a row as the file would hold it: as text, without its empty cells."""
    return {name: str(value) for name, value in row.items() if value is not None and value != ""}


def write_rows(file: IO[bytes], rows: Iterable[Iterable[object]]) -> None:
    csv.writer(codecs.getwriter(_ENCODING)(file)).writerows(rows)


def _parsed(file: IO[bytes]) -> Iterator[list[str]]:
    """Parse the rows from here on. A last line without an end is left out, as half a number would be a wrong one."""
    lines = takewhile(methodcaller("endswith", b"\n"), file)
    return filter(None, csv.reader(map(methodcaller("decode", _ENCODING), lines), strict=True))


class CsvFile:
    """One CSV file, which need not exist. It is read through once, to check and count its rows."""

    def __init__(self, files: Files, path: str) -> None:
        self._files, self.path, self.size, self.count = files, path, files.size(path), 0
        self.columns: list[str] = []
        self.has_bom = self.has_half_line = False
        self._offsets = [(0, 0)]  # of some rows, in bytes
        if self.size:
            try:
                self._read()
            except (UnicodeError, csv.Error) as error:
                raise Unreadable(str(error)) from error

    def _read(self) -> None:
        with self._opened(0) as file:
            self.has_bom = file.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8
            file.seek(len(codecs.BOM_UTF8) * self.has_bom)
            rows = _parsed(file)
            self.columns = next(rows, [])
            if "step" not in self.columns:
                raise Unreadable("its first line has no `step` between commas")
            if len(set(self.columns)) < len(self.columns):
                raise Unreadable("two of its columns have the same name")
            self._offsets = [(0, file.tell())]
            while lengths := list(map(len, islice(rows, _ROWS_AT_ONCE))):
                if odd := set(lengths) - {len(self.columns)}:
                    number = self.count + 1 + min(map(lengths.index, odd))
                    raise Unreadable(f"its row {number} does not have one cell for each column")
                self.count += len(lengths)
                if len(lengths) == _ROWS_AT_ONCE:
                    self._offsets.append((self.count, file.tell()))
            file.seek(self.size - 1)
            self.has_half_line = file.read(1) != b"\n"

    @contextmanager
    def _opened(self, offset: int) -> Iterator[IO[bytes]]:
        with self._files.fs.open(self.path, "rb") as raw:
            raw.seek(offset)
            file = io.BufferedReader(raw, _BYTES_AT_ONCE)  # fsspec's own `readline` copies a whole block each time
            try:
                yield file
            finally:
                file.detach()

    @contextmanager
    def at_row(self, number: int) -> Iterator[IO[bytes]]:
        """Open the file at the start of the row with this number."""
        known, offset = self._offsets[bisect_right(self._offsets, number, key=itemgetter(0)) - 1]
        with self._opened(offset) as file:
            for _ in islice(_parsed(file), number - known):
                pass
            yield file

    def offset(self, number: int) -> int:
        """Return the byte at which the row with this number begins."""
        with self.at_row(number) as file:
            return file.tell()

    def rows(self, start: int = 0, stop: int | None = None) -> "Rows":
        stop = self.count if stop is None else min(stop, self.count)
        return Rows(self, min(start, stop), stop)

    def blocks(self, start: int, stop: int) -> Iterator[bytes]:
        """Yield the bytes from `start` to `stop`, a block at a time."""
        with self._opened(start) as file:
            for offset in range(start, stop, _BYTES_AT_ONCE):
                yield file.read(min(_BYTES_AT_ONCE, stop - offset))

    def resize(self, count: int) -> None:
        """Update the count and the size, after rows have been added or cut at the end."""
        if count < self.count:
            self._offsets = [known for known in self._offsets if known[0] <= count]
        self.count, self.size, self.has_half_line = count, self._files.size(self.path), False


class Rows(NamedTuple):
    """A range of a file's rows."""

    sheet: CsvFile
    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start

    def lists(self) -> Iterator[list[str]]:
        if self.length:
            with self.sheet.at_row(self.start) as file:
                yield from islice(_parsed(file), self.length)

    def cells(self) -> Iterator[Cells]:
        names = self.sheet.columns
        return ({name: cell for name, cell in zip(names, row, strict=True) if cell} for row in self.lists())

    def write(self, file: IO[bytes], columns: list[str]) -> None:
        sheet = self.sheet
        if self.length and columns == sheet.columns:
            for block in sheet.blocks(sheet.offset(self.start), sheet.offset(self.stop)):
                file.write(block)
        else:
            places = {name: i for i, name in enumerate(sheet.columns)}
            picks = [places.get(name, -1) for name in columns]
            write_rows(file, (map([*row, ""].__getitem__, picks) for row in self.lists()))

    def shared_with(self, other: "Rows") -> int:
        """Count the rows at the start that are the same in both ranges."""
        alike = self.sheet.columns == other.sheet.columns
        ours, theirs = (rows.lists() if alike else rows.cells() for rows in (self, other))
        pairs = enumerate(zip(ours, theirs, strict=False))
        return next((i for i, (one, another) in pairs if one != another), min(self.length, other.length))


def cut(parts: Iterable[Rows], start: int, stop: int) -> list[Rows]:
    """Return the rows from `start` to `stop`, counted through all `parts`."""
    found = []
    for part in parts:
        found.append(part.sheet.rows(part.start + max(start, 0), min(part.stop, part.start + max(stop, 0))))
        start, stop = start - part.length, stop - part.length
    return [part for part in found if part.length]
