"""Follows a `GradScaler`, to know when the gradients are still multiplied by its scale."""

from typing import Any

from torch import Tensor

from lightning_logfix._types.trainer_records import ScaledGradients

_BEFORE_STEP = ("on_before_optimizer_step", "configure_gradient_clipping")


class LossScaling:
    """Tracks which optimizers' gradients are still multiplied by the `GradScaler`'s scale.

    `note_backward` and `note_step` count nothing, because a compiled `training_step` with manual optimization traces
    them.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._after_backward = False  # and no optimizer has begun its step since
        self._stepping: object = None

    @property
    def scaler(self) -> Any:
        """The precision plugin's `GradScaler`, or None if it has no enabled one."""
        scaler = getattr(self._trainer.precision_plugin, "scaler", None)
        return scaler if getattr(scaler, "is_enabled", bool)() else None

    def note_backward(self) -> None:
        self._after_backward = True

    def note_step(self, optimizer: object) -> None:
        self._after_backward, self._stepping = False, optimizer

    def waiting(self, hook: str) -> list[Any]:
        """Return the optimizers whose gradients are still scaled in this hook. Reads nothing from the device."""
        optimizers: list[Any] = self._trainer.optimizers if self._after_backward else []
        if hook in _BEFORE_STEP and self._stepping is not None:
            optimizers = [self._stepping]  # a fused one unscales inside its step
        states = getattr(self.scaler, "_per_optimizer_states", None) if optimizers else None
        if states is None:
            return []
        return [o for o in optimizers if id(o) not in states or states[id(o)]["stage"].name == "READY"]

    def scaled_gradients(self, hook: str) -> ScaledGradients | None:
        """Return the gradients that are still scaled in this hook, with the scale, or None if there are none."""
        waiting = self.waiting(hook)
        names = {id(parameter): name for name, parameter in self._trainer.lightning_module.named_parameters()}
        groups = [
            # Reading a DTensor, or any other subclass, may be a collective.
            {names.get(id(p), str(id(p))): p.grad for p in parameters if p.requires_grad and type(p.grad) is Tensor}
            for parameters in ([p for group in o.param_groups for p in group["params"]] for o in waiting)
        ]
        if not any(groups):
            return None
        return ScaledGradients(self.scaler.get_scale(), groups, only_these=len(self._trainer.optimizers) == 1)
