"""Merges what the ranks sent: totals and step values."""

from collections.abc import Mapping, Sequence

from lightning_logfix._model.key_table import KeyTable
from lightning_logfix._model.keys import Key
from lightning_logfix._model.values import Number, StepValue, Total
from lightning_logfix._reduce.reductions import REDUCTIONS
from lightning_logfix._reduce.step_values import merge_step_values


def merged_number(key: Key, keys: KeyTable, by_rank: Sequence[Mapping[str, Total]]) -> Number | None:
    """The key's epoch value as this rank sees it, or None if no rank that counts has logged it."""
    members = keys.members(key, len(by_rank)) if key.pools else [keys.rank]
    totals = [by_rank[member][key.id] for member in members if key.id in by_rank[member]]
    return REDUCTIONS[key.reduction].result(REDUCTIONS[key.reduction].merge(totals)) if totals else None


def merged_steps(keys: KeyTable, by_rank: Sequence[Sequence[StepValue]], mode: str, skip: bool) -> list[StepValue]:
    """One value per key and step. `mode` is the `step_values` option, which evaluation keys do not follow."""
    by_key: dict[str, list[StepValue]] = {}
    members: dict[str, set[int]] = {}
    for rank, points in enumerate(by_rank):
        for point in points:
            if point.key not in members:
                members[point.key] = set(keys.members(keys[point.key], len(by_rank)))
            if rank in members[point.key]:
                by_key.setdefault(point.key, []).append(point)
    merged = []
    for key_id, points in by_key.items():
        key = keys[key_id]
        by_step: dict[tuple[int, int], list[StepValue]] = {}
        for point in points:
            by_step.setdefault((point.loader, point.step), []).append(point)
        if mode == "all" or not key.training:
            groups = list(by_step.values())
        elif mode == "mean" and not points[0].counter and key.reduction != "last":
            groups = [points]
        else:
            groups = [by_step[max(by_step)]]
        merged += [merge_step_values(key, group, skip) for group in groups]
    return merged
