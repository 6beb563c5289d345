"""Fix mode: a fit's counters over all ranks, such as `cumsum` keys and the count of samples.

They travel with the messages that the ranks send anyway.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from torch import Tensor

from lightning_logfix._checkpoint.state import Progress
from lightning_logfix._reduce.counters_in_checkpoints import carried_forward, taken_over
from lightning_logfix._reduce.cumsum_on_this_rank import OwnCounters
from lightning_logfix._reduce.rank_counters import members, merged
from lightning_logfix._types.counters import SAMPLES, Counter, Place, RankCounters, counter_name
from lightning_logfix._types.keys import Key
from lightning_logfix._types.keys_across_ranks import KeyTable
from lightning_logfix._types.packed_log_calls import BatchValues
from lightning_logfix._types.values import Number, StepValue

Gathered = Iterable[tuple[Key, int, Sequence[Number]]]  # a key, a step, and each rank's total after it


class Counters:
    """Gives each counter's total over all ranks.

    The rest of the engine treats a `cumsum` key as a sum, and so decides when it is shown. This supplies its value.
    """

    def __init__(self, own: OwnCounters, keys: KeyTable, size: int) -> None:
        self.own, self._keys, self._rank = own, keys, keys.rank
        self._heard: list[RankCounters] = [{} for _ in range(size)]  # at the last exchange
        self._of_others: tuple[object, dict[str, Number]] = None, {}  # their part of each total, for one `_heard`

    def copy(self) -> "Counters":
        """Return a copy for another thread. Only for a run on one rank."""
        return Counters(self.own.copy(), self._keys, 1)

    def hear(self, by_rank: list[RankCounters]) -> None:
        """Store the counters that all ranks have just sent."""
        if len(by_rank) == len(self._heard):
            self._heard = by_rank

    def load(self, saved: Progress | None) -> None:
        """Restore a checkpoint's counters. Its ranks are dealt out to the present ones, so that no total changes."""
        counters, mesh = saved.counters if saved else [], self._keys.mesh
        then = saved.mesh(mesh) if saved else mesh
        shares = (mesh.inherited(rank, then) for rank in range(len(self._heard)))
        self._heard = [taken_over([counters[at] for at in share if at < len(counters)]) for share in shares]
        self.own.load(self._heard[self._rank])

    def without_exchange(self, gathered: Gathered) -> tuple[list[RankCounters], list[str]]:
        """Return each rank's counters as far as this one can tell, and the names of those that are a guess."""
        heard = [{name: counter.since() for name, counter in counters.items()} for counters in self._heard]
        for key, step, totals in gathered:
            for counters, total in zip(heard, totals, strict=True):
                counter = counters.setdefault(counter_name(key), Counter("sum", key.group))
                if [(0, step)] > counter.places[-1:]:
                    counter.set((0, step), int(total) if float(total).is_integer() else total)
        return carried_forward(heard, self._rank, self.own.read())

    @contextmanager
    def tentative(self) -> Iterator[None]:
        """Undo whatever is added or received inside the block when it ends."""
        own, heard = self.own.fetch(), self._heard
        try:
            yield
        finally:
            self.own.load(own)
            self._heard = heard

    def value(self, name: str, place: Place | None = None) -> Number | None:
        """Return a counter's total after that step, or its newest. Other ranks count as of their last message."""
        return merged(members(self._heard, self._rank, name, self._keys.mesh, self.own.fetch()), place)

    def in_steps(self, points: Sequence[StepValue]) -> list[StepValue]:
        """Return the points, with each counter's total in place of what that step added."""
        if not (self.own.fetch() or any(self._heard)):
            return list(points)
        return [self._in_step(point) if self.own.follows(self._keys[point.key]) else point for point in points]

    def _in_step(self, point: StepValue) -> StepValue:
        value = self.value(counter_name(self._keys[point.key]), (point.loader, point.step))
        return point if value is None else point._replace(value=value)

    def in_epoch(self, numbers: Mapping[Key, Number]) -> dict[Key, Number]:
        """Return the numbers, with each `cumsum` key's total in place of what this epoch added."""
        totals = {key: self.value(counter_name(key)) for key in numbers if key.reduction == "cumsum"}
        return {**numbers, **{key: total for key, total in totals.items() if total is not None}}

    def tensor(self, keys: Sequence[Key], open_batch: Iterable[BatchValues], alone: bool = False) -> Tensor:
        """Return the totals of `cumsum` keys without reading the device. With `alone`, only this rank's part."""
        names = list(map(counter_name, keys))
        return self.own.tensor(names, [0 if alone else self._others_total(name) for name in names], open_batch)

    def _others_total(self, name: str) -> Number:
        if self._of_others[0] is not self._heard:
            self._of_others = self._heard, {}
        totals = self._of_others[1]
        if name not in totals:
            own, all_ranks = self._heard[self._rank].get(name), members(self._heard, self._rank, name, self._keys.mesh)
            totals[name] = merged([counter for counter in all_ranks if counter is not own]) or 0
        return totals[name]


def shown_name(name: str) -> str:
    """Return a counter's name as a warning shows it."""
    return "the count of samples" if name == SAMPLES else repr(name.partition(":")[2])
