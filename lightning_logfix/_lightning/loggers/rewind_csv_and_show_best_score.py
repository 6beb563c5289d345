"""Fix mode: keeps the CSV rows and TensorBoard's `hp_metric` in line with a fit's checkpoints, also on a resume."""

import os
from contextlib import ExitStack

from lightning_logfix._checkpoint.state import Logs
from lightning_logfix._lightning.loggers import hp_metric
from lightning_logfix._lightning.loggers.csv.append_to_existing import writer_of
from lightning_logfix._lightning.loggers.csv.rewind import CsvRewind, Mark
from lightning_logfix._lightning.loggers.protect_csv_before_setup import KEEP_ROWS, continues_logs, of_class
from lightning_logfix._lightning.state_between_runs import CallbackState
from lightning_logfix._lightning.trainer.view import TrainerView
from lightning_logfix._types.errors_and_warnings import contained
from lightning_logfix._types.events import Changed, Emit
from lightning_logfix._types.keys_across_ranks import KeyTable

_SHOW_BEST = "show the best score in TensorBoard's HParams tab"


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
        view, continues = self._view, continues_logs(self._view.trainer)
        if view.fitting and continues:
            self._owes_rewind, self._state.logs = True, Logs()  # until the checkpoint's are loaded
        for logger in of_class(view.trainer.loggers, "TensorBoardLogger"):
            with contained(_SHOW_BEST):
                self._tabs.append(hp_metric.HpMetric(logger, undo))
        for logger in of_class(view.trainer.loggers, "CSVLogger"):
            with contained(KEEP_ROWS):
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
            with contained(KEEP_ROWS):
                file.close()
