"""What `verify` runs: a module, its data, and what its hooks may read of the Trainer that it last had."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import Module

from lightning_logfix._lightning import namespace
from lightning_logfix._lightning.namespace import Namespace
from lightning_logfix._lightning.run.base import Run
from lightning_logfix._lightning.state_between_runs import CallbackState
from lightning_logfix._lightning.trainer import private_attributes
from lightning_logfix._torchmetrics.state import modules
from lightning_logfix._types.keys import Key
from lightning_logfix._types.options import Options

HOOKS = {
    "train": ("training_step", "train_dataloader"),
    "validate": ("validation_step", "val_dataloader"),
    "test": ("test_step", "test_dataloader"),
}


@dataclass(frozen=True)
class Subject:
    """One stage of a module to verify, with its data. If `dataloaders` is None, the `*_dataloader` hook gives them."""

    namespace: Namespace
    module: Any
    dataloaders: object
    datamodule: Any
    stage: str  # "train", "validate" or "test"
    device: torch.device
    trainer: Any = None  # the user's
    epoch: int = 0
    global_step: int = 0
    # The rest is known only at the end of a run with LogFix.
    is_set_up: bool = False
    is_real_run: bool = False  # its values count, unlike those of the command's short epochs
    keys: list[Key] = field(default_factory=list)
    logged: dict[str, float] = field(default_factory=dict)  # each key's last epoch value, by id
    limit: float = 1.0  # as `limit_val_batches`, for all ranks together
    ranks: int = 1  # with batches of their own
    has_same_weights: bool = True  # as when those values were logged

    @property
    def training(self) -> bool:
        return self.stage == "train"

    @property
    def word(self) -> str:
        """The stage as the names of its hooks spell it: "train", "validation" or "test"."""
        return "validation" if self.stage == "validate" else self.stage

    @property
    def title(self) -> str:
        return "training" if self.training else self.word

    @property
    def accumulates(self) -> bool:
        return self.training and getattr(self.trainer, "accumulate_grad_batches", 1) > 1

    @property
    def is_in_a_run(self) -> bool:
        """Whether a hook has called `verify`, while the user's Trainer is running."""
        return not self.is_set_up and _is_running(self.trainer)

    @property
    def precision(self) -> str:
        if self.trainer is None:
            return "32-true"
        # Autocast means something else on another device.
        moved = self.trainer.strategy.root_device.type != self.device.type
        return "32-true" if moved and "mixed" in self.trainer.precision else self.trainer.precision

    @property
    def is_mended(self) -> bool:
        """Whether the user's Trainer has a LogFix in fix mode. What that corrects is then no mistake."""
        options = (vars(callback).get("_options") for callback in getattr(self.trainer, "callbacks", ()))
        return any(isinstance(found, Options) and found.fixes for found in options)

    @property
    def logging_callbacks(self) -> set[int] | None:
        """The ids of the callbacks that have logged in this stage. None if no LogFix has seen it."""
        states = (vars(callback).get("_state") for callback in getattr(self.trainer, "callbacks", ()))
        seen = (state.logging_callbacks.get(self.stage) for state in states if isinstance(state, CallbackState))
        return next((ids for ids in seen if ids is not None), None)

    @property
    def names_in_stock(self) -> set[str]:
        """The names that stock Lightning has recorded in this stage under the user's Trainer."""
        return set() if self.trainer is None else private_attributes.names_logged(self.trainer, self.stage)

    @property
    def is_sharded(self) -> bool:
        strategies, strategy = self.namespace.root.strategies, getattr(self.trainer, "strategy", None)
        whole = (type(None), strategies.SingleDeviceStrategy, strategies.DDPStrategy)
        if not isinstance(strategy, whole) or isinstance(strategy, strategies.DeepSpeedStrategy):
            return True
        return any(
            hasattr(weight, "full_tensor") or hasattr(weight, "_is_flat_param") for weight in _weights(self.module)
        )


