"""Caches what is known of each `self.log` call site, so that its later calls need no checks."""

from torch import Tensor
from torchmetrics import Metric

from lightning_logfix._capture.cuda_graphs import RawCall
from lightning_logfix._capture.resolve import LogArguments
from lightning_logfix._types.keys import Key
from lightning_logfix._types.packed_log_calls import CallSignature


class Sites:
    """The resolved call sites of one stage and dataloader."""

    def __init__(self) -> None:
        self.fast: dict[tuple[object, ...], CallSignature] = {}
        self.latest: dict[str, tuple[RawCall, object, type, CallSignature]] = {}  # by name, one entry of `fast`
        self.keys: dict[tuple[LogArguments, int], Key] = {}
        self.signatures: dict[tuple[object, ...], CallSignature] = {}
        self.metrics: dict[tuple[object, ...], tuple[Key, list[CallSignature]]] = {}  # with a scalar step value
        self.blocks: dict[tuple[object, ...], list[CallSignature]] = {}


def metric_site(raw: RawCall, metric: Metric, step_value: object) -> tuple[object, ...] | None:
    """Return the cache key for a call that logs a Metric.

    It is None if the step value is neither a scalar tensor nor absent, or if an argument cannot be hashed.
    """
    if step_value is not None and not (type(step_value) is Tensor and not step_value.ndim):
        return None
    site = raw, id(metric), getattr(step_value, "dtype", None)
    try:
        hash(site)
    except TypeError:
        return None
    return site
