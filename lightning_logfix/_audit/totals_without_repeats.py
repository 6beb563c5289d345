"""Audit mode: adds the values up without `DistributedSampler`'s repeats, to give `padded-samples` its right number."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from lightning_logfix._audit.observe.base import Findings, Watcher
from lightning_logfix._audit.rules.ranks import PaddedSamples
from lightning_logfix._reduce.reductions import REDUCTIONS
from lightning_logfix._reduce.totals import Totals
from lightning_logfix._sync.merge import merged_number
from lightning_logfix._types import events
from lightning_logfix._types.keys import Key
from lightning_logfix._types.sampler_padding import Padding
from lightning_logfix._types.values import Number, Total


class WithoutRepeats(Watcher):
    """Adds up the run's first evaluation without the batch that `DistributedSampler` has repeated.

    The ranks merge their `totals` at the run's end.
    """

    name = PaddedSamples.name
    revises = True

    def start(self) -> None:
        self.totals: dict[str, Total] = {}
        self._stock: Mapping[Key, Number] | None = None
        self._paddings: Mapping[int, Padding] = {}
        self._has_several = False
        self._repeat: int | None = None  # the index of its batch, in the current dataloader
        self._sums = Totals(
            self.trainer.device, lambda call: REDUCTIONS[call.key.reduction] if call.key.pools else None
        )

    def on_padding(self, event: events.PaddingFound) -> None:
        self._paddings = event.counted_twice

    def on_batches_start(self, event: events.BatchesStarted) -> None:
        padding, self.watches_batches = self._paddings.get(event.loader or 0), False
        self._has_several |= event.loader is not None
        if padding is not None and self._stock is None and not (event.at.training or event.at.sanity):
            self.watches_batches = padding.last_batch_size == 1 and not padding.obstacle
            self._repeat = padding.batches - 1 if padding.mine else None

    def on_batch(self, event: events.BatchEnded) -> None:
        if event.batch_idx != self._repeat:
            self._sums.add(event.values)

    def on_epoch_end(self, event: events.EpochEnded) -> None:
        self.watches_batches = False
        if self._stock is None and not (event.at.training or event.at.sanity):
            self._stock = event.published
            self.totals = {key.id: total for key, total in self._sums.take_all().items()}

    def complete(self, by_rank: Sequence[Mapping[str, Total]]) -> Findings:
        """Yield the `padded-samples` findings again, with the right number from all ranks' totals."""
        for key, logged in (self._stock or {}).items():
            found, right = self.findings.get(self.name, key.tag), merged_number(key, self.keys, by_rank)
            # Without its suffix, a key may have values of other dataloaders too.
            if found is not None and right is not None and not (key.loader is None and self._has_several):
                yield replace(found, logged=float(logged), correct=float(right))
