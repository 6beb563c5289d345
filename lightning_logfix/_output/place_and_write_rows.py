"""Turns step and epoch values into rows, places each on an axis, and decides when the loggers save."""

import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple, Protocol

from lightning_logfix._types.events import Changed, Emit
from lightning_logfix._types.keys import AXIS
from lightning_logfix._types.keys_across_ranks import KeyTable
from lightning_logfix._types.values import Number, StepValue, plain
from lightning_logfix._types.x_per_key import Axes

SAVE_EVERY_SECONDS = 1
PATIENCE_SECONDS = 10  # with a logger that may be stuck, as when a signal handler has broken into its lock
Row = dict[str, Number]
CallbackRows = Mapping[int, Row]  # what a callback has meant for each logger, by the logger's id
Occasion = Literal["training_step", "training_epoch", "evaluation_step", "evaluation", "callback"]


class RowSink(Protocol):
    """One logger, as the writer sees it."""

    logger: object
    plots_epochs: bool  # epoch values go on the epoch axis by default
    epoch_is_column: bool  # `epoch` belongs to each row; elsewhere it is a curve, which must not go back
    hides_repeats: bool  # a point hides the earlier ones of its curve whose x is not lower

    def write(self, row: Row, x: int, occasion: Occasion) -> None: ...

    def write_by_epoch(self, row: Row, x: int, step: int, epoch: int, occasion: Occasion) -> None:
        """Write a row whose x is an epoch. `step` and `epoch` say when it was made."""

    def xs_to_reach(self, tags: Iterable[str]) -> Mapping[str, int]:
        """Return, by tag, the x that a new point must reach to become the value that the logger shows for the run."""

    def save(self) -> None: ...


class RowPlace(NamedTuple):
    """Where a row is plotted, and what it comes from."""

    x: int  # on the run's x axis
    epoch: int
    occasion: Occasion
    from_checkpoint: bool = False  # it is about weights that later rows may have passed
    outside_fit: bool = False  # a result of `test` or `validate`, which must become the run's value


