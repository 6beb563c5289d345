"""Fix mode: looks after the loggers' folders, by keeping the CSV files' rows and setting TensorBoard's `hp_metric`."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import ExitStack
from typing import Any

from lightning_logfix._checkpoint.state import Logs
from lightning_logfix._lightning import namespace
from lightning_logfix._lightning.call_stack import current_frames, module_of
from lightning_logfix._lightning.callback_state import CallbackState
from lightning_logfix._lightning.loggers import hp_metric, wandb_axes
from lightning_logfix._lightning.loggers.csv.rewind import CsvRewind, Mark
from lightning_logfix._lightning.loggers.csv.writer import CsvWriter, guard, writer_of
from lightning_logfix._lightning.trainer.view import TrainerView
from lightning_logfix._model.errors import contained
from lightning_logfix._model.events import Changed, Emit
from lightning_logfix._model.key_table import KeyTable
from lightning_logfix._patching.apply import wrap
from lightning_logfix._patching.inventory import Patch

_KEEP_ROWS = "keep the earlier rows of the CSV file"
_SHOW_BEST = "show the best score in TensorBoard's HParams tab"


def trainer_being_built() -> tuple[Any, Iterable[object]]:
    """Return the Trainer whose `__init__` is running, if any, and the loggers it was given but has not yet stored."""
    arguments = _arguments_of_trainers("__init__")
    if arguments is None or not hasattr(arguments["self"], "callbacks"):
        return None, ()
    logger = arguments.get("logger")
    return arguments["self"], logger if isinstance(logger, Collection) else [logger]


def guard_new(trainer: Any, loggers: Iterable[object]) -> None:
    """Keep a new Trainer's loggers from erasing their CSV files, now and whenever it launches processes."""
    _guard(trainer, loggers)
    if (launcher := trainer.strategy.launcher) is not None and "launch" not in vars(launcher):
        wrap(Patch.LAUNCHER, launcher, "launch", _around_launch, None)


def _around_launch(launch: Callable[..., object], function: object, *args: object, **kwargs: Any) -> object:
    """Hand the files to a worker, which has copies of the loggers, and take them back. No hook runs in the parent."""
    if (trainer := kwargs.get("trainer")) is None:
        return launch(function, *args, **kwargs)
    for writer in _guard(trainer, trainer.loggers):
        with contained(_KEEP_ROWS):
            writer.flush()  # or both copies would save these rows
    try:
        return launch(function, *args, **kwargs)
    finally:
        for writer in _guard(trainer, trainer.loggers):  # by now, a new folder has rows
            if getattr(function, "__name__", None) == "_fit_impl":
                writer.stock.logfix_ahead = None


def _guard(trainer: Any, loggers: Iterable[object]) -> list[CsvWriter]:
    """Keep these loggers from erasing their CSV files, and start to note what the user defines in W&B."""
    if _loggers(loggers, "WandbLogger"):
        wandb_axes.listen()
    writers = []
    # A spawned worker does not know its global rank yet.
    if trainer.global_rank == trainer.local_rank == trainer.node_rank == 0:
        for logger in _loggers(loggers, "CSVLogger"):
            with contained(_KEEP_ROWS):
                writers.append(guard(logger))
    return list(filter(None, writers))


def before_setup(trainer: Any) -> None:
    """Keep the loggers from erasing their CSV files, if a run is starting.

    Called when `Callback.log` is set. If Lightning did that, the run has not yet touched its loggers.
    """
    if any(frame.f_code.co_name == "_attach_model_logging_functions" for frame in current_frames()):
        _guard(trainer, trainer.loggers)


def _arguments_of_trainers(method: str) -> Mapping[str, Any] | None:
    frames = (f for f in current_frames() if f.f_code.co_name == method and module_of(f).endswith(".trainer.trainer"))
    return next((frame.f_locals for frame in frames), None)


