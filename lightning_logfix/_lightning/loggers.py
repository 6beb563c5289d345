"""What sets the loggers apart. A logger's quirk is a subclass of `LoggerSink` here, and nothing else."""

import textwrap
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

from lightning_logfix._lightning import hp_metric
from lightning_logfix._lightning.namespace import installed
from lightning_logfix._lightning.queued_writes import loggers_to_write
from lightning_logfix._lightning.tensorboard_rows import write_row
from lightning_logfix._lightning.view import TrainerView
from lightning_logfix._model.errors import contained
from lightning_logfix._output.writer import Occasion, Row


def update_train_step_metrics(write: Callable[[], None]) -> None:
    write()


def update_train_epoch_metrics(write: Callable[[], None]) -> None:
    write()


def log_eval_end_metrics(write: Callable[[], None]) -> None:
    write()


def update_eval_step_metrics(write: Callable[[], None]) -> None:
    write()


# DVCLive's logger looks for these names of stock's functions among its callers, to decide whether to sync a row.
_CALLERS: dict[Occasion, Callable[[Callable[[], None]], None]] = {
    "training_step": update_train_step_metrics,
    "training_epoch": update_train_epoch_metrics,
    "evaluation": log_eval_end_metrics,
    "evaluation_step": update_eval_step_metrics,
    "callback": lambda write: write(),
}


class LoggerSink:
    """Any logger. A subclass serves the logger class that `serves` names, from any package, and its subclasses."""

    serves: ClassVar[str]
    plots_epochs = False
    epoch_is_column = False
    hides_repeats = False

    def __init__(self, logger: Any) -> None:
        self.logger = logger

    def write(self, row: Row, x: int, occasion: Occasion) -> None:
        # A copy, because some loggers pop keys.
        _CALLERS[occasion](partial(self.logger.log_metrics, metrics=dict(row), step=x))

    def write_by_epoch(self, row: Row, x: int, step: int, epoch: int, occasion: Occasion) -> None:
        self.write({**row, "epoch": epoch} if self.epoch_is_column else row, x, occasion)

    def save(self) -> None:
        self.logger.save()

    def folder(self) -> str | None:
        """This run's own folder. Checkpoints go to the same one."""
        logger = self.logger
        version = logger.version if isinstance(logger.version, str) else f"version_{logger.version}"
        return f"{logger.save_dir}/{logger.name}/{version}" if logger.save_dir else None

    def show_report(self, text: str, step: int) -> None:
        """For a logger that has a place for text."""

    def watch(self, undo: ExitStack) -> None:
        """Fix mode's run starts. Whatever this changes on the logger, `undo` must take back."""


class CSVSink(LoggerSink):
    """One row for each call, so each needs its `epoch`."""

    serves = "CSVLogger"
    epoch_is_column = True

    def folder(self) -> str:
        return str(self.logger.log_dir)


class TensorBoardSink(LoggerSink):
    """Also shows the report, in the Text tab."""

    serves = "TensorBoardLogger"
    plots_epochs = hides_repeats = True

    def write(self, row: Row, x: int, occasion: Occasion) -> None:
        # A callback's values may be tensors, and `hp_metric` has to pass the watch on `log_metrics`.
        if occasion == "callback" or hp_metric.TAG in row or not write_row(self.logger, row, x):
            super().write(row, x, occasion)

    def folder(self) -> str:
        return str(self.logger.log_dir)

    def show_report(self, text: str, step: int) -> None:
        # Indented, it is a code block, where Markdown and HTML in a key's name stay plain text.
        self.logger.experiment.add_text("LogFix", textwrap.indent(text, "    "), step)
        self.logger.experiment.flush()


class MLFlowSink(LoggerSink):
    """Epoch values go on the epoch axis, and the report among the run's artifacts."""

    serves = "MLFlowLogger"
    plots_epochs = True

    def show_report(self, text: str, step: int) -> None:
        self.logger.experiment.log_text(self.logger.run_id, text, "logfix-report.txt")


@dataclass
class _WandbAxes:
    """What has been defined through one logger, which may serve many fits."""

    users_own: set[str] = field(default_factory=set)  # names and patterns
    by_epoch: set[str] = field(default_factory=set)
    defining: bool = False


