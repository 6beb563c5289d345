"""Cuts the repeated sample from the arguments of each `Metric.update`, where its batch has to run whole."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import Module
from torchmetrics import Metric, MetricCollection

from lightning_logfix._lightning.distributed.sampler_padding.detect_and_undo_changes import restorer
from lightning_logfix._patch_tools.apply import wrap
from lightning_logfix._patch_tools.inventory import Patch
from lightning_logfix._torchmetrics import state as metric_state


@contextmanager
def without_last_sample(
    module: Module, metrics: Mapping[str, Metric], size: int, spared: dict[str, bool], void: set[int]
) -> Iterator[None]:
    """Drop the last of `size` samples from each Metric update whose arguments have one entry for each sample.

    `spared` gets, by each Metric's path, whether all its updates have. `void` gets the ids of those that have
    been given nothing but that sample.
    """
    restorers = {path: restorer([metric]) for path, metric in metrics.items() if size == 1}
    is_cut = False  # a wrapper passes its arguments on to the Metrics inside

    def trimmed(path: str, metric: Metric, update: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
        nonlocal is_cut
        cut = None if is_cut else _cut(metric, args, kwargs, size)
        if is_cut or cut or metric._defaults:
            spared[path] = spared.get(path, True) and (is_cut or cut is not None)
        if size == 1:
            (void.add if spared.get(path) else void.discard)(id(metric))
        if cut is None or size == 1:  # a Metric may not take no sample, so its state is put back instead
            return update(*args, **kwargs)
        is_cut = True
        try:
            return update(*cut[0], **cut[1])
        finally:
            is_cut = False

    with ExitStack() as undo:
        for path, metric in metrics.items():
            wrap(Patch.METRIC_CALLS, metric, "update", partial(trimmed, path, metric), undo)
        yield
    paths = {id(metric): path for path, metric in metrics.items()}
    for collection in metric_state.modules(module).values():
        # The members of a compute group share the state of the first, which alone is updated.
        for group in collection.compute_groups.values() if isinstance(collection, MetricCollection) else ():
            first, *others = (paths.get(id(collection._modules[name]), "") for name in group)
            spared |= {path: spared.get(path, spared[first]) for path in others if first in spared}
    for path, restore in restorers.items():
        if spared.get(path):
            restore()


def _cut(metric: Metric, args: Iterable[Any], kwargs: Mapping[str, Any], size: int) -> tuple[Any, Any] | None:
    """Return the arguments without the last sample, or None if they do not show which that is."""
    sized = [value for value in (*args, *kwargs.values()) if not _is_single(value)]
    if not all(isinstance(value, list | tuple | Tensor) and len(value) == size for value in sized):
        return None
    # In a square tensor, either dimension may be the samples'.
    if not sized or all(size > 1 and isinstance(value, Tensor) and value.shape[1:2] == (size,) for value in sized):
        return None
    cut = [v if _is_single(v) else v[:-1] for v in args], {n: v if _is_single(v) else v[:-1] for n, v in kwargs.items()}
    if size == 2 and metric._enable_grad:  # `forward` scores the batch, which `R2Score` refuses for one sample
        try:
            probe = copy.deepcopy(metric)
            probe.update(*cut[0], **cut[1])
            metric_state.compute_aside(probe)
        except Exception:
            return None
    return cut


def _is_single(value: object) -> bool:
    return value is None or isinstance(value, int | float | str) or getattr(value, "ndim", None) == 0
