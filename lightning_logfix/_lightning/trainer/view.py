"""Reads from a Trainer what the rest of LogFix needs to know."""

import inspect
import math
import weakref
from collections.abc import Iterable
from functools import cached_property, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module
from torchmetrics import Metric

from lightning_logfix._batches.sizes import BatchSizes
from lightning_logfix._capture.stateful_tensors import StateHolder
from lightning_logfix._lightning.namespace import Namespace
from lightning_logfix._lightning.trainer import loader_names, monitors_and_checkpoints
from lightning_logfix._lightning.trainer.logger_identity import destinations
from lightning_logfix._lightning.trainer.loss_scaling import LossScaling
from lightning_logfix._lightning.trainer.nested_modules import NestedModules, plain_path
from lightning_logfix._output.trainer_metrics import MetricDicts
from lightning_logfix._reduce.device_transfers import Device
from lightning_logfix._torchmetrics.calls import last_result
from lightning_logfix._torchmetrics.state import all_updates, find_in_last_results, modules, parts, step_value
from lightning_logfix._types.keys import is_batch_hook
from lightning_logfix._types.mesh import Mesh
from lightning_logfix._types.trainer_records import Destination, LoopPosition, Monitor, ScaledGradients, StageName
from lightning_logfix._types.values import Number

_STAGES: dict[str, StageName] = {"train": "training", "sanity_check": "sanity_check", "validate": "validation"}