def _is_running(trainer: Any) -> bool:
    return trainer is not None and trainer.state.status == "running"


def _weights(module: Module) -> list[torch.Tensor]:
    return [weight for owner in modules(module).values() for weight in owner.parameters(recurse=False)]


def from_arguments(module: Any, dataloaders: object, datamodule: object, stage: str, on_cpu: bool) -> Subject:
    """Check the arguments of `verify`, and make their subject."""
    module = getattr(module, "_orig_mod", module)  # what `torch.compile` has wrapped
    spaces = (space for space in namespace.installed().values() if isinstance(module, space.root.LightningModule))
    if (space := next(spaces, None)) is None:
        kind = "a plain nn.Module" if isinstance(module, Module) else f"a {type(module).__name__}"
        raise TypeError(f"verify(module): expected a LightningModule, but got {kind}.")
    if isinstance(dataloaders, space.root.LightningDataModule) and datamodule is None:
        dataloaders, datamodule = None, dataloaders
    if dataloaders is not None and datamodule is not None:
        raise ValueError("verify(dataloaders, datamodule=...): pass one of the two.")
    overrides = space.module("utilities.model_helpers").is_overridden
    step, hook = HOOKS[stage]
    if not overrides(step, module):
        raise ValueError(f"verify(stage={stage!r}): {type(module).__name__} has no `{step}`. Choose another stage.")
    if dataloaders is None and not any(overrides(hook, owner) for owner in (datamodule, module) if owner is not None):
        raise ValueError(f"verify(stage={stage!r}): there is no data. Pass dataloaders, or a datamodule with `{hook}`.")
    device = torch.device("cpu") if on_cpu else next((weight.device for weight in _weights(module)), module.device)
    trainer = last if isinstance(last := private_attributes.trainer_of(module), space.root.Trainer) else None
    if trainer is not None and device.type == "cpu" and not (on_cpu or _is_running(trainer)):
        device = trainer.strategy.root_device  # Lightning has moved the module back
    position = () if trainer is None else (trainer.current_epoch, trainer.global_step)
    return Subject(space, module, dataloaders, datamodule, stage, device, trainer, *position)


def from_run(run: Run) -> list[Subject]:
    """Return a subject for each stage in which the run has logged, as its last epoch saw it."""
    view, at = run.view, run.engine.evaluation.at
    trainer, history, subjects = view.trainer, run.state.history, []
    for stage in ("validate", "train") if view.fitting else (view.run,):
        loaders = private_attributes.combined_loader(private_attributes.fit_or_own_loop(trainer, stage, view.fitting))
        training = stage == "train"
        own = [key for key in run.keys.local.values() if key.training == training]
        # Some libraries give the sanity check names of its own, which have no history.
        keys = [key for key in own if key.on_epoch and (key.tag in history or key.metric)]
        if training and trainer.accumulate_grad_batches > 1:
            keys += [key for key in own if not key.on_epoch and key.per_batch and not (key.metric or key.is_axis)]
        if not keys or loaders is None or (at.sanity and not training):
            continue
        epoch = max(trainer.current_epoch - 1, 0) if training else at.epoch if view.fitting else trainer.current_epoch
        step = at.global_step if stage == "validate" and view.fitting else trainer.global_step
        limit = getattr(trainer, f"limit_{stage.replace('validate', 'val')}_batches")
        subject = Subject(
            *(view.namespace, view.module, loaders, trainer.datamodule, stage, view.device.device),
            *(trainer, epoch, step),
            is_set_up=True,
            is_real_run=True,
            keys=keys,
            logged={k.id: history[k.tag][-1].value for k in keys if k.on_epoch and history.get(k.tag)},
            limit=limit * view.mesh.count if isinstance(limit, int) else limit,
            ranks=view.mesh.count,
            has_same_weights=not training and step == trainer.global_step,
        )
        subjects.append(subject)
    return subjects
