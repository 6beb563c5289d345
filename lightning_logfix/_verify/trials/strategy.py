"""The strategy of `verify`'s Trainers: it moves no weight, computes no gradient and takes no optimizer step."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from lightning_logfix._lightning.namespace import Namespace


class _IdleOptimizer(Optimizer):
    """Shows another optimizer's groups to the hooks, and changes nothing."""

    def __init__(self, other: Optimizer) -> None:
        super().__init__([dict(group) for group in other.param_groups], {})
        for name in ("train", "eval"):  # a schedule-free one changes the weights there
            if hasattr(other, name):
                setattr(self, name, self.zero_grad)

    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        return None if closure is None else closure()

    def zero_grad(self, *_: object, **__: object) -> None: ...


class _IdleScheduler(LambdaLR):
    """Takes any arguments, as a module may step it with a score."""

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer, lambda _: 1)
        self._last_lr = [group["lr"] for group in optimizer.param_groups]

    def step(self, *_: object, **__: object) -> None: ...


class _Idle:
    """Comes before one of Lightning's strategies among the bases."""

    optimizers: list[Optimizer]
    lr_scheduler_configs: list[Any]

    def model_to_device(self) -> None:
        """The caller has done so. Any move costs a live DDP its gradient hooks."""

    def teardown(self) -> None:
        """Lightning's would move the module, and the optimizers' states, to the CPU."""

    def _configure_launcher(self) -> None:
        """The processes exist, and a launcher would be refused in a notebook."""

    def setup_optimizers(self, trainer: Any) -> None:
        if not self.optimizers:
            super().setup_optimizers(trainer)  # type: ignore[misc]
            use_idle_optimizers(self, self.optimizers, self.lr_scheduler_configs)

    def backward(self, loss: object, *_: object, **__: object) -> object:
        return loss

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], object], *_: object, **__: object) -> object:
        return closure()


def idle_strategy(namespace: Namespace, device: object, ranks: int) -> Any:
    strategies = namespace.root.strategies
    base = strategies.DDPStrategy if ranks > 1 else strategies.SingleDeviceStrategy
    kind = type(base.__name__, (_Idle, base), {})
    return kind() if ranks > 1 else kind(device)


def use_idle_optimizers(strategy: Any, optimizers: Sequence[Optimizer], schedulers: Sequence[Any]) -> None:
    """One for each of these. `schedulers` are Lightning's configurations."""
    idle = {id(optimizer): _IdleOptimizer(optimizer) for optimizer in optimizers if optimizer.param_groups}
    strategy.optimizers = [idle.get(id(optimizer), optimizer) for optimizer in optimizers]
    strategy.lr_scheduler_configs = [
        type(config)(_IdleScheduler(idle[id(config.scheduler.optimizer)]), config.name)
        for config in schedulers
        if id(getattr(config.scheduler, "optimizer", None)) in idle
    ]
