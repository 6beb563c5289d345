"""Fix mode's engine: the two stages, and what concerns both of them."""

from dataclasses import replace

from lightning_logfix._checkpoint.state import Progress, Published
from lightning_logfix._engine import saving
from lightning_logfix._engine.engine import Engine
from lightning_logfix._engine.evaluation import Evaluation
from lightning_logfix._engine.parts import Inputs, Outputs
from lightning_logfix._engine.state import IN_BATCH, Phase
from lightning_logfix._engine.training import Training
from lightning_logfix._model.messages import Topic


class FixingEngine(Engine[Training, Evaluation]):
    """Adds what needs both stages: reads of the Trainer's dicts, checkpoints, and the rescue after an exception."""

    def __init__(self, inputs: Inputs, outputs: Outputs) -> None:
        training = Training(inputs, outputs)
        super().__init__(training, Evaluation(inputs, outputs, training))
        self._exchange, self._writer, self._dicts, _ = outputs

    def refresh(self, bar: bool = False) -> None:
        """Someone reads one of the Trainer's dicts."""
        (self.training if self.active is self.training else self.evaluation).publisher.refresh(bar)

    def start_training(self) -> None:
        super().start_training()
        self.training.resumer.start()

    def load(self, progress: Progress | None) -> None:
        """A checkpoint's progress takes the place of this run's, as when the Tuner rewinds."""
        if self.training.phase is not Phase.NOT_STARTED:
            self.training.discard()
        self.training.resumer.load(progress)

    def own_progress(self, before_module_hook: bool = False) -> Progress:
        """This rank's part of a checkpoint; no collective runs. The hook is `on_train_batch_end`."""
        training, interrupted = self.training, self._exchange.interrupted
        if training.resumer.pending is not None:
            return training.resumer.pending
        self.refresh(bar=True)
        unlogged = saving.unlogged_tags(training) if before_module_hook else []
        own = saving.own_progress(training, self.evaluation, training.stopped, interrupted)
        own = replace(own, unlogged=unlogged, published=saving.read_published(self._dicts(), training.device))
        return saving.as_incomplete(own) if interrupted and self._exchange.size > 1 else own

    def with_all_ranks(self, own: Progress) -> Progress:
        """A checkpoint is being saved, on all ranks."""
        training, keys = self.training, self.training.keys
        if training.resumer.pending is not None:
            return own
        # A kill after the checkpoint must not lose the rows before it.
        if training.phase in IN_BATCH:
            self._writer.save_soon()
        elif not own.closed:
            self._writer.save()
        has_parts = not own.closed or any(key.training and key.shares_steps for key in keys.agreed.values())
        if self._exchange.size == 1 or self._exchange.interrupted or not has_parts:
            return own
        unknown = [key for key in own.keys if key.id not in keys.agreed]
        part = replace(own, keys=unknown, sums=[] if own.closed else own.sums, published=Published())
        return saving.joined(own, self._exchange.send(Topic.CHECKPOINT, part))

    def join_without_batches(self) -> None:
        """A rank without batches skips the whole evaluation loop, while the others wait for it."""
        self.start_evaluation()
        self.evaluation.end_loaders()
        self.evaluation.end_epoch_hooks()
        self.evaluation.write_epoch()
        self.end_evaluation()

    def rescue(self) -> None:
        """After an exception: write what is whole and unwritten."""
        self.refresh(bar=True)
        if self.fitting:
            self.training.rescue()
        if self.active is self.evaluation:
            self.evaluation.rescue()
        self._writer.save()
