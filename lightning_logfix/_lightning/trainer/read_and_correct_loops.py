"""Fix mode: reads a Trainer's Metrics and batches for the engine, and corrects the counts and results in its loops."""

import math
from collections.abc import Callable
from contextlib import suppress

from torch.nn import Module
from torchmetrics import Metric

from lightning_logfix._batches.sizes import BatchSizes, likely_samples
from lightning_logfix._lightning.trainer.view import TrainerView
from lightning_logfix._output.place_and_write_rows import Row
from lightning_logfix._torchmetrics.state import modules
from lightning_logfix._types.errors_and_warnings import contained
from lightning_logfix._types.trainer_records import Weights


class TrainerControl:
    """Lets the engine correct the Trainer's loops, and read what it needs for that. Implements `LoopControl`."""

    def __init__(self, view: TrainerView, tested_weights: Callable[[], Weights]) -> None:
        self._view, self._trainer = view, view.trainer
        self.metrics = view.metrics
        self.batch_sizes, self.tested_weights = view.batch_sizes, tested_weights

    def all_metrics(self) -> dict[str, Metric]:
        """Return the Metrics of the module and the callbacks, or only the module's if the wider search fails."""
        with contained("look for Metrics outside the module's submodules"):
            return self._view.all_metrics()
        return self.metrics()

    def modules(self) -> list[Module]:
        """Return the LightningModule, the modules that callbacks hold, and all their submodules."""
        owners = (self._view.module, *(m for c in self._trainer.callbacks for m in vars(c).values()))
        return [module for owner in owners if isinstance(owner, Module) for module in modules(owner).values()]

    def samples_in(self, batch: object, sizes: BatchSizes | None) -> int | None:
        """Count a training batch's samples. Lightning's guess comes last. None if the step draws its own batches."""
        if self._view.steps_over_iterator:
            return None
        with suppress(self._view.misconfiguration, RecursionError):
            return (sizes and sizes.samples(batch)) or likely_samples(batch) or self._view.batch_size(batch)
        return None

    def set_step(self, step: int) -> None:
        """Set the step at which Lightning logs. `global_step` stays as it is."""
        self._view.epoch_loop._batches_that_stepped = step

    def set_evaluation_results(self, results: list[Row]) -> None:
        """Set what `validate()` and `test()` return and print, one dict per dataloader."""
        self._trainer._evaluation_loop._logged_outputs = results

    def count_validation_from_zero(self) -> None:
        """Reset the evaluation's batch count.

        A resumed validation starts its loaders over, but stock counts the old batches and stops short.
        """
        self._trainer._evaluation_loop.batch_progress.current.reset()

    def repeat_validation(self) -> None:
        """Make a resumed fit run its interrupted validation again.

        From 2.5 on, a resume skips a validation that was cut anywhere but inside its step.
        """
        loop = self._view.epoch_loop.val_loop
        if hasattr(loop, "_restart_stage"):
            stages = self._view.namespace.module("loops.evaluation_loop").RestartStage
            loop._restart_stage = stages.RESTARTED_MID_EVALUATION

    def loaders_have_state(self) -> bool:
        """Tell whether a resume restores the state of all training dataloaders."""
        restores = hasattr(self._view.fit_loop, "_load_combined_loader_states")
        return restores and all(hasattr(loader, "load_state_dict") for loader in self._view.dataloaders(training=True))

    def validates(self) -> bool:
        """Tell whether the fit has a validation, in this epoch or a later one."""
        loop = self._view.epoch_loop.val_loop
        return self._trainer.enable_validation and (loop._combined_loader is None or not loop.skip)

    def late_hooks_may_log(self) -> bool:
        """Tell whether a checkpoint, an early stopping or the bar has the user's own `on_train_epoch_end`.

        These run last at the training epoch's end.
        """
        trainer, libraries = self._trainer, (f"{self._view.namespace.name}.", "lightning_logfix.")
        callbacks = (*trainer.checkpoint_callbacks, *trainer.early_stopping_callbacks, trainer.progress_bar_callback)
        hooks = (callback.on_train_epoch_end for callback in callbacks if callback is not None)
        return any(not getattr(hook, "__module__", "").startswith(libraries) for hook in hooks)

    def stock_validation_batches(self, loader: int) -> int:
        """Return an upper bound on the batches of this loader that the fit has validated so far."""
        sizes, interval = self._trainer.num_val_batches, self._trainer.val_check_batch
        if loader >= len(sizes) or math.isinf(sizes[loader]):
            return 0
        by_epoch = not interval or math.isinf(interval)
        runs = self._trainer.current_epoch if by_epoch else self._view.epoch_loop.total_batch_idx // interval
        return int(max(runs, 0) * sizes[loader])
