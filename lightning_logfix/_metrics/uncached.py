"""Lets a result be traced to a Metric that caches none: a wrapper such as `RunningMean`, or arithmetic on Metrics."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack

from torchmetrics import Metric

from lightning_logfix._metrics.state import cached_result, step_value


class _Noting:
    """Stands in for one object's `compute`. A copy or a pickle of a Metric leaves that attribute out."""

    def __init__(self, compute: Callable[..., object]) -> None:
        self.compute = compute
        self.result: object = None

    def __call__(self, *args: object, **kwargs: object) -> object:
        self.result = self.compute(*args, **kwargs)
        return self.result


def note_results(metrics: Iterable[Metric], undo: ExitStack) -> None:
    for metric in metrics:
        compute = vars(metric).get("compute")
        caches = getattr(metric, "compute_with_cache", True) and hasattr(compute, "__wrapped__")
        if compute is not None and not caches and not isinstance(compute, _Noting):
            vars(metric)["compute"] = _Noting(compute)
            undo.callback(_restore, metric)


def _restore(metric: Metric) -> None:
    if isinstance(compute := vars(metric).get("compute"), _Noting):
        vars(metric)["compute"] = compute.compute


def last_result(metric: Metric) -> object:
    """What `compute` last returned, unless it ran inside `forward`, for one batch."""
    if not isinstance(compute := vars(metric).get("compute"), _Noting):
        return cached_result(metric)
    return None if compute.result is step_value(metric) else compute.result
