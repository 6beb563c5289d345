"""Makes a DataLoader that can be re-batched out of an iterable dataset, or out of batches that are already collated."""

import copy
from collections import Counter
from collections.abc import Iterator, MutableMapping, Sequence
from contextlib import suppress
from itertools import accumulate, islice, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from lightning_logfix._batches.sizes import stacked_samples
from lightning_logfix._lightning.distributed.sampler_padding.restore_outputs import rebuilt
from lightning_logfix._verify.result import CannotRun


class Collected(NamedTuple):
    """A new DataLoader with the first samples of the user's, in the user's batches."""

    loader: DataLoader[Any]
    is_all: bool
    is_split: bool  # its samples were cut out of batches, which may not have been sound
    is_guess: bool = False  # and those do not show that their first dimension is the samples'


def collect(loader: Any, most: int, batches: float) -> Collected:
    """Read at most `most` samples, from the first so many `batches`, into a DataLoader that can be re-batched."""
    if isinstance(loader, Iterator):
        raise CannotRun(f"a {type(loader).__name__} gives its ready-made batches only once")
    is_stream = type(loader).__iter__ is DataLoader.__iter__ and isinstance(loader.dataset, IterableDataset)
    if not (is_stream and loader.batch_size):
        return _of_batches(loader, most, batches)
    wanted = int(min(most, batches * loader.batch_size))
    samples = [copy.deepcopy(sample) for sample in islice(loader.dataset, min(wanted + 1, 2**62))]  # it may reuse one
    options = {name: getattr(loader, name) for name in ("batch_size", "collate_fn", "drop_last")}
    is_all = len(samples) <= wanted or wanted < most
    count = wanted if is_all or wanted < loader.batch_size else wanted - wanted % loader.batch_size
    return Collected(DataLoader(_Copies(samples[:count]), **options), is_all, False)  # type: ignore[arg-type]


class _Copies(list[Any]):
    """A list that hands out copies of its samples, as a `collate_fn` or a step may change one in place."""

    def __getitem__(self, index: Any) -> Any:
        return copy.deepcopy(super().__getitem__(index))


def _of_batches(loader: Any, most: int, limit: float) -> Collected:
    batches: list[object] = []
    sizes: list[int] = []
    is_all, count = True, 0
    with suppress(TypeError, NotImplementedError):  # it has no length
        limit = min(limit, len(loader))  # Lightning reads no further
    for batch in islice(loader, int(min(limit, 2**62))):
        if (size := stacked_samples(_arrays(batch))) is None:
            raise CannotRun(f"its ready-made batches, of type {type(batch).__name__}, have no tensor to split")
        count += size
        if not (is_all := not batches or count <= most):
            break
        batches.append(copy.deepcopy(batch))
        sizes.append(size)
    # Batches that are padded to different lengths cannot be joined, so the commonest shape stands for all.
    shapes = [repr(_shape(batch, size)) for batch, size in zip(batches, sizes, strict=True)]
    samples_of: Counter[str] = Counter()
    for shape, size in zip(shapes, sizes, strict=True):
        samples_of[shape] += size
    commonest = max(samples_of, key=samples_of.__getitem__, default=None)
    kept = [index for index, shape in enumerate(shapes) if shape == commonest]
    first, size = (batches[kept[0]], sizes[kept[0]]) if kept else ((), 0)
    # A tensor of another length is passed on whole. So a second batch must show that it does not belong to the samples.
    has_others = any(len(array) != size for array in _arrays(first))
    if has_others and len(kept) == 1:
        raise CannotRun("its ready-made batches cannot be split, as some tensor does not have one row for each sample")
    has_labels = any(array.ndim == 1 for array in _arrays(first))
    is_guess = has_others or not has_labels or _may_list_samples(first, size)
    rows = [(batches[index], sizes[index], row) for index in kept for row in range(sizes[index])]
    bounds = pairwise(accumulate((sizes[index] for index in kept), initial=0))
    own = DataLoader(rows, batch_sampler=[list(range(*pair)) for pair in bounds], collate_fn=_joined)  # type: ignore[arg-type, var-annotated]
    return Collected(own, is_all and len(kept) == len(batches), True, is_guess)


def _arrays(batch: object) -> list[Any]:
    return [leaf for leaf in _leaves(batch) if _is_array(leaf) and leaf.ndim]


def _may_list_samples(part: object, size: int) -> bool:
    """Tell whether a list inside the batch has `size` entries with tensors, as one of images would."""
    inner = [child for child in (_children(part) or {}).values() if _children(child) is not None]
    is_here = any(isinstance(child, list | tuple) and len(child) == size for child in inner)
    return is_here or any(_may_list_samples(child, size) for child in inner)


def _is_array(part: object) -> bool:
    return type(part) is np.ndarray or (type(part) is Tensor and part.layout is torch.strided and not part.is_nested)


def _children(part: Any) -> dict[Any, Any] | None:
    """Return the parts of a container by key or index, or None for a leaf. A list of names or numbers is a leaf."""
    if isinstance(part, MutableMapping):
        return dict(part)
    is_nested = isinstance(part, list | tuple) and any(_is_array(p) or _children(p) is not None for p in part)
    return dict(enumerate(part)) if is_nested else None


def _leaves(part: Any) -> Iterator[Any]:
    if (children := _children(part)) is None:
        yield part
    for child in (children or {}).values():
        yield from _leaves(child)


def _has_rows(leaf: Any, size: int) -> bool:
    return (leaf.ndim > 0 if _is_array(leaf) else isinstance(leaf, list | tuple)) and len(leaf) == size


def _shape(part: Any, size: int) -> object:
    """Return a description of a batch that is equal for batches that can be joined.

    A part without one entry for each sample must be the same in all.
    """
    if (children := _children(part)) is not None:
        return {name: _shape(child, size) for name, child in children.items()}
    if _has_rows(part, size):
        return (tuple(part.shape[1:]), part.dtype) if _is_array(part) else type(part)
    if _is_array(part):
        return tuple(part.shape), hash(tuple(part.reshape(-1).tolist()))
    if not isinstance(part, int | float | str | list | tuple | None):
        raise CannotRun(f"its ready-made batches hold a {type(part).__name__}, which cannot be split")
    return part


def _joined(rows: Sequence[tuple[Any, int, int]]) -> object:
    """Collate samples that were cut out of batches.

    Each row is a part of a batch, that batch's size, and the sample's place in it.
    """
    first, size, _ = rows[0]
    if (children := _children(first)) is not None:
        joined = {name: _joined([(part[name], *place) for part, *place in rows]) for name in children}  # type: ignore[misc]
        return rebuilt(first, joined)
    if not _has_rows(first, size):
        return copy.deepcopy(first)
    entries = [part[row] for part, _, row in rows]
    if not _is_array(first):
        return type(first)(entries)
    return torch.stack(entries) if isinstance(first, Tensor) else np.array(entries, first.dtype)
