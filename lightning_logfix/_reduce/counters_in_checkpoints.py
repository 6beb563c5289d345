"""Works out the ranks' counters where they cannot be asked: for an abrupt checkpoint, or a resume with fewer ranks."""

from collections.abc import Sequence

from lightning_logfix._reduce.rank_counters import merged
from lightning_logfix._types.counters import Counter, RankCounters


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
