"""Fix mode: moves other callbacks' hooks to the moment at which the numbers they need exist."""

from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING

from lightning_logfix._engine.fix_mode.training import FixingTraining
from lightning_logfix._lightning.callbacks.monitors_after_resume import ResumedMonitors
from lightning_logfix._lightning.patching.callback_selection import call_with
from lightning_logfix._lightning.trainer import monitors_and_checkpoints
from lightning_logfix._lightning.trainer.view import TrainerView
from lightning_logfix._types.keys import Key

if TYPE_CHECKING:
    from lightning.pytorch.callbacks import ModelCheckpoint

Call = Callable[[], None]
_BATCH_END = "on_train_batch_end"


class DelayedHooks:
    """Delays the hooks of checkpoints and of the progress bar until the values that they read have been logged.

    Each decision rests on what all ranks share, because saving a checkpoint is a collective. `ranked` is called with
    the checkpoints that have had their `on_train_batch_end`.
    """

    def __init__(
        self, view: TrainerView, training: FixingTraining, ranked: "Callable[[list[ModelCheckpoint]], None]"
    ) -> None:
        self._view, self._training, self._ranked = view, training, ranked
        self._synced = training.publisher.synced
        self.before_module_hook = False  # the callbacks' `on_train_batch_end` is running, and the module's follows
        self._monitored: set[str] = set()
        self._module_has_batch_end = False
        self._arguments: Sequence[object] = ()
        self._after_module: list[ModelCheckpoint] = []
        self._after_validation: list[ModelCheckpoint] = []
        self._bar: object = None
        self.resumed = ResumedMonitors(view, training)
        self._shares_late: tuple[list[Key] | None, bool] = (None, False)  # for this list of synced keys
        self._module_logs_late = (-1, True)  # for this number of keys

    def start_epoch(self) -> None:
        self._monitored = {monitor.name for monitor in self._view.monitors()}
        self._module_has_batch_end = self._view.overrides(_BATCH_END)

    def share_step_early(self) -> bool:
        """Merge the step's values across ranks ahead of the batch-end hooks.

        Return False if there is nothing to merge, or that has to wait for the hooks.
        """
        if early := bool(self._synced.keys) and not self._step_is_shared_late():
            self._training.share_step()
        return early

    def around_batch_end(self, call: Call, by_step: "list[ModelCheckpoint]", arguments: Sequence[object]) -> None:
        """Run the callbacks' `on_train_batch_end`, but hold back the checkpoints whose values come later."""
        self.before_module_hook = self._module_has_batch_end
        if by_step:
            self._call_without_waiting_checkpoints(call, by_step, arguments)
        else:
            call()
        self.before_module_hook = False

    def _call_without_waiting_checkpoints(
        self, call: Call, due: "list[ModelCheckpoint]", arguments: Sequence[object]
    ) -> None:
        done = self.resumed.done_with_this_step()
        due = [checkpoint for checkpoint in due if id(checkpoint) not in done]
        if any(checkpoint.monitor for checkpoint in due) and self._view.validation_follows():
            self._after_validation = [found for found in due if found.monitor and self._needs_validation(found.monitor)]
            due = [checkpoint for checkpoint in due if checkpoint not in self._after_validation]
        if self._batch_end_values_are_late():
            self._after_module, due = due, []
        waiting = self._after_module + self._after_validation
        self._arguments = arguments if waiting else ()
        with self.resumed.ranking_once(due):
            call_with(self._view.trainer, done | dict.fromkeys(map(id, waiting)), call)
        self._ranked(due)

    def after_module_batch_end(self) -> None:
        """Run the merge and the checkpoints that have waited for the module's `on_train_batch_end`."""
        if self._synced.keys and self._step_is_shared_late():
            self._training.share_step()
        if checkpoints := self._after_module:
            self._after_module = []
            self._release(checkpoints)
            self._ranked(checkpoints)

    def release_overdue(self) -> None:
        """Run the checkpoints that still wait for a validation, which was announced and had no batches."""
        if checkpoints := self._after_validation:
            self._after_validation = []
            self._release(checkpoints)
        self._arguments = ()

    def _step_is_shared_late(self) -> bool:
        """Tell whether the step's one collective comes after the batch-end hooks, as it is needed for keys they log."""
        if self._shares_late[0] is not (keys := self._synced.keys):
            late = [key for key in keys if key.hook == _BATCH_END]
            self._shares_late = keys, len(late) == len(keys) or any(key.tags & self._monitored for key in late)
        return self._shares_late[1]

    def _needs_validation(self, name: str) -> bool:
        self._training.collect()
        keys = [key for key in self._training.keys if name in key.tags]
        if any(key.training and key.on_step and name in (key.tag, key.step_tag) for key in keys):
            return any(key.on_epoch and key.tag == name for key in keys) and self._view.position().epoch_is_over
        if keys:
            return not all(key.training for key in keys) or self._view.position().epoch_is_over
        return name not in self._view.dicts().callback

    def _batch_end_values_are_late(self) -> bool:
        """Tell whether the checkpoints must wait for the module's `on_train_batch_end`.

        In stock they run before it, and would miss what it logs.
        """
        if self._synced.keys and self._step_is_shared_late():
            return True
        keys = self._training.keys.agreed if self._view.world_size > 1 else self._training.keys.local
        if (
            self._module_has_batch_end
            and self._training.next_step is not None
            and len(keys) != self._module_logs_late[0]
        ):
            self._module_logs_late = len(keys), any(key.hook == _BATCH_END for key in keys.values())
        return self._module_has_batch_end and self._module_logs_late[1]

    def _release(self, checkpoints: "list[ModelCheckpoint]") -> None:
        with self.resumed.ranking_once(checkpoints):
            for checkpoint in checkpoints:
                self.call_hook(checkpoint, _BATCH_END, *self._arguments)

    def around_validation_end(self, call: Call) -> None:
        """Run the callbacks' `on_validation_end`. A waiting checkpoint first gets its `on_train_batch_end`."""
        trainer = self._view.trainer
        checkpoints, self._after_validation = self._after_validation, []

        def both(checkpoint: "ModelCheckpoint", *_: object) -> None:
            if self._all_ranks_have(checkpoint.monitor):  # or some would save, and wait for the others
                self._release([checkpoint])
            checkpoint.on_validation_end(trainer, self._view.module)
            monitors_and_checkpoints.clear_deferred_save(checkpoint, trainer.global_step)

        late = {id(c): SimpleNamespace(state_key=c.state_key, on_validation_end=partial(both, c)) for c in checkpoints}
        with (
            self.resumed.as_unranked(),
            self.resumed.ranking_once(monitors_and_checkpoints.checkpoints(trainer, self._view.namespace)),
        ):
            call_with(trainer, {**late, **self.resumed.without_value(), **self.resumed.done_with_this_step()}, call)

    def _all_ranks_have(self, name: str | None) -> bool:
        """Tell whether every rank has a value of this name. True also for a name that `self.log` has not been given."""
        table = self._training.keys
        keys = [key for key in table.agreed.values() if name in key.tags]
        if not keys or any(key.pools or key.metric is not None for key in keys):
            return True
        ids = {key.id for key in keys}
        return all(ids.intersection(table.orders.get(rank, ())) for rank in range(self._view.world_size))

    def around_monitors(self, call: Call) -> None:
        """Run the monitors' `on_train_epoch_end`, under the rules of `ResumedMonitors`."""
        checkpoints = monitors_and_checkpoints.checkpoints(self._view.trainer, self._view.namespace)
        with self.resumed.as_unranked(), self.resumed.ranking_once(checkpoints):
            call_with(self._view.trainer, self.resumed.without_value() | self.resumed.done_with_this_step(), call)

    def around_epoch_end(self, call: Call) -> None:
        """Run the callbacks' `on_train_epoch_end` without the progress bar, which waits for `release_bar`.

        It would draw the epoch's line before the module and the monitors have logged.
        """
        self._bar = self._view.trainer.progress_bar_callback
        call_with(self._view.trainer, {id(self._bar): None}, call)

    def release_bar(self) -> None:
        """Run the progress bar's delayed `on_train_epoch_end`."""
        bar, self._bar = self._bar, None
        if bar is not None:
            self.call_hook(bar, "on_train_epoch_end")

    def call_hook(self, callback: object, hook: str, *args: object) -> None:
        """Run one callback's hook, as Lightning would have."""
        module = self._view.module
        previous, module._current_fx_name = module._current_fx_name, hook
        try:
            getattr(callback, hook)(self._view.trainer, module, *args)
        finally:
            module._current_fx_name = previous
