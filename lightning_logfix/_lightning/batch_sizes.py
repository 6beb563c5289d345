"""Tells how many samples each batch of a dataloader holds, where Lightning only looks at the first tensor."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from itertools import islice
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, default_collate

from lightning_logfix._model.values import Number

_MAX_PARTS, _MAX_DEPTH = 16, 3


class _Length(NamedTuple):
    """One length in a batch: of a list, or of a tensor's dimension."""

    path: tuple[Any, ...]
    dimension: int
    rank: int  # the lower, the likelier it counts samples: labels, then lists, then first and second dimensions

    def of(self, batch: Any) -> int:
        """0 if this batch has no such part."""
        try:
            for name in self.path:
                batch = batch[name] if isinstance(batch, list | tuple | Mapping) else getattr(batch, name)
            return batch.shape[self.dimension] if isinstance(batch, Tensor) else len(batch)
        except (AttributeError, LookupError, TypeError):
            return 0


_LABELS, _LIST, _FIRST, _SECOND = range(4)


def _lengths(part: Any, path: tuple[Any, ...] = ()) -> Iterator[_Length]:
    children: Any = ()
    if isinstance(part, Tensor):
        if part.ndim and not part.is_nested:
            yield _Length(path, 0, _LABELS if part.ndim == 1 else _FIRST)
            yield from [_Length(path, 1, _SECOND)] * (part.ndim > 1)
    elif isinstance(part, Mapping):
        children = part.items()
    elif isinstance(part, list | tuple):
        yield _Length(path, 0, _LIST)
        children = enumerate(part)
    elif is_dataclass(part):
        children = ((field.name, getattr(part, field.name, None)) for field in fields(part))
    for name, child in islice(children, _MAX_PARTS if len(path) < _MAX_DEPTH else 0):
        yield from _lengths(child, (*path, name))


class BatchSizes:
    """Follows one pass over a dataloader, from its batch `index` on. `loader` is None if several make up a batch."""

    def __init__(self, loader: Any, index: int) -> None:
        self._batches: Any = loader.batch_sampler if _is_dataloader(loader) else None
        size = getattr(self._batches, "batch_size", None)
        self._is_regular = hasattr(self._batches, "size_of") or iterates_as(self._batches, BatchSampler)
        self.one_by_one = size == 1  # a dataset of whole batches looks the same
        self.usual: int | None = size if self._is_regular and isinstance(size, int) and size > 1 else None
        self._stacks = self._batches is not None and loader.collate_fn is default_collate
        self._samples: int | None = None
        if self.usual and not isinstance(loader.dataset, IterableDataset) and getattr(loader, "in_order", True):
            with suppress(TypeError, NotImplementedError):  # it has no length
                self._samples = len(loader.batch_sampler.sampler) if len(loader) == len(loader.batch_sampler) else None
        self._is_mixed = loader is None  # its parts may run short at different times
        self.index = index - 1
        self._counting: list[_Length] | None = None
        self._guess: Number | None = None
        self._guess_varies = False
        self.has_mended = False

    def samples(self, batch: object) -> int | None:
        """Of the current batch, or None if neither the dataloader nor the batch shows it."""
        if self._samples is not None and self.usual:
            left = self._samples - self.index * self.usual
            dealt = self._batches.size_of(self.index) if hasattr(self._batches, "size_of") else min(self.usual, left)
            if dealt <= 0:
                return None
            if self._stacks or any(length.of(batch) == dealt for length in _lengths(batch)):
                return dealt
            return min(dealt, self._common_length(batch) or dealt)  # a `collate_fn` may leave samples out
        if self._counting is None:
            self._counting = self._choose(batch)
        if self._counting:
            return min(filter(None, [length.of(batch) for length in self._counting]), default=None)
        return self._common_length(batch) if self._is_mixed else None

    def _choose(self, batch: object) -> list[_Length]:
        """The lengths that count the samples, as far as the first batch shows."""
        lengths = list(_lengths(batch))
        full = [length for length in lengths if length.of(batch) == self.usual]
        # The pair `(x, y)` has the length of a batch of two.
        best = min((length.rank for length in full if length.path), default=_LIST)
        if full or self._is_mixed or self._common_length(batch) is None:
            return [length for length in full if length.rank == best or not length.path]
        return [next(length for length in lengths if length.rank in (_LABELS, _FIRST))]

    def _common_length(self, batch: object) -> int | None:
        """The first dimension of its tensors, if they agree on it and it cannot be time."""
        first = [length for length in _lengths(batch) if length.rank in (_LABELS, _FIRST)]
        is_sure = self._stacks or any(length.rank == _LABELS for length in first)
        found = {length.of(batch) for length in first}
        return (found.pop() or None) if is_sure and len(found) == 1 else None

    def weight(self, batch: object, guess: Number) -> Number:
        """Lightning's guess, scaled down for a short batch if the guess never changes.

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


def _is_dataloader(loader: object) -> bool:
    return isinstance(loader, DataLoader)


def iterates_as(thing: object, base: type) -> bool:
    """It gives what torch's class of that kind gives. torchdata's stateful ones do too."""
    method = getattr(type(thing), "__iter__", None)
    return isinstance(thing, base) and str(getattr(method, "__module__", "")).startswith(("torch.", "torchdata."))
