"""Makes a CSVLogger's writer go on with the rows that are in its folder, where stock erases them."""

import copy
import inspect
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from lightning_logfix._lightning import namespace
from lightning_logfix._lightning.loggers.csv.reading import Unreadable, cells
from lightning_logfix._lightning.loggers.csv.safe_writes_and_backups import CsvFiles
from lightning_logfix._patch_tools.apply import replace, wrap
from lightning_logfix._patch_tools.inventory import Patch

_ERASE = "_check_log_dir_exists"  # a method of stock's writer, from Lightning 2.2 on
_opening = threading.RLock()
_writers: WeakValueDictionary[int, "CsvWriter"] = WeakValueDictionary()  # by the id of stock's, which keeps it alive


class CsvWriter:
    """Takes over the `save` of stock's writer for good, since that rewrites the only copy, also between runs.

    Two counts are kept on stock's writer, so that a spawned worker's copy has them:

    - `logfix_ahead`: the rows that it has saved ahead of its first fit, which stay. None from that fit on.
    - `logfix_saved`: the rows in its memory that are saved. Only Lightning 2.0 keeps any.
    """

    def __init__(self, logger: Any) -> None:
        self.stock, self._fs, self._is_busy = logger.experiment, logger._fs, False
        self.epoch_column = f"{logger._prefix}{logger.LOGGER_JOIN_CHAR}epoch" if logger._prefix else "epoch"
        self.files = CsvFiles(self._fs, str(self.stock.metrics_file_path), self.epoch_column)
        self._appends = hasattr(self.stock, "metrics_keys")
        self._locks: dict[int, threading.RLock] = {}
        if not hasattr(self.stock, "logfix_ahead"):
            self._count_own_rows()
        wrap(Patch.CSV_WRITER, self.stock, "log_metrics", self._around_row, None)
        wrap(Patch.CSV_WRITER, self.stock, "save", self._around_save, None)

    def __deepcopy__(self, memo: dict[int, Any]) -> "CsvWriter":
        """Serve the copy of stock's writer, which shares the file with this one as another logger would."""
        twin = memo[id(self)] = copy.copy(self)
        vars(twin).update(stock=copy.deepcopy(self.stock, memo), _is_busy=False, _locks={})
        twin.files = CsvFiles(self._fs, self.files.path, self.epoch_column)
        _writers[id(twin.stock)] = twin
        return twin

    def _count_own_rows(self) -> None:
        """Count the rows that stock's writer had saved before it met LogFix."""
        stock, saved, has_run = self.stock, 0, False
        if stock.metrics_keys if self._appends else stock.metrics:
            with suppress(Unreadable):
                sheet = self.files.read()
                rows = zip(sheet.rows().cells(), map(cells, stock.metrics), strict=False)
                if self._appends or (sheet.count <= len(stock.metrics) and all(old == new for old, new in rows)):
                    saved, has_run = sheet.count, self.epoch_column in sheet.columns
        stock.logfix_ahead, stock.logfix_saved = None if has_run else saved, 0 if self._appends else saved

    def lock(self) -> threading.RLock:
        """Return this process's lock on the writer.

        The user's calls may meet LogFix's from another thread. A fork may have copied a lock while it was held.
        """
        return self._locks.get(os.getpid()) or self._locks.setdefault(os.getpid(), threading.RLock())

    def count(self) -> int:
        """Count the rows, saved or not."""
        return self.files.sheet.count + len(self.stock.metrics) - self.stock.logfix_saved

    def earlier_rows(self) -> int:
        """Count the rows that an earlier logger has left. From this one's first fit on, that is 0."""
        with self.changing() as files:
            return 0 if self.stock.logfix_ahead is None else max(0, files.sheet.count - self.stock.logfix_ahead)

    def flush(self) -> None:
        if len(self.stock.metrics) > self.stock.logfix_saved:
            self.stock.save()

    @contextmanager
    def changing(self) -> Iterator[CsvFiles]:
        """Yield the files as they are now, with other threads and processes kept out."""
        with self.lock():
            self._is_busy = True
            try:
                with self.files.locked():
                    if self.files.is_stale():
                        self.files.load()
                    yield self.files
            finally:
                self._is_busy = False

    def _around_row(self, log: Callable[..., None], *args: object, **kwargs: object) -> None:
        with self.lock():
            log(*args, **kwargs)

    def _around_save(self, save: Callable[..., None], *args: object, **kwargs: object) -> None:
        with self.lock():
            if self._is_busy:  # a signal handler has broken into a save
                return
            stock, held, has_saved = self.stock, self.stock.metrics, False
            try:
                if rows := held[stock.logfix_saved :]:
                    with self.changing() as files:
                        columns = list({name: None for row in (files.sheet.columns, *rows) for name in row})
                        if self._appends:  # with its sorted columns in place, stock's `save` only appends
                            columns = stock.metrics_keys = sorted(columns)
                        files.append(rows, list(columns), partial(save, *args, **kwargs) if self._appends else None)
                        has_saved = stock.metrics is not held
                        if self._appends:
                            held = []
                        else:
                            stock.logfix_saved += len(rows)
                        if stock.logfix_ahead is not None:
                            stock.logfix_ahead += len(rows)
                if not has_saved and (rows or not self._would_blank_hparams()):  # it may save those too
                    stock.metrics = []
                    save(*args, **kwargs)
            finally:
                stock.metrics = held

    def _would_blank_hparams(self) -> bool:
        """Tell whether the folder has hyperparameters and this writer none, as in the parent of a failed worker."""
        stock = self.stock
        is_blank = getattr(stock, "hparams", None) == {}
        return is_blank and bool(self._fs.exists(os.path.join(stock.log_dir, stock.NAME_HPARAMS_FILE)))


def guard(logger: Any) -> CsvWriter | None:
    """Take the logger's writer over, ahead of a first touch of `experiment`, which would erase the file."""
    is_new = logger._experiment is None
    if is_new and (logger._version is None or not logger._fs.exists(logger.log_dir)):
        return None  # it will make a new folder
    with _no_erasing():
        if (writer := writer_of(logger)) is None and is_new:
            logger._experiment = None
    return writer


def writer_of(logger: Any) -> CsvWriter | None:
    """Return the logger's `CsvWriter`, made on first use.

    Return None on other ranks than 0, and for a subclass with an `experiment` of another kind.
    """
    stock = logger.experiment
    if not (hasattr(stock, "metrics_file_path") and isinstance(getattr(stock, "metrics", None), list)):
        return None
    if id(stock) in _writers:
        return _writers[id(stock)]
    is_stock = list(inspect.signature(stock.log_metrics).parameters) == ["metrics_dict", "step"]
    return _writers.setdefault(id(stock), CsvWriter(logger)) if is_stock else None


@contextmanager
def _no_erasing() -> Iterator[None]:
    """Keep the CSV writers that this thread makes in the meantime from erasing their files."""
    thread = threading.get_ident()

    def check(erase: Callable[[object], None]) -> Callable[[object], None]:
        return lambda writer: None if threading.get_ident() == thread else erase(writer)

    with _opening, ExitStack() as undo, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Experiment logs directory .* exists and is not empty")
        for space in namespace.installed().values():
            for base in space.module("loggers.csv_logs").ExperimentWriter.__mro__:
                if erase := vars(base).get(_ERASE):
                    replace(Patch.CSV_WRITER, base, _ERASE, check(erase), undo)
        yield
