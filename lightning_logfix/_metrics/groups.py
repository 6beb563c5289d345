"""The compute groups of a `MetricCollection`: only the first Metric of each is updated, and the rest get its state."""

import copy
import inspect
from collections.abc import Callable
from typing import NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.nn import Module
from torchmetrics import Metric, MetricCollection

from lightning_logfix._metrics import state as metric_state

# `update` reads these, but they do not change a state of a given shape.
_IDLE_SETTINGS = ("average", "validate_args")
_PLAIN = (bool, int, float, str, type(None), tuple, list)


class Follower(NamedTuple):
    """A Metric that gets the state of another, although its own `update` may give a different one."""

    name: str
    metric: Metric
    leader_name: str
    leader: Metric
    settings: list[str]  # those that `update` reads, and in which the two differ


def collections(root: object) -> dict[str, MetricCollection]:
    """By path, those that may form groups."""
    found = metric_state.modules(root).items() if isinstance(root, Module) else ()
    return {path: c for path, c in found if isinstance(c, MetricCollection) and c._enable_compute_groups}


def has_formed_groups(collection: MetricCollection) -> bool:
    return collection._groups_checked


def followers(collection: MetricCollection) -> list[Follower]:
    found, members = [], collection._modules
    for first, *others in collection._groups.values():
        for name in others:
            metric, leader = members[name], members[first]
            read = sorted(_settings_read(metric) | _settings_read(leader))
            settings = [s for s in read if not _is_same(getattr(metric, s, None), getattr(leader, s, None))]
            if settings or type(metric).update is not type(leader).update:
                found.append(Follower(name, metric, first, leader, settings))
    return found


def _settings_read(metric: Metric) -> set[str]:
    """The attributes that `update`, and the methods that it calls, name."""

    def names_in(method: str) -> tuple[str, ...]:
        function = inspect.getattr_static(type(metric), method, None)
        return inspect.unwrap(function).__code__.co_names if inspect.isfunction(function) else ()

    names = {inner for name in names_in("update") for inner in (name, *names_in(name))}
    own = {name: value for name, value in (vars(metric) | metric._buffers).items() if name not in metric._defaults}
    settings = {name for name in names & own.keys() if isinstance(own[name], (*_PLAIN, Tensor))}
    return {name for name in settings if not name.startswith("_") and name not in _IDLE_SETTINGS}


def _is_same(first: object, second: object) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first.shape == second.shape and bool((first == second.to(first.device)).all())
    are_numbers = isinstance(first, int | float) and isinstance(second, int | float)
    return repr(first) == repr(second) or (are_numbers and first == second)


def have_equal_states(first: Metric, second: Metric) -> bool:
    """Reads the device."""
    pairs = [(getattr(first, name), getattr(second, name)) for name in first._defaults]
    lists = [(a, b) if isinstance(a, list) and isinstance(b, list) else ([a], [b]) for a, b in pairs]
    return all(len(a) == len(b) and all(map(_is_same, a, b)) for a, b in lists)


def has_leaders_state(follower: Follower) -> bool:
    """It has not, where the collection is called: `forward` reaches each Metric."""
    return have_equal_states(follower.metric, follower.leader)


def can_shadow(metric: Metric) -> bool:
    """One more `update` is known to draw no random number, run no network and start no collective."""
    module = type(metric).update.__module__
    return module.startswith(("torchmetrics.classification", "torchmetrics.regression", "torchmetrics.aggregation"))


class Shadow:
    """A private copy of a Metric, which is updated with whatever `leader` is, until `close`."""

    def __init__(self, metric: Metric, leader: Metric, run: object, empty: bool = False) -> None:
        self.metric: Metric | None = copy.copy(metric)
        metric_state.load(self.metric, metric_state.snapshot(metric))
        if empty:
            self.metric.reset()
        vars(self.metric)["validate_args"] = False  # the checks wait for the device
        self._leader = leader
        self.method: Callable[..., object] = vars(self._leader)["update"]
        vars(self._leader)["update"] = self  # a copy or a pickle of a Metric leaves this attribute out
        _open.setdefault(run, []).append(self)

    def __call__(self, *args: object, **kwargs: object) -> object:
        if self.metric is not None:
            try:
                self.metric.update(*map(_copied, args), **{name: _copied(value) for name, value in kwargs.items()})
            except Exception:
                self.metric = None
        return self.method(*args, **kwargs)

    def close(self) -> None:
        metric_state.remove_stand_in(self._leader, "update", self)


_open: WeakKeyDictionary[object, list[Shadow]] = WeakKeyDictionary()


def close_shadows(run: object, shadows: list[Shadow] | None = None) -> None:
    """Close these, or all that were made for a run."""
    for shadow in list(_open.get(run, ())):
        if shadows is None or shadow in shadows:
            shadow.close()
            _open[run].remove(shadow)


def _copied(argument: object) -> object:
    """Some Metrics write into their inputs."""
    return argument.detach().clone() if isinstance(argument, Tensor) else argument
