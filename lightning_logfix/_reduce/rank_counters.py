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


def taken_over(saved: Sequence[RankCounters]) -> RankCounters:
    """Merge several ranks' saved counters for the one rank that continues them, after a resume with fewer ranks."""
    counters = {name: counter for name, counter in next(iter(saved), {}).items() if counter.merge is None}
    for name in dict.fromkeys(name for part in saved for name, counter in part.items() if counter.merge):
        parts = [part[name] for part in saved if name in part]
        occasion = max((part.occasion for part in parts if part.occasion is not None), default=None)
        added = sum(part.added for part in parts if part.occasion == occasion)
        joint = counters[name] = Counter(
            parts[0].merge, parts[0].group, merged(parts, (-1, -1)), [], [], occasion, added
        )
        for place in sorted({place for part in parts for place in part.places}):
            joint.set(place, merged(parts, place) or 0)
    return counters


def carried_forward(
    by_rank: Sequence[RankCounters], rank: int, own: RankCounters
) -> tuple[list[RankCounters], list[str]]:
    """Estimate all ranks' counters when they cannot be asked, and return them with the names that are guessed.

    Each rank is assumed to have advanced as far as this one has since `by_rank`.
    """
    result = [{name: counter.since() for name, counter in counters.items()} for counters in by_rank]
    guessed = []
    for name, counter in own.items():
        told = by_rank[rank].get(name, Counter(None))
        if counter.merge is None or len(by_rank) == 1 or counter.at() == told.at():
            continue
        guessed.append(name)
        steps = [step for step in zip(counter.places, counter.values, strict=True) if [step[0]] >= told.places[-1:]]
        for counters in result:
            other = counters.setdefault(name, Counter(counter.merge, counter.group))
            lead = (other.at() or 0) - (told.at() or 0)
            for place, value in steps:
                other.set(place, value + lead)
    result[rank] = own
    return result, guessed
