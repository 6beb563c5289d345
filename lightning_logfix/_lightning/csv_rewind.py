"""Ties a fit's CSV rows to its checkpoints, so that a resume can cut the file where its checkpoint was saved.

A checkpoint lands among the rows of one batch: its step's, and those of a validation or an epoch's end that
follows. Which of them a resume writes again differs by release and by hook. So all of them stay, and none is
taken twice. The checkpoint marks where they begin. Where they end is known only later, and noted beside the file.
"""

import zlib
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

from torch import Tensor

from lightning_logfix._lightning.csv_files import Cells, cells
from lightning_logfix._lightning.csv_writer import CsvWriter
from lightning_logfix._lightning.overriding import override
from lightning_logfix._lightning.queued_writes import write_state
from lightning_logfix._lightning.view import TrainerView
from lightning_logfix._model.errors import contained

_OPEN = -1  # noted in place of a batch's end while more rows of it may come


class Mark(NamedTuple):
    """A place in a file. It does not name the file, as folders get moved."""

    rows: int  # before the batch
    checksum: int  # of the last of those
    batch: int  # counted over the whole fit

    def __str__(self) -> str:
        return "-".join(map(str, self))


class _Place(NamedTuple):
    """How many rows there are up to here, and the last of them."""

    rows: int
    last: Mapping[str, object]

    @classmethod
    def after(cls, rows: list[Cells]) -> "_Place":
        return cls(len(rows), rows[-1] if rows else {})

    def mark(self, batch: int) -> Mark:
        return Mark(self.rows, zlib.crc32(repr(sorted(cells(self.last).items())).encode()), batch)


class CsvRewind:
    """Follows one writer through one fit, on rank 0."""

    def __init__(self, writer: CsvWriter, view: TrainerView, resumes: bool, undo: ExitStack) -> None:
        self._writer, self._files, self._view = writer, writer.files, view
        inherited, rows = writer.start_fit(), writer.rows()
        if inherited and not resumes:  # an evaluation has kept them, but a fresh fit starts a fresh file
            writer.replace(rows, inherited, [])
            rows = rows[inherited:]
        self._earlier = len(rows) if inherited is None else inherited  # the rows that a rewind may cut
        self._end = self._batch_start = _Place.after(rows)
        self._batch: int | None = None  # of the last row
        self._open: Mark | None = None
        self._in_spare = 0  # rows
        self._repeatable: dict[int, Cells] = {}  # by number, the rows of the resumed checkpoint's batch
        self._resumed: Mark | None = None
        self._resumed_at = write_state(view)
        override(writer.stock, "log_metrics", self._around_row, undo)
        override(writer.stock, "save", self._around_save, undo)

    def rewind(self, marks: list[Mark]) -> None:
        """Lightning has restored its loops, and not yet moved them."""
        rows = self._writer.rows()
        earlier, self._resumed_at = rows[: self._earlier], write_state(self._view)
        self._resumed, kept, start = self._find(earlier, marks) or (None, *self._guess(earlier))
        if self._resumed is not None:
            self._files.note(str(self._resumed), len(kept))
        self._writer.replace(rows, self._earlier, kept)
        self._repeatable = dict(enumerate(kept[start:], start))
        self._end, self._batch_start = _Place.after(kept + rows[self._earlier :]), _Place.after(kept[:start])

    def _find(self, rows: list[Cells], marks: list[Mark]) -> tuple[Mark, list[Cells], int] | None:
        """The rows up to the end of a mark's batch, also if an earlier rewind has set some aside, and its first."""
        ends = self._files.notes()
        for version in self._files.versions(rows):
            for mark in marks:
                end = ends.get(str(mark))
                if end is not None and _Place.after(version[: mark.rows]).mark(mark.batch) == mark:
                    return mark, version if end == _OPEN else version[:end], mark.rows
        return None

    def _guess(self, rows: list[Cells]) -> tuple[list[Cells], int]:
        """Without a mark, go by the `epoch` column, and within an epoch by `step` if that counts steps."""
        view, column = self._view, self._writer.epoch_column
        epoch, batches = view.trainer.current_epoch, view.epoch_loop.batch_progress
        # A checkpoint from a batch's end comes before Lightning has counted the step.
        steps = view.step() + (batches.current.completed < batches.current.processed)
        if view.fit_loop.epoch_progress.current.ready == epoch:  # saved after the fit, when the count had moved on
            epoch -= 1
        dated = [(i, float(row[column]), float(row["step"])) for i, row in enumerate(rows) if column in row]
        if not dated:
            return rows, len(rows)
        counts_steps = all(x < steps for i, e, x in dated if e < epoch or i == dated[0][0])
        end = 0
        for i, e, x in dated:
            if e > epoch or (counts_steps and x >= steps):
                break
            end = i + 1
        last_x = rows[end - 1]["step"] if end else None
        return rows[:end], next((i + 1 for i, _, _ in reversed(dated) if i < end and rows[i]["step"] != last_x), 0)

    def mark(self, may_save: bool) -> Mark:
        self._follow_batch()
        mark = self._batch_start.mark(self._view.epoch_loop.total_batch_idx + 1)
        if mark != self._open:
            self.close()
            self._files.note(str(mark), _OPEN)
            self._open = mark
        if may_save:
            self._writer.stock.save()
        return mark

    def close(self) -> None:
        """The marked batch has all its rows."""
        if (mark := self._open) is not None:
            self._open = None
            self._files.note(str(mark), self._end.rows)

    def _follow_batch(self) -> None:
        now, then = write_state(self._view), self._resumed_at
        if self._repeatable:
            # Until the weights move, or for as long as Lightning is running the checkpoint's batch again.
            if now.global_step != then.global_step and now.batch != then.batch:
                self._repeatable, self._batch = {}, None
            else:
                self._batch = now.total_batch_idx
        if now.total_batch_idx != self._batch:
            self._batch, self._batch_start = now.total_batch_idx, self._end
            self.close()

    def _around_row(self, log: Callable[..., None], metrics_dict: Mapping[str, Any], step: int | None = None) -> None:
        row = {**{name: v.item() if isinstance(v, Tensor) else v for name, v in metrics_dict.items()}, "step": step}
        with contained("follow the rows of the CSV file"):
            self._follow_batch()
            if self._repeatable and self._is_repeat(cells(row)):
                return
        log(metrics_dict, step)
        self._end = _Place(self._end.rows + 1, row)

    def _is_repeat(self, row: Cells) -> bool:
        """If its values have changed, the old row is set aside, with those of the batch that follow it."""
        names = row.keys() - {"step", self._writer.epoch_column}
        for number, old in self._repeatable.items():
            if old.get("step") == row.get("step") and names & old.keys():
                if row.items() <= old.items():
                    self._repeatable = {n: other for n, other in self._repeatable.items() if n > number}
                    return True
                rows, end = self._writer.rows(), max(self._repeatable) + 1
                if self._resumed is not None:
                    self._files.note(str(self._resumed), number)
                self._writer.replace(rows, end, rows[:number])
                self._end, self._repeatable = _Place.after(rows[:number] + rows[end:]), {}
                break
        return False

    def _around_save(self, save: Callable[..., None], *args: object, **kwargs: object) -> None:
        save(*args, **kwargs)
        # The spare may be a copy, so it is renewed only for the first rows, and for those that a checkpoint needs.
        if (self._open is not None or not self._in_spare) and self._in_spare != self._end.rows:
            self._in_spare = self._end.rows
            with contained("keep a spare of the CSV file"):
                self._files.keep_spare()
