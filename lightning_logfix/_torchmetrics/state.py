"""Copies, restores, merges and computes the state of torchmetrics objects."""

import copy
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_cat, dim_zero_max, dim_zero_mean, dim_zero_min, dim_zero_sum

from lightning_logfix._patch_tools.apply import replace
from lightning_logfix._patch_tools.inventory import Patch
from lightning_logfix._reduce.device_transfers import moved
from lightning_logfix._torchmetrics.value_in_result import Entry, entry_in
from lightning_logfix._types.metric_state import MetricState
from lightning_logfix._utils.nested_values import copied_tensors
from lightning_logfix._utils.random_state import random_state_kept

# What Running and MinMaxMetric keep outside their registered states.
_EXTRAS = ("_num_vals_seen", "min_val", "max_val")
_EXACT = (dim_zero_sum, dim_zero_max, dim_zero_min, dim_zero_cat)
_HALF = (torch.float16, torch.bfloat16)


def modules(root: Module, prefix: str = "") -> dict[str, Module]:
    """Return a module and those inside it, by path.

    `named_modules` would not do: it hashes each one, but a Metric hashes its list states, and fails on an array there.
    """
    found: dict[int, tuple[str, Module]] = {}

    def visit(module: Module | None, path: str) -> None:
        if module is not None and id(module) not in found:
            found[id(module)] = path, module
            for name, child in module._modules.items():
                visit(child, f"{path}.{name}" if path else name)

    visit(root, prefix)
    return dict(found.values())


def parts(root: Module, prefix: str = "") -> dict[str, Metric]:
    """Return the Metrics in a module, itself included, by path."""
    if not root._modules:  # most Metrics, and some are asked in each batch
        return {prefix: root} if isinstance(root, Metric) else {}
    return {path: module for path, module in modules(root, prefix).items() if isinstance(module, Metric)}


def updates(metric: Metric) -> int:
    """Return how often the Metric was updated since its last reset."""
    if not metric._modules:
        return metric._update_count
    inner = [part for part in parts(metric).values() if part is not metric]
    # `ClasswiseWrapper` shows its Metric's states as its own, but counts no update.
    has_states = bool(metric._defaults) and all(metric._defaults is not part._defaults for part in inner)
    return metric._update_count if has_states or not inner else max(part._update_count for part in inner)


def all_updates(metric: Metric) -> int:
    """Return a number that grows with each update until a reset, in any wrapper too."""
    return sum(part._update_count + vars(part).get("_num_vals_seen", 0) for part in parts(metric).values())


def step_value(metric: Metric) -> object:
    """Return what the Metric's last `forward` returned, or None."""
    return metric._forward_cache


def cached_result(metric: Metric) -> object:
    return metric._computed


def is_in_forward(metric: Metric) -> bool:
    """Tell whether the Metric's `forward` is computing one batch's value right now."""
    return not metric._should_unsync


def find_in_last_results(metric: Metric, value: object) -> tuple[bool, Entry] | None:
    """Find a value in what the Metric's `forward` or `compute` has last returned, or return None.

    The answer is whether `compute` returned it, and its place in that result, which is empty for all of it.
    """
    for is_computed, result in ((False, metric._forward_cache), (True, metric._computed)):
        if result is not None and (entry := entry_in(result, value)) is not None:
            return is_computed, () if isinstance(result, Tensor) and result.numel() == 1 else entry
    return None


def emptied_copy(metric: Metric) -> Metric:
    """Return a deep copy of the Metric that has none of its data."""
    with preserved(metric):
        load(metric, empty(metric))
        metric._forward_cache = None
        return copy.deepcopy(metric)


def forget_result(metric: Metric) -> None:
    for part in parts(metric).values():
        part._computed = None


def keeps_extremes(metric: Metric) -> bool:
    """Tell whether all its states are a maximum or a minimum, as in `MaxMetric`."""
    kinds = list(metric._reductions.values())
    return bool(kinds) and all(kind in (dim_zero_max, dim_zero_min) for kind in kinds)


def has_users_code(metric: Metric) -> bool:
    """Tell whether it or a Metric inside is not torchmetrics' own. It may then sync even with the sync turned off."""
    return any(not type(part).__module__.startswith("torchmetrics.") for part in parts(metric).values())


