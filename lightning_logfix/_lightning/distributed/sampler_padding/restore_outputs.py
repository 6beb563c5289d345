"""Puts the repeated sample back into the outputs that a module or callback has collected in lists.

Code at the epoch's end may count on stock's lengths, as when it gathers all ranks' outputs and cuts the repeats off.
The repeat is another rank's first sample, so its outputs come from that rank's first batch. Nothing runs again.
"""

import copy
import pickle
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchmetrics import CatMetric
from torchmetrics.utilities.data import dim_zero_cat

from lightning_logfix._lightning.distributed.sampler_padding.detect_and_undo_changes import rows_of
from lightning_logfix._lightning.distributed.sampler_padding.uneven_gathers import placed
from lightning_logfix._types.sampler_padding import Padding
from lightning_logfix._user_code.held_values import held_by
from lightning_logfix._utils.access_paths import Path
from lightning_logfix._utils.nested_values import mapped

_MOST_ENTRIES = 100  # of a list, to look at for the samples


class ListSlice(NamedTuple):
    """The part of a list that one batch has added."""

    entries: list[Any]
    start: int
    stop: int


class BatchOutputs(NamedTuple):
    """What one batch has added to each list."""

    samples: int
    added: dict[Path, ListSlice]

    def has_samples(self) -> bool:
        """Tell whether a list has got an entry, or a row, for each sample."""
        lengths: list[int] = []
        for entries, start, stop in self.added.values():
            lengths += [stop - start, *_lengths(entries[start:stop][:1])]
        return any(length and length % self.samples == 0 for length in lengths)


class _Sizes(NamedTuple):
    """The sample counts of this rank's last batches, of stock's in their place, and of rank 0's first batch."""

    own: Sequence[int]
    stock: Sequence[int]
    first: int


class _DoesNotFit(Exception):
    """Raised when an output does not show where its samples are."""


def lists_of(owners: Iterable[object]) -> dict[Path, ListSlice]:
    """Return the lists among these objects' attributes, whole, by paths that are the same on all ranks."""
    held = (((index, *path), value) for index, owner in enumerate(owners) for path, value in held_by(owner))
    return {path: ListSlice(value, 0, len(value)) for path, value in held if isinstance(value, list)}


def added_since(before: Mapping[Path, ListSlice], now: Mapping[Path, ListSlice]) -> dict[Path, ListSlice]:
    """Return what each list has gained, without the lists that are themselves new entries of another."""
    known = {id(entries): stop for entries, _, stop in before.values()}
    added: dict[Path, ListSlice] = {}
    for path, (entries, _, stop) in now.items():
        is_entry = id(entries) not in known and any(path[:end] in added for end in range(len(path)))
        if stop > known.get(id(entries), 0) and not is_entry and all(entries is not a.entries for a in added.values()):
            added[path] = ListSlice(entries, known.get(id(entries), 0), stop)
    return added


def packed(first: BatchOutputs, most_bytes: int) -> bytes:
    """Pickle a first batch's outputs for the other ranks. Empty if they are too large or cannot be pickled."""
    with suppress(Exception):
        outputs = {path: placed(entries[start:stop], None) for path, (entries, start, stop) in first.added.items()}
        if len(payload := pickle.dumps((first.samples, outputs))) <= most_bytes:
            return payload
    return b""


def refill(last: Sequence[BatchOutputs], stock_sizes: Sequence[int], first: bytes, source: bytes) -> bool:
    """Add the repeat to the last batches' outputs, and tell whether any changed.

    All lists get it or none, so that they still match each other.

    `source` starts with the repeat. `first` is rank 0's, which is never short, and so shows what goes with the samples.
    """
    (samples, outputs), (_, repeats) = pickle.loads(first), pickle.loads(source)
    sizes, edits = _Sizes([batch.samples for batch in last], stock_sizes, samples), []
    try:
        # A list that only some batches add to, such as the first images for a figure, has no entry for each sample.
        for path in outputs.keys() & repeats.keys() & set.intersection(*(set(batch.added) for batch in last)):
            added = [batch.added[path] for batch in last]
            entries, start, stop = added[0].entries, added[0].start, added[-1].stop
            parts = [entries[part.start : part.stop] for part in added]
            if sum(map(len, parts)) != stop - start or added[-1].entries is not entries:
                raise _DoesNotFit
            edits.append((entries, start, stop, parts, _refilled(parts, outputs[path], repeats[path], sizes)))
    except _DoesNotFit:
        return False
    for entries, start, stop, _, filled in edits:
        entries[start:stop] = [entry for part in filled for entry in part]
    return any(filled is not parts for *_, parts, filled in edits)