class TrainerView:
    """Answers questions about a Trainer and its module during one run.

    Implements the capture's `LoggingModule`, the engine's `Loop` and the audit's `TrainerFacts`.
    """

    step_value, is_last_result = staticmethod(step_value), staticmethod(find_in_last_results)

    def __init__(self, trainer: Any, namespace: Namespace) -> None:
        self.trainer, self.namespace, self.module = trainer, namespace, trainer.lightning_module
        self.world_size: int = trainer.world_size
        self.rank: int = trainer.strategy.global_rank if self.world_size > 1 else 0
        self.mesh = _mesh_of(trainer.strategy, self.world_size)
        self.device = Device(trainer.strategy.root_device)
        self.run: str = trainer.state.fn.value
        self.fitting: bool = trainer.state.fn == "fit"
        self.predicting: bool = trainer.state.fn == "predict"
        self.fast_dev_run = bool(trainer.fast_dev_run)
        self.misconfiguration: type[Exception] = namespace.module("utilities.exceptions").MisconfigurationException
        self.batch_size = namespace.module("utilities.data").extract_batch_size
        validator = namespace.module("trainer.connectors.logger_connector.fx_validator")._FxValidator
        self.logging_levels = validator.check_logging_and_get_default_levels
        self.fit_loop, self.epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self.scaling = LossScaling(trainer)
        self.nested = NestedModules(self.module)

    def position(self) -> LoopPosition:
        """Return where the Trainer is now: its stage, epoch, step and batch."""
        trainer, loop = self.trainer, self.epoch_loop
        stage = _STAGES.get(getattr(trainer.state.stage, "value", "train"), "test")
        evaluating = trainer.evaluating or trainer.sanity_checking
        interval, progress = getattr(trainer, "val_check_batch", math.inf), loop.batch_progress.current
        batches, epochs = trainer.num_training_batches, -1 if trainer.max_epochs is None else trainer.max_epochs
        return LoopPosition(
            stage=stage,
            fitting=self.fitting,
            epoch=trainer.current_epoch,
            step=loop._batches_that_stepped,
            global_step=trainer.global_step,
            total_batch_idx=loop.total_batch_idx,
            accumulate_grad_batches=trainer.accumulate_grad_batches,
            # The totals count first, and a resume goes by them.
            batch_trained=any(count.processed == count.ready for count in (progress, loop.batch_progress.total)),
            saw_all_batches=loop._num_ready_batches_reached(),
            epoch_is_over=loop._is_training_done or (trainer.should_stop and self.fit_loop._can_stop_early),
            is_last_epoch=0 <= trainer.max_steps <= trainer.global_step or 0 <= epochs <= trainer.current_epoch + 1,
            # An interval of None goes by the clock.
            validates_in_mid_epoch=interval is None
            or bool(batches and not math.isinf(interval) and interval % batches),
            from_checkpoint=bool(trainer.ckpt_path),
            evaluated_batches=trainer._evaluation_loop.batch_progress.current.completed if evaluating else 0,
        )

    def step(self) -> int:
        """Return the step at which Lightning logs, which may differ from `global_step`."""
        return self.epoch_loop._batches_that_stepped

    def batch_idx(self) -> int:
        return self.epoch_loop.batch_progress.current.ready - 1

    def accumulating(self) -> bool:
        """Tell whether the current batch only accumulates gradients, and so does not end its step."""
        return self.trainer.accumulate_grad_batches != 1 and self.epoch_loop._should_accumulate()

    def saw_all_batches(self) -> bool:
        return self.epoch_loop._num_ready_batches_reached()

    def log_every_n_steps(self) -> int:
        return self.trainer.log_every_n_steps

    def has_logger(self) -> bool:
        return bool(self.trainer.loggers)

    def validation_follows(self) -> bool:
        decide = self.epoch_loop._should_check_val_fx
        return decide() if self.namespace.release < (2, 1) else decide(self.fit_loop._data_fetcher)

    def dicts(self) -> MetricDicts:
        """Return `callback_metrics`, `logged_metrics` and `progress_bar_metrics` as they are.

        Going through the Trainer's properties could start one of stock's collectives.
        """
        connector = self.trainer._logger_connector
        return MetricDicts(connector._callback_metrics, connector._logged_metrics, connector._progress_bar_metrics)

    def read_callback_metrics(self, names: Iterable[str]) -> dict[str, Number]:
        entries = self.dicts().callback
        found = {name: t for name in names if isinstance(t := entries.get(name), Tensor) and t.numel() == 1}
        return dict(zip(found, self.device.read(list(found.values())), strict=True))

    @cached_property
    def steps_over_iterator(self) -> bool:
        """Whether `training_step` takes `dataloader_iter`."""
        return self._takes_iterator("training_step")

    def draws_own_batches(self, training: bool) -> bool:
        """Tell whether the step of training, or of the current evaluation, takes `dataloader_iter`."""
        return self.steps_over_iterator if training else self._takes_iterator(self.evaluation_step)

    @property
    def evaluation_step(self) -> str:
        """The name of the current evaluation's step method."""
        return "test_step" if self.trainer.testing else "validation_step"

    def _takes_iterator(self, step: str) -> bool:
        try:
            return "dataloader_iter" in inspect.signature(getattr(self.module, step)).parameters
        except (TypeError, ValueError):  # it has no signature
            return False

    def overrides(self, hook: str) -> bool:
        return self.namespace.module("utilities.model_helpers").is_overridden(hook, self.module)

    def empty_batch_hooks(self, callback: object) -> set[str]:
        """Return the per-batch hooks that a callback inherits unchanged from Lightning."""
        hooks = (name for name in vars(self.namespace.root.Callback) if name.startswith("on_") and is_batch_hook(name))
        empty = {n for n in hooks if getattr(getattr(callback, n), "__module__", "").endswith(".callbacks.callback")}
        return empty - {"on_exception", "on_save_checkpoint", "on_load_checkpoint"}

    def dataloaders(self, training: bool) -> list[object]:
        combined = (self.fit_loop if training else self.trainer._evaluation_loop)._combined_loader
        return [] if combined is None else combined.flattened

    def batch_sizes(self, training: bool, loader: int | None, index: int) -> BatchSizes:
        """Return the batch sizes of one pass over a dataloader, from its batch `index` on."""
        loaders = self.dataloaders(training)
        loaders = loaders if loader is None else loaders[loader : loader + 1]
        return BatchSizes(loaders[0] if len(loaders) == 1 and not self.draws_own_batches(training) else None, index)

    def loader_names(self) -> dict[int, str]:
        """Return the names, by index, of those of the evaluation's dataloaders that came in a dict."""
        combined = self.trainer._evaluation_loop._combined_loader
        return {} if combined is None else loader_names.names_of(combined)

    def monitors(self) -> list[Monitor]:
        return monitors_and_checkpoints.monitors(self.trainer, self.namespace) if self.fitting else []

    def names_in_filenames(self) -> set[str]:
        return monitors_and_checkpoints.names_in_filenames(self.trainer, self.namespace)

    def destinations(self) -> list[Destination]:
        return destinations(self.trainer, self.namespace)

    def identity(self) -> object:
        """Return a value that is equal for all runs of this Trainer, and does not keep it alive."""
        return weakref.ref(self.trainer)

    def has_scaled_gradients(self, hook: str) -> bool:
        return bool(self.scaling.waiting(hook))

    def scaled_gradients(self, hook: str) -> ScaledGradients | None:
        return self.scaling.scaled_gradients(hook)

    def metrics(self) -> dict[str, Metric]:
        """Return the module's Metric objects by attribute path, without the wrappers of compile and FSDP."""
        return {plain_path(path): metric for path, metric in parts(self.module).items()}

    def all_metrics(self) -> dict[str, Metric]:
        """Return `metrics()`, and also the Metrics that callbacks hold or that sit in plain dicts and lists."""
        found = self.metrics()
        known = set(map(id, found.values()))
        for owner in (self.module, *self.trainer.callbacks):
            for path, module in _held_modules(owner):
                for inner, metric in parts(module, path).items():
                    if id(metric) not in known:
                        known.add(id(metric))
                        found[inner + "'" * (inner in found)] = metric
        return found

    def holders(self) -> list[StateHolder]:
        """Return what may hold a logged tensor from step to step: the module's buffers, and all Metrics."""
        owners = modules(self.module).values()
        buffers = [StateHolder(partial(owner._buffers.get, name)) for owner in owners for name in owner._buffers]
        return buffers + [
            StateHolder(partial(last_result, m), partial(all_updates, m)) for m in self.all_metrics().values()
        ]

    def group_ranks(self, group: object) -> list[int] | None:
        """Return the ranks of a `sync_dist_group`. None stands for all; empty, for a group without this rank."""
        if group is None or self.world_size == 1 or isinstance(group, str):
            return None
        return sorted(dist.get_process_group_ranks(group)) if isinstance(group, dist.ProcessGroup) else []


def _mesh_of(strategy: Any, ranks: int) -> Mesh:
    """Work out which ranks get the same batches, from how the strategy deals the data out.

    Only where ranks share batches do they ask each other, as a run starts.
    """
    dealing = (getattr(strategy, "distributed_sampler_kwargs", None) if ranks > 1 else None) or {}
    if dealing.get("num_replicas", ranks) >= ranks:
        return Mesh.data_parallel(ranks)
    told = strategy.all_gather(torch.tensor([dealing["rank"]], device=strategy.root_device)).flatten().tolist()
    places = {replica: place for place, replica in enumerate(sorted(set(told)))}
    return Mesh(tuple(map(places.__getitem__, told)))


def _held_modules(owner: object) -> list[tuple[str, Module]]:
    """Return the modules in an object's attributes or small dicts and lists, each with the expression to reach it."""
    held: list[tuple[str, object]] = []
    for name, value in vars(owner).items():
        held.append((name, value))
        if name != "_modules" and type(value) in (dict, list) and len(value) <= 100:
            entries = value.items() if isinstance(value, dict) else enumerate(value)
            held += [(f"{name}[{label!r}]", entry) for label, entry in entries]
    return [(path, value) for path, value in held if isinstance(value, Module)]
