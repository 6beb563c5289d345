"""Counts the samples of a training batch, for `x_axis="samples"`."""

from collections.abc import Mapping
from contextlib import suppress
from itertools import islice

from torch import Tensor

from lightning_logfix._lightning.view import TrainerView
from lightning_logfix._model.errors import warn
from lightning_logfix._model.values import Number

_INFERRED = "inferred"
_MAX_PARTS = 16


class SampleCounter:
    """Lightning's inferred size can be another dimension, and a logged `batch_size` can be a count of tokens.

    So the size that counts is the first on which two witnesses agree, in that batch and from then on.
    """

    def __init__(self, view: TrainerView) -> None:
        self._view = view
        self._source: str | None = None
        self._has_warned = view.rank != 0

    def count(self, batch: object, given: Mapping[str, Number]) -> Number | None:
        """`given` has the `batch_size` with which this batch logged each key."""
        if self._view.steps_over_iterator:  # the step draws its own batches
            return next(iter(given.values()), None)
        inferred: dict[str, Number] = {}
        if self._source in (None, _INFERRED):
            with suppress(self._view.misconfiguration, RecursionError):
                inferred[_INFERRED] = self._view.batch_size(batch)
        sizes = {**inferred, **given}
        if self._source not in sizes:
            lengths = _lengths(batch)
            self._source = self._source or self._choose(sizes, lengths)
            sizes |= lengths if self._source in lengths else {}
        return sizes.get(self._source or _INFERRED, next(iter(sizes.values()), None))

    def _choose(self, sizes: dict[str, Number], lengths: dict[str, int]) -> str | None:
        loader = next(iter(self._view.dataloaders(training=True)), None)
        full = getattr(getattr(loader, "batch_sampler", None), "batch_size", getattr(loader, "batch_size", None))
        # A batch size of 1 often stands for a dataset of whole batches, and matches by chance.
        candidates = sizes if full == 1 else {**sizes, **lengths}
        if (source := next((name for name, size in candidates.items() if size == full), None)) is not None:
            return source
        counted = next(iter(sizes.values()), None)
        if isinstance(full, int) and full > 1 and counted and not (self._has_warned or self._view.saw_all_batches()):
            self._has_warned = True
            warn(
                f"LogFix(x_axis='samples') counts {counted} samples in a batch of a DataLoader with batch_size={full}."
                " If that is wrong, log the count with reduce_fx='cumsum', and name that key as the x_axis."
            )
        lists = {length for name, length in lengths.items() if name.endswith("]")}
        return (
            None if full else next((name for name, size in sizes.items() if name != _INFERRED and size in lists), None)
        )


def _lengths(batch: object) -> dict[str, int]:
    """Of the batch's parts that are lists, of the batch itself, and the first two dimensions of its tensors."""
    entries = (
        batch.items() if isinstance(batch, Mapping) else enumerate(batch) if isinstance(batch, list | tuple) else ()
    )
    parts = {**{f"batch/{name}": part for name, part in islice(entries, _MAX_PARTS)}, "batch": batch}
    lengths = {f"{path}[]": len(part) for path, part in parts.items() if isinstance(part, list | tuple)}
    shapes = {path: part.shape for path, part in parts.items() if isinstance(part, Tensor)}
    return lengths | {f"{path}.{i}": shape[i] for i in (0, 1) for path, shape in shapes.items() if i < len(shape)}
