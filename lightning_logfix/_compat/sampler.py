"""Finds the sample that `DistributedSampler` repeats on this rank, and keeps it out of the last batch."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch.utils.data import BatchSampler, DistributedSampler

from lightning_logfix._compat.namespace import Namespace


class Padding(NamedTuple):
    repeats: int  # over all ranks
    mine: bool = False  # this rank's last sample is one of them
    batches: int = 0
    last_batch_size: int = 0
    obstacle: str | None = None  # why the repeat cannot be found


def find_padding(loader: Any, limit: float, namespace: Namespace) -> Padding | None:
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


def trim_last_sample(loader: Any) -> Callable[[], None]:
    """Leave the loader's last sample out, before it is collated. Returns the function that undoes it."""
    stock = loader.batch_sampler

    def use(batch_sampler: BatchSampler) -> None:
        vars(loader)["batch_sampler"] = batch_sampler  # `DataLoader.__setattr__` refuses
        if getattr(loader, "_iterator", None) is not None:  # persistent workers
            loader._iterator._index_sampler = batch_sampler

    use(_Trimmed(stock))
    return lambda: use(stock)
