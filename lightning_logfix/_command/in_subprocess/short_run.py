"""Shortens the script's run to a few quiet epochs of a few batches, and times those."""

import logging
import time
import warnings
from typing import TYPE_CHECKING, Any

from lightning_logfix._command.in_subprocess.first_trainer_call import Job
from lightning_logfix._lightning import namespace
from lightning_logfix._lightning.trainer import private_attributes
from lightning_logfix._types.errors_and_warnings import LogFixWarning

if TYPE_CHECKING:
    from lightning.pytorch import Callback
else:
    Callback = namespace.callback_base()

_EPOCHS, _BATCHES, _MOST_ACCUMULATED = 3, 4, 2
SECONDS = 10  # for the short epochs, and for each stage's measurement
LIMITS = {"train": "limit_train_batches", "validate": "limit_val_batches", "test": "limit_test_batches"}


def run_briefly(job: Job, stage: str, limits: dict[str, float]) -> None:
    """Run a stage on a few batches. If it fails, evaluate on all, as a hook may need each class or each sample."""
    before = job.snapshot()
    try:
        job.run(stage)
    except Exception:
        before.restore()
        job.trainer.fit_loop.epoch_loop.batch_progress.reset()
        job.trainer.limit_val_batches, job.trainer.limit_test_batches = limits["validate"], limits["test"]
        job.run(stage)


def quieten() -> None:
    """Hide Lightning's advice, which is about these short runs and not about the user's."""
    warnings.simplefilter("ignore")
    warnings.simplefilter("default", LogFixWarning)
    for name in logging.root.manager.loggerDict:
        if name.startswith(("lightning.", "pytorch_lightning", "lightning_fabric")):
            logging.getLogger(name).setLevel(logging.ERROR)


def shorten(trainer: Any) -> None:
    """Limit the batches. `max_steps` stays, and a long `max_epochs` too, since schedulers are built from them."""
    loop = trainer.fit_loop
    loop.min_epochs = loop.epoch_loop.min_steps = None
    if loop.max_epochs is not None and 0 < loop.max_epochs < _EPOCHS:
        loop.max_epochs = _EPOCHS
    trainer.accumulate_grad_batches = min(trainer.accumulate_grad_batches, _MOST_ACCUMULATED)
    trainer.overfit_batches = 0
    private_attributes.validate_once_an_epoch(trainer)
    trainer.num_sanity_val_steps = min(trainer.num_sanity_val_steps, 2)
    for name in LIMITS.values():
        own = getattr(trainer, name)
        setattr(trainer, name, own and min(own, _BATCHES) if isinstance(own, int) else _BATCHES * bool(own))


class Clock(Callback):
    """Times each stage's batches, and ends the fit after a few epochs."""

    def __init__(self, trainer: Any) -> None:
        self._epochs, self._accumulation = trainer.max_epochs, trainer.accumulate_grad_batches  # the script's own
        self.fastest: dict[str, float] = {}
        self._started = self._batch_started = 0.0

    def on_train_start(self, *_: Any) -> None:
        self._started = time.monotonic()

    def _start(self, *_: Any, **__: Any) -> None:
        self._batch_started = time.monotonic()

    def _end(self, trainer: Any, *_: Any, **__: Any) -> None:
        stage = "train" if trainer.training else "test" if trainer.testing else "validate"
        seconds = (time.monotonic() - self._batch_started) / (3 if trainer.training else 1)  # without the backward pass
        self.fastest[stage] = min(seconds, self.fastest.get(stage, seconds))

    on_train_batch_start = on_validation_batch_start = on_test_batch_start = _start
    on_train_batch_end = on_validation_batch_end = on_test_batch_end = _end

    def on_train_epoch_end(self, trainer: Any, *_: Any) -> None:
        epochs, is_slow = trainer.current_epoch + 1, time.monotonic() - self._started > SECONDS / 2
        trainer.should_stop |= epochs >= _EPOCHS - is_slow or self._outruns_the_schedule(trainer, epochs)

    def _outruns_the_schedule(self, trainer: Any, epochs: int) -> bool:
        """Tell whether one more epoch would take more steps than the script's fit, as `OneCycleLR` refuses."""
        if not trainer.lr_scheduler_configs or not 0 < (self._epochs or 0) <= epochs:
            return False
        try:
            steps = self._epochs * (len(private_attributes.combined_loader(trainer.fit_loop)) // self._accumulation)
        except (TypeError, NotImplementedError):  # it has no length
            return False
        return trainer.global_step * (epochs + 1) > steps * epochs
