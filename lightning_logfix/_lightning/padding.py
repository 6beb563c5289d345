"""Finds the samples that `DistributedSampler` repeats, and keeps them out of an evaluation's last batch."""

import gc
import sys
from collections.abc import Iterator, Mapping
from types import ModuleType, SimpleNamespace
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from lightning_logfix._lightning.namespace import Namespace
from lightning_logfix._lightning.view import TrainerView
from lightning_logfix._model.errors import warn
from lightning_logfix._model.events import PaddingFound
from lightning_logfix._model.loop import Padding

_MAX_DEPTH, _MAX_WIDTH = 6, 1000  # of the search in an object that wraps a DataLoader


def find_paddings(view: TrainerView) -> dict[int, Padding]:
    """Of the evaluation that is about to start, by dataloader."""
    loop, loaders, found = view.trainer._evaluation_loop, view.dataloaders(training=False), {}
    for index, (loader, limit) in enumerate(zip(loaders, loop.max_batches, strict=False)):
        if view.world_size > 1 and (padding := _padding_of_any(loader, limit, view.namespace)) is not None:
            mixed = loop._combined_loader._mode != "sequential" and len(loaders) > 1
            found[index] = (
                padding._replace(obstacle="a CombinedLoader mixes it with other loaders") if mixed else padding
            )
    return found


def _padding_of_any(loader: object, limit: float, namespace: Namespace) -> Padding | None:
    plain = type(loader).__iter__ is DataLoader.__iter__ if isinstance(loader, DataLoader) else False
    if not plain or isinstance(getattr(loader, "dataset", None), IterableDataset):
        for inner in _loaders_inside(loader, namespace):
            if (padding := _padding(inner, limit, namespace)) is not None:
                return padding._replace(obstacle=f"{type(loader).__name__} wraps the DataLoader")
    padding = _padding(loader, limit, namespace)
    if padding is None or isinstance(loader, DataLoader):
        return padding
    return padding._replace(obstacle=f"{type(loader).__name__} is not a DataLoader")


def _loaders_inside(wrapper: object, namespace: Namespace) -> list[object]:
    """The nearest ones that it refers to: as attributes, or from a closure or a generator."""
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
    if type(sampler).__iter__ not in (DistributedSampler.__iter__, wrapper.__iter__):
        return Padding(repeats, obstacle=f"{type(sampler).__name__} orders the samples in its own way")
    if batch_sampler is not None and type(batch_sampler).__iter__ is not BatchSampler.__iter__:
        return Padding(repeats, obstacle=f"{type(batch_sampler).__name__} forms the batches in its own way")
    size = 1 if batch_sampler is None else batch_sampler.batch_size
    full, rest = divmod(sampler.num_samples, size)
    batches = full + bool(rest)
    if limit < batches or (rest and getattr(batch_sampler, "drop_last", False)):
        return None  # the repeats come last, and are never reached
    mine = sampler.rank + (sampler.num_samples - 1) * sampler.num_replicas >= len(sampler.dataset)
    return Padding(repeats, mine, batches, rest or size)


class _Trimmed(BatchSampler):
    def __init__(self, batches: BatchSampler) -> None:
        super().__init__(batches.sampler, batches.batch_size, batches.drop_last)

    def __iter__(self) -> Iterator[list[int]]:
        last = len(self) - 1
        for index, batch in enumerate(super().__iter__()):
            yield batch[:-1] if index == last else batch


class PaddingDropper:
    """Leaves a repeat out of its batch before that is collated."""

    def __init__(self, view: TrainerView) -> None:
        self._view = view
        self._trimmed: dict[int, tuple[object, BatchSampler]] = {}  # each loader, and its own batch sampler
        self._warned: set[int] = set()

    def drop(self, paddings: Mapping[int, Padding]) -> tuple[PaddingFound, dict[int, int]]:
        """Returns what is left, and by dataloader the index of this rank's batch that is all padding."""
        self.restore()
        left = {index: padding for index, padding in paddings.items() if padding.obstacle}
        whole = {i: padding for i, padding in paddings.items() if i not in left and padding.last_batch_size == 1}
        for index, padding in paddings.items():
            loader: Any = self._view.dataloaders(training=False)[index]
            if index in left and index not in self._warned and self._view.rank == 0:
                self._warned.add(index)
                warn(
                    f"LogFix(drop_padding=True) cannot drop the padding of dataloader {index}: {padding.obstacle}."
                    f" {padding.repeats} repeated sample(s) count twice. Use a plain DistributedSampler with"
                    " `batch_size=`, or evaluate on one device."
                )
            if padding.mine and index not in left | whole and id(loader) not in self._trimmed:
                self._trimmed[id(loader)] = loader, loader.batch_sampler
                _use(loader, _Trimmed(loader.batch_sampler))
        return PaddingFound(left, bool(whole)), {i: padding.batches - 1 for i, padding in whole.items() if padding.mine}

    def restore(self) -> None:
        while self._trimmed:
            _use(*self._trimmed.popitem()[1])


def _use(loader: object, batch_sampler: BatchSampler) -> None:
    vars(loader)["batch_sampler"] = batch_sampler  # `DataLoader.__setattr__` refuses
    if (workers := getattr(loader, "_iterator", None)) is not None:  # persistent ones
        workers._index_sampler = batch_sampler
