"""Sets the x axis of a key in W&B, unless that could undo something that the user has defined.

W&B cannot be asked what is defined, so the `define_metric` calls are noted as they pass. They may come between two
fits, so the listener stays for as long as the process. It changes no call.
"""

import os
import sys
from collections.abc import Iterable
from functools import cache, wraps
from importlib import import_module
from typing import Any
from weakref import WeakKeyDictionary

from lightning_logfix._lightning.call_stack import current_frames, module_of
from lightning_logfix._lightning.namespace import NAMES
from lightning_logfix._patch_tools.apply import replace
from lightning_logfix._patch_tools.inventory import Patch

_NOT_USERS = {__name__, *(f"{name}.loggers.wandb" for name in NAMES)}


class WandbAxes:
    """Tracks the x axes that LogFix and the user have set in one W&B run, which may serve many loggers and fits."""

    def __init__(self, run: Any) -> None:
        self.by_epoch: set[str] = set()
        # Names and patterns. What was defined unheard, earlier or by another process, may be about any key.
        self._users_own = set() if _has_no_definitions(run) else {"*"}

    def note(self, metric: Any) -> None:
        """Note a definition of the user's that LogFix's would undo. Others survive, as W&B merges LogFix's in."""
        if metric.step_metric or (metric.hidden and metric.name.endswith("*")):
            self._users_own.add(metric.name)

    def define(self, run: Any, names: Iterable[str], axis: str) -> None:
        """Plot these keys against `axis`, except those that the user's own definitions cover."""
        for name in sorted(names):
            taken = any(name == own or (own[-1] == "*" and name.startswith(own[:-1])) for own in self._users_own)
            if not taken and "*" not in name:  # W&B would read the name as a pattern
                run.define_metric(name, step_metric=axis)


_by_run: WeakKeyDictionary[object, WandbAxes] = WeakKeyDictionary()


def axes_of(run: object) -> WandbAxes:
    try:
        return _by_run.get(run) or _by_run.setdefault(run, WandbAxes(run))
    except TypeError:  # a stand-in for a run, which takes no weak reference
        return WandbAxes(run)


def _has_no_definitions(run: Any) -> bool:
    try:
        return listen() and run._init_pid == os.getpid() and not run._telemetry_obj.feature.metric
    except AttributeError:
        return False


@cache
def listen() -> bool:
    """Start to note the user's `define_metric` calls. Return False for a W&B that has no such method."""
    try:
        run_class = import_module("wandb.sdk.wandb_run").Run
        stock = run_class._define_metric  # `wandb.define_metric` holds the public one from the run's start
    except (ImportError, AttributeError):
        return False

    @wraps(stock)
    def define(run: object, *args: object, **kwargs: object) -> object:
        axes, metric = axes_of(run), stock(run, *args, **kwargs)
        if _NOT_USERS.isdisjoint(map(module_of, current_frames()[1:])):
            axes.note(metric)
        return metric

    replace(Patch.WANDB, run_class, "_define_metric", define, None)
    return True


if sys.modules.get("wandb"):  # else `Trainer(...)` starts it. Lightning 2.0's logger defines metrics as it is made.
    listen()