def rounding_of_sums(metric: Metric) -> float:
    """Return the relative error of one addition to its states if those have 16 bits, and else 0."""
    states = ((getattr(part, name), how) for part in parts(metric).values() for name, how in part._reductions.items())
    halves = (state for state, how in states if how is dim_zero_sum and getattr(state, "dtype", None) in _HALF)
    return max((torch.finfo(state.dtype).eps for state in halves), default=0)


def in_own_precision(metric: Metric, state: MetricState) -> MetricState:
    """Return a single Metric's state with the sums that `of_one_update` has widened in half precision again."""
    dtypes = {name: getattr(getattr(metric, name), "dtype", None) for name in metric._defaults}
    states = {name: own.to(dtypes[name]) if dtypes[name] in _HALF else own for name, own in state[""]["states"].items()}
    return {"": {**state[""], "states": states}}


def is_single(metric: Metric) -> bool:
    """Tell whether it has states, and no other Metric inside."""
    return bool(metric._defaults) and len(parts(metric)) == 1


def holders(metrics: Iterable[Metric]) -> list[Metric]:
    """Return the outermost Metrics with states, among these and inside them, so that each state is in just one."""
    found = {id(part): part for metric in metrics for part in parts(metric).values() if part._defaults}
    inner = {id(part) for metric in found.values() for part in parts(metric).values() if part is not metric}
    return [metric for known, metric in found.items() if known not in inner]


def has_only_states(metric: Metric) -> bool:
    """Tell whether all its data is in registered states. A `reset` of the user's suggests that there is more."""
    return all(type(part).reset.__module__.startswith("torchmetrics.") for part in parts(metric).values())


def can_merge(metric: Metric) -> bool:
    """Tell whether merging the states of two runs of updates gives the state after them all."""
    return all(
        not (part._defaults and part.full_state_update)
        and vars(part).keys().isdisjoint(_EXTRAS)
        and all(isinstance(part._defaults[name], list) or kind in _EXACT for name, kind in part._reductions.items())
        for part in parts(metric).values()
    )


def spares_states(metric: Metric) -> bool:
    """Tell whether `compute` is known to leave the states as they are.

    A user's may change them in place, as that of torchmetrics 0.11's `PearsonCorrCoef` does.
    """
    return can_merge(metric) and not has_users_code(metric)


class Mark:
    """Tells whether a Metric has been updated or reset since the mark was made.

    It copies nothing, and does not read the device.
    """

    def __init__(self, metric: Metric) -> None:
        self.metric, self.updates = metric, updates(metric)
        self._counts, self._objects = self._look()

    def _look(self) -> tuple[list[int], list[object]]:
        """Return the update counts and state objects. An update raises a count, and a reset replaces the objects."""
        inside = parts(self.metric).values()
        states = [getattr(part, name) for part in inside for name in part._defaults]
        states += [vars(part)[name] for part in inside for name in _EXTRAS if name in vars(part)]
        return [part._update_count for part in inside], [s[-1] if isinstance(s, list) and s else s for s in states]

    def is_current(self) -> bool:
        counts, objects = self._look()
        return counts == self._counts and all(map(operator.is_, objects, self._objects))


def elements(metric: Metric) -> int:
    """Return the number of elements in the tensors that a `snapshot` would keep alive, also those in lists."""
    states = [getattr(part, name) for part in parts(metric).values() for name in part._defaults]
    entries = (entry for state in states for entry in (state if isinstance(state, list) else [state]))
    return sum(entry.numel() for entry in entries if isinstance(entry, Tensor))


def snapshot(metric: Metric, device: str | None = None) -> MetricState:
    """Copy the state of a Metric and of those inside it."""
    return {
        path: {
            "count": part._update_count,
            "states": {name: _copied(getattr(part, name), device) for name in part._defaults},
            "extras": {name: _copied(vars(part)[name], device) for name in _EXTRAS if name in vars(part)},
        }
        for path, part in parts(metric).items()
    }


def empty(metric: Metric) -> MetricState:
    """Return the Metric's state before any update."""
    state = snapshot(metric)
    for path, part in parts(metric).items():
        state[path] |= {"count": 0, "states": {name: _copied(value, None) for name, value in part._defaults.items()}}
    return state


