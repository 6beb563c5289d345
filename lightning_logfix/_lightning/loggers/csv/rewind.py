"""Ties a fit's CSV rows to its checkpoints, so that a resume can cut the file where its checkpoint was saved.

A checkpoint lands among the rows of one batch: its step's, and those of a validation or an epoch's end that
follows. Which of them a resume writes again differs by release and by hook. So all of them stay, and none is
taken twice. The checkpoint marks where they begin. Where they end is known only later, and noted beside the file.
"""

import sys
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

from torch import Tensor

from lightning_logfix._lightning.loggers.csv.append_to_existing import CsvWriter
from lightning_logfix._lightning.loggers.csv.reading import Cells, Rows, cells, cut
from lightning_logfix._lightning.loggers.csv.safe_writes_and_backups import FOUND, Note
from lightning_logfix._lightning.loggers.trainer_at_queue_time import write_state
from lightning_logfix._lightning.trainer.view import TrainerView
from lightning_logfix._patch_tools.apply import wrap
from lightning_logfix._patch_tools.inventory import Patch
from lightning_logfix._types.errors_and_warnings import contained

_OPEN = -1  # noted in place of a batch's end while more rows of it may come


class Mark(NamedTuple):
    """A checkpoint's place in a CSV file. It does not name the file, as folders get moved."""

    rows: int  # before the batch
    checksum: int  # of the last of those
    batch: int  # counted over the whole fit
    fit: int = 0  # tells apart fits into one folder that have logged the same; 0.2.0 had none

    def __str__(self) -> str:
        return "-".join(map(str, self if self.fit else self[:3]))


def _checksum(row: Cells) -> int:
    return zlib.crc32(repr(sorted(row.items())).encode())


class _Place(NamedTuple):
    """A position in the file: how many rows come before it, and the last of them."""

    rows: int
    last: Mapping[str, object]

    @classmethod
    def after(cls, parts: list[Rows], stop: int = sys.maxsize) -> "_Place":
        rows = min(stop, sum(part.length for part in parts))
        return cls(rows, next((row for part in cut(parts, rows - 1, rows) for row in part.cells()), {}))

    def mark(self, batch: int, fit: int) -> Mark:
        return Mark(self.rows, _checksum(cells(self.last)), batch, fit)


class _Kept(NamedTuple):
    """The rows that a resume goes on from."""

    parts: list[Rows]
    batch_start: int
    mark: Mark | None = None


