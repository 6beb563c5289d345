"""Counts the samples of a training batch, for `x_axis="samples"`."""

from collections.abc import Mapping
from contextlib import suppress

from lightning_logfix._lightning.view import TrainerView
from lightning_logfix._model.values import Number


class SampleCounter:
    """Lightning's inferred size can be another dimension, and a logged `batch_size` can be a count of tokens.

    So the one that counts is the first to equal the DataLoader's own batch size, or else the inferred one.
    """

    def __init__(self, view: TrainerView) -> None:
        self._view = view
        self._source: str | None = None  # a key's id, or "" for the inferred size

    def count(self, batch: object, given: Mapping[str, Number]) -> Number | None:
        """`given` has the `batch_size` with which this batch logged each key."""
        if self._source and self._source in given:
            return given[self._source]
        sizes = dict(given)
        with suppress(self._view.misconfiguration, RecursionError):
            sizes = {"": self._view.batch_size(batch), **given}
        if self._source is None:
            full = self._loader_size()
            self._source = next((source for source, size in sizes.items() if size == full), None)
        return sizes.get(self._source or "", next(iter(sizes.values()), None))

    def _loader_size(self) -> object:
        loader = next(iter(self._view.dataloaders(training=True)), None)
        return getattr(getattr(loader, "batch_sampler", None), "batch_size", getattr(loader, "batch_size", None))
