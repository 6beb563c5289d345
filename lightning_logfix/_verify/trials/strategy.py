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
    """A scheduler that does nothing. Its `step` takes any arguments, as a module may pass it a score."""

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer, lambda _: 1)
        self._last_lr = [group["lr"] for group in optimizer.param_groups]

    def step(self, *_: object, **__: object) -> None: ...


class _Idle:
    """A mixin that stops a Lightning strategy from moving or training the model. It comes first among the bases."""

    optimizers: list[Optimizer]
    lr_scheduler_configs: list[Any]

    def model_to_device(self) -> None:
        """Do nothing: the caller has moved the module. Any move costs a live DDP its gradient hooks."""

    def teardown(self) -> None:
        """Do nothing: Lightning's would move the module, and the optimizers' states, to the CPU."""

    def _configure_launcher(self) -> None:
        """Do nothing: the processes exist, and a launcher would be refused in a notebook."""

    def setup_optimizers(self, trainer: Any) -> None:
        if not self.optimizers:
            super().setup_optimizers(trainer)  # type: ignore[misc]
            use_idle_optimizers(self, self.optimizers, self.lr_scheduler_configs)

    def backward(self, loss: object, *_: object, **__: object) -> object:
        return loss

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], object], *_: object, **__: object) -> object:
        return closure()


def idle_strategy(namespace: Namespace, device: object, ranks: int) -> Any:
    """Make a single-device or DDP strategy that leaves the weights as they are."""
    strategies = namespace.root.strategies
    base = strategies.DDPStrategy if ranks > 1 else strategies.SingleDeviceStrategy
    kind = type(base.__name__, (_Idle, base), {})
    return kind() if ranks > 1 else kind(device)


def use_idle_optimizers(strategy: Any, optimizers: Sequence[Optimizer], schedulers: Sequence[Any]) -> None:
    """Give the strategy an idle stand-in for each optimizer and scheduler. `schedulers` are Lightning's configs."""
    idle = {id(optimizer): _IdleOptimizer(optimizer) for optimizer in optimizers if optimizer.param_groups}
    strategy.optimizers = [idle.get(id(optimizer), optimizer) for optimizer in optimizers]
    strategy.lr_scheduler_configs = [
        type(config)(_IdleScheduler(idle[id(config.scheduler.optimizer)]), config.name)
        for config in schedulers
        if id(getattr(config.scheduler, "optimizer", None)) in idle
    ]
