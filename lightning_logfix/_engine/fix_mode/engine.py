"""Fix mode's engine: the two stages, and what concerns both of them."""

from dataclasses import replace
from typing import Literal

from lightning_logfix._checkpoint.state import Progress, Published
from lightning_logfix._engine.fix_mode.evaluation import FixingEvaluation
from lightning_logfix._engine.fix_mode.training import FixingTraining
from lightning_logfix._engine.resume import saving
from lightning_logfix._engine.stage_dispatch import Engine
from lightning_logfix._engine.stages.epoch_state import IN_BATCH, Changing, Phase
from lightning_logfix._engine.stages.interfaces import Inputs, Outputs
from lightning_logfix._output.place_and_write_rows import PATIENCE_SECONDS, CallbackRows
from lightning_logfix._types.errors_and_warnings import contained
from lightning_logfix._types.trainer_records import SaveMoment

Others = Literal["known", "likely", "elsewhere"]  # whether the other ranks are saving the same checkpoint


class FixingEngine(Engine[FixingTraining, FixingEvaluation]):
    """Runs fix mode's stages, and handles reads of the Trainer's dicts, checkpoints, and writes after an exception."""

    def __init__(self, inputs: Inputs, outputs: Outputs) -> None:
        training = FixingTraining(inputs, outputs)
        super().__init__(training, FixingEvaluation(inputs, outputs, training))
        self._exchange, self._writer, self._dicts, _ = outputs

    def refresh(self, bar: bool = False) -> None:
        """Bring the Trainer's dicts up to date, because someone is reading one."""
        with self.training.capture.lock:  # first, as the stage may change while a thread waits here
            stage = self.training if self.active is self.training else self.evaluation
            if not (self.training.changing or self.evaluation.changing):
                stage.publisher.refresh(bar)

    def start_training(self) -> None:
        super().start_training()
        self.training.resumer.start()

    def start_evaluation(self) -> None:
        self._writer.drain()
        super().start_evaluation()

    def end_evaluation(self) -> None:
        self.evaluation.write_last_hooks()
        super().end_evaluation()

    def take_callback_rows(self, rows: CallbackRows, by_epoch: bool) -> None:
        (self.training if self.active is self.training else self.evaluation).take_callback_rows(rows, by_epoch)

    def load(self, progress: Progress | None) -> None:
        """Replace this run's progress with a checkpoint's, on a resume or when the Tuner rewinds."""
        if self.training.phase is not Phase.NOT_STARTED:
            self.training.discard()
        self.training.resumer.load(progress)

    def progress(self, moment: SaveMoment, others: Others) -> Progress:
        """Return the progress for a checkpoint.

        A collective runs only if the other ranks are known to be saving too.
        """
        progress = self._joined_progress(moment, others)
        if not moment.abrupt and progress is not self.training.resumer.pending:
            with contained("put the results of `over_epoch` into the checkpoint"):
                saving.add_results(progress, self.training, self.training.corrections)
        return progress

    def _joined_progress(self, moment: SaveMoment, others: Others) -> Progress:
        training, exchange = self.training, self._exchange
        self._writer.wait(PATIENCE_SECONDS if moment.abrupt else None)
        if training.resumer.pending is not None:
            return training.resumer.pending
        own = replace(self._own_progress(moment), replicas=list(training.keys.mesh.replicas))
        with training.capture.lock, contained("put its counters into the checkpoint"):
            counters, guessed = training.counters.without_exchange(training.publisher.synced.rank_totals())
            own = replace(own, counters=counters, guessed=guessed) if any(counters) else own
        if exchange.size == 1:
            return own
        if own.closed and not any(key.training and key.shares_steps for key in training.keys.agreed.values()):
            return own  # the others have nothing to add
        unknown = [key for key in own.keys if key.id not in training.keys.agreed]
        sums, counters = [] if own.closed else own.sums, own.counters[exchange.rank : exchange.rank + 1]
        part, parts = replace(own, keys=unknown, sums=sums, published=Published(), counters=counters), None
        if others == "known":
            parts = exchange.collect(part)
        elif others == "likely":
            with contained("get the other ranks' sums for the checkpoint"):
                parts = exchange.collect_aside(f"{own.epoch}/{own.batches}", part)
        return saving.joined(own, parts) if parts else saving.as_rank_alone(own)

    def _own_progress(self, moment: SaveMoment) -> Progress:
        training = self.training
        with training.capture.lock:
            with contained("put its sums into the checkpoint"):
                self.refresh(bar=True)
                own = saving.own_progress(
                    training,
                    training.corrections,
                    self.evaluation,
                    training.stopped,
                    moment,
                    self._exchange.interrupted,
                )
                return replace(own, published=saving.read_published(self._dicts(), training.device))
            return saving.without_sums(training)

    def save_loggers(self) -> None:
        """Flush the loggers at a checkpoint, so that a kill after it does not lose the rows before it."""
        self._writer.save()
        self._writer.wait()
        if self.training.phase in IN_BATCH:
            self._writer.save_soon()

    def join_without_batches(self) -> None:
        """Take part in an evaluation's collectives on a rank that has no batches.

        Lightning skips the whole loop on such a rank, while the others wait for it.
        """
        self.start_evaluation()
        self.evaluation.end_loaders()
        self.evaluation.end_epoch_hooks()
        self.evaluation.write_epoch()
        self.end_evaluation()

    def rescue(self) -> None:
        """Write the complete values that are still unwritten after an exception."""
        for stage in (self.training, self.evaluation):  # an interrupt can even land where this is set back
            stage.epoch.torn |= stage.changing is Changing.EVERYTHING
            stage.changing = Changing.NOTHING
        with contained("write a row in the background"):
            self._writer.drain()
        self.refresh(bar=True)
        if self.fitting:
            self.training.rescue()
        if self.active is self.evaluation:
            self.evaluation.rescue()
        self._writer.save()
        self._writer.drain()
