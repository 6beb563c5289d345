"""Makes a CSVLogger's writer go on with the rows that are in its folder, where stock starts over."""

import inspect
import os
import threading
import warnings
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import Any
from weakref import WeakKeyDictionary

from lightning_logfix._lightning.csv_files import Cells, CsvFiles, cells
from lightning_logfix._lightning.overriding import override

# How many rows a writer took over from earlier loggers. None once it has served a fit, whose rows a rewind may cut.
_inherited: WeakKeyDictionary[object, int | None] = WeakKeyDictionary()


class CsvWriter:
    """Lightning 2.0 holds all rows in memory. Later releases hold the unsaved ones, and the file's columns."""

    def __init__(self, logger: Any) -> None:
        self.stock, self.epoch_column = logger.experiment, _epoch_column(logger)
        self._appends = hasattr(self.stock, "metrics_keys")
        self.files = CsvFiles(logger._fs, str(self.stock.metrics_file_path), self._appends)

    def take_over(self) -> None:
        saved, held = self.files.rows(), self.stock.metrics
        wrote_them = self.stock.metrics_keys if self._appends else list(map(cells, held[: len(saved)])) == saved
        own, rows = saved if wrote_them else [], self.files.recover(self.epoch_column)
        has_served = any(self.epoch_column in row for row in own)
        _inherited.setdefault(self.stock, None if has_served else len(rows) - len(own))
        self._hold(rows, held if self._appends else held[len(own) :])

    def lock(self, undo: ExitStack) -> None:
        """The user's calls may meet LogFix's from another thread, and a save drops a row that comes during it."""
        lock, process = threading.RLock(), os.getpid()

        def locked(method: Callable[..., object], *args: object, **kwargs: object) -> object:
            with lock if os.getpid() == process else nullcontext():  # a fork may have copied it while it was held
                return method(*args, **kwargs)

        for name in ("log_metrics", "save"):
            override(self.stock, name, locked, undo)

    def start_fit(self) -> int | None:
        """How many of the rows are an earlier logger's, if this is the writer's first fit."""
        inherited, _inherited[self.stock] = _inherited.get(self.stock), None
        return inherited

    def rows(self) -> list[Cells]:
        """Saved or not."""
        return (self.files.rows() if self._appends else []) + list(map(cells, self.stock.metrics))

    def replace(self, rows: list[Cells], end: int, by: list[Cells]) -> None:
        """`by` takes the place of `rows[:end]`. Those that it lacks are set aside first."""
        if by == rows[:end]:
            return
        same = next((i for i, (old, new) in enumerate(zip(rows[:end], by, strict=False)) if old != new), len(by))
        self.files.set_aside(rows[same:end], same)
        self.files.write(by + rows[end:])
        self._hold(by + rows[end:], [])

    def _hold(self, saved: list[Cells], unsaved: list[Any]) -> None:
        if self._appends:
            self.stock.metrics_keys, self.stock.metrics = self.files.columns(saved), unsaved
        else:
            self.stock.metrics = saved + unsaved


def has_stock_writer(logger: Any) -> bool:
    """A subclass may have an `experiment` of another kind."""
    writer = logger.experiment
    if not (hasattr(writer, "metrics_file_path") and isinstance(getattr(writer, "metrics", None), list)):
        return False
    return list(inspect.signature(writer.log_metrics).parameters) == ["metrics_dict", "step"]


def keep_rows(logger: Any, appends: bool) -> None:
    """Ahead of Lightning's first touch of `experiment`, which erases the file and warns of that."""
    if logger._version is None:
        return  # it will take a new folder
    files = CsvFiles(logger._fs, os.path.join(logger.log_dir, "metrics.csv"), appends)
    if logger._experiment is None and not files.has_spare():
        files.recover(_epoch_column(logger))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Experiment logs directory .* exists and is not empty")
        if has_stock_writer(logger):
            CsvWriter(logger).take_over()


def _epoch_column(logger: Any) -> str:
    return f"{logger._prefix}{logger.LOGGER_JOIN_CHAR}epoch" if logger._prefix else "epoch"
