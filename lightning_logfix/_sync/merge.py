"""Merges what the ranks sent: totals and step values."""

from lightning_logfix._model.key_table import KeyTable
from lightning_logfix._model.keys import Key
from lightning_logfix._model.values import StepValue, Total
from lightning_logfix._reduce.reductions import REDUCTIONS
from lightning_logfix._reduce.step_values import merge_step_values


def merged_total(key: Key, table: KeyTable, by_rank: list[dict[str, Total]], rank: int) -> Total | None:
    """The key's total as this rank sees it, or None if no rank that counts has logged it."""
    members = table.members(key, len(by_rank)) if key.pools else [rank]
    totals = [by_rank[member][key.id] for member in members if key.id in by_rank[member]]
    return REDUCTIONS[key.reduction].merge(totals) if totals else None


def merged_points(table: KeyTable, by_rank: list[list[StepValue]], mode: str, skip: bool) -> list[StepValue]:
    """One point per key and step. `mode` is the `step_values` option."""
    by_key: dict[str, list[StepValue]] = {}
    members: dict[str, set[int]] = {}
    for rank, points in enumerate(by_rank):
        for point in points:
            if point.key not in members:
                members[point.key] = set(table.members(table[point.key], len(by_rank)))
            if rank in members[point.key] and point.key not in table.conflicts:
                by_key.setdefault(point.key, []).append(point)
    merged = []
    for key_id, points in by_key.items():
        key = table[key_id]
        by_step: dict[tuple[int, int], list[StepValue]] = {}
        for point in points:
            by_step.setdefault((point.loader, point.step), []).append(point)
        if mode == "all":
            groups = list(by_step.values())
        elif mode == "mean" and not points[0].counter and key.reduction != "last":
            groups = [points]
        else:
            groups = [by_step[max(by_step)]]
        merged += [merge_step_values(key, group, skip) for group in groups]
    return merged
