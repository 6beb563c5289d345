"""Describes which ranks get the same batches, as those of a tensor-parallel group do."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

SAME = 1e-6  # the relative difference up to which a rank's number is a copy of another's


@dataclass(frozen=True)
class Mesh:
    """Groups the ranks into replicas of the model. The ranks of one replica get the same batches.

    `replicas` has each rank's data-parallel rank.
    """

    replicas: tuple[int, ...] = (0,)

    @classmethod
    def data_parallel(cls, ranks: int) -> "Mesh":
        """Return the mesh in which each rank has batches of its own."""
        return cls(tuple(range(ranks)))

    @cached_property
    def count(self) -> int:
        """The number of replicas."""
        return len(set(self.replicas))

    @property
    def shares_batches(self) -> bool:
        return self.count < len(self.replicas)

    def one_of_each(self, ranks: Iterable[int]) -> list[int]:
        """Return for each replica the first of these ranks that belongs to it."""
        if not self.shares_batches:
            return sorted(set(ranks))
        first: dict[int, int] = {}
        for rank in ranks:
            first.setdefault(self.replicas[rank], rank)
        return sorted(first.values())

    def without_copies(self, values: Mapping[int, float]) -> list[int]:
        """Return the ranks whose value is not a copy of that of the rank before them in their replica."""
        last: dict[int, float] = {}
        kept = []
        for rank, value in values.items():
            earlier, last[self.replicas[rank]] = last.get(self.replicas[rank]), value
            kept += [rank] * (earlier is None or not math.isclose(value, earlier, rel_tol=SAME))
        return kept

    def previous(self) -> list[int]:
        """Return for each rank the one before it in its replica, or itself if it is the first."""
        last: dict[int, int] = {}
        found = []
        for rank, replica in enumerate(self.replicas):
            found.append(last.get(replica, rank))
            last[replica] = rank
        return found

    def inherited(self, rank: int, saved: "Mesh") -> list[int]:
        """Return the ranks of a checkpoint whose sums this rank takes over, so that no total changes."""
        if saved == self:
            return [rank]
        return saved.one_of_each(range(len(saved.replicas)))[self.replicas[rank] :: self.count]
