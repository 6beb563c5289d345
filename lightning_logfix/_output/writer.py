"""Turns step and epoch values into rows, places each on an axis, and decides when the loggers save."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, Protocol

from lightning_logfix._model.axes import Axes
from lightning_logfix._model.changes import ChangeLog
from lightning_logfix._model.key_table import KeyTable
from lightning_logfix._model.keys import AXIS
from lightning_logfix._model.values import Number, StepValue, plain

SAVE_EVERY_SECONDS = 1
Row = dict[str, Number]
Occasion = Literal["training_step", "training_epoch", "evaluation_step", "evaluation"]


class RowSink(Protocol):
    """One logger."""

    plots_epochs: bool  # epoch values go on the epoch axis by default
    epoch_is_column: bool  # `epoch` belongs to each row; elsewhere it is a curve, which must not go back
    hides_repeats: bool  # a point hides the earlier ones of its curve whose x is not lower

    def write(self, row: Row, x: int, occasion: Occasion) -> None: ...

    def write_by_epoch(self, row: Row, x: int, step: int, epoch: int, occasion: Occasion) -> None:
        """A row whose x is an epoch, made at this step and epoch."""

    def save(self) -> None: ...


class RowWriter:
    """Writes to whichever loggers the Trainer has at the moment."""

    def __init__(
        self,
        sinks: Callable[[], Sequence[RowSink]],
        keys: KeyTable,
        axes: Axes,
        epoch_axis: str,
        changes: ChangeLog | None = None,
    ) -> None:
        self.changes = changes or ChangeLog()
        self.sinks = sinks
        self.axes = axes
        self._keys = keys
        self._epoch_axis = epoch_axis
        self._save_at = time.monotonic() + SAVE_EVERY_SECONDS
        self._unsaved = False

    def write_training_steps(self, points: Sequence[StepValue]) -> None:
        for first, row in self._rows(points):
            if (x := _user_x(row, first.x)) is None:
                self._write_on_steps(row, first.step, first.epoch, {}, "training_step")
            else:
                self._write_at_user_x(row, x, "training_step")

    def write_evaluation_steps(self, points: Sequence[StepValue], starts: Mapping[int, int]) -> None:
        """`starts` has the x of each dataloader's first batch."""
        for first, row in self._rows(points):
            for x, tags in self.axes.on_steps(row, starts[first.loader] + first.step, gap=1).items():
                for sink in self._written_sinks():
                    sink.write({tag: row[tag] for tag in tags}, x, "evaluation_step")

    def write_epoch(self, row: Row, step: int, epoch: int, training: bool, place: Callable[[str], int | None]) -> None:
        """`place` puts a tag on the epoch axis, or returns None for one that belongs on the step axis."""
        if not self.sinks():
            return
        row = {tag: plain(number) for tag, number in row.items()}
        occasion: Occasion = "training_epoch" if training else "evaluation"
        if (x := _user_x(row, None)) is not None:
            self._write_at_user_x(row, x, occasion)
        elif row:
            # A tag that steps or the other stage write too has more than one value an epoch.
            keys = [key for key in self._keys if key.logger]
            taken = {key.epoch_tag for key in keys if key.on_epoch and key.training != training}
            taken |= {"epoch", *(key.step_tag for key in keys if key.on_step)}
            places = {tag: place(tag) for tag in row if tag not in taken and self._epoch_axis != "step"}
            by_epoch = {tag: at for tag, at in places.items() if at is not None}
            self._write_on_steps(row, step, epoch, by_epoch, occasion)
            if self._epoch_axis == "epoch" or any(sink.plots_epochs for sink in self.sinks()):
                for key in keys:
                    if key.on_epoch and by_epoch.get(key.epoch_tag, step) != step:
                        self.changes.note(key, "axis", "plotted by epoch")
        self.save()

    def save(self) -> None:
        if self._unsaved:
            for sink in self.sinks():
                sink.save()
            self._unsaved, self._save_at = False, time.monotonic() + SAVE_EVERY_SECONDS

    def save_soon(self) -> None:
        self._save_at = -math.inf

    def save_if_due(self) -> None:
        # CSVLogger saves when `step + 1` is a multiple of its interval, which a user's own `step` may never be.
        if self._unsaved and time.monotonic() >= self._save_at:
            self.save()

    def _written_sinks(self) -> Sequence[RowSink]:
        self._unsaved = True
        return self.sinks()

    def _rows(self, points: Sequence[StepValue]) -> list[tuple[StepValue, Row]]:
        rows: dict[tuple[int, int], tuple[StepValue, Row]] = {}
        if points and self.sinks():
            for point in points:
                if (key := self._keys[point.key]).logger:
                    rows.setdefault((point.loader, point.step), (point, {}))[1][key.step_tag] = plain(point.value)
        return [rows[place] for place in sorted(rows)]

    def _write_at_user_x(self, row: Row, x: int, occasion: Occasion) -> None:
        if row:
            self.axes.steps.update(dict.fromkeys(row, x))
            for sink in self._written_sinks():
                sink.write(row, x, occasion)

    def _write_on_steps(self, row: Row, step: int, epoch: int, by_epoch: Mapping[str, int], occasion: Occasion) -> None:
        """Write a row at `step`, except the tags in `by_epoch`, which some loggers get at that epoch instead."""
        last_epoch_x = self.axes.steps.get("epoch", -1)
        self.axes.steps["epoch"] = max(step, last_epoch_x)
        placed = self.axes.on_steps([tag for tag in row if tag != "epoch" and tag not in by_epoch], step)
        for sink in self._written_sinks():
            moved = by_epoch if self._epoch_axis == "epoch" or sink.plots_epochs else {}
            rows = {x: {tag: row[tag] for tag in tags} for x, tags in placed.items()}
            rows.setdefault(step, {}).update({tag: row[tag] for tag in by_epoch if tag not in moved})
            repeats = step == last_epoch_x and sink.plots_epochs and self._epoch_axis != "step"
            # As a column, `epoch` joins any row. As a curve, it would hide its earlier points by repeating its x.
            adds_epoch = bool(rows[step]) if sink.epoch_is_column else step >= last_epoch_x and not repeats
            if adds_epoch or "epoch" in row:
                rows[step]["epoch"] = row.get("epoch", epoch)
            for x, part in rows.items():
                if part:
                    sink.write(part, x, occasion)
            for x in dict.fromkeys(moved.values()):
                sink.write_by_epoch({tag: row[tag] for tag, at in moved.items() if at == x}, x, step, epoch, occasion)


def _user_x(row: Row, fallback: int | None) -> int | None:
    """Take the user's `step` key out of the row."""
    value = row.pop(AXIS, math.nan)
    if not math.isfinite(value):
        return fallback
    # A mean of equal numbers can fall short of them by a rounding error.
    return round(value) if math.isclose(value, round(value), rel_tol=1e-12) else int(value)
