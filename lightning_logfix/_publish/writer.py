"""Writes rows to the loggers, and decides when they save."""

import math
import time
from collections.abc import Callable, Mapping
from typing import Any

from lightning_logfix._compat import loggers
from lightning_logfix._compat.view import TrainerView
from lightning_logfix._model.axes import Axes
from lightning_logfix._model.key_table import KeyTable
from lightning_logfix._model.keys import AXIS
from lightning_logfix._model.values import Number, StepValue, plain

SAVE_EVERY_SECONDS = 30
_EPOCH_AXIS_BY_DEFAULT = ("tensorboard", "mlflow", "wandb")
Row = dict[str, Number]


class Writer:
    def __init__(self, view: TrainerView, table: KeyTable, epoch_axis: str, axes: Callable[[], Axes]) -> None:
        self._view = view
        self._table = table
        self._epoch_axis = epoch_axis
        self._axes = axes
        self._kinds: dict[type, loggers.Kind] = {}
        self._wandb_by_epoch: set[tuple[int, str]] = set()
        self._saved_at = time.monotonic()
        self._unsaved = False

    def write_training_steps(self, points: list[StepValue]) -> None:
        for first, row in self._rows(points):
            x = _user_x(row, first.x)
            if x is None:
                self._write_on_steps(row, first.step, first.epoch)
            else:
                self._write_at_user_x(row, x)

    def write_evaluation_steps(self, points: list[StepValue], starts: Mapping[int, int]) -> None:
        for first, row in self._rows(points):
            for x, tags in self._axes().on_steps(row, starts[first.loader] + first.step, gap=1).items():
                for logger in self._view.trainer.loggers:
                    self._send(logger, {tag: row[tag] for tag in tags}, x)

    def write_epoch(self, row: Row, step: int, epoch: int, axis_epoch: Callable[[str], int | None]) -> None:
        """`axis_epoch` places a tag on the epoch axis, or returns None for one that belongs on the step axis."""
        row = {tag: plain(number) for tag, number in row.items()}
        x = _user_x(row, None)
        if x is not None:
            self._write_at_user_x(row, x)
        elif row:
            places = {} if self._epoch_axis == "step" else {tag: axis_epoch(tag) for tag in row if tag != "epoch"}
            self._write_on_steps(row, step, epoch, {tag: at for tag, at in places.items() if at is not None})

    def save(self) -> None:
        if self._unsaved:
            self._unsaved = False
            self._saved_at = time.monotonic()
            for logger in self._view.trainer.loggers:
                logger.save()

    def save_if_due(self) -> None:
        # CSVLogger saves when `step + 1` is a multiple of its interval, which a user's own `step` may never be.
        if self._unsaved and time.monotonic() - self._saved_at >= SAVE_EVERY_SECONDS:
            self.save()

    def _rows(self, points: list[StepValue]) -> list[tuple[StepValue, Row]]:
        rows: dict[tuple[int, int], tuple[StepValue, Row]] = {}
        for point in points:
            key = self._table[point.key]
            if key.logger:
                rows.setdefault((point.loader, point.step), (point, {}))[1][key.step_tag] = plain(point.value)
        return [rows[place] for place in sorted(rows)]

    def _write_at_user_x(self, row: Row, x: int) -> None:
        self._axes().steps.update(dict.fromkeys(row, x))
        for logger in self._view.trainer.loggers if row else ():
            self._send(logger, row, x)

    def _write_on_steps(self, row: Row, step: int, epoch: int, by_epoch: Mapping[str, int] | None = None) -> None:
        axes = self._axes()
        by_epoch = by_epoch or {}
        last_epoch_x = axes.steps.get("epoch", -1)
        axes.steps["epoch"] = max(step, last_epoch_x)
        placed = axes.on_steps([tag for tag in row if tag != "epoch" and tag not in by_epoch], step)
        for logger in self._view.trainer.loggers:
            kind = self._kind(logger)
            moved = by_epoch if self._epoch_axis == "epoch" or kind in _EPOCH_AXIS_BY_DEFAULT else {}
            rows = {x: {tag: row[tag] for tag in tags} for x, tags in placed.items()}
            rows.setdefault(step, {}).update({tag: row[tag] for tag in by_epoch if tag not in moved})
            # In CSV and W&B `epoch` is a column of the row; elsewhere it is a curve that must not go back.
            repeats = step == last_epoch_x and kind in _EPOCH_AXIS_BY_DEFAULT and self._epoch_axis != "step"
            if "epoch" in row or (kind in ("csv", "wandb") and rows[step]):
                rows[step]["epoch"] = row.get("epoch", epoch)
            elif kind not in ("csv", "wandb") and step >= last_epoch_x and not repeats:
                rows[step]["epoch"] = epoch
            if kind == "wandb" and self._wandb_by_epoch:
                self._set_wandb_axes(logger, [tag for tag in row if tag not in moved], by_epoch=False)
            for x, part in rows.items():
                if part:
                    self._send(logger, part, x)
            for at in dict.fromkeys(moved.values()):
                part = {tag: row[tag] for tag, place in moved.items() if place == at}
                if kind == "wandb":
                    self._set_wandb_axes(logger, list(part), by_epoch=True)
                    self._send(logger, {**part, "epoch": at}, step)
                else:
                    self._send(logger, {**part, "epoch": epoch} if kind == "csv" else part, at)

    def _set_wandb_axes(self, logger: Any, tags: list[str], by_epoch: bool) -> None:
        for tag in tags:
            if ((id(logger), tag) in self._wandb_by_epoch) != by_epoch:
                self._wandb_by_epoch ^= {(id(logger), tag)}
                loggers.set_wandb_axis(logger, tag, by_epoch)

    def _kind(self, logger: Any) -> loggers.Kind:
        if type(logger) not in self._kinds:
            self._kinds[type(logger)] = loggers.kind_of(logger)
        return self._kinds[type(logger)]

    def _send(self, logger: Any, row: Row, x: int) -> None:
        self._unsaved = True
        logger.log_metrics(metrics=dict(row), step=x)  # a copy, because some loggers pop keys


def _user_x(row: Row, fallback: int | None) -> int | None:
    """Take the user's `step` key out of the row."""
    value = row.pop(AXIS, math.nan)
    if not math.isfinite(value):
        return fallback
    # A mean of equal numbers can fall short of them by a rounding error.
    return round(value) if math.isclose(value, round(value), rel_tol=1e-12) else int(value)
