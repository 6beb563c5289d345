"""Running totals for many keys, packed into one tensor."""

from collections.abc import Callable, Sequence
from copy import copy
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_logfix._reduce.device_transfers import Device, fetch
from lightning_logfix._reduce.reductions import Reduction
from lightning_logfix._types.keys import Key
from lightning_logfix._types.packed_log_calls import BatchValues, Call, CallSignature, Layout, Sizing
from lightning_logfix._types.values import Number, Total

_FOLD_BATCHES = 256
_FOLD_CALLS = 32_768


class _Group(NamedTuple):
    """Keys of one layout that the same few tensor operations can reduce. Indices are [call, key]."""

    reduction: Reduction
    sizing: Sizing
    columns: Tensor
    at: Tensor
    size_at: Tensor


class _Plan(NamedTuple):
    """The work of adding a batch to the totals, prepared once for each layout."""

    groups: list[_Group]
    on_device: dict[Key, None]
    numbers: list[tuple[Reduction, Call]]


class Totals:
    """Adds batches on the device, many batches at a time, and hands the totals over when fetched.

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
        self._pending: list[BatchValues] = []
        self._pending_calls = 0
        self._plans: dict[Layout, _Plan] = {}
        self._touched: dict[Key, None] = {}
        self._host: dict[Key, Total] = {}

    def add(self, batches: Sequence[BatchValues]) -> None:
        """Queue the values of a batch, and `fold` once enough are waiting."""
        if batches:
            self._pending += batches
            self._pending_calls += len(batches[-1].layout.calls)
            if len(self._pending) >= _FOLD_BATCHES or self._pending_calls >= _FOLD_CALLS:
                self.fold()

    def fold(self) -> None:
        """Add the waiting batches to the totals on the device."""
        batches, self._pending, self._pending_calls = self._pending, [], 0
        by_layout: dict[Layout, list[BatchValues]] = {}
        for batch in batches:
            # Reinserted, so that the layout of the newest batch is added last.
            same = by_layout[batch.layout] = by_layout.pop(batch.layout, [])
            same.append(batch)
        if len(self._plans) > 64:
            self._plans.clear()
        for layout, same in by_layout.items():
            plan = self._plans[layout] = self._plans.get(layout) or self._plan(layout)
            stamps = list(map(self._stamp, same))
            if plan.groups:
                self._add_rows(plan.groups, same, stamps)
                self._touched.update(plan.on_device)
            if plan.numbers:
                self._add_numbers(plan.numbers, same, stamps)

    def unread(self) -> Tensor | None:
        return self._state.reshape(-1) if self._touched else None

    def receive(self, values: list[float]) -> None:
        width = self._state.shape[1]
        for key in self._touched:
            parts = values[self._columns[key] :: width]
            self._merge(key, Total(sum(parts[0::2]), sum(parts[1::2])))
        self._state.zero_()
        self._touched.clear()

    def take(self) -> dict[Key, Total]:
        """Return and forget the totals added since the last call, as far as they have been fetched to the host."""
        taken, self._host = self._host, {}
        return taken

    def hand_over(self) -> "Totals":
        """Move the totals on the device into a new `Totals`, for another thread to fetch. See `take_back`."""
        part = copy(self)
        part._host, part._touched, self._touched = {}, self._touched, {}
        if part._touched:
            self._state = self._device.zeros(*self._state.shape)
        return part

    def take_back(self, part: "Totals") -> None:
        """Merge in the fetched totals of a part from `hand_over`."""
        for key, total in part.take().items():
            self._merge(key, total)

    def take_all(self) -> dict[Key, Total]:
        """Return and forget all totals, with those of the waiting batches. Reads the device."""
        self.fold()
        fetch([self])
        return self.take()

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
        return _Plan(groups, dict.fromkeys(key for key, _ in repeats), numbers)

    def _add_numbers(self, calls: list[tuple[Reduction, Call]], batches: list[BatchValues], stamps: list[int]) -> None:
        values = list(zip(*(batch.numbers for batch in batches), strict=True))
        given: list[Sequence[Number]] = list(zip(*(batch.sizes for batch in batches), strict=True))
        inferred: Sequence[Number] = [batch.size for batch in batches]
        for reduction, call in calls:
            if call.signature.sizing == "number":
                sizes = given[call.size_at]
            else:  # a size that was inferred for another key must not decide whether this one counts
                sizes = inferred if reduction.weighted else [1] * len(batches)
            self._merge(call.signature.key, reduction.add(values[call.at], sizes, stamps, self._skip))

    def _add_rows(self, groups: list[_Group], batches: list[BatchValues], stamps: list[int]) -> None:
        rows = torch.stack([batch.row for batch in batches if batch.row is not None])
        host = self._device.upload([[stamp, r.size, 1, *r.sizes] for stamp, r in zip(stamps, batches, strict=True)])
        for group in groups:
            values = rows[:, group.at]
            if group.sizing == "implicit":
                sizes = host[:, 1 if group.reduction.weighted else 2, None, None]
            else:
                sizes = (rows if group.sizing == "tensor" else host[:, 3:])[:, group.size_at]
            terms, weights = group.reduction.terms(values, sizes, host[:, 0, None, None], self._skip)
            state = self._state[:, group.columns]
            state = _accumulate(group.reduction, state, terms.flatten(0, 1), weights.flatten(0, 1))
            self._state[:, group.columns] = state  # MPS lacks `index_copy_` up to torch 2.7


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
