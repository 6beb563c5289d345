"""Tells how many samples each batch of a dataloader holds, where Lightning only looks at the first tensor."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, default_collate

from lightning_logfix._batches.contents import attribute_or_none, parts_of
from lightning_logfix._types.values import Number
from lightning_logfix._utils.access_paths import Path, part_at

_LABELS, _LIST, _FIRST, _SECOND = range(4)


class _Length(NamedTuple):
    """One length in a batch: of a list, or of a tensor's dimension."""

    path: Path
    dimension: int
    rank: int  # the lower, the likelier it counts samples: labels, then lists, then first and second dimensions

    def of(self, batch: object) -> int:
        """Return this length in the batch, or 0 if the batch has no such part."""
        try:
            part = part_at(batch, self.path)
            return part.shape[self.dimension] if isinstance(part, Tensor) else len(part)
        except (AttributeError, LookupError, TypeError):
            return 0


def _lengths(batch: object) -> Iterator[_Length]:
    for path, part in parts_of(batch):
        if isinstance(part, Tensor) and part.ndim and not part.is_nested:
            yield _Length(path, 0, _LABELS if part.ndim == 1 else _FIRST)
            yield from [_Length(path, 1, _SECOND)] * (part.ndim > 1)
        elif isinstance(part, list | tuple):
            yield _Length(path, 0, _LIST)


def likely_samples(batch: object) -> int | None:
    """Guess the number of samples from the form of a batch of graphs, of images in a list, or of time-major data."""
    parts = list(parts_of(batch))
    tensors = [part for _, part in parts if isinstance(part, Tensor) and part.ndim and not part.is_nested]
    for path, part in parts:
        graphs = part if path[-1:] == ("num_graphs",) else attribute_or_none(part, "num_graphs")
        if isinstance(graphs, int):
            return graphs
        if path[-1:] == ("ptr",) and isinstance(part, Tensor):
            return len(part) - 1
        # A pair of inputs and targets has one first dimension too, but then that is no number of channels.
        images = part if isinstance(part, list | tuple) else ()
        if images and all(attribute_or_none(image, "ndim") == 3 and len(image) in (1, 3) for image in images):
            return len(images)
    labels = [len(part) for part in tensors[1:] if part.ndim == 1]
    is_time_major = bool(labels) and tensors[0].shape[1:2] == (labels[0],) and len(tensors[0]) not in labels
    return labels[0] if is_time_major else None


def stacked_samples(arrays: Iterable[Any]) -> int | None:
    """Guess a batch's number of samples as the commonest first dimension of its tensors and arrays."""
    lengths = Counter(map(len, arrays))
    return max(lengths, key=lengths.__getitem__, default=None)


class BatchSizes:
    """Counts the samples in each batch of one pass over a dataloader, from its batch `index` on.

    `loader` is None if several dataloaders make up a batch.
    """

    def __init__(self, loader: Any, index: int) -> None:
        self._batches: Any = getattr(loader, "batch_sampler", None) if isinstance(loader, DataLoader) else None
        size = getattr(self._batches, "batch_size", None)
        self._is_regular = hasattr(self._batches, "size_of") or iterates_as(self._batches, BatchSampler)
        self.one_by_one = size == 1  # a dataset of whole batches looks the same
        self.usual: int | None = size if self._is_regular and isinstance(size, int) and size > 1 else None
        self.stacks = self._batches is not None and loader.collate_fn is default_collate
        self._samples: int | None = None
        if self.usual and not isinstance(loader.dataset, IterableDataset) and getattr(loader, "in_order", True):
            with suppress(TypeError, NotImplementedError):  # it has no length
                self._samples = len(loader.batch_sampler.sampler) if len(loader) == len(loader.batch_sampler) else None
        self.is_mixed = loader is None  # several dataloaders, which may run short at different times
        self.index = index - 1
        self._counting: list[_Length] | None = None
        self._guess: Number | None = None
        self._guess_varies = False
        self.has_mended = False

    def samples(self, batch: object) -> int | None:
        """Return the current batch's number of samples, or None if neither the dataloader nor the batch shows it."""
        if self._samples is not None and self.usual:
            left = self._samples - self.index * self.usual
            dealt = self._batches.size_of(self.index) if hasattr(self._batches, "size_of") else min(self.usual, left)
            if dealt <= 0:
                return None
            if self.stacks or any(length.of(batch) == dealt for length in _lengths(batch)):
                return dealt
            return min(dealt, self._common_length(batch) or dealt)  # a `collate_fn` may leave samples out
        if self._counting is None:
            self._counting = self._choose(batch)
        if self._counting:
            return min(filter(None, [length.of(batch) for length in self._counting]), default=None)
        return self._common_length(batch) if self.is_mixed else None

    def _choose(self, batch: object) -> list[_Length]:
        """Pick the lengths that count the samples, as far as the first batch shows."""
        lengths = list(_lengths(batch))
        full = [length for length in lengths if length.of(batch) == self.usual]
        # The pair `(x, y)` has the length of a batch of two.
        best = min((length.rank for length in full if length.path), default=_LIST)
        if full or self.is_mixed or self._common_length(batch) is None:
            return [length for length in full if length.rank == best or not length.path]
        return [next(length for length in lengths if length.rank in (_LABELS, _FIRST))]

    def _common_length(self, batch: object) -> int | None:
        """Return the first dimension of the batch's tensors, if they agree on it and it cannot be time."""
        first = [length for length in _lengths(batch) if length.rank in (_LABELS, _FIRST)]
        is_sure = self.stacks or any(length.rank == _LABELS for length in first)
        found = {length.of(batch) for length in first}
        return (found.pop() or None) if is_sure and len(found) == 1 else None

    def weight(self, batch: object, guess: Number) -> Number:
        """Return the batch's weight: Lightning's guess of its size, scaled for a short batch if it never changes.

        A guess that varies, such as a count of nodes, may be the right weight.
        """
        is_first = self._guess is None
        self._guess_varies |= not is_first and guess != self._guess
        self._guess = guess
        if self._guess_varies or not self.usual or (samples := self.samples(batch)) in (None, self.usual):
            return guess
        assert samples is not None
        if is_first and (guess == samples or all(length.of(batch) != samples for length in _lengths(batch))):
            self._guess_varies = guess == samples  # a batch that has lent a sample may be as long as the last
            return guess  # no other batch shows whether it varies
        self.has_mended = True
        return guess * samples / self.usual


def iterates_as(thing: object, base: type) -> bool:
    """Tell whether `thing` is a `base` whose `__iter__` is torch's own, or that of torchdata's stateful classes."""
    method = getattr(type(thing), "__iter__", None)
    return isinstance(thing, base) and str(getattr(method, "__module__", "")).startswith(("torch.", "torchdata."))