def copied(state: MetricState, device: str | None = None) -> MetricState:
    """Copy a state, to this device if one is given."""
    return {
        path: {
            "count": part["count"],
            "states": {name: _copied(value, device) for name, value in part["states"].items()},
            "extras": {name: _copied(value, device) for name, value in part["extras"].items()},
        }
        for path, part in state.items()
    }


def of_one_update(metric: Metric, states: dict[str, Any]) -> MetricState:
    """Build a state from what a single Metric holds inside `forward`, without its gradients. It shares the tensors.

    A sum in half precision becomes float32, or adding the batches up would lose more than their mean does.
    """
    kept = dict(states)
    for name, value in states.items():
        if isinstance(value, list):
            kept[name] = _copied(value, "cpu" if metric.compute_on_cpu else metric.device)
        elif isinstance(value, Tensor) and value.dtype in _HALF:
            kept[name] = value.detach().float()
        elif isinstance(value, Tensor) and value.requires_grad:
            kept[name] = value.detach()
    return {"": {"count": 1, "states": kept, "extras": {}}}


def after_updates(metric: Metric, state: MetricState, calls: Sequence[tuple[Any, Any]]) -> MetricState:
    """Return what these calls of `update` make of a state. The Metric and the random generators stay as they are."""
    with preserved(metric), random_state_kept(metric.device):
        load(metric, state)
        if "validate_args" in vars(metric):  # the checks wait for the device, and have passed
            vars(metric)["validate_args"] = False
        for args, kwargs in calls:
            metric.update(*args, **kwargs)
        return snapshot(metric)


def _copied(state: Any, device: str | torch.device | None) -> Any:
    if isinstance(state, Tensor):
        return moved(state.detach(), torch.device(device or state.device))
    if isinstance(state, list):  # entries are appended and never changed, so they can be shared
        return [_moved(entry, device) for entry in state] if device else list(state)
    return copy.deepcopy(state)


def extras(metric: Metric) -> dict[str, dict[str, object]]:
    """Return what the Metrics inside keep outside their states, by path. A `reset` may leave it."""
    return {path: {n: vars(part)[n] for n in _EXTRAS if n in vars(part)} for path, part in parts(metric).items()}


def _fits(metric: Metric, state: MetricState) -> bool:
    """Tell whether the state came from a Metric of this shape."""
    own = parts(metric)
    if own.keys() != state.keys() or any(own[path]._defaults.keys() != state[path]["states"].keys() for path in own):
        return False
    pairs = ((default, state[path]["states"][name]) for path in own for name, default in own[path]._defaults.items())
    # A default of one element may grow by broadcasting.
    return all(not isinstance(d, Tensor) or d.numel() <= 1 or d.shape == getattr(s, "shape", None) for d, s in pairs)


@torch.inference_mode(False)  # or no later update could change the copies
def load(metric: Metric, state: MetricState) -> None:
    for path, part in parts(metric).items():
        part._update_count, part._computed = state[path]["count"], None
        for name, value in (*state[path]["states"].items(), *state[path]["extras"].items()):
            on_cpu = isinstance(value, list) and part.compute_on_cpu
            setattr(part, name, _copied(value, "cpu" if on_cpu else part.device))


def restore(metric: Metric, states: Sequence[MetricState]) -> bool:
    """Load the merged states of some ranks; none empties the Metric. False if they do not fit or merge."""
    if not states:
        metric.reset()
        return True
    if (state := joined(metric, states)) is not None:
        load(metric, state)
    return state is not None


def joined(metric: Metric, states: Sequence[MetricState]) -> MetricState | None:
    """Merge the states of a checkpoint's ranks into one. None if they do not fit the Metric, or cannot be merged."""
    return merged(metric, states) if all(_fits(metric, state) for state in states) else None


def _moved(entry: object, device: str | torch.device) -> object:
    if not isinstance(entry, Tensor):
        return entry
    return entry.detach() if entry.device == torch.device(device) else moved(entry.detach(), torch.device(device))


