"""What `verify` evaluates: a module, its data, and what its hooks may read of the Trainer that it last had."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import Module

from lightning_logfix._lightning import namespace
from lightning_logfix._lightning.namespace import Namespace
from lightning_logfix._lightning.run import Run
from lightning_logfix._metrics.state import modules
from lightning_logfix._model.keys import Key
from lightning_logfix._model.options import Options


@dataclass(frozen=True)
class Subject:
    """`dataloaders` of None come from the datamodule's or the module's hook."""

    namespace: Namespace
    module: Any
    dataloaders: object
    datamodule: Any
    stage: str  # "validate" or "test"
    device: torch.device
    trainer: Any = None  # the user's
    epoch: int = 0
    global_step: int = 0
    is_set_up: bool = False
    keys: list[Key] = field(default_factory=list)  # that the user's own evaluation has logged

    @property
    def precision(self) -> str:
        if self.trainer is None:
            return "32-true"
        # Autocast means something else on another device.
        moved = self.trainer.strategy.root_device.type != self.device.type
        return "32-true" if moved and "mixed" in self.trainer.precision else self.trainer.precision

    @property
    def is_mended(self) -> bool:
        """The user's Trainer has a LogFix in fix mode, so what that mends is no mistake."""
        options = (vars(callback).get("_options") for callback in getattr(self.trainer, "callbacks", ()))
        return any(isinstance(found, Options) and found.fixes for found in options)

    @property
    def is_sharded(self) -> bool:
        strategies, strategy = self.namespace.root.strategies, getattr(self.trainer, "strategy", None)
        whole = (type(None), strategies.SingleDeviceStrategy, strategies.DDPStrategy)
        if not isinstance(strategy, whole) or isinstance(strategy, strategies.DeepSpeedStrategy):
            return True
        return any(
            hasattr(weight, "full_tensor") or hasattr(weight, "_is_flat_param") for weight in _weights(self.module)
        )


def _weights(module: Module) -> list[torch.Tensor]:
    return [weight for owner in modules(module).values() for weight in owner.parameters(recurse=False)]


def given(module: Any, dataloaders: object, datamodule: object, stage: str, on_cpu: bool) -> Subject:
    """From the arguments of `verify`."""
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
    step, hook = ("test_step", "test_dataloader") if stage == "test" else ("validation_step", "val_dataloader")
    if not overrides(step, module):
        raise ValueError(f"verify(stage={stage!r}): {type(module).__name__} has no `{step}`. Choose the other stage.")
    if dataloaders is None and not any(overrides(hook, owner) for owner in (datamodule, module) if owner is not None):
        raise ValueError(f"verify(stage={stage!r}): there is no data. Pass dataloaders, or a datamodule with `{hook}`.")
    device = torch.device("cpu") if on_cpu else next((weight.device for weight in _weights(module)), module.device)
    trainer = module._trainer if isinstance(module._trainer, space.root.Trainer) else None
    position = () if trainer is None else (trainer.current_epoch, trainer.global_step)
    return Subject(space, module, dataloaders, datamodule, stage, device, trainer, *position)


def after_fit(run: Run) -> Subject | None:
    """As the fit's last validation saw it. None if there was none that logged."""
    view, at = run.view, run.engine.evaluation.at
    trainer, loaders = view.trainer, view.epoch_loop.val_loop._combined_loader
    # Some libraries give the sanity check names of its own, which have no history.
    keys = [k for k in run.keys.local.values() if not k.training and (k.tag in run.state.history or k.metric)]
    if loaders is None or at.sanity or not keys:
        return None
    facts = trainer.datamodule, "validate", view.device.device, trainer, at.epoch, at.global_step
    return Subject(view.namespace, view.module, loaders, *facts, is_set_up=True, keys=keys)
