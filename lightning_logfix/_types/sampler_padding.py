"""Describes the samples that `DistributedSampler` repeats to even the ranks out, and what has become of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple


class Padding(NamedTuple):
    """The samples that `DistributedSampler` repeats in one dataloader."""

    repeats: int  # over all ranks
    mine: bool = False  # this rank's last sample is one of them
    batches: int = 0
    last_batch_size: int = 0
    batch_size: int = 0
    rank: int = 0  # the sampler's
    source: int = 0  # the rank whose first sample this one repeats
    obstacle: str | None = None  # why the repeat cannot be left out
    spared: Mapping[str, bool] = {}  # by path, whether a Metric has left it out all the same

    @property
    def short_batch(self) -> int:
        """The index of the batch that loses a sample: the one before the last, if that spares a batch of one."""
        return self.batches - 1 - (self.last_batch_size == 2 and self.batch_size > 2 and self.batches > 1)

    @property
    def samples(self) -> int:
        """The number of samples that stock gives each rank."""
        return (self.batches - 1) * self.batch_size + self.last_batch_size

    def size_of(self, index: int) -> int:
        """Return the number of samples in stock's batch with this index."""
        return self.last_batch_size if index == self.batches - 1 else self.batch_size

    def spares(self, metric: str) -> bool:
        """Tell whether the Metric at this path, with those inside it, has left the repeated sample out."""
        found = [is_spared for path, is_spared in self.spared.items() if f"{path}.".startswith(f"{metric}.")]
        return bool(found) and all(found)


@dataclass
class Repeats:
    """Records whether an evaluation's repeated samples were left out or counted twice, on one rank or on all."""

    mended: set[int] = field(default_factory=set)  # the dataloaders whose repeats were left out
    counted_twice: dict[int, Padding] = field(default_factory=dict)
    is_short: bool = False  # a batch has lost a sample
    is_in_outputs: bool = False  # what the hooks have kept has a repeat
    may_be_paired: bool = False  # the module collects samples in a list, and has a `CatMetric`

    @staticmethod
    def merged(by_rank: Sequence["Repeats"]) -> "Repeats":
        twice = {index: padding for own in by_rank for index, padding in own.counted_twice.items()}
        mended = {index for own in by_rank for index in own.mended} - twice.keys()
        flags = zip(*((own.is_short, own.is_in_outputs, own.may_be_paired) for own in by_rank), strict=True)
        return Repeats(mended, twice, *map(any, flags))
