"""Sets aside the process's random state, logging and process group during `verify`, and patches draws and divisions."""

import itertools
import logging
import signal
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

from lightning_logfix._model.errors import LogFixError
from lightning_logfix._model.randomness import random_state_kept, seed_all
from lightning_logfix._patching.apply import replace
from lightning_logfix._patching.inventory import Patch

_LOGGERS = ("lightning", "lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric")
_SAMPLING = {"rand", "randn", "randint", "randperm", "normal", "uniform", "random", "bernoulli", "multinomial"}
_SAMPLING |= {"poisson", "exponential", "gumbel_softmax", "dropout"}
_DIVISIONS = {"div", "divide", "true_divide", "truediv", "itruediv"}


@contextmanager
def undisturbed(device: torch.device) -> Iterator[None]:
    """Silence warnings and Lightning's log, and turn `torch.compile` off. Restore those and the random state after."""
    with ExitStack() as undo:
        undo.enter_context(random_state_kept(device))
        undo.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        for logger in map(logging.getLogger, _LOGGERS):
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        if threading.current_thread() is threading.main_thread() and (handler := signal.getsignal(signal.SIGINT)):
            undo.callback(signal.signal, signal.SIGINT, handler)  # Lightning ignores it after a Ctrl-C
        if set_stance := getattr(getattr(torch, "compiler", None), "set_stance", None):
            undo.enter_context(set_stance("force_eager"))  # or each batch size is compiled, and counts to the limit
        yield


@contextmanager
def without_other_ranks() -> Iterator[None]:
    """Hide the process group, so that code runs as in one process. A collective that starts anyway raises."""
    if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
        yield
        return

    def refuse(group: object) -> bool:
        raise LogFixError("a hook starts a collective, and the other ranks are not there")

    with ExitStack() as undo:
        replace(Patch.TRIALS, dist.GroupMember, "WORLD", None, undo)
        replace(Patch.TRIALS, dist.distributed_c10d, "_rank_not_in_group", refuse, undo)  # each collective asks this
        yield


class FreshNoise(TorchFunctionMode):
    """Gives each of torch's random draws a new seed, so that noise which a hook seeds itself shows as random.

    Such noise still meets other samples in other batches.
    """

    def __init__(self, seed: int, device: torch.device) -> None:
        super().__init__()
        self._seeds, self._device = itertools.count(seed << 20), device

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "").strip("_").removesuffix("_like") in _SAMPLING:
            kwargs = {name: value for name, value in kwargs.items() if name != "generator"}
            seed_all(next(self._seeds), self._device)
        return func(*args, **kwargs)


class TrueBatchSize(TorchFunctionMode):
    """Puts the size of the running batch in place of the user's batch size, in divisions and in settings."""

    def __init__(self, sizes: Mapping[int, int], owners: Sequence[object]) -> None:
        super().__init__()
        self._sizes = sizes
        own = [getattr(owner, "__dict__", {}) for owner in owners]
        for settings in (*own, *(attributes.get("_hparams") for attributes in own)):  # the caller puts them back
            for name, value in list(settings.items()) if isinstance(settings, dict) else ():
                if str(name).endswith(("batch_size", "bs")) and type(value) is int and value in sizes:
                    settings[name] = sizes[value]  # type: ignore[index]

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        name = getattr(func, "__name__", "").strip("_")
        if name in _DIVISIONS and len(args) == 2 and isinstance(args[1], int | float):
            args = args[0], self._sizes.get(args[1], args[1])  # type: ignore[arg-type]
        return func(*args, **(kwargs or {}))
