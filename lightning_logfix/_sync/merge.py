"""Merges what the ranks sent: totals and step values."""

import pickle
from collections.abc import Container, Mapping, Sequence
from itertools import chain, compress, groupby
from operator import itemgetter, mul
from typing import NamedTuple, cast

from lightning_logfix._reduce.merge_steps_on_host import reduce_values
from lightning_logfix._reduce.reductions import REDUCTIONS
from lightning_logfix._types.keys import Key
from lightning_logfix._types.keys_across_ranks import KeyTable
from lightning_logfix._types.mesh import Mesh
from lightning_logfix._types.values import NonFiniteCount, Number, StepValue, Total

Counts = dict[str, NonFiniteCount]


def merged_number(key: Key, keys: KeyTable, by_rank: Sequence[Mapping[str, Total]]) -> Number | None:
    """Return the key's epoch value as this rank sees it, or None if no rank that counts has logged it."""
    members = keys.members(key, len(by_rank)) if key.pools else [keys.rank]
    members = [member for member in members if key.id in by_rank[member]]
    if keys.leaves_copies_out(key):
        members = keys.mesh.without_copies({member: by_rank[member][key.id].total for member in members})
    totals = [by_rank[member][key.id] for member in members]
    return REDUCTIONS[key.reduction].result(REDUCTIONS[key.reduction].merge(totals)) if totals else None


def once_per_replica(by_rank: Sequence[Counts], mesh: Mesh) -> Sequence[Counts]:
    """Return each rank's counts by key, without those that an earlier rank with the same batches has too."""
    if not mesh.shares_batches:
        return by_rank
    first: dict[tuple[int, str], int] = {}
    return [
        {key_id: count for key_id, count in counts.items() if first.setdefault((replica, key_id), rank) == rank}
        for rank, (replica, counts) in enumerate(zip(mesh.replicas, by_rank, strict=False))
    ]


class SentSteps(NamedTuple):
    """One rank's step values, packed for sending. The numbers are kept apart, as mostly only they differ by rank."""

    rest: bytes = b""
    values: tuple[Number, ...] = ()
    weights: tuple[Number, ...] = ()
    scales: tuple[Number, ...] = ()

    @classmethod
    def of(cls, points: Sequence[StepValue]) -> "SentSteps":
        if not points:
            return cls()
        rest = pickle.dumps([point._replace(value=0, weight=0, scale=1) for point in points])
        return cls(rest, *zip(*((point.value, point.weight, point.scale) for point in points), strict=True))


class Column(NamedTuple):
    """One key's numbers at one step, from neighbouring ranks."""

    point: StepValue  # all but the numbers
    ranks: Sequence[int]
    values: Sequence[Number]
    weights: Sequence[Number]
    scales: Sequence[Number]

    def among(self, members: Container[int]) -> "Column":
        kept = [rank in members for rank in self.ranks]
        ranks, *numbers = (list(compress(part, kept)) for part in self[1:])
        return Column(self.point, cast(list[int], ranks), *numbers)


def columns_of(by_rank: Sequence[SentSteps]) -> list[Column]:
    """Regroup the ranks' step values into columns, in rank order.

    The Python loop runs once per value and per run of ranks that differ only in their numbers, not once per rank.
    """
    columns, start = [], 0
    for rest, run in groupby(by_rank, itemgetter(0)):
        _, *numbers = zip(*run, strict=True)
        ranks = range(start, start + len(numbers[0]))
        start = ranks.stop
        by_point = zip(pickle.loads(rest) if rest else (), *(zip(*part, strict=True) for part in numbers), strict=True)
        columns += [Column(point, ranks, *parts) for point, *parts in by_point]
    return columns


def merged_steps(keys: KeyTable, columns: Sequence[Column], size: int, mode: str, skip: bool) -> list[StepValue]:
    """Merge the columns into one value per key and step.

    `mode` is the `step_values` option, which evaluation keys do not follow.
    """
    by_key: dict[str, list[Column]] = {}
    members: dict[str, set[int] | None] = {}
    for column in columns:
        if (key_id := column.point.key) not in members:
            ranks = keys.members(keys[key_id], size)
            members[key_id] = None if ranks == range(size) else set(ranks)
        if (part := column if (only := members[key_id]) is None else column.among(only)).ranks:
            by_key.setdefault(key_id, []).append(part)
    merged = []
    for key_id, parts in by_key.items():
        key = keys[key_id]
        by_step: dict[tuple[int, int], list[Column]] = {}
        for part in parts:
            by_step.setdefault((part.point.loader, part.point.step), []).append(part)
        for at, same in by_step.items() if keys.leaves_copies_out(key) else ():
            kept = keys.mesh.without_copies(
                {r: v for part in same for r, v in zip(part.ranks, part.values, strict=True)}
            )
            by_step[at] = [part.among(kept) for part in same if not set(kept).isdisjoint(part.ranks)]
        if mode == "all" or not key.training:
            groups = list(by_step.values())
        elif mode == "mean" and not parts[0].point.counter and key.reduction != "last":
            groups = [list(chain.from_iterable(by_step.values()))]
        else:
            groups = [by_step[max(by_step)]]
        merged += [_merged(key, group, skip) for group in groups]
    return merged


def _merged(key: Key, parts: list[Column], skip: bool) -> StepValue:
    """Merge one key's columns into one step value, as `merge_step_values` does for single values."""
    newest = max((part.point for part in parts), key=lambda point: point.step)
    values = list(chain.from_iterable(part.values for part in parts))
    if len(values) == 1:
        return newest._replace(value=values[0], weight=parts[0].weights[0], scale=parts[0].scales[0])
    weights = list(chain.from_iterable(map(mul, part.weights, part.scales) for part in parts))
    value, weight = reduce_values(key, values, weights, skip)
    return newest._replace(value=value, weight=weight)
