"""Running totals for many keys, packed into one tensor."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_logfix._model.batches import BatchValues, Call, CallSignature, Layout, Sizing
from lightning_logfix._model.keys import Key
from lightning_logfix._model.values import Total
from lightning_logfix._reduce.device import Device
from lightning_logfix._reduce.reductions import Reduction


class _Group(NamedTuple):
    """Keys of one layout that the same few tensor operations can reduce. Indices are [call, key]."""

    reduction: Reduction
    sizing: Sizing
    columns: Tensor
    at: Tensor
    size_at: Tensor


class _Plan(NamedTuple):
    groups: list[_Group]
    numbers: list[tuple[Reduction, Call]]


class Totals:
    """Adds records on the device, many batches at a time, and hands the totals over when fetched.

    `select` names the reduction for each signature, or None to leave it out.
    """

    def __init__(
        self,
        device: Device,
        select: Callable[[CallSignature], Reduction | None],
        skip_nonfinite: bool = False,
        stamp: Callable[[BatchValues], int] = attrgetter("order"),
    ) -> None:
        self._device = device
        self._select = select
        self._skip = skip_nonfinite
        self._stamp = stamp
        self._reductions: dict[Key, Reduction] = {}
        self._columns: dict[Key, int] = {}
        # Rows: total, weight and, in float32, the rounding error of each.
        self._state = device.zeros(2 if device.dtype == torch.float64 else 4, 0)
        self._on_device: set[Layout] = set()
        self._touched: dict[Key, None] = {}
        self._host: dict[Key, Total] = {}

    def add(self, records: Sequence[BatchValues]) -> None:
        by_layout: dict[Layout, list[BatchValues]] = {}
        for record in records:
            # Reinserted, so that the layout of the newest record is added last.
            same = by_layout[record.layout] = by_layout.pop(record.layout, [])
            same.append(record)
        for layout, same in by_layout.items():
            if self not in layout.plans:
                layout.plans[self] = self._plan(layout)
            plan: _Plan = layout.plans[self]
            stamps = list(map(self._stamp, same))
            if plan.groups:
                self._add_rows(plan.groups, same, stamps)
            if plan.numbers:
                self._add_numbers(plan.numbers, same, stamps)
            if plan.groups and layout not in self._on_device:
                if len(self._on_device) > 64:
                    self._on_device.clear()
                self._on_device.add(layout)
                self._touched.update((c.signature.key, None) for c in layout.calls if c.signature.key in self._columns)

    def unread(self) -> Tensor | None:
        return self._state.reshape(-1) if self._touched else None

    def receive(self, values: list[float]) -> None:
        width = self._state.shape[1]
        for key in self._touched:
            parts = values[self._columns[key] :: width]
            self._merge(key, Total(sum(parts[0::2]), sum(parts[1::2])))
        self._state.zero_()
        self._touched.clear()
        self._on_device.clear()

    def take(self) -> dict[Key, Total]:
        """What was added since the last call, as far as it has been fetched."""
        taken, self._host = self._host, {}
        return taken

    def _merge(self, key: Key, total: Total) -> None:
        known = self._host.get(key)
        self._host[key] = total if known is None else self._reductions[key].merge((known, total))

    def _plan(self, layout: Layout) -> _Plan:
        numbers = []
        repeats: dict[tuple[Key, Sizing], list[Call]] = {}
        for call in layout.calls:
            signature = call.signature
            reduction = self._select(signature)
            if reduction is None:
                continue
            self._reductions[signature.key] = reduction
            if signature.on_device:
                self._columns.setdefault(signature.key, len(self._columns))
                repeats.setdefault((signature.key, signature.sizing), []).append(call)
            else:
                numbers.append((reduction, call))
        rows, width = self._state.shape
        if len(self._columns) > width:
            state = self._device.zeros(rows, max(len(self._columns), 2 * width))
            state[:, :width] = self._state
            self._state = state
        alike: dict[tuple[Reduction, Sizing, int], list[list[Call]]] = {}
        for (key, sizing), calls in repeats.items():
            alike.setdefault((self._reductions[key], sizing, len(calls)), []).append(calls)
        index = self._device.index
        groups = [
            _Group(
                reduction,
                sizing,
                index([self._columns[calls[0].signature.key] for calls in members]),
                index([[calls[i].at for calls in members] for i in range(count)]),
                index([[calls[i].size_at for calls in members] for i in range(count)]),
            )
            for (reduction, sizing, count), members in alike.items()
        ]
        return _Plan(groups, numbers)

    def _add_numbers(self, calls: list[tuple[Reduction, Call]], records: list[BatchValues], stamps: list[int]) -> None:
        values = list(zip(*(record.numbers for record in records), strict=True))
        given = list(zip(*(record.sizes for record in records), strict=True))
        inferred = [record.size for record in records]
        for reduction, call in calls:
            sizes = given[call.size_at] if call.signature.sizing == "number" else inferred
            self._merge(call.signature.key, reduction.add(values[call.at], sizes, stamps, self._skip))

    def _add_rows(self, groups: list[_Group], records: list[BatchValues], stamps: list[int]) -> None:
        rows = torch.stack([record.row for record in records if record.row is not None])
        host = self._device.upload([[stamp, r.size, *r.sizes] for stamp, r in zip(stamps, records, strict=True)])
        for group in groups:
            values = rows[:, group.at]
            if group.sizing == "implicit":
                sizes = host[:, 1, None, None]
            else:
                sizes = (rows if group.sizing == "tensor" else host[:, 2:])[:, group.size_at]
            terms, weights = group.reduction.terms(values, sizes, host[:, 0, None, None], self._skip)
            state = self._state[:, group.columns]
            state = _accumulate(group.reduction, state, terms.flatten(0, 1), weights.flatten(0, 1))
            self._state.index_copy_(1, group.columns, state)


def _accumulate(reduction: Reduction, state: Tensor, terms: Tensor, weights: Tensor) -> Tensor:
    if len(state) == 4 and reduction.additive:
        return _compensated_sum(state, torch.stack((terms, weights), dim=1))
    total, weight = reduction.combine(torch.cat((state[:1], terms)), torch.cat((state[1:2], weights)))
    return torch.stack((total, weight, *state[2:]))


def _compensated_sum(state: Tensor, addends: Tensor) -> Tensor:
    """Add in pairs, and keep what each addition rounded away (Knuth's two-sum)."""
    error = state[2:]
    addends = torch.cat((state[None, :2], addends))
    while len(addends) > 1:
        half = len(addends) // 2
        left, right = addends[:half], addends[half : 2 * half]
        sums = left + right
        right_part = sums - left
        lost = (left - (sums - right_part)) + (right - right_part)
        error = error + lost.nan_to_num(0, 0, 0).sum(0)  # an infinite sum has no rounding error
        addends = torch.cat((sums, addends[2 * half :]))
    return torch.cat((addends[0], error))
