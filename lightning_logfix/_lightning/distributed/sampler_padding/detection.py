"""Finds the samples that `DistributedSampler` repeats in an evaluation."""

import gc
import sys
from types import ModuleType, SimpleNamespace
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from lightning_logfix._batches.sizes import iterates_as
from lightning_logfix._lightning.distributed.collectives import uses_torch
from lightning_logfix._lightning.namespace import Namespace
from lightning_logfix._lightning.trainer.view import TrainerView
from lightning_logfix._types.sampler_padding import Padding

_MAX_DEPTH, _MAX_WIDTH = 6, 1000  # of the search in an object that wraps a DataLoader


def find_paddings(view: TrainerView) -> dict[int, Padding]:
    """Return, by dataloader index, the repeated samples of the evaluation that is about to start."""
    loop, loaders, found = view.trainer._evaluation_loop, view.dataloaders(training=False), {}
    for index, (loader, limit) in enumerate(zip(loaders, loop.max_batches, strict=False)):
        if view.world_size > 1 and (padding := _padding_of_any(loader, limit, view.namespace)) is not None:
            found[index] = padding._replace(obstacle=_obstacle_in_loop(view) or padding.obstacle)
    return found


def _obstacle_in_loop(view: TrainerView) -> str | None:
    """Return why this evaluation loop cannot leave a repeat out, or None if it can."""
    if view.trainer._evaluation_loop._combined_loader._mode != "sequential":
        return "a CombinedLoader makes its batches"
    if view.draws_own_batches(training=False):
        return "the step draws its own batches"
    return None if uses_torch(view) else f"{type(view.trainer.strategy).__name__} gathers in its own way"


def _padding_of_any(loader: object, limit: float, namespace: Namespace) -> Padding | None:
    if not iterates_as(loader, DataLoader) or isinstance(getattr(loader, "dataset", None), IterableDataset):
        for inner in _loaders_inside(loader, namespace):
            if (padding := _padding(inner, limit, namespace)) is not None:
                return padding._replace(obstacle=f"{type(loader).__name__} wraps the DataLoader")
    padding = _padding(loader, limit, namespace)
    if padding is None or isinstance(loader, DataLoader):
        return padding
    return padding._replace(obstacle=f"{type(loader).__name__} is not a DataLoader")


def _loaders_inside(wrapper: object, namespace: Namespace) -> list[object]:
    """Return the nearest DataLoaders that an object refers to: as attributes, or from a closure or a generator."""
    root = namespace.root
    elsewhere = (type, ModuleType, Tensor, Module, root.Trainer, root.LightningDataModule)
    level: list[Any] = [wrapper]
    seen = {id(wrapper), *(id(vars(module)) for module in [*sys.modules.values()] if type(module) is ModuleType)}
    for _ in range(_MAX_DEPTH):
        found = {id(inner): inner for inner in gc.get_referents(*level[:_MAX_WIDTH]) if id(inner) not in seen}
        level = [inner for inner in found.values() if not issubclass(type(inner), elsewhere)]
        if loaders := [inner for inner in level if issubclass(type(inner), DataLoader)]:
            return loaders
        # `map` and a generator expression keep only the loader's iterator.
        if samplers := [inner._index_sampler for inner in level if issubclass(type(inner), _BaseDataLoaderIter)]:
            return [
                SimpleNamespace(**{"batch_sampler" if isinstance(s, BatchSampler) else "sampler": s}) for s in samplers
            ]
        seen.update(found)
    return []


def _padding(loader: object, limit: float, namespace: Namespace) -> Padding | None:
    batch_sampler = getattr(loader, "batch_sampler", None)
    candidates = (batch_sampler, getattr(batch_sampler, "sampler", None), getattr(loader, "sampler", None))
    sampler: Any = next((found for found in candidates if isinstance(found, DistributedSampler)), None)
    if sampler is None or sampler.total_size <= len(sampler.dataset):
        return None
    repeats = sampler.total_size - len(sampler.dataset)
    wrapper = namespace.module("trainer.connectors.data_connector").DistributedSamplerWrapper
    if not iterates_as(sampler, DistributedSampler) and type(sampler).__iter__ is not wrapper.__iter__:
        return Padding(repeats, obstacle=f"{type(sampler).__name__} orders the samples in its own way")
    if batch_sampler is not None and not iterates_as(batch_sampler, BatchSampler):
        return Padding(repeats, obstacle=f"{type(batch_sampler).__name__} forms the batches in its own way")
    if getattr(loader, "num_workers", 0) > 1 and not getattr(loader, "in_order", True):
        return Padding(repeats, obstacle="its workers deliver the batches in any order")
    size = 1 if batch_sampler is None else batch_sampler.batch_size
    full, rest = divmod(sampler.num_samples, size)
    batches = full + bool(rest)
    if limit < batches or (rest and getattr(batch_sampler, "drop_last", False)):
        return None  # the repeats come last, and are never reached
    mine = sampler.rank + (sampler.num_samples - 1) * sampler.num_replicas >= len(sampler.dataset)
    source = sampler.rank + repeats - sampler.num_replicas
    return Padding(repeats, mine, batches, rest or size, size, sampler.rank, source)
