"""Writes rows and reports to each kind of logger. How a logger wants them is in its subclass of `LoggerSink`."""

import re
import textwrap
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, ClassVar

from lightning_logfix._lightning.loggers import hp_metric
from lightning_logfix._lightning.loggers.tensorboard_rows import write_row
from lightning_logfix._lightning.loggers.trainer_at_queue_time import loggers_to_write
from lightning_logfix._lightning.loggers.wandb_keep_user_axes import axes_of
from lightning_logfix._lightning.namespace import installed
from lightning_logfix._lightning.trainer.view import TrainerView
from lightning_logfix._output.place_and_write_rows import Occasion, Row
from lightning_logfix._types.errors_and_warnings import contained


# DVCLive's logger looks for the names of these stock functions among its callers, to decide whether to sync a row.
def update_train_step_metrics(write: Callable[[], None]) -> None:
    write()


def update_train_epoch_metrics(write: Callable[[], None]) -> None:
    write()


def log_eval_end_metrics(write: Callable[[], None]) -> None:
    write()


def update_eval_step_metrics(write: Callable[[], None]) -> None:
    write()


_CALLERS: dict[Occasion, Callable[[Callable[[], None]], None]] = {
    "training_step": update_train_step_metrics,
    "training_epoch": update_train_epoch_metrics,
    "evaluation": log_eval_end_metrics,
    "evaluation_step": update_eval_step_metrics,
    "callback": lambda write: write(),
}


class LoggerSink:
    """Writes to any logger, through its `log_metrics`.

    A subclass serves the logger class that `serves` names, from any package, and its subclasses.
    """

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
        """Write a row whose x is an epoch, made at this step and epoch."""
        self.write({**row, "epoch": epoch} if self.epoch_is_column else row, x, occasion)

    def xs_to_reach(self, tags: Iterable[str]) -> dict[str, int]:
        """Return, by tag, the x that a new point must reach to become the value that the logger shows for the run."""
        return {}

    def save(self) -> None:
        self.logger.save()

    def folder(self) -> str | None:
        """Return this run's own folder, if the logger has one. Checkpoints go to the same one."""
        logger = self.logger
        version = logger.version if isinstance(logger.version, str) else f"version_{logger.version}"
        return f"{logger.save_dir}/{logger.name}/{version}" if logger.save_dir else None

    def show_report(self, text: str, step: int) -> None:
        """Show LogFix's report, if the logger has a place for text."""

    def _prefixed(self, name: str) -> str:
        """Return the name with the logger's `prefix`. Only for a logger that takes one."""
        return f"{self.logger._prefix}{self.logger.LOGGER_JOIN_CHAR}{name}" if self.logger._prefix else name


class CSVSink(LoggerSink):
    """Writes to a `CSVLogger`. Each call makes a row of the file, so each needs its `epoch`."""

    serves = "CSVLogger"
    epoch_is_column = True

    def folder(self) -> str:
        return str(self.logger.log_dir)


class TensorBoardSink(LoggerSink):
    """Writes to a `TensorBoardLogger`, and shows the report in the Text tab."""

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
    """Writes to an `MLFlowLogger`. Epoch values go on the epoch axis, and the report among the run's artifacts."""

    serves = "MLFlowLogger"
    plots_epochs = True

    def xs_to_reach(self, tags: Iterable[str]) -> dict[str, int]:
        """Return each tag's highest step so far, since MLflow shows that point as the run's value.

        The store is asked, as other Trainers may have written.
        """
        client, run_id, found = self.logger.experiment, self.logger.run_id, {}
        with contained("read MLflow's earlier points"):
            stored = client.get_run(run_id).data.metrics if run_id else {}  # only rank 0 has a run
            for tag in tags:
                if (name := re.sub(r"[^a-zA-Z0-9_/. -]", "", self._prefixed(tag))) in stored:  # as the logger spells it
                    found[tag] = max(point.step for point in client.get_metric_history(run_id, name))
        return found

    def show_report(self, text: str, step: int) -> None:
        self.logger.experiment.log_text(self.logger.run_id, text, "logfix-report.txt")


class WandbSink(LoggerSink):
    """Writes to a `WandbLogger`. W&B plots a key against another key of the same row, which `define_metric` names."""

    serves = "WandbLogger"
    plots_epochs = epoch_is_column = True

    def write(self, row: Row, x: int, occasion: Occasion) -> None:
        super().write(row, x, occasion)
        axes = axes_of(run := self.logger.experiment)
        if names := axes.by_epoch.intersection(map(self._prefixed, row)):
            axes.by_epoch -= names
            follows_tensorboard = self.logger._wandb_init.get("sync_tensorboard")
            axes.define(run, names, "global_step" if follows_tensorboard else "trainer/global_step")

    def write_by_epoch(self, row: Row, x: int, step: int, epoch: int, occasion: Occasion) -> None:
        # The row comes first: W&B applies a pattern, such as "*", only to a key that has no definition yet.
        super().write({**row, "epoch": x}, step, occasion)
        axes = axes_of(run := self.logger.experiment)
        names = set(map(self._prefixed, row)) - axes.by_epoch
        axes.by_epoch |= names
        axes.define(run, names, self._prefixed("epoch"))

    def show_report(self, text: str, step: int) -> None:
        # Not with `log`, which would move W&B's own step.
        self.logger.experiment.summary[self._prefixed("logfix-report")] = text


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
    """Gives a sink for each logger that the Trainer has at the moment, since a user may swap them during a run."""

    def __init__(self, view: TrainerView) -> None:
        self._view = view
        self._sinks: dict[int, LoggerSink] = {}

    def sinks(self) -> list[LoggerSink]:
        known = self._sinks
        return [known.get(id(lg)) or known.setdefault(id(lg), _sink_for(lg)) for lg in loggers_to_write(self._view)]

    def folder(self) -> str | None:
        """Return the first logger's folder. `trainer.log_dir` would broadcast, and wait for all ranks."""
        return next((sink.folder() for sink in self.sinks()), None)

    def show_report(self, text: str) -> None:
        for sink in self.sinks():
            with contained(f"hand its report to {type(sink.logger).__name__}"):
                sink.show_report(text, self._view.step())
