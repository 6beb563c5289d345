"""Sets aside the process's random state, logging and process group for the length of `verify`."""

import logging
import signal
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
import torch.distributed as dist

from lightning_logfix._patch_tools.apply import replace
from lightning_logfix._patch_tools.inventory import Patch
from lightning_logfix._types.errors_and_warnings import LogFixError
from lightning_logfix._utils.random_state import random_state_kept

_LOGGERS = ("lightning", "lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric")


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
