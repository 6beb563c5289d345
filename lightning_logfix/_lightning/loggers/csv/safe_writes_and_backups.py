"""Changes a `metrics.csv` so that a kill or a full disk, at any line here, destroys no row.

- Rows leave the file only after they are in a `metrics.abandoned-N.csv`.
- The file grows or shrinks at its end, or a whole draft takes its place.
- A file that cannot be read or changed is moved aside whole, which takes no room. Its note does, and
  is made up for before the next file begins.
- Code that LogFix cannot reach erases the file: a CSVLogger ahead of any Trainer, or another program. So a copy, the
  spare, follows each change. If the two differ, one has all rows of the other, or both are kept.
"""

import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

from fsspec.core import strip_protocol

from lightning_logfix._lightning.loggers.csv.reading import CsvFile, Rows, Unreadable, write_rows
from lightning_logfix._output.fsspec_files import Files
from lightning_logfix._types.errors_and_warnings import warn

FOUND = "found"  # noted when the file holds rows that LogFix did not write
Note = tuple[str, int]


class CsvFiles:
    """Changes one `metrics.csv`, and keeps its spare, its notes and its set-aside rows beside it."""

    sheet: CsvFile  # from `load` on

    def __init__(self, fs: Any, path: str, epoch_column: str) -> None:
        self.path, self._epoch_column = strip_protocol(path), epoch_column
        folder, slash, name = self.path.rpartition("/")
        self._spare, self._notes, draft = (f"{folder}{slash}.{name}.{kind}" for kind in ("spare", "notes", "draft"))
        self._files, self._is_loaded, self._has_spare = Files(fs, draft), False, False

    def locked(self) -> AbstractContextManager[None]:
        return self._files.locked(self._notes)

    def is_stale(self) -> bool:
        """Tell whether the file is yet to be read, or someone else has written it since."""
        return not self._is_loaded or self._files.size(self.path) != self.sheet.size

    def read(self) -> CsvFile:
        return CsvFile(self._files, self.path)

    def load(self) -> None:
        """Read the file, and bring back what was erased."""
        is_first, self._is_loaded = not self._is_loaded, False
        is_live = self._has_spare  # so the spare has this logger's own rows
        self.sheet, spare_size = self._readable(self.path), self._files.size(self._spare)
        self._has_spare = spare_size > 0 and self._matches_spare()
        if not self._has_spare:
            if spare_size:
                self._reconcile(self._readable(self._spare), is_live)
            elif self.sheet.count and is_first:
                self.note(FOUND, self.sheet.count)
            self._renew_spare()
            self._note_start_over()
        self._is_loaded = True
        if self.sheet.has_half_line:
            with self._or_start_over():
                self._set_aside(self.sheet.rows(self.sheet.count), "its last line has no end, and may be cut short")
                self._shorten(self.sheet.count)

    def _matches_spare(self) -> bool:
        if self.sheet.size != self._files.size(self._spare):
            return False
        if self._files.is_local and os.path.samefile(self.path, self._spare):  # 0.2.0 made a link
            self._renew_spare()
            return self._has_spare
        with self._files.fs.open(self._spare, "rb") as spare:
            return all(block == spare.read(len(block)) for block in self.sheet.blocks(0, self.sheet.size))

    def _readable(self, path: str) -> CsvFile:
        try:
            return CsvFile(self._files, path)
        except Unreadable as error:
            self._move_aside(path, f"it is not as CSVLogger writes it ({error}), so another program may have saved it")
            return CsvFile(self._files, path)

    def _reconcile(self, spare: CsvFile, is_live: bool) -> None:
        """Settle a difference between the file and its spare, so that each row of the spare is in another file."""
        sheet, shared = self.sheet, self.sheet.rows().shared_with(spare.rows())
        if shared == spare.count:
            return
        if shared < sheet.count and self._epoch_column not in sheet.columns:  # logged by hand, after the erasing
            with suppress(OSError):
                self._rewrite([spare.rows(), sheet.rows()])
                return
        if shared < sheet.count and not is_live:
            self.note(self._move_aside(self._spare, "it has the rows that another program has replaced"), 0)
            self.note(FOUND, sheet.count)
            return
        if shared < sheet.count or (sheet.has_half_line and not spare.has_half_line):
            self._move_aside(self.path, "another program has written it in place of this logger's rows")
        self._files.move(self._spare, self.path)
        spare.path, self.sheet = self.path, spare

    def append(
        self, rows: Sequence[Mapping[str, object]], columns: list[str], write: Callable[[], None] | None
    ) -> None:
        """Add the rows, under these columns. `write` is stock's way to do that, if it has one."""
        if self.sheet.size and (self.sheet.has_bom or columns != self.sheet.columns):
            with self._or_start_over():
                self._rewrite([self.sheet.rows()], columns)
        if not self.sheet.size:
            self._note_start_over()
            self._rewrite([], columns)
        sheet, size = self.sheet, self.sheet.size
        try:
            if write is not None and self._files.can_append:
                write()
            else:
                with self._files.appending(self.path) as file:
                    write_rows(file, (map(row.get, columns) for row in rows))
        except BaseException:
            if self._files.is_local:  # the rows stay with the writer, and would be there twice
                os.truncate(self.path, size)
            raise
        sheet.resize(sheet.count + len(rows))
        if self._has_spare:
            with self._or_no_spare(), self._files.appending(self._spare) as file:
                for block in sheet.blocks(size, sheet.size):
                    file.write(block)

    def replace(self, stop: int, by: list[Rows], why: str) -> None:
        """Replace the first `stop` rows with `by`. Those that it lacks are set aside, for the reason `why`."""
        sheet, shared, length = self.sheet, 0, sum(part.length for part in by)
        stop = min(stop, sheet.count)
        for part in by:
            same = part.length if part.sheet is sheet else part.shared_with(sheet.rows(shared, stop))
            shared += same
            if same < part.length:
                break
        if length == 0 < stop == sheet.count:
            self._start_over(why)
        elif not shared == stop == length:
            with self._or_start_over():
                if shared < stop:
                    self._set_aside(sheet.rows(shared, stop), why)
                if shared == length and stop == sheet.count:
                    self._shorten(shared)
                else:
                    self._rewrite([*by, sheet.rows(stop)])

    def _shorten(self, count: int) -> None:
        if not self._files.is_local:
            self._rewrite([self.sheet.rows(0, count)])
            return
        size = self.sheet.offset(count)
        for path in [self._spare] * self._has_spare + [self.path]:  # else the spare's last rows would look erased
            os.truncate(path, size)
        self.sheet.resize(count)

    def _rewrite(self, parts: list[Rows], columns: list[str] | None = None) -> None:
        if columns is None:  # rows from a file's end do not bring along the columns of those before them
            names = (row for part in parts for row in (part.cells() if part.start else [part.sheet.columns]))
            columns = list({name: None for row in names for name in row})
        with self._files.replacing(self.path) as file:
            write_rows(file, [columns])
            for part in parts:
                part.write(file, columns)
        self.sheet = self.read()
        self._renew_spare()

    def _renew_spare(self) -> None:
        self._has_spare = False
        if self.sheet.size:
            with self._or_no_spare():
                with self._files.replacing(self._spare, like=self.path) as file:
                    self._files.copy(self.path, file)
                self._has_spare = True

    @contextmanager
    def _or_no_spare(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # each file system has errors of its own
            self._has_spare = False
            warn(
                f"LogFix could not keep a spare of {self.path}: {error!r}. A CSVLogger for this folder will erase "
                "rows if you use it before you have passed it to a Trainer with LogFix.",
                never_raise=True,
            )

    @contextmanager
    def _or_start_over(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self.is_stale():  # a store has broken off a move, and the next load mends that from the spare
                raise
            self._start_over(f"it could not be changed ({error!r})")

    def _start_over(self, why: str) -> None:
        self._move_aside(self.path, why)
        self.sheet, self._has_spare = self.read(), False
        self._files.remove(self._spare)
        self._note_start_over()

    def _note_start_over(self) -> None:
        """Note where a missing file has gone: to the last name in use, if that has no note yet."""
        if not self.sheet.size:
            notes = dict(self.notes())
            for name in self._names()[-2:-1]:
                if not notes:  # nor was there room to note whose rows they are
                    self.note(FOUND, 0)
                if name not in notes:
                    self.note(name, 0)

    def _move_aside(self, path: str, why: str) -> str:
        name = self._names()[-1]
        self._files.move(path, self._beside(name))
        warn(f"LogFix has moved {path}, unchanged, to {self._beside(name)}: {why}.", never_raise=True)
        return name

    def _set_aside(self, rows: Rows, why: str) -> None:
        name, sheet = self._names()[-1], self.sheet
        stop = sheet.size if rows.stop == sheet.count else sheet.offset(rows.stop)
        with self._files.replacing(self._beside(name), like=self.path) as file:
            write_rows(file, [sheet.columns])
            for block in sheet.blocks(sheet.offset(rows.start), stop):
                file.write(block)
        self.note(name, rows.start)
        what = "1 row" if rows.length < 2 else f"{rows.length} rows"
        warn(f"LogFix has moved {what} of {self.path} to {self._beside(name)}: {why}.", never_raise=True)

    def _beside(self, name: str) -> str:
        stem, extension = os.path.splitext(self.path)
        return f"{stem}.{name}{extension}"

    def _names(self) -> list[str]:
        """Return the names for files of set-aside rows, up to the first that is unused."""
        noted, names = dict(self.notes()), ["abandoned-1"]
        while names[-1] in noted or self._files.fs.exists(self._beside(names[-1])):
            names.append(f"abandoned-{len(names) + 1}")
        return names

    def note(self, name: str, number: int) -> None:
        """Add a line to the notes file. No row depends on the notes, only the place where a resume cuts."""
        with suppress(OSError), self._files.appending(self._notes) as file:
            file.write(f"{name} {number}\n".encode())

    def notes(self) -> list[Note]:
        """Return the notes, oldest first."""
        text = self._files.fs.cat_file(self._notes) if self._files.size(self._notes) else b""
        lines = (line.split() for line in text.decode("ascii", "replace").split("\n")[:-1])
        return [(words[0], int(words[1])) for words in lines if len(words) == 2 and words[1].lstrip("-").isdigit()]

    def rows_before(self, later: list[Note], present: Rows, stop: int = sys.maxsize) -> list[Rows]:
        """Return the first `stop` rows that the file had before the `later` notes, also those set aside since.

        They end at the first row that the user has deleted.
        """
        asides = []
        for name, start in later:
            if name.startswith("abandoned-") and start < stop:
                asides.append((name, start, stop))
                stop = start
        parts = [present.sheet.rows(0, min(stop, present.stop))]
        for name, start, end in reversed(asides):
            if sum(part.length for part in parts) == start:
                with suppress(Unreadable):
                    parts.append(CsvFile(self._files, self._beside(name)).rows(0, end - start))
        return parts