@contextmanager
def preserved(metric: Metric) -> Iterator[None]:
    """Put every attribute back afterwards, as the very same objects: compute groups share them."""
    before = [(part, dict(vars(part))) for part in parts(metric).values()]
    try:
        yield
    finally:
        for part, attributes in before:
            vars(part).update(attributes)  # never empty, as a signal handler may save a checkpoint at any line
            for name in vars(part).keys() - attributes.keys():
                del vars(part)[name]


def compute_aside(metric: Metric, state: MetricState | None = None, sync: bool = False) -> object:
    """Compute the result of `state`, or of the present state, and leave the Metric as it was.

    Without `sync` there is no collective.
    """
    with preserved(metric):
        if state is not None:
            load(metric, state)
        elif not spares_states(metric):
            for part in parts(metric).values():
                vars(part).update({name: _copied(getattr(part, name), None) for name in part._defaults})
        for part in parts(metric).values():
            if has_users_code(part):  # it may even change a list's entries, which copies of a state share
                lists = {name: own for name in part._defaults if isinstance(own := getattr(part, name), list)}
                vars(part).update(copied_tensors(lists))
            part._to_sync = part._to_sync and sync
        return metric.compute()


@contextmanager
def gathering_with(metric: Metric, gather: Callable[..., list[Tensor]]) -> Iterator[None]:
    """Make a Metric sync through `gather`, unless it has a way of its own."""
    with ExitStack() as undo:
        for part in parts(metric).values():
            if part.dist_sync_fn is None and part.process_group is None:
                replace(Patch.METRIC_SYNC, part, "dist_sync_fn", gather, undo)
                replace(Patch.METRIC_SYNC, part, "_sync_dist", partial(_sync_empty_lists_too, part), undo)
        yield


def _sync_empty_lists_too(metric: Metric, *args: Any, **kwargs: Any) -> None:
    """Sync a Metric even where a list state is empty.

    On torch 2.0, or in an old torchmetrics, a rank with an empty list would skip the gather of the others.
    """
    for name, kind in metric._reductions.items():
        if kind is dim_zero_cat and isinstance(state := getattr(metric, name), list) and not state:
            setattr(metric, name, [torch.empty(0, device=metric.device)])  # `unsync` puts the empty list back
    type(metric)._sync_dist(metric, *args, **kwargs)


def merged(metric: Metric, states: Sequence[MetricState], as_ranks: bool = False) -> MetricState | None:
    """Merge several states into one, or return None where the Metric does not say how.

    `as_ranks` then stacks them, as a sync does: such a state can be computed, but not updated.
    """
    if len(states) == 1:
        return states[0]
    result: MetricState = {}
    unmerged = torch.clone if as_ranks else None
    for path, part in parts(metric).items():
        counts = [state[path]["count"] for state in states]
        values = {
            name: _merge_values(kind or unmerged, [state[path]["states"][name] for state in states], counts)
            for name, kind in part._reductions.items()
        }
        if any(value is None for value in values.values()):
            return None
        result[path] = {"count": sum(counts), "states": values, "extras": states[0][path]["extras"]}
    return result


def _merge_values(kind: Any, values: list[Any], counts: list[int]) -> object:
    if isinstance(values[0], list):
        return [entry for value in values for entry in value]
    if not all(isinstance(value, Tensor) for value in values):
        return None
    if kind is dim_zero_cat:
        return torch.cat(values)
    if kind is dim_zero_mean:
        return sum(value * count for value, count in zip(values, counts, strict=True)) / max(sum(counts), 1)
    if kind is dim_zero_sum:  # a default of one element may have grown on some ranks only
        return sum(values[1:], values[0])
    return None if kind is None else kind(torch.stack(values))


def since(metric: Metric, earlier: MetricState) -> MetricState | None:
    """Return the present state without the updates in `earlier`, or None where they cannot be taken out."""
    state = snapshot(metric)
    for path, part in parts(metric).items():
        now, before = state[path]["states"], earlier[path]["states"]
        state[path]["count"] -= earlier[path]["count"]
        for name, kind in part._reductions.items():
            if isinstance(now[name], list):
                now[name] = now[name][len(before[name]) :]
            elif kind is dim_zero_sum:
                now[name] = now[name] - before[name] + torch.as_tensor(part._defaults[name]).to(now[name].device)
            else:
                return None
    return state
