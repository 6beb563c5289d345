"""Notes the calls of a Metric's `update` and `compute`, which `forward` makes too.

torchmetrics keeps both as attributes of the object, and leaves them out of copies and pickles. So the stand-ins reach
no checkpoint. They only copy and append, which `torch.compile` can trace.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any

from torchmetrics import Metric
from torchmetrics.aggregation import BaseAggregator
from torchmetrics.retrieval.base import RetrievalMetric

from lightning_logfix._patch_tools.apply import StandIn
from lightning_logfix._patch_tools.inventory import Patch
from lightning_logfix._torchmetrics import state as metric_state
from lightning_logfix._torchmetrics.mean_weights import is_plain_mean
from lightning_logfix._types.metric_state import MetricState
from lightning_logfix._utils.nested_values import copied_tensors

Arguments = tuple[tuple[object, ...], dict[str, object]]
# The Metric, what it returned and a copy of that; its states after that batch alone, and what `_Update` has noted.
BatchResult = tuple[Metric, object, object, dict[str, Any], Any]


class MetricCalls:
    """What the watched Metrics have done in the current batch, or since the last one."""

    def __init__(self) -> None:
        self.in_batch = self.between_batches = False  # nothing is noted until one is set
        self.computed: list[tuple[Metric, object, object]] = []  # between batches: each result, and a copy of it
        self.computed_means: dict[int, MetricState] = {}  # what each `MeanMetric` among those held then
        self.results: list[BatchResult] = []
        self.means: list[tuple[Metric, object]] = []  # a `MeanMetric`'s value; None unless it is one without a weight
        self.updates: list[tuple[Metric, Arguments]] = []  # of the Metrics whose states cannot be merged
        self._computes: dict[int, _Compute] = {}
        self.undo = ExitStack()

    def watch(self, metrics: Iterable[Metric]) -> None:
        """Record these Metrics' calls, until `close`."""
        for metric in metrics:
            if id(metric) not in self._computes and "compute" in vars(metric):
                self._computes[id(metric)] = compute = _Compute(self, metric)
                if is_plain_mean(metric):
                    _MeanUpdate(compute)
                elif metric_state.is_single(metric) and not metric_state.can_merge(metric):
                    _Update(compute)

    def close(self) -> None:
        self.in_batch, self.between_batches, self._computes = False, False, {}
        self.clear()
        self.undo.close()

    def before_empty_read(self, metric: Metric, action: Callable[[], None] | None) -> None:
        """Run `action` whenever the Metric is about to be computed while it has no data. None removes it."""
        if (compute := self._computes.get(id(metric))) is not None:
            compute.before_empty_read = action

    def reads(self, metric: Metric) -> int:
        """Return how often the Metric's `compute` has been called outside a batch."""
        return compute.reads if (compute := self._computes.get(id(metric))) is not None else 0

    def clear(self) -> None:
        self.results, self.means, self.updates, self.computed = [], [], [], []


class _MetricMethod(StandIn):
    def __init__(self, calls: MetricCalls, metric: Metric, name: str) -> None:
        self.calls, self.metric = calls, metric
        super().__init__(Patch.METRIC_CALLS, metric, name, calls.undo)