class WandbSink(LoggerSink):
    """W&B plots a key against another key of the same row, which `define_metric` names."""

    serves = "WandbLogger"
    plots_epochs = epoch_is_column = True
    _by_logger: ClassVar[WeakKeyDictionary[object, _WandbAxes]] = WeakKeyDictionary()

    def __init__(self, logger: Any) -> None:
        super().__init__(logger)
        self._axes = self._by_logger.setdefault(logger, _WandbAxes())
        self._defined: set[str] = set()  # by this sink, as the logger may have a new W&B run by now

    def watch(self, undo: ExitStack) -> None:
        """W&B cannot be asked which axes are set, so the user's `define_metric` calls are noted as they pass."""
        run = self.logger.experiment
        if not hasattr(type(run), "_metric_callback") or "_metric_callback" in vars(run):
            return
        commit, axes = run._metric_callback, self._axes

        def note(record: Any) -> None:
            if record.step_metric and not axes.defining:
                axes.users_own.add(record.name or record.glob_name)
            commit(record)

        vars(run)["_metric_callback"] = note
        undo.callback(vars(run).pop, "_metric_callback")

    def write(self, row: Row, x: int, occasion: Occasion) -> None:
        follows_tensorboard = self.logger._wandb_init.get("sync_tensorboard")
        tags = self._axes.by_epoch & row.keys()
        self._axes.by_epoch -= tags
        self._set_axis(tags, "global_step" if follows_tensorboard else "trainer/global_step")
        super().write(row, x, occasion)

    def write_by_epoch(self, row: Row, x: int, step: int, epoch: int, occasion: Occasion) -> None:
        tags = row.keys() - (self._axes.by_epoch & self._defined)
        self._axes.by_epoch |= tags
        self._defined |= tags
        self._set_axis(tags, self._prefixed("epoch"))
        super().write({**row, "epoch": x}, step, occasion)

    def show_report(self, text: str, step: int) -> None:
        # Not with `log`, which would move W&B's own step.
        self.logger.experiment.summary[self._prefixed("logfix-report")] = text

    def _set_axis(self, tags: set[str], axis: str) -> None:
        users_own = self._axes.users_own
        for name in sorted(map(self._prefixed, tags)):
            define = getattr(self.logger.experiment, "define_metric", None)
            taken = any(name == own or (own[-1] == "*" and name.startswith(own[:-1])) for own in users_own)
            if define is not None and not taken and "*" not in name:  # W&B would read the name as a pattern
                self._axes.defining = True
                try:
                    define(name, step_metric=axis)
                finally:
                    self._axes.defining = False

    def _prefixed(self, name: str) -> str:
        return f"{self.logger._prefix}{self.logger.LOGGER_JOIN_CHAR}{name}" if self.logger._prefix else name


def _sink_for(logger: object) -> LoggerSink:
    classes = (found for found in globals().values() if isinstance(found, type) and issubclass(found, LoggerSink))
    sinks = {sink.serves: sink for sink in classes if "serves" in vars(sink)}
    # By name, so that no logger's package has to be imported. Lightning's own count only if they are Lightning's.
    for base in type(logger).__mro__:
        own = [getattr(space.root.loggers, base.__name__, base) for space in installed().values()]
        if base.__name__ in sinks and base in own:
            return sinks[base.__name__](logger)
    return LoggerSink(logger)


class Loggers:
    """The Trainer's loggers, which a user may swap during a run."""

    def __init__(self, view: TrainerView) -> None:
        self._view = view
        self._sinks: dict[int, LoggerSink] = {}

    def sinks(self) -> list[LoggerSink]:
        known = self._sinks
        return [known.get(id(lg)) or known.setdefault(id(lg), _sink_for(lg)) for lg in loggers_to_write(self._view)]

    def folder(self) -> str | None:
        """The first logger's. `trainer.log_dir` would broadcast, and wait for all ranks."""
        return next((sink.folder() for sink in self.sinks()), None)

    def show_report(self, text: str) -> None:
        for sink in self.sinks():
            with contained(f"hand its report to {type(sink.logger).__name__}"):
                sink.show_report(text, self._view.step())