def _refilled(parts: list[Any], first: Any, source: Any, sizes: _Sizes) -> list[Any]:
    """Return `parts`, one output of each last batch, with the repeat added.

    The same list comes back if it has nothing for each sample.
    """
    if isinstance(first, str | None):
        return parts
    if isinstance(first, int | float | np.generic) or getattr(first, "ndim", None) == 0:
        raise _DoesNotFit  # it may be a count or a sum, which would lack the repeat that its neighbours get
    if any(type(part) is not type(first) for part in (*parts, source)):
        raise _DoesNotFit
    if type(first) in (Tensor, np.ndarray) and not getattr(first, "is_nested", False):
        return _refilled_array(parts, first, source, sizes)
    if type(first) in (list, tuple) and (each := _per_sample([len(part) for part in parts], len(first), sizes)):
        joined = [entry for part in parts for entry in part]
        joined += placed(list(source[:each]), joined[-each:])
        return [type(first)(joined[start:stop]) for start, stop in _bounds(sizes, each)]
    if not isinstance(first, list | tuple | MutableMapping) or any(
        _names(p) != _names(first) for p in (*parts, source)
    ):
        raise _DoesNotFit
    inner = {name: [part[name] for part in parts] for name in _names(first)}
    filled = {name: _refilled(own, first[name], source[name], sizes) for name, own in inner.items()}
    if all(filled[name] is own for name, own in inner.items()):
        return parts
    return [rebuilt(part, {name: own[index] for name, own in filled.items()}) for index, part in enumerate(parts)]


def _refilled_array(parts: list[Any], first: Any, source: Any, sizes: _Sizes) -> list[Any]:
    if all(part.shape == first.shape and bool((placed(part, None) == first).all()) for part in parts):
        return parts  # a constant
    for axis in range(first.ndim):
        rests = {(part.ndim, *part.shape[:axis], *part.shape[axis + 1 :]) for part in (*parts, first, source)}
        if len(rests) == 1 and (each := _per_sample([part.shape[axis] for part in parts], first.shape[axis], sizes)):
            before = (slice(None),) * axis
            pieces = [*parts, placed(source[(*before, slice(each))], parts[0])]
            joined = torch.cat(pieces, axis) if isinstance(first, Tensor) else np.concatenate(pieces, axis)
            split = [joined[(*before, slice(start, stop))] for start, stop in _bounds(sizes, each)]
            return [part.contiguous() if isinstance(part, Tensor) else part for part in split]
    raise _DoesNotFit


def _per_sample(lengths: Sequence[int], first: int, sizes: _Sizes) -> int:
    """Return the number of entries that each sample has, or 0 if the lengths do not go with the samples."""
    each = first // sizes.first
    return each * ([*lengths, first] == [each * size for size in (*sizes.own, sizes.first)])


def _bounds(sizes: _Sizes, each: int) -> Iterable[tuple[int, int]]:
    return pairwise(accumulate((each * size for size in sizes.stock), initial=0))


def _names(container: Any) -> list[Any]:
    return list(container if isinstance(container, Mapping) else range(len(container)))


def rebuilt(container: Any, entries: dict[Any, Any]) -> object:
    """Return a tuple, list or mapping of the same type, with these entries in place of its own."""
    if isinstance(container, tuple):
        return getattr(container, "_make", type(container))(entries.values())
    container = copy.copy(container)
    for name, entry in entries.items():
        container[name] = entry
    return container


def _lengths(outputs: Iterable[Any]) -> Iterator[int]:
    for output in outputs:
        if isinstance(output, Tensor | np.ndarray):
            yield from rows_of(output)
        elif isinstance(output, list | tuple | Mapping):
            yield from [len(output)] * isinstance(output, list)
            yield from _lengths(output.values() if isinstance(output, Mapping) else output[:_MOST_ENTRIES])


def first_rows(metrics: Mapping[str, CatMetric], samples: int) -> dict[str, Tensor]:
    """Return, by path, the first sample's rows in each Metric that has equally many for each of the samples."""
    rows = {path: _rows(metric) for path, metric in metrics.items()}
    fitting = {path: count // samples for path, count in rows.items() if count and samples and count % samples == 0}
    return {path: dim_zero_cat(metrics[path].value)[:each].to("cpu", copy=True) for path, each in fitting.items()}


def refill_metrics(metrics: Mapping[str, CatMetric], samples: int, repeat: Mapping[str, Tensor]) -> None:
    """Add the repeat's rows to the Metrics that lack just those. Their results may be paired with a list."""
    for path, rows in repeat.items():
        if path in metrics and _rows(metrics[path]) == len(rows) * (samples - 1):
            metrics[path].update(rows.to(metrics[path].device))


def _rows(metric: CatMetric) -> int:
    return sum(len(entry) if entry.ndim else 1 for entry in metric.value)


def with_repeats(result: object, padding: Padding, ranks: int) -> object:
    """Put the repeats into the tensors of a Metric's result that have all ranks' samples, where a gather has them."""
    sizes = [padding.samples - (rank >= ranks - padding.repeats) for rank in range(ranks)]

    def filled(leaf: object) -> object:
        if not (isinstance(leaf, Tensor) and leaf.shape[:1] == (sum(sizes),) and min(sizes)):
            return leaf
        shares = leaf.split(sizes)
        repeats = [leaf[:0]] * (ranks - padding.repeats) + [share[:1] for share in shares[: padding.repeats]]
        return torch.cat([part for pair in zip(shares, repeats, strict=True) for part in pair])

    return mapped(result, filled)