def _continues_logs(trainer: Any) -> bool:
    """Tell whether the run is anything but a fresh fit. The Trainer sets its `ckpt_path` only after `setup`."""
    arguments = _arguments_of_trainers("_run")
    return arguments is not None and (trainer.state.fn != "fit" or bool(arguments.get("ckpt_path")))


def _loggers(loggers: Iterable[object], name: str) -> list[Any]:
    classes = tuple(getattr(space.root.loggers, name) for space in namespace.installed().values())
    return list({id(logger): logger for logger in loggers if isinstance(logger, classes)}.values())


class LoggerUpkeep:
    """Keeps CSV files whole, and TensorBoard's `hp_metric` true. It does nothing unless it is attached."""

    def __init__(self, view: TrainerView, state: CallbackState, keys: KeyTable) -> None:
        self._view, self._state, self._keys = view, state, keys
        self._files: list[CsvRewind] = []
        self._tabs: list[hp_metric.HpMetric] = []
        self._owes_rewind = False
        # From a checkpoint that does not tell whether the user logs `hp_metric`. It would hide their curve.
        self._withheld_score: float | None = None

    def attach(self, undo: ExitStack, emit: Emit) -> None:
        view, continues = self._view, _continues_logs(self._view.trainer)
        if view.fitting and continues:
            self._owes_rewind, self._state.logs = True, Logs()  # until the checkpoint's are loaded
        for logger in _loggers(view.trainer.loggers, "TensorBoardLogger"):
            with contained(_SHOW_BEST):
                self._tabs.append(hp_metric.HpMetric(logger, undo))
        for logger in _loggers(view.trainer.loggers, "CSVLogger"):
            with contained(_KEEP_ROWS):
                if (writer := writer_of(logger)) is None:
                    continue
                if writer.earlier_rows():
                    emit(
                        Changed(
                            os.path.basename(writer.files.path),
                            "file",
                            "kept the rows of earlier runs, which stock erases",
                        )
                    )
                if view.fitting:
                    self._files.append(CsvRewind(writer, view, continues, undo))
        if view.fitting:
            undo.callback(self._close)

    def start_loop(self) -> None:
        """Cut the CSV files at the resumed checkpoint. By the first loop's start, Lightning has restored all of it."""
        if self._owes_rewind:
            self._owes_rewind, saved = False, self._state.logs
            for file in self._files:
                with contained("cut the CSV file at the checkpoint"):
                    file.rewind([Mark(*mark) for mark in saved.marks])
            if self._tabs and saved.users_hp_metric is None:
                with contained(_SHOW_BEST):
                    self._withheld_score = hp_metric.best_score(self._view)
            self.show_best()

    def show_best(self) -> None:
        """Write the best score as `hp_metric`, unless the user logs that key."""
        if self._tabs and self._view.fitting and not self._owes_rewind and not self._users_hp_metric():
            with contained(_SHOW_BEST):
                if (score := hp_metric.best_score(self._view)) is not None and score != self._withheld_score:
                    for tab in self._tabs:
                        tab.show(score)

    def for_checkpoint(self, may_save: bool) -> Logs:
        """Return what a checkpoint keeps of the logs: its place in each CSV file, and who writes `hp_metric`."""
        if self._view.fitting and not self._owes_rewind and (self._files or self._tabs):
            with contained("mark the checkpoint's place in the CSV file"):
                return Logs([list(file.mark(may_save)) for file in self._files], self._users_hp_metric())
            return Logs()
        return self._state.logs

    def finish(self) -> None:
        """Show the final best score. The run has ended well, so all of the user's keys are known."""
        self._withheld_score = None
        self.show_best()

    def _users_hp_metric(self) -> bool:
        logged = any(key.logger and hp_metric.TAG in (key.step_tag, key.epoch_tag) for key in self._keys)
        return logged or bool(self._state.logs.users_hp_metric) or any(tab.is_users for tab in self._tabs)

    def _close(self) -> None:
        self._state.logs = self.for_checkpoint(may_save=True)
        for file in self._files:
            with contained(_KEEP_ROWS):
                file.close()
