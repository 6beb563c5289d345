"""What LogFix reads from a Trainer, and the few things it corrects there."""

import inspect
import math
from functools import cached_property
from typing import Any

import torch.distributed as dist
from torch.nn import Module
from torchmetrics import Metric

from lightning_logfix._compat.namespace import Namespace
from lightning_logfix._model.keys import is_batch_hook


class TrainerView:
    def __init__(self, trainer: Any, namespace: Namespace) -> None:
        self.trainer = trainer
        self.namespace = namespace
        self.module = trainer.lightning_module
        self.world_size: int = trainer.world_size
        self.fitting: bool = trainer.state.fn == "fit"
        self.misconfiguration: type[Exception] = namespace.module("utilities.exceptions").MisconfigurationException
        self.batch_size = namespace.module("utilities.data").extract_batch_size
        validator = namespace.module("trainer.connectors.logger_connector.fx_validator")._FxValidator
        self.logging_levels = validator.check_logging_and_get_default_levels
        self.predicting: bool = trainer.state.fn == "predict"
        self._fit = trainer.fit_loop
        self._epoch = trainer.fit_loop.epoch_loop

    def has_logger(self) -> bool:
        return bool(self.trainer.loggers)

    @property
    def published(self) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        """The dicts behind `callback_metrics`, `logged_metrics` and `progress_bar_metrics`, not refreshed."""
        connector = self.trainer._logger_connector
        return connector._callback_metrics, connector._logged_metrics, connector._progress_bar_metrics

    @property
    def step(self) -> int:
        """Lightning's x axis: optimizer steps, or batches under manual optimization."""
        return self._epoch._batches_that_stepped

    @step.setter
    def step(self, value: int) -> None:
        self._epoch._batches_that_stepped = value

    @property
    def batch_idx(self) -> int:
        return self._epoch.batch_progress.current.ready - 1

    @property
    def batch_trained(self) -> bool:
        """The current batch's training step is over, so a resume does not owe it."""
        progress = self._epoch.batch_progress.current
        return progress.processed == progress.ready

    @property
    def accumulating(self) -> bool:
        """The current batch does not end its step."""
        return self.trainer.accumulate_grad_batches != 1 and self._epoch._should_accumulate()

    @property
    def saw_all_batches(self) -> bool:
        return self._epoch._num_ready_batches_reached()

    @property
    def epoch_is_over(self) -> bool:
        """No training batch follows in this epoch."""
        return self._epoch._is_training_done or (self.trainer.should_stop and self._fit._can_stop_early)

    @property
    def limit_reached(self) -> bool:
        """This is the last epoch by `max_steps` or `max_epochs`."""
        trainer = self.trainer
        return 0 <= trainer.max_steps <= trainer.global_step or 0 <= trainer.max_epochs <= trainer.current_epoch + 1

    @property
    def validation_follows(self) -> bool:
        decide = self._epoch._should_check_val_fx
        return decide() if self.namespace.version < (2, 1) else decide(self._fit._data_fetcher)

    @property
    def validates_in_mid_epoch(self) -> bool:
        interval, batches = self.trainer.val_check_batch, self.trainer.num_training_batches
        if interval is None:  # by the clock
            return True
        return not math.isinf(interval) and interval % batches != 0

    def stock_validation_batches(self, loader: int) -> int:
        """At most how many batches of this loader the fit has validated so far."""
        trainer = self.trainer
        sizes, interval = trainer.num_val_batches, trainer.val_check_batch
        if loader >= len(sizes) or math.isinf(sizes[loader]):
            return 0
        by_epoch = not interval or math.isinf(interval)
        runs = trainer.current_epoch if by_epoch else self._epoch.total_batch_idx // interval
        return int(max(runs, 0) * sizes[loader])

    @cached_property
    def steps_over_iterator(self) -> bool:
        try:
            return "dataloader_iter" in inspect.signature(self.module.training_step).parameters
        except (TypeError, ValueError):
            return False

    def empty_batch_hooks(self, callback: Any) -> set[str]:
        """The per-batch hooks that a callback inherits unchanged from Lightning."""
        hooks = (name for name in vars(self.namespace.root.Callback) if name.startswith("on_") and is_batch_hook(name))
        inherited = {
            name for name in hooks if getattr(getattr(callback, name), "__module__", "").endswith(".callbacks.callback")
        }
        return inherited - {"on_exception", "on_save_checkpoint", "on_load_checkpoint"}

    @property
    def has_real_logger(self) -> bool:
        dummy = self.namespace.module("loggers.logger").DummyLogger
        return not all(isinstance(logger, dummy) for logger in self.trainer.loggers)

    def overrides(self, hook: str) -> bool:
        return self.namespace.module("utilities.model_helpers").is_overridden(hook, self.module)

    @property
    def train_loaders(self) -> list[Any]:
        return [] if self._fit._combined_loader is None else self._fit._combined_loader.flattened

    @property
    def restores_loaders(self) -> bool:
        return hasattr(self._fit, "_load_combined_loader_states")

    @property
    def _evaluation(self) -> Any:
        return self.trainer._evaluation_loop

    @property
    def evaluation_loaders(self) -> list[tuple[Any, float]]:
        """Each dataloader, and how many of its batches will run."""
        loop = self._evaluation
        if loop._combined_loader is None:
            return []
        return list(zip(loop._combined_loader.flattened, loop.max_batches, strict=False))

    @property
    def evaluates_in_sequence(self) -> bool:
        return self._evaluation._combined_loader._mode == "sequential" or len(self.evaluation_loaders) == 1

    def set_evaluation_results(self, results: list[dict[str, Any]]) -> None:
        """What `validate()` and `test()` return and print, one dict per dataloader."""
        self._evaluation._logged_outputs = results

    @property
    def validation_batches_skipped(self) -> int:
        """At a loop's first batch: how many Lightning believes were run before a resume."""
        return self._evaluation.batch_progress.current.completed

    def count_validation_from_zero(self) -> None:
        """A resumed validation starts its loaders over, but stock counts the old batches and stops short."""
        self._evaluation.batch_progress.current.reset()

    def repeat_validation(self) -> None:
        """From 2.5 on, a resume skips a validation that was cut anywhere but inside its step."""
        loop = self._epoch.val_loop
        if hasattr(loop, "_restart_stage"):
            loop._restart_stage = self.namespace.module("loops.evaluation_loop").RestartStage.RESTARTED_MID_EVALUATION

    def call_hook(self, callback: Any, hook: str, *args: Any) -> None:
        """Run one callback's hook, as Lightning would have."""
        previous, self.module._current_fx_name = self.module._current_fx_name, hook
        try:
            getattr(callback, hook)(self.trainer, self.module, *args)
        finally:
            self.module._current_fx_name = previous

    def metrics(self) -> dict[str, Metric]:
        """The module's Metric objects by attribute path, without the wrappers of compile and FSDP."""
        found = ((path, module) for path, module in self.module.named_modules() if isinstance(module, Metric))
        return {path.replace("_orig_mod.", "").replace("_fsdp_wrapped_module.", ""): metric for path, metric in found}

    def all_metrics(self) -> dict[str, Metric]:
        """Also the Metrics that callbacks hold, or that sit in plain dicts and lists."""
        found = self.metrics()
        known = set(map(id, found.values()))
        for owner in (self.module, *self.trainer.callbacks):
            for name, held in vars(owner).items():
                if name == "_modules":
                    continue
                small = type(held) in (dict, list) and len(held) <= 100
                entries: Any = [] if not small else held.items() if isinstance(held, dict) else enumerate(held)
                for path, entry in [(name, held), *((f"{name}[{label!r}]", entry) for label, entry in entries)]:
                    for inner, metric in entry.named_modules(prefix=path) if isinstance(entry, Module) else ():
                        if isinstance(metric, Metric) and id(metric) not in known:
                            known.add(id(metric))
                            found[inner + "'" * (inner in found)] = metric
        return found

    @staticmethod
    def step_value(metric: Metric) -> Any:
        """What the Metric's last `forward` returned, or None."""
        return metric._forward_cache

    def group_ranks(self, group: Any) -> list[int] | None:
        if group is None or self.world_size == 1 or isinstance(group, str):
            return None
        return sorted(dist.get_process_group_ranks(group)) if isinstance(group, dist.ProcessGroup) else []
