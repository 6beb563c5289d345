"""Fix mode: decides what LogFix puts into a checkpoint, by who asks for it and when."""

import threading

from lightning_logfix._checkpoint.state import SavedState
from lightning_logfix._engine.fix_mode.engine import FixingEngine, Others
from lightning_logfix._lightning.callbacks.delayed_hooks import DelayedHooks
from lightning_logfix._lightning.patching.trainer_hooks import Call
from lightning_logfix._lightning.run.moment_of_saving import is_in_model_checkpoint, moment_of, present_moment
from lightning_logfix._lightning.state_between_runs import CallbackState
from lightning_logfix._types.trainer_records import SaveMoment


class CheckpointStateBuilder:
    """Builds LogFix's state for a checkpoint.

    `Trainer.save_checkpoint` is the one place where all ranks are known to be, and so may exchange their parts.
    """

    def __init__(self, engine: FixingEngine, state: CallbackState, order: DelayedHooks, has_barrier: bool) -> None:
        self._engine, self._state, self._order = engine, state, order
        self._has_barrier = has_barrier  # without it, one rank may save alone
        self._thread = threading.get_ident()
        self._failed_at: SaveMoment | None = None
        self._being_saved: SavedState | None = None

    def note_exception(self, exception: BaseException) -> None:
        self._failed_at = moment_of(exception)

    def saved_state(self) -> SavedState:
        """Return the state of the save that is under way, or else this rank's own. Starts no collective."""
        return self._being_saved or self._state_at(self._moment(), "elsewhere")

    def around_save(self, save: Call) -> None:
        """Collect the ranks' state and save the loggers, as far as this moment allows, and then run the save."""
        moment, outer = self._moment(), self._being_saved
        try:
            self._being_saved = self._state_at(moment, self._others(moment))
            if not moment.abrupt:
                self._engine.save_loggers()
            save()
        finally:
            self._being_saved = outer

    def keep_last_progress(self) -> None:
        """Keep where the run has ended, for a checkpoint that is saved after it."""
        self._state.progress = self._state_at(self._failed_at or SaveMoment(), "elsewhere").progress

    def _moment(self) -> SaveMoment:
        if self._thread != threading.get_ident():
            return SaveMoment(abrupt=True, in_metric=True)  # the loop's thread may be anywhere
        return (self._failed_at or present_moment())._replace(before_batch_end=self._order.before_module_hook)

    def _others(self, moment: SaveMoment) -> Others:
        if moment.abrupt:
            return "likely" if moment.in_handler else "elsewhere"
        return "known" if self._has_barrier or is_in_model_checkpoint() else "likely"

    def _state_at(self, moment: SaveMoment, others: Others) -> SavedState:
        engine = self._engine
        engine.evaluation.before_checkpoint(moment.abrupt)
        return self._state.saved(engine.progress(moment, others) if engine.fitting else self._state.progress)
