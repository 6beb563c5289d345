"""Which ranks get the same batches, as those of a tensor-parallel group do."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property


@dataclass(frozen=True)
class Mesh:
    """`replicas` has each rank's data-parallel rank. Ranks with the same one form a replica of the model."""

    replicas: tuple[int, ...] = (0,)

    @classmethod
    def data_parallel(cls, ranks: int) -> "Mesh":
        """Each rank has batches of its own."""
        return cls(tuple(range(ranks)))

    @cached_property
    def count(self) -> int:
        """The number of replicas."""
        return len(set(self.replicas))

    @property
    def shares_batches(self) -> bool:
        return self.count < len(self.replicas)

    def one_of_each(self, ranks: Iterable[int]) -> list[int]:
        """For each replica, the first of these ranks that belongs to it."""
        if not self.shares_batches:
            return sorted(set(ranks))
        first: dict[int, int] = {}
        for rank in ranks:
            first.setdefault(self.replicas[rank], rank)
        return sorted(first.values())

    def inherited(self, rank: int, saved: "Mesh") -> list[int]:
        """The ranks of a checkpoint whose sums this rank takes over, so that no total changes."""
        if saved == self:
            return [rank]
        return saved.one_of_each(range(len(saved.replicas)))[self.replicas[rank] :: self.count]
