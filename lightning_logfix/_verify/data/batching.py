"""Picks samples from a DataLoader by index, and groups them into other batches."""

import copy
import itertools
import random
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from lightning_logfix._batches.sizes import iterates_as

Batches = list[list[object]]  # of indices into the data set
_MOST_BATCHES = 10**7  # a sampler with more stands for an endless one


class PlannedBatchSampler(list[list[object]]):
    """A batch sampler that knows if it was used. A DataLoader's subclass may ignore it."""

    was_read = False

    def __iter__(self) -> Iterator[list[object]]:
        self.was_read = True
        return super().__iter__()


def has_own_batches(loader: Any) -> bool:
    """Tell whether a loader's samples cannot be fetched by index, in batches of another size."""
    is_indexed = isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)
    return not is_indexed or loader.batch_sampler is None


def obstacle_of(loader: Any) -> str | None:
    """Return why a loader's indices cannot be listed, or None if they can."""
    try:
        return "its sampler has no end" if len(loader) > _MOST_BATCHES else None
    except TypeError:
        return "its sampler has no length"


class Samples:
    """One DataLoader's samples, as one process would get them. `limit` is the Trainer's, as `limit_val_batches`."""

    def __init__(self, loader: Any, after_ranks: bool, limit: float = 1.0) -> None:
        self._loader, own = loader, loader.batch_sampler
        self.is_plain = iterates_as(own, BatchSampler)
        self.left_out: list[object] = []
        if self.is_plain:
            indices = _of_all_ranks(own.sampler, loader.dataset)
            kept = _kept_of(len(indices), own)
            self._batches, self.left_out = _cut(indices[:kept], itertools.repeat(own.batch_size)), indices[kept:]
        else:
            self._batches = [list(batch) for batch in own]
        if (most := limit if isinstance(limit, int) else int(limit * len(self._batches))) < len(self._batches):
            self._batches, self.left_out = self._batches[:most], []
        self.count = self.total = sum(map(len, self._batches))
        if after_ranks and not (self.is_plain and isinstance(own.sampler, DistributedSampler)):
            self.total = max(self.count, len(loader.dataset))  # the user's sampler may give one rank's share
        self.has_more = False  # than `total`, as a stream may
        self.is_split = False  # out of ready-made batches
        self.split_is_guess = False  # their first dimension may be time or channels
        self.batch_size = min(self.count, len(self._batches[0])) if self._batches else 0
        self.largest_batch = max(map(len, self._batches), default=0)
        self.is_shuffled = self.is_plain and _shuffles(own.sampler)

    def use(self, dataset: object) -> None:
        """Read the samples from this data set. The user's loader stays as it is."""
        self._loader = copy.copy(self._loader)
        vars(self._loader)["dataset"] = dataset

    def can_be_rebatched(self) -> bool:
        """Tell whether the loader follows a new batch sampler. A subclass may not, such as one that zips others."""
        if iterates_as(self._loader, DataLoader):
            return True
        planned = PlannedBatchSampler(self._batches[:1])
        next(iter(self.loader(planned)), None)  # type: ignore[call-overload]
        return planned.was_read

    def draw(self, count: int, among: Batches | None = None, widest: int | None = None) -> Batches:
        """Pick at most `count` samples from across the set, in the user's order and batch size, always the same ones.

        `among` is an earlier draw. Its batch number `widest` is always taken, and comes first.
        """
        pool = among or self._batches
        if count >= (total := sum(map(len, pool))):
            return pool
        kept, rest = ([], pool) if widest is None else ([pool[widest]], pool[:widest] + pool[widest + 1 :])
        if not self.is_plain:  # its batches may belong together, as buckets of one length do
            batches = kept + _spread(rest, max(1, count * len(pool) // total) - len(kept))
            sizes = itertools.accumulate(map(len, batches))
            return [batch for batch, size in zip(batches, sizes, strict=True) if size <= count] or [batches[0][:count]]
        if count > self.batch_size and self.count % self.batch_size == 0:
            count -= count % self.batch_size  # the module has never seen a short batch
        first = flat(kept)[:count]
        return _cut(first + _spread(flat(rest), count - len(first)), itertools.repeat(self.batch_size))

    def loader(self, batches: Batches | BatchSampler, batch_size: int | None = None) -> object:
        """Return a copy of the user's loader, with its class and its `collate_fn`, that gives these batches."""
        loader = copy.copy(self._loader)
        sampler = batches.sampler if isinstance(batches, BatchSampler) else flat(batches[:])
        changes: dict[str, object] = {
            "batch_sampler": batches,
            "sampler": sampler,
            "drop_last": False,
            "pin_memory": False,
        }
        if batch_size is not None and loader.batch_size is not None:
            changes["batch_size"] = batch_size  # a step may read it
        # Workers start slowly, and hide their memory. One is kept where the data set is opened in it.
        prepares = getattr(getattr(loader.worker_init_fn, "func", loader.worker_init_fn), "__name__", None)
        workers = min(loader.num_workers, 0 if prepares in (None, "pl_worker_init_function") else 1)
        changes |= {"num_workers": workers, "persistent_workers": False, "_iterator": None, "timeout": 0}
        vars(loader).update(changes)  # `DataLoader.__setattr__` refuses
        return loader


def _of_all_ranks(sampler: Any, dataset: object) -> list[object]:
    if not isinstance(sampler, DistributedSampler):
        return list(sampler)
    source: Any = sampler.dataset  # in Lightning's wrapper, the user's own sampler
    is_wrapper = source is not dataset and type(source).__name__ == "_DatasetSamplerWrapper"
    return [source[i] if is_wrapper else i for i in range(len(source))]


def _kept_of(count: int, batches: Any) -> int:
    """Return how many samples the ranks' batches have, with `drop_last` in the sampler or the batch sampler."""
    sampler = batches.sampler
    ranks, each = (sampler.num_replicas, sampler.num_samples) if isinstance(sampler, DistributedSampler) else (1, count)
    return min(count, ranks * (each - each % batches.batch_size * batches.drop_last))


def _shuffles(sampler: object) -> bool:
    return isinstance(sampler, RandomSampler | SubsetRandomSampler | WeightedRandomSampler) or (
        isinstance(sampler, DistributedSampler) and sampler.shuffle
    )


def flat(batches: Batches) -> list[object]:
    return [index for batch in batches for index in batch]


def _cut(indices: Sequence[object], sizes: Iterable[int]) -> Batches:
    rest = iter(indices)
    return list(itertools.takewhile(len, (list(itertools.islice(rest, size)) for size in sizes)))


def _spread(items: Sequence[Any], count: int) -> list[Any]:
    """Pick one item from each of `count` stretches. A fixed stride could meet labels that alternate."""
    chance, edges = random.Random(0), [len(items) * i // max(count, 1) for i in range(count + 1)]
    return [items[chance.randrange(start, end)] for start, end in itertools.pairwise(edges)]


def as_one(batches: Batches) -> Batches:
    return [flat(batches)]


def some_of(batches: Batches) -> Batches:
    """Return about a third of the samples, in batches of the same size."""
    indices = shuffled(flat(batches))
    size = len(batches[0])
    count = max(len(indices) // 3 // size * size, min(size, len(indices) - 1))
    return _cut(indices[:count], itertools.repeat(size))


def shuffled(indices: list[object]) -> list[object]:
    random.Random(0).shuffle(other := list(indices))
    return other


def uneven(batches: Batches) -> Batches:
    """Shuffle the samples into batches whose sizes double. A batch of one is avoided, as `squeeze()` breaks on it."""
    indices = shuffled(flat(batches))
    sizes: list[int] = []
    size = 2 if len(indices) > 4 else 1
    while not sizes or len(indices) - sum(sizes) > 2 * size:
        sizes.append(size)
        size = 2 * size + 1
    return _cut(indices, [*sizes, len(indices)])