class RowWriter:
    """Writes rows of values to whichever loggers the Trainer has at the moment."""

    def __init__(
        self,
        sinks: Callable[[], Sequence[RowSink]],
        keys: KeyTable,
        axes: Axes,
        epoch_axis: str,
        emit: Emit = lambda event: None,
    ) -> None:
        self._emit = emit
        self.sinks = sinks
        self.axes = axes
        self._keys = keys
        self._epoch_axis = epoch_axis
        self._save_at = time.monotonic() + SAVE_EVERY_SECONDS
        self._unsaved = False
        self._shown: dict[tuple[int, str], int] = {}  # by logger and tag, the last x where a repeat would hide it

    def write_training_steps(
        self, points: Sequence[StepValue], xs: Mapping[int, int], beside: Mapping[int, CallbackRows]
    ) -> None:
        """Write one row per training step. `xs` has each step's x, and `beside` the callbacks' rows by step."""
        rows = {first.step: (first, row) for first, row in self._rows(points)}
        user_x = None
        for step in sorted({*rows, *beside}):
            first, row = rows.get(step, (None, {}))
            if first is not None:
                user_x = self._user_x(row, first.x)
            x = xs[step] if user_x is None else user_x
            if step in beside:
                self.write_callback_rows(beside[step], x)
            if first is not None and user_x is None:
                self._place_and_write(row, RowPlace(x, first.epoch, "training_step"), {})
            elif first is not None:
                self._write_at_user_x(row, x, "training_step")

    def write_evaluation_steps(self, points: Sequence[StepValue], starts: Mapping[int, int]) -> None:
        """Write one row per evaluation batch. `starts` has the x of each dataloader's first batch."""
        rows = self._rows(points)
        sinks = self._written_sinks() if rows else ()
        for first, row in rows:
            for x, tags in self.axes.on_steps(row, starts[first.loader] + first.step, gap=1).items():
                for sink in sinks:
                    sink.write(row if len(tags) == len(row) else {tag: row[tag] for tag in tags}, x, "evaluation_step")

    def write_callback_rows(self, rows: CallbackRows, x: int, gap: int = 0, epoch: int | None = None) -> None:
        """Write the rows that callbacks have sent to the loggers.

        With `epoch`, their tags have one value an epoch, and go where epoch values go.
        """
        tags = dict.fromkeys(tag for row in rows.values() for tag in row)
        by_epoch = set()
        if epoch is not None and self._epoch_axis != "step":
            by_epoch = {tag for tag in tags if self.axes.on_epochs(tag, epoch, "callback", in_fit=True) is not None}
        placed = self.axes.on_steps([tag for tag in tags if tag not in by_epoch], x, gap)
        for sink in self._written_sinks():
            row = rows.get(id(sink.logger), {})
            for at, same in placed.items():
                self._write(sink, {tag: row[tag] for tag in same if tag in row}, at, "callback")
            part = {tag: value for tag, value in row.items() if tag in by_epoch}
            if part and epoch is not None and self._plots_epochs(sink):
                sink.write_by_epoch(part, epoch, x, epoch, "callback")
            else:
                self._write(sink, part, x, "callback")

    def write_epoch(self, row: Row, at: RowPlace, place: Callable[[str], int | None]) -> None:
        """Write a row of epoch values, and flush the loggers.

        `place` puts a tag on the epoch axis, or returns None for one that belongs on the run's x axis.
        """
        if not self.sinks():
            return
        row = {tag: plain(number) for tag, number in row.items()}
        if (x := self._user_x(row, None)) is not None:
            self._write_at_user_x(row, x, at.occasion)
        elif row:
            if self.axes.unit != "step" and not at.from_checkpoint:  # the key may have fallen
                at = at._replace(x=max(at.x, self.axes.steps.get("epoch", at.x)))
            # A tag that steps or the other stage write too has more than one value an epoch.
            keys, training = [key for key in self._keys if key.logger], at.occasion == "training_epoch"
            taken = {key.epoch_tag for key in keys if key.on_epoch and key.training != training}
            taken |= {"epoch", *(key.step_tag for key in keys if key.on_step)}
            places = {tag: place(tag) for tag in row if tag not in taken and self._epoch_axis != "step"}
            by_epoch = {tag: epoch for tag, epoch in places.items() if epoch is not None}
            self._place_and_write(row, at, by_epoch)
            if any(map(self._plots_epochs, self.sinks())):
                for key in keys:
                    if key.on_epoch and by_epoch.get(key.epoch_tag, at.x) != at.x:
                        self._emit(Changed(key.tag, "axis", "plotted by epoch"))
        self.save()

    def save(self) -> None:
        if self._unsaved:
            for sink in self.sinks():
                sink.save()
            self._unsaved, self._save_at = False, time.monotonic() + SAVE_EVERY_SECONDS

    def save_soon(self) -> None:
        """Make the next `save_if_due` flush the loggers."""
        self._save_at = -math.inf

    def save_is_due(self) -> bool:
        return time.monotonic() >= self._save_at

    def save_if_due(self) -> None:
        # CSVLogger saves when `step + 1` is a multiple of its interval, which another x than the step may never be.
        if self._unsaved and self.save_is_due():
            self.save()

    def drain(self) -> None:
        """Wait until every write has reached the loggers. Only `BackgroundWriter` has anything to wait for."""

    def wait(self, seconds: float | None = None) -> None:
        """Wait as `drain` does, but from any thread or signal handler, and without raising a logger's error."""

    def limit_waits(self) -> None:
        """Give up on a stuck logger from now on. It is for after a Ctrl-C, when Lightning ignores a second one."""

    def close(self) -> None:
        """Finish writing at the end of the run."""

    def _plots_epochs(self, sink: RowSink) -> bool:
        return self._epoch_axis == "epoch" or sink.plots_epochs

    def _written_sinks(self) -> Sequence[RowSink]:
        self._unsaved = True
        return self.sinks()

    def _rows(self, points: Sequence[StepValue]) -> list[tuple[StepValue, Row]]:
        rows: dict[tuple[int, int], tuple[StepValue, Row]] = {}
        if points and self.sinks():
            for point in points:
                if (key := self._keys[point.key]).logger:
                    if (place := (point.loader, point.step)) not in rows:
                        rows[place] = point, {}
                    rows[place][1][key.step_tag] = plain(point.value)
        return [rows[place] for place in sorted(rows)]

    def _user_x(self, row: Row, fallback: int | None) -> int | None:
        """Take the user's `step` key out of the row, and return it as the x. None if `x_axis` names another axis."""
        value = row.pop(AXIS, math.nan)
        if self.axes.unit != "step":
            return None
        if not math.isfinite(value):
            return fallback
        # A mean of equal numbers can fall short of them by a rounding error.
        return round(value) if math.isclose(value, round(value), rel_tol=1e-12) else int(value)

    def _write_at_user_x(self, row: Row, x: int, occasion: Occasion) -> None:
        if row:
            self.axes.steps.update(dict.fromkeys(row, x))
            for sink in self._written_sinks():
                sink.write(row, x, occasion)

    def _place_and_write(self, row: Row, at: RowPlace, by_epoch: Mapping[str, int]) -> None:
        """Write a row of step or epoch values at its x. Loggers that plot epochs get `by_epoch`'s tags there."""
        last_epoch_x = self.axes.steps.get("epoch", -1)
        self.axes.steps["epoch"] = max(at.x, last_epoch_x)
        tags = [tag for tag in row if tag != "epoch" and tag not in by_epoch]
        placed = self.axes.on_steps(tags, at.x, gap=at.from_checkpoint)
        for sink in self._written_sinks():
            own = {at.x: tags} if at.from_checkpoint and not sink.hides_repeats else placed
            xs = {tag: x for x, same in own.items() for tag in same}
            plots_epochs = self._plots_epochs(sink)
            xs |= by_epoch if plots_epochs else dict.fromkeys(by_epoch, at.x)
            if at.outside_fit:
                xs |= {tag: x + 1 for tag, x in sink.xs_to_reach(xs).items() if x > xs[tag]}
            epochs = {tag: xs.pop(tag) for tag in by_epoch if plots_epochs}
            rows = _split_by_x(row, xs)
            rows.setdefault(at.x, {})
            if "epoch" in row or self._takes_epoch(sink, at, last_epoch_x, bool(rows[at.x])):
                rows[at.x]["epoch"] = row.get("epoch", at.epoch)
            for x, part in rows.items():
                if part and sink.epoch_is_column:
                    part.setdefault("epoch", at.epoch)
                self._write(sink, part, x, at.occasion)
            for x, part in _split_by_x(row, epochs).items():
                sink.write_by_epoch(part, x, at.x, at.epoch, at.occasion)

    def _takes_epoch(self, sink: RowSink, at: RowPlace, last_x: int, has_values: bool) -> bool:
        """Tell whether to add `epoch` to this logger's row.

        As a column, it joins any row. As a curve, it would hide its earlier points by repeating its x.
        """
        if sink.epoch_is_column:
            return has_values
        if at.from_checkpoint:
            return not sink.plots_epochs
        repeats_as_stock = self._epoch_axis == "step" and self.axes.unit == "step"
        return at.x > last_x or (at.x == last_x and (repeats_as_stock or not sink.plots_epochs))

    def _write(self, sink: RowSink, row: Row, x: int, occasion: Occasion) -> None:
        """Write a row to one logger, moving a tag's x on by 1 where a repeat would hide a point.

        A key that serves as the x may stand still.
        """
        parts = {x: row}
        if sink.hides_repeats and self.axes.unit != "step":
            parts = {}
            for tag, value in row.items():
                slot = id(sink.logger), tag
                at = self._shown[slot] = max(x, self._shown.get(slot, x - 1) + 1)
                parts.setdefault(at, {})[tag] = value
        for at, part in parts.items():
            if part:
                sink.write(part, at, occasion)


def _split_by_x(row: Row, xs: Mapping[str, int]) -> dict[int, Row]:
    """Return the part of the row that goes to each x. `xs` has the tags to write, each with its x."""
    rows: dict[int, Row] = {}
    for tag, x in xs.items():
        rows.setdefault(x, {})[tag] = row[tag]
    return rows
