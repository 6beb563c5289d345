"""Starts a progress bar at the batch where a resumed fit goes on."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning.pytorch.callbacks import ProgressBar as _Base
else:
    _Base = object


class ResumingBar(_Base):
    """A mixin that makes a progress bar count a resumed epoch from the batches that are already done.

    Lightning's bars count it from zero, and from 2.5 on they are not told that it starts. What runs first depends on
    the checkpoint and the release: a training batch, a validation or the epoch's end.
    """

    _is_resuming = False  # until the first batch
    _epoch_has_started = False
    _skipped = 0  # the batches of this epoch that ran before the resume

    def _count_from(self, done: int) -> None:
        """Show this many batches as done, and measure the rate from now on."""
        raise NotImplementedError

    @property
    def total_train_batches(self) -> int | float:
        total, in_epoch = super().total_train_batches, self.trainer.num_training_batches
        # Under `max_steps` Lightning may give what is left to run, but the bar counts from the epoch's start.
        return min(total + self._skipped, in_epoch) if total < in_epoch else total

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._is_resuming = trainer.ckpt_path is not None or trainer.global_step > 0
        self._epoch_has_started, self._skipped = False, 0
        super().on_train_start(trainer, pl_module)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._epoch_has_started = True
        super().on_train_epoch_start(trainer, pl_module)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._catch_up(trainer, pl_module, batch_idx)
        self._is_resuming = False
        super().on_train_batch_start(trainer, pl_module, batch, batch_idx)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._catch_up(trainer, pl_module)
        super().on_validation_start(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._catch_up(trainer, pl_module)
        super().on_train_epoch_end(trainer, pl_module)
        self._epoch_has_started, self._skipped = False, 0

    def _catch_up(self, trainer: Any, pl_module: Any, done: int | None = None) -> None:
        if not self._is_resuming:
            return
        self._skipped = trainer.fit_loop.epoch_loop.batch_progress.current.processed if done is None else done
        if not self._epoch_has_started:
            self.on_train_epoch_start(trainer, pl_module)
        if self._skipped:
            self._count_from(self._skipped)