class CsvRewind:
    """Marks each checkpoint's place in one CSV file, and cuts the file there on a resume. Serves one fit, on rank 0."""

    def __init__(self, writer: CsvWriter, view: TrainerView, resumes: bool, undo: ExitStack) -> None:
        self._writer, self._files, self._view, self._fit = writer, writer.files, view, len(writer.files.notes()) + 1
        writer.flush()
        earlier, is_first = writer.earlier_rows(), writer.stock.logfix_ahead is not None
        writer.stock.logfix_ahead = None
        if earlier and not resumes:
            with writer.changing() as files:
                files.replace(earlier, [], "a fit without a checkpoint starts the file over")
        self._batch_start = _Place.after([self._files.sheet.rows()])
        self._last = self._batch_start.last
        self._earlier = earlier if is_first else self._batch_start.rows  # the rows that a rewind may cut
        self._batch: int | None = None  # of the last row
        self._open: Mark | None = None
        self._repeatable: dict[int, Cells] = {}  # by number, the rows of the resumed checkpoint's batch
        self._resumed_at = write_state(view)
        wrap(Patch.CSV_WRITER, writer.stock, "log_metrics", self._around_row, undo)

    def rewind(self, marks: list[Mark]) -> None:
        """Cut the file at the resumed checkpoint. Call it when Lightning has restored its loops, before they move."""
        self._resumed_at = write_state(self._view)
        self._writer.flush()
        with self._writer.changing() as files:
            parts, start, mark = self._find(files.sheet.rows(0, self._earlier), files.notes(), marks)
            end = sum(part.length for part in parts)
            goes_back = {part.sheet for part in parts if part.length} == {files.sheet}
            why = "this fit resumes from an earlier point" if goes_back else "those rows do not lead to the checkpoint"
            files.replace(self._earlier, parts, why)
            if mark is not None:
                files.note(str(mark), end)
            self._repeatable = dict(enumerate(files.sheet.rows(start, end).cells(), start))
            self._batch_start, self._last = _Place.after([files.sheet.rows(0, start)]), self._last_saved()

    def _last_saved(self) -> Mapping[str, object]:
        return _Place.after([self._files.sheet.rows()]).last

    def _find(self, present: Rows, notes: list[Note], marks: list[Mark]) -> _Kept:
        """Find the rows up to the end of the checkpoint's batch, also if they have been set aside since."""
        rows_before, ends = self._files.rows_before, dict(notes)

        def fits(mark: Mark, parts: list[Rows]) -> bool:
            return _Place.after(parts, mark.rows).mark(mark.batch, mark.fit) == mark

        def since(name: str) -> list[list[Note]]:
            return [notes[i + 1 :] for i in reversed(range(len(notes))) if notes[i][0] == name]

        if not marks:  # it is from a run without LogFix, so its rows are the last that LogFix has found here
            return self._guess(rows_before(next(iter(since(FOUND)), []), present))
        for mark in (mark for mark in marks if str(mark) in ends):
            end, moments = ends[str(mark)], since(str(mark))
            for later in (*moments, []):
                if fits(mark, parts := rows_before(later, present, sys.maxsize if end == _OPEN else end)):
                    return _Kept(parts, mark.rows, mark)
            # The marked row may have moved, as another process has added some.
            parts = rows_before(moments[0], present)
            is_short = _Place.after(parts).rows < mark.rows and (end == _OPEN or mark.fit)  # a kill has taken rows
            if is_short or any(_checksum(row) == mark.checksum for part in parts for row in part.cells()):
                return self._guess(parts)
        return self._guess([present] if any(fits(mark, [present]) for mark in marks) else [])

    def _guess(self, parts: list[Rows]) -> _Kept:
        """Choose the rows to keep without a mark: by `epoch`, and within an epoch by `step` if that counts steps."""
        view = self._view
        epoch, batches = view.trainer.current_epoch, view.epoch_loop.batch_progress
        # A checkpoint from a batch's end comes before Lightning has counted the step.
        steps = view.step() + (batches.current.completed < batches.current.processed)
        if view.fit_loop.epoch_progress.current.ready == epoch:  # saved after the fit, when the count had moved on
            epoch -= 1
        start, end, last_x, counts_steps = 0, 0, None, True
        for number, e, x in self._dated(parts):
            if x >= steps and (e < epoch or last_x is None):
                counts_steps = False
            if e > epoch or (counts_steps and x >= steps):
                break
            if x != last_x:
                start, last_x = end, x
            end = number + 1
        else:
            if last_x is None:
                return _Kept(parts, _Place.after(parts).rows)
        return _Kept(cut(parts, 0, end), start)

    def _dated(self, parts: list[Rows]) -> Iterator[tuple[int, float, float]]:
        """Yield the number, epoch and x of each row that has them."""
        first = 0
        for part in parts:
            if self._writer.epoch_column in (columns := part.sheet.columns):
                epoch, step = columns.index(self._writer.epoch_column), columns.index("step")
                for number, row in enumerate(part.lists(), first):
                    try:
                        yield number, float(row[epoch]), float(row[step])
                    except ValueError:
                        continue
            first += part.length

    def mark(self, may_save: bool) -> Mark:
        """Return where the current batch's rows begin, for a checkpoint. With `may_save`, save the waiting rows."""
        self._follow_batch()
        mark = self._batch_start.mark(self._view.epoch_loop.total_batch_idx + 1, self._fit)
        if mark != self._open:
            self.close()
            self._files.note(str(mark), _OPEN)
            self._open = mark
        if may_save:
            self._writer.flush()
        return mark

    def close(self) -> None:
        """Note where the marked batch ends, now that it has all its rows."""
        if (mark := self._open) is not None:
            self._open = None
            self._files.note(str(mark), self._writer.count())

    def _follow_batch(self) -> None:
        now, then = write_state(self._view), self._resumed_at
        if self._repeatable:
            # Until the weights move, or for as long as Lightning is running the checkpoint's batch again.
            if now.global_step != then.global_step and now.batch != then.batch:
                self._repeatable, self._batch = {}, None
            else:
                self._batch = now.total_batch_idx
        if now.total_batch_idx != self._batch:
            self._batch, self._batch_start = now.total_batch_idx, _Place(self._writer.count(), self._last)
            self.close()

    def _around_row(self, log: Callable[..., None], metrics_dict: Mapping[str, Any], step: int | None = None) -> None:
        row = {**{name: v.item() if isinstance(v, Tensor) else v for name, v in metrics_dict.items()}, "step": step}
        with self._writer.lock():
            with contained("follow the rows of the CSV file"):
                self._follow_batch()
                if self._repeatable and self._is_repeat(cells(row)):
                    return
            log(metrics_dict, step)
            self._last = row
            if self._open is not None:  # a resume from that checkpoint may not write it again
                self._writer.flush()

    def _is_repeat(self, row: Cells) -> bool:
        """Tell whether the file already has this row from before the resume.

        If its values have changed, the old row is set aside, with those of the batch that follow it.
        """
        names = row.keys() - {"step", self._writer.epoch_column}
        for number, old in self._repeatable.items():
            if old.get("step") == row.get("step") and names & old.keys():
                if row.items() <= old.items():
                    self._repeatable = {n: other for n, other in self._repeatable.items() if n > number}
                    return True
                stop, self._repeatable = max(self._repeatable) + 1, {}
                self._writer.flush()
                with self._writer.changing() as files:
                    files.replace(stop, [files.sheet.rows(0, number)], "the resumed fit has logged other values there")
                    self._last = self._last_saved()
                break
        return False
