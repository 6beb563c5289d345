"""Fix mode: sends the rows of `LearningRateMonitor` and `DeviceStatsMonitor` through LogFix.

These callbacks call `logger.log_metrics` themselves.

Only Lightning's methods are wrapped, so a subclass's or a user's own call of a logger stays as it is.
"""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from lightning_logfix._lightning.namespace import Namespace
from lightning_logfix._output.place_and_write_rows import CallbackRows, Row

Take = Callable[[CallbackRows, bool], None]  # the rows, and whether their tags have one value an epoch
_METHODS = {
    "LearningRateMonitor": ("on_train_batch_start", "on_train_epoch_start"),
    "DeviceStatsMonitor": ("_get_and_log_device_stats",),
}


def methods(namespace: Namespace) -> Iterator[tuple[type, str]]:
    """Yield the class and name of each callback method that writes to the loggers."""
    for name, wrapped in _METHODS.items():
        owner = getattr(namespace.root.callbacks, name)
        yield from ((owner, method) for method in wrapped if method in vars(owner))


def redirected(stock: Callable[..., object], taker: Callable[[object], Take | None]) -> Callable[..., object]:
    """Wrap a callback's method, so that its rows go where `taker` says for the Trainer. None leaves them to stock."""

    def method(callback: Any, trainer: Any, *args: object, **kwargs: object) -> object:
        if (take := taker(trainer)) is None:
            return stock(callback, trainer, *args, **kwargs)
        stand_in = _Trainer(trainer)
        result = stock(callback, stand_in, *args, **kwargs)
        if stand_in.rows:
            take(stand_in.rows, stock.__name__ == "on_train_epoch_start" and _only_by_epoch(callback, trainer))
        return result

    return method


def _only_by_epoch(monitor: Any, trainer: Any) -> bool:
    """Tell whether a `LearningRateMonitor` writes the rates of an epoch's start only once an epoch.

    Without an interval, the rate of an optimizer that has no scheduler is written at steps too.
    """
    scheduled = {id(config.scheduler.optimizer) for config in trainer.lr_scheduler_configs}
    return monitor.logging_interval == "epoch" or all(id(optimizer) in scheduled for optimizer in trainer.optimizers)


class _Trainer:
    """Stands in for the Trainer, with loggers that only keep the rows they are given."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.rows: dict[int, Row] = {}

    def __getattr__(self, name: str) -> object:
        return getattr(self._trainer, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._trainer)  # for `isinstance` in a subclass's method

    @property
    def loggers(self) -> list[object]:
        return [_Logger(logger, self.rows) for logger in self._trainer.loggers]


class _Logger:
    def __init__(self, logger: object, rows: dict[int, Row]) -> None:
        self._logger, self._rows = logger, rows

    def __getattr__(self, name: str) -> object:
        return getattr(self._logger, name)

    def log_metrics(self, metrics: dict[str, Any], step: int | None = None) -> None:
        # A scheduler changes a tensor learning rate in place.
        copies: dict[str, Any] = {name: v.clone() if isinstance(v, Tensor) else v for name, v in metrics.items()}
        self._rows.setdefault(id(self._logger), {}).update(copies)
