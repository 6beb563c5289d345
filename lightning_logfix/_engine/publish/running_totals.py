"""Fix mode: the counters of a fit, over all ranks. They travel with the messages that the ranks send anyway."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from torch import Tensor

from lightning_logfix._checkpoint.state import Progress
from lightning_logfix._model.batches import BatchValues
from lightning_logfix._model.counters import SAMPLES, Counter, Place, RankCounters, counter_name
from lightning_logfix._model.key_table import KeyTable
from lightning_logfix._model.keys import Key
from lightning_logfix._model.values import Number, StepValue
from lightning_logfix._reduce.counters import OwnCounters
from lightning_logfix._reduce.rank_counters import carried_forward, members, merged, taken_over

Gathered = Iterable[tuple[Key, int, Sequence[Number]]]  # a key, a step, and each rank's total after it


class Counters:
    """The rest of the engine treats a `cumsum` key as a sum, and so decides when it is shown. This says its value."""

    def __init__(self, own: OwnCounters, keys: KeyTable, size: int) -> None:
        self.own, self._keys, self._rank = own, keys, keys.rank
        self._heard: list[RankCounters] = [{} for _ in range(size)]  # at the last exchange
        self._of_others: tuple[object, dict[str, Number]] = None, {}  # their part of each total, for one `_heard`

    def copy(self) -> "Counters":
        """On one rank, for another thread."""
        return Counters(self.own.copy(), self._keys, 1)

    def hear(self, by_rank: list[RankCounters]) -> None:
        if len(by_rank) == len(self._heard):
            self._heard = by_rank

    def load(self, saved: Progress | None) -> None:
        """The saved ranks are dealt out to the present ones, so that no total changes."""
        counters, mesh = saved.counters if saved else [], self._keys.mesh
        then = saved.mesh(mesh) if saved else mesh
        shares = (mesh.inherited(rank, then) for rank in range(len(self._heard)))
        self._heard = [taken_over([counters[at] for at in share if at < len(counters)]) for share in shares]
        self.own.load(self._heard[self._rank])

    def without_exchange(self, gathered: Gathered) -> tuple[list[RankCounters], list[str]]:
        """Each rank's counters as far as this one can tell, and the names of those that are a guess."""
        heard = [{name: counter.since() for name, counter in counters.items()} for counters in self._heard]
        for key, step, totals in gathered:
            for counters, total in zip(heard, totals, strict=True):
                counter = counters.setdefault(counter_name(key), Counter("sum", key.group))
                if [(0, step)] > counter.places[-1:]:
                    counter.set((0, step), int(total) if float(total).is_integer() else total)
        return carried_forward(heard, self._rank, self.own.read())

    @contextmanager
    def tentative(self) -> Iterator[None]:
        """What is added or heard inside is forgotten afterwards."""
        own, heard = self.own.fetch(), self._heard
        try:
            yield
        finally:
            self.own.load(own)
            self._heard = heard

    def value(self, name: str, place: Place | None = None) -> Number | None:
        """After that step, or the newest. The other ranks count as far as they have been heard."""
        return merged(members(self._heard, self._rank, name, self._keys.mesh, self.own.fetch()), place)

    def in_steps(self, points: Sequence[StepValue]) -> list[StepValue]:
        """The points, with each counter's value in the place of what that step added."""
        if not (self.own.fetch() or any(self._heard)):
            return list(points)
        return [self._in_step(point) if self.own.follows(self._keys[point.key]) else point for point in points]

    def _in_step(self, point: StepValue) -> StepValue:
        value = self.value(counter_name(self._keys[point.key]), (point.loader, point.step))
        return point if value is None else point._replace(value=value)

    def in_epoch(self, numbers: Mapping[Key, Number]) -> dict[Key, Number]:
        totals = {key: self.value(counter_name(key)) for key in numbers if key.reduction == "cumsum"}
        return {**numbers, **{key: total for key, total in totals.items() if total is not None}}

    def tensor(self, keys: Sequence[Key], open_batch: Iterable[BatchValues], alone: bool = False) -> Tensor:
        """The totals of `cumsum` keys with no host read; if `alone`, this rank's part."""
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
    return "the count of samples" if name == SAMPLES else repr(name.partition(":")[2])
