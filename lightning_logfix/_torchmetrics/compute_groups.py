"""Inspects a `MetricCollection`'s compute groups, where only the first Metric is updated and the rest get its state."""

import copy
from contextlib import ExitStack
from typing import NamedTuple

from torch import Tensor
from torch.nn import Module
from torchmetrics import Metric, MetricCollection

from lightning_logfix._patch_tools.apply import StandIn
from lightning_logfix._patch_tools.inventory import Patch
from lightning_logfix._torchmetrics import state as metric_state
from lightning_logfix._utils.nested_values import copied_tensors

# These change only how a result is computed, or what is checked.
_IDLE_SETTINGS = {"average", "beta", "eps", "normalize", "squared", "training", "validate_args", "zero_division"}
_PLAIN = (bool, int, float, str, type(None), tuple, list)


class Follower(NamedTuple):
    """A Metric that gets the state of another, although its own `update` may give a different one."""

    name: str
    metric: Metric
    leader_name: str
    leader: Metric
    settings: list[str]  # those in which the two differ


def collections(root: object) -> dict[str, MetricCollection]:
    """Return the `MetricCollection`s in a module that may form compute groups, by path."""
    found = metric_state.modules(root).items() if isinstance(root, Module) else ()
    return {path: c for path, c in found if isinstance(c, MetricCollection) and c._enable_compute_groups}


def has_formed_groups(collection: MetricCollection) -> bool:
    return collection._groups_checked


def followers(collection: MetricCollection) -> list[Follower]:
    """Return the Metrics that get their group leader's state, although their settings or `update` differ."""
    found, members = [], collection._modules
    for first, *others in collection._groups.values():
        for name in others:
            metric, leader = members[name], members[first]
            shared = sorted(_settings(metric) & _settings(leader))
            settings = [name for name in shared if not _is_same(getattr(metric, name), getattr(leader, name))]
            if settings or type(metric).update is not type(leader).update:
                found.append(Follower(name, metric, first, leader, settings))
    return found


def _settings(metric: Metric) -> set[str]:
    """Return the names of the plain attributes that may change what `update` does."""
    own = {name: value for name, value in (vars(metric) | metric._buffers).items() if name not in metric._defaults}
    plain = {name for name, value in own.items() if isinstance(value, (*_PLAIN, Tensor)) and not name.startswith("_")}
    return plain - _IDLE_SETTINGS


def _is_same(first: object, second: object) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first.shape == second.shape and bool((first == second.to(first.device)).all())
    are_numbers = isinstance(first, int | float) and isinstance(second, int | float)
    return repr(first) == repr(second) or (are_numbers and first == second)


def have_equal_states(first: Metric, second: Metric) -> bool:
    """Tell whether two Metrics hold the same state. Reads the device."""
    pairs = [(getattr(first, name), getattr(second, name)) for name in first._defaults]
    lists = [(a, b) if isinstance(a, list) and isinstance(b, list) else ([a], [b]) for a, b in pairs]
    return all(len(a) == len(b) and all(map(_is_same, a, b)) for a, b in lists)


def has_leaders_state(follower: Follower) -> bool:
    """Tell whether a follower's state equals its leader's.

    It need not where the collection is called, because `forward` reaches each Metric.
    """
    return have_equal_states(follower.metric, follower.leader)


def can_copy(metric: Metric) -> bool:
    """Tell whether a copy is safe to update: it is known to draw no random number, run no network and never sync."""
    module = type(metric).update.__module__
    return module.startswith(("torchmetrics.classification", "torchmetrics.regression", "torchmetrics.aggregation"))


class ParallelCopy(StandIn):
    """A private copy of a Metric, which is updated with whatever `leader` is, until `undo` closes."""

    def __init__(self, metric: Metric, leader: Metric, undo: ExitStack, empty: bool = False) -> None:
        self.metric: Metric | None = copy.copy(metric)
        metric_state.load(self.metric, metric_state.snapshot(metric))
        if empty:
            self.metric.reset()
        vars(self.metric)["validate_args"] = False  # the checks wait for the device
        super().__init__(Patch.METRIC_CALLS, leader, "update", undo)

    def __call__(self, *args: object, **kwargs: object) -> object:
        if self.metric is not None:
            try:
                self.metric.update(*copied_tensors(args), **copied_tensors(kwargs))  # some write into their inputs
            except Exception:
                self.metric = None
        return self.method(*args, **kwargs)
