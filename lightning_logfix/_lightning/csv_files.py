"""A `metrics.csv` and the files that LogFix keeps beside it. A kill may come between any two lines here.

CSVLogger erases the file when its `experiment` is first touched, which can be before LogFix exists. So the rows
have a second name, the spare: a hard link where there are such, else a copy.
"""

import csv
import io
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import count, takewhile
from typing import Any

from fsspec.implementations.local import LocalFileSystem

Cells = dict[str, str]  # one row, without its empty cells


def cells(row: Mapping[str, object]) -> Cells:
    return {name: str(value) for name, value in row.items() if name is not None and value is not None and value != ""}


class CsvFiles:
    """With `appends`, the logger adds to the file, whose columns must then be sorted. Else it writes it all again."""

    def __init__(self, fs: Any, path: str, appends: bool) -> None:
        self._fs, self._path, self._appends = fs, path, appends
        folder, name = os.path.split(path)
        hidden = os.path.join(folder, f".{name}")
        self._spare, self._notes, self._draft = f"{hidden}.spare", f"{hidden}.notes", f"{hidden}.draft"

    def rows(self) -> list[Cells]:
        return self._read(self._path)

    def columns(self, rows: list[Cells]) -> list[str]:
        names = list({name: None for row in rows for name in row})
        return sorted(names) if self._appends else names

    def has_spare(self) -> bool:
        """Of the file as it is now."""
        return self._text(self._path) == self._text(self._spare)

    def recover(self, epoch_column: str) -> list[Cells]:
        """Bring back what a new logger has erased, or a kill has cut off. Returns all rows."""
        rows = self.rows()
        spare = rows if self.has_spare() else self._read(self._spare)
        if rows == spare[: len(rows)]:
            rows = spare
        elif spare != rows[: len(spare)] and not any(epoch_column in row for row in rows):
            rows = spare + rows  # not another run's rows, but what the user has logged ahead of this one
        self.write(rows)
        return rows

    def write(self, rows: list[Cells]) -> None:
        if rows:
            if (text := self._as_text(rows)) != self._text(self._path):
                self._put(self._path, text)
            self.keep_spare()
        else:
            self._remove(self._spare)
            self._remove(self._path)

    def keep_spare(self) -> None:
        if not self._fs.isfile(self._path):
            return
        self._remove(self._draft)
        # A kill in the middle of a logger that writes everything again would cut a link short too.
        if self._appends and isinstance(self._fs, LocalFileSystem):
            with suppress(OSError):
                if os.path.exists(self._spare) and os.path.samefile(self._path, self._spare):
                    return
                os.link(self._path, self._draft)
        if not self._fs.exists(self._draft):
            self._fs.cp_file(self._path, self._draft)
        self._fs.mv(self._draft, self._spare)

    def set_aside(self, rows: list[Cells], start: int) -> None:
        """Into a new file. They were the rows from number `start` on."""
        if rows:
            number = len(self._asides()) + 1
            self.note(f"abandoned-{number}", start)
            self._put(self._aside(number), self._as_text(rows))

    def versions(self, rows: list[Cells]) -> Iterator[list[Cells]]:
        """The file as it is, and as it was before each rewind, the latest first."""
        yield rows
        notes = self.notes()
        for number in reversed(self._asides()):
            rows = rows[: notes.get(f"abandoned-{number}")] + self._read(self._aside(number))
            yield rows

    def note(self, name: str, number: int) -> None:
        with self._fs.open(self._notes, "a" if self._fs.exists(self._notes) else "w", newline="") as file:
            file.write(f"{name} {number}\n")

    def notes(self) -> dict[str, int]:
        """The latest of each name."""
        lines = (line.split() for line in self._text(self._notes).split("\n")[:-1])
        return {words[0]: int(words[1]) for words in lines if len(words) == 2 and words[1].lstrip("-").isdigit()}

    def _aside(self, number: int) -> str:
        stem, extension = os.path.splitext(self._path)
        return f"{stem}.abandoned-{number}{extension}"

    def _asides(self) -> list[int]:
        return list(takewhile(lambda number: self._fs.exists(self._aside(number)), count(1)))

    def _read(self, path: str) -> list[Cells]:
        whole_lines = "".join(self._text(path).rpartition("\n")[:2])  # half a number would be a wrong one
        reader = csv.DictReader(io.StringIO(whole_lines, newline=""))
        if reader.fieldnames and "step" not in reader.fieldnames:
            raise ValueError(f"{path} has no `step` column")
        return list(map(cells, reader))

    def _as_text(self, rows: list[Cells]) -> str:
        text = io.StringIO(newline="")
        table = csv.DictWriter(text, self.columns(rows))
        table.writeheader()
        table.writerows(rows)
        return text.getvalue()

    def _text(self, path: str) -> str:
        return self._fs.read_text(path, newline="") if self._fs.isfile(path) else ""

    def _put(self, path: str, text: str) -> None:
        self._remove(self._draft)  # a kill may have left it as a link to the rows
        with self._fs.open(self._draft, "w", newline="") as file:
            file.write(text)
        self._fs.mv(self._draft, path)

    def _remove(self, path: str) -> None:
        if self._fs.exists(path):
            self._fs.rm_file(path)
