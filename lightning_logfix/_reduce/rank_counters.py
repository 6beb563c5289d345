"""Combines the ranks' counters, such as `cumsum` totals, into one value."""

from collections.abc import Sequence

from lightning_logfix._reduce.reductions import REDUCTIONS
from lightning_logfix._types.counters import Counter, Place, RankCounters
from lightning_logfix._types.mesh import Mesh
from lightning_logfix._types.values import Number


def members(
    by_rank: Sequence[RankCounters], rank: int, name: str, mesh: Mesh, own: RankCounters | None = None
) -> list[Counter]:
    """Return the counters that make up this rank's value of `name`.

    `by_rank` is what each rank last sent. `own` has this rank's newest counters, if it has gone on since.
    """
    heard = {at: counters[name] for at, counters in enumerate(by_rank) if name in counters}
    found = dict(sorted({**heard, rank: own[name]}.items())) if own and name in own else heard
    first = found.get(rank) or next((c for c in found.values() if c.merge and rank in (c.group or [rank])), None)
    if first is None or first.merge is None:
        return [] if first is None else [first]
    if first.merge == "sum" and first.group is None and mesh.shares_batches:
        # This rank comes first, so that it stands for its copies, whose totals may be older.
        kept = mesh.without_copies({at: heard[at].at() or 0 for at in (rank, *heard) if at in heard})
        return [counter for at, counter in found.items() if at in kept or at == rank]
    return [counter for at, counter in found.items() if first.group is None or at == rank or at in first.group]


def merged(counters: Sequence[Counter], place: Place | None = None) -> Number | None:
    """Return the counters' joint value after the step at `place`, or the newest. None if they have no value."""
    values = [value for counter in counters if (value := counter.at(place)) is not None]
    if len(values) < 2:
        return next(iter(values), None)
    reduction, ones = REDUCTIONS[counters[0].merge or "last"], [1] * len(values)
    return reduction.result(reduction.add(values, ones, ones, skip=False))
