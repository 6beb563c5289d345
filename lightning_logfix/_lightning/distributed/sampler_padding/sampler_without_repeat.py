"""A batch sampler that leaves the repeated sample out, and the means to put it into a user's DataLoader."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader

from lightning_logfix._patch_tools.apply import replace
from lightning_logfix._patch_tools.inventory import Patch
from lightning_logfix._types.sampler_padding import Padding


class ShortBatches(BatchSampler):
    """A batch sampler that yields stock's batches without the last sample, which is the repeat."""

    def __init__(self, batches: Any, padding: Padding, trims: Callable[[], bool]) -> None:
        super().__init__(batches.sampler, batches.batch_size, batches.drop_last)
        self._padding, self._trims = padding, trims
        self.replaced: dict[int, list[int]] = {}  # stock's batches, by index, in place of which others went out

    def __iter__(self) -> Iterator[list[int]]:
        self.replaced, batches = {}, super().__iter__()
        for index, batch in enumerate(batches):
            if index == self._padding.short_batch and self._trims():
                self.replaced = dict(enumerate([batch, *batches], index))
                samples = [sample for own in self.replaced.values() for sample in own][:-1]
                yield from filter(None, (samples[: len(batch) - 1], samples[len(batch) - 1 :]))
            else:
                yield batch

    def size_of(self, index: int) -> int:
        """Return the number of samples in that batch."""
        return self._padding.size_of(index) - (index == self._padding.short_batch and index in self.replaced)


def use_batch_sampler(loader: Any, batch_sampler: BatchSampler, undo: ExitStack) -> None:
    """Give a DataLoader, and its persistent workers, other batches until `undo` closes."""

    def tell_workers() -> None:
        if (workers := getattr(loader, "_iterator", None)) is not None:
            workers._index_sampler = loader.batch_sampler

    undo.callback(tell_workers)
    replace(Patch.BATCH_SAMPLER, loader, "batch_sampler", batch_sampler, undo)
    tell_workers()


def load_batch(loader: DataLoader[Any], samples: list[int]) -> object:
    """Load one batch as the loader would. A generator of its own spares the global random state."""
    settings = {name: getattr(loader, name) for name in ("collate_fn", "worker_init_fn", "multiprocessing_context")}
    workers = min(loader.num_workers, 1)
    [batch] = DataLoader(
        loader.dataset, batch_sampler=[samples], num_workers=workers, generator=torch.Generator(), **settings
    )
    return batch