class _Compute(_MetricMethod):
    def __init__(self, calls: MetricCalls, metric: Metric) -> None:
        self.caches, self.is_single = caches_result(metric), metric_state.is_single(metric)
        self.gives_scores = self.is_single and _gives_scores(metric)
        self.spares_states = metric_state.spares_states(metric)
        self.is_mean = is_plain_mean(metric)
        self.result: object = None
        self.reads = 0
        self.given: object = None  # to the last `update`
        self.before_empty_read: Callable[[], None] | None = None
        super().__init__(calls, metric, "compute")

    def __call__(self, *args: object, **kwargs: object) -> object:
        metric = self.metric
        # A `MeanMetric` that was given one number only passes it through.
        is_score = self.gives_scores and not (self.is_mean and _is_one_number(self.given))
        if is_score and self.calls.in_batch and metric_state.is_in_forward(metric):
            states = {name: _kept(getattr(metric, name), self.spares_states) for name in metric._defaults}
            result = self.method(*args, **kwargs)
            self.calls.results.append((metric, result, _copied_result(result), states, self.given))
        else:
            if self.before_empty_read is not None and not metric._update_count:
                self.before_empty_read()
            result = self.method(*args, **kwargs)
            if not self.calls.in_batch:  # in a compiled step, a count would compile again
                self.reads += 1
            if self.calls.between_batches and self.is_single and not metric_state.is_in_forward(metric):
                self.calls.computed.append((metric, result, _copied_result(result)))
                if self.is_mean:
                    self.calls.computed_means[id(metric)] = metric_state.snapshot(metric)
        if not self.caches:
            self.result = result
        return result


class _Update(_MetricMethod):
    def __init__(self, compute: _Compute) -> None:
        self.compute = compute
        super().__init__(compute.calls, compute.metric, "update")

    def __call__(self, *args: Any, **kwargs: Any) -> object:
        metric = self.metric
        updates_twice = metric.full_state_update is not False or metric.dist_sync_on_step  # in each `forward`
        if self.calls.in_batch and not (updates_twice and metric_state.is_in_forward(metric)):
            self.note(args, kwargs)
        return self.method(*args, **kwargs)

    def note(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = self.compute.given = copied_tensors(args), copied_tensors(kwargs)
        self.calls.updates.append((self.metric, given))


class _MeanUpdate(_Update):
    def note(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        value = args[0] if args else kwargs.get("value")
        weight = args[1] if len(args) > 1 else kwargs.get("weight")
        is_one = isinstance(value, (int, float)) or getattr(value, "shape", None) in ((), (1,), (1, 1))
        given = self.compute.given = copied_tensors(value) if is_one and weight is None else None
        # With a dimension, it may be the one sample that a mask has picked.
        self.calls.means.append((self.metric, None if getattr(given, "ndim", 0) else given))


def _gives_scores(metric: Metric) -> bool:
    """Tell whether the Metric's result over all the data should replace the mean of its batch results.

    Not for an aggregation other than a mean, which only passes a value through, nor for retrieval, whose indexes often
    start anew in each batch.
    """
    is_other = isinstance(metric, BaseAggregator | RetrievalMetric) or not metric_state.has_only_states(metric)
    return is_plain_mean(metric) or not is_other


def _is_one_number(value: object) -> bool:
    return isinstance(value, (int, float)) or getattr(value, "ndim", 1) == 0


def _kept(state: object, is_spared: bool) -> object:
    """Copy a batch's state, unless it is a tensor that `compute` is known to spare. `forward` only replaces those.

    A list's entries may be the step's own tensors, which it may go on to change.
    """
    return state if is_spared and not isinstance(state, list) else copied_tensors(state)


def _copied_result(result: object) -> object:
    if isinstance(result, Mapping):  # of any class
        return {label: _copied_result(entry) for label, entry in result.items()}
    return copied_tensors(result)


def caches_result(metric: Metric) -> bool:
    """Tell whether the Metric caches what `compute` returns.

    A wrapper such as `RunningMean` does not, nor does arithmetic on Metrics.
    """
    compute = vars(metric).get("compute")
    while isinstance(compute, StandIn):
        compute = compute.method
    return getattr(metric, "compute_with_cache", True) and hasattr(compute, "__wrapped__")


def last_result(metric: Metric) -> object:
    """Return what `compute` last returned, unless it ran inside `forward`, for one batch."""
    compute = vars(metric).get("compute")
    while isinstance(compute, StandIn) and not isinstance(compute, _Compute):
        compute = compute.method
    if not isinstance(compute, _Compute) or compute.caches:
        return metric_state.cached_result(metric)
    return None if compute.result is metric_state.step_value(metric) else compute.result
