"""Moves other callbacks' hooks to the moment at which the numbers they need exist."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from lightning_logfix._compat import monitors
from lightning_logfix._compat.callbacks import standing_in
from lightning_logfix._model.keys import Key

if TYPE_CHECKING:
    from lightning_logfix._run.run import Run

_BATCH_END = "on_train_batch_end"


class Timing:
    """Each decision rests on what all ranks share, because saving a checkpoint is a collective."""

    def __init__(self, run: "Run") -> None:
        self._run = run
        self._view = run.view
        self.by_step: list[Any] = []  # step-interval checkpoints
        self.monitors: list[monitors.Monitor] = []
        self._monitored: set[str] = set()
        self._module_has_batch_end = False
        self._arguments: tuple[Any, ...] = ()
        self._after_module: list[Any] = []
        self._after_validation: list[Any] = []
        self._bars: list[Any] = []
        self._late: tuple[list[Key] | None, bool] = (None, False)
        self._module_logs_late = (-1, True)

    def look_around(self) -> None:
        self.by_step = [found for found in monitors.checkpoints(self._view) if monitors.saves_by_step(found)]
        self.monitors = monitors.monitors(self._view)
        self._monitored = {monitor.name for monitor in self.monitors}
        self._module_has_batch_end = self._view.overrides(_BATCH_END)

    def shares_late(self, keys: list[Key]) -> bool:
        """The step's one collective comes before the batch-end hooks, unless it is needed for keys they log."""
        if self._late[0] is not keys:
            late = [key for key in keys if key.hook == _BATCH_END]
            self._late = keys, len(late) == len(keys) or any(key.tags & self._monitored for key in late)
        return self._late[1]

    def around_batch_end(self, call: Callable[[], None], arguments: tuple[Any, ...]) -> None:
        due = list(self.by_step) if not self._run.is_trial else []
        if due and self._run.options.fixes:
            if any(checkpoint.monitor for checkpoint in due) and self._view.validation_follows:
                self._after_validation = [
                    checkpoint for checkpoint in due if self._needs_validation(checkpoint.monitor)
                ]
                due = [checkpoint for checkpoint in due if checkpoint not in self._after_validation]
            if self._batch_end_values_are_late():
                self._after_module, due = due, []
            self._arguments = arguments if self._after_module or self._after_validation else ()
        with self._without(self._after_module + self._after_validation):
            call()
        self._run.audit.tell("step_judged", due)

    def _needs_validation(self, name: str | None) -> bool:
        if name is None:
            return False
        keys = [key for key in self._run.table if name in key.tags]
        if any(key.training and key.on_step and name in (key.tag, key.step_tag) for key in keys):
            return any(key.on_epoch and key.tag == name for key in keys) and self._view.epoch_is_over
        if keys and all(key.training for key in keys):
            return self._view.epoch_is_over
        self._run.training.refresh()
        keys = [key for key in self._run.table if name in key.tags]
        return any(not key.training for key in keys) or name not in self._view.published[0]

    def _batch_end_values_are_late(self) -> bool:
        """Checkpoints run before the module's `on_train_batch_end`, and would miss what it logs."""
        run = self._run
        shared = run.training.shared.keys
        if shared and self.shares_late(shared):
            return True
        keys = run.table.agreed if run.ranks.size > 1 else run.table.local
        if self._module_has_batch_end and run.training.next_step is not None and len(keys) != self._module_logs_late[0]:
            self._module_logs_late = len(keys), any(key.hook == _BATCH_END for key in keys.values())
        return self._module_has_batch_end and self._module_logs_late[1]

    def release_after_module(self) -> None:
        checkpoints, self._after_module = self._after_module, []
        if checkpoints:
            self._release(checkpoints)
            self._run.audit.tell("step_judged", checkpoints)

    def release_overdue(self) -> None:
        """For a validation that was announced and had no batches."""
        if self._after_validation:
            checkpoints, self._after_validation = self._after_validation, []
            self._release(checkpoints)
        self._arguments = ()

    def _release(self, checkpoints: list[Any]) -> None:
        for checkpoint in checkpoints:
            self._view.call_hook(checkpoint, _BATCH_END, *self._arguments)

    def around_validation_end(self, call: Callable[[], None]) -> None:
        """Each waiting checkpoint gets its `on_train_batch_end` just ahead of its `on_validation_end`."""
        checkpoints, self._after_validation = self._after_validation, []

        def both(checkpoint: Any, *args: Any) -> None:
            self._release([checkpoint])
            checkpoint.on_validation_end(*args)
            monitors.clear_deferred_save(checkpoint, self._view.trainer)

        stand_ins = [
            (c, SimpleNamespace(state_key=c.state_key, on_validation_end=partial(both, c))) for c in checkpoints
        ]
        with standing_in(self._view.trainer, [*stand_ins, *((m, None) for m in self._starved_monitors())]):
            call()

    def without_starved_monitors(self) -> AbstractContextManager[None]:
        return self._without(self._starved_monitors())

    def _starved_monitors(self) -> list[Any]:
        """A monitor whose value was withheld would raise, or judge the previous epoch's again."""
        training = self._run.training
        if not (training.withheld and self._run.options.fixes):
            return []
        keys = [key for key in self._run.table if key.training and key.on_epoch and training.is_withheld(key)]
        names = {name for key in keys for name in (key.tag, key.epoch_tag)}
        return [monitor.owner for monitor in self.monitors if monitor.name in names]

    def _without(self, callbacks: list[Any]) -> AbstractContextManager[None]:
        return standing_in(self._view.trainer, [(callback, None) for callback in callbacks])

    def bar_held_back(self) -> AbstractContextManager[None]:
        """The bar would draw the epoch's line before the module and the monitors have logged."""
        bar = self._view.trainer.progress_bar_callback
        self._bars = [bar] if bar is not None and self._run.options.fixes else []
        return self._without(self._bars)

    def release_bar(self) -> None:
        while self._bars:
            self._view.call_hook(self._bars.pop(), "on_train_epoch_end")
