"""Decides from a key's values whether an accumulated step averages them, as for a loss, or keeps the last.

The weights stand still during a step, so a sample such as a loss goes up and down from one micro-batch to the next.
A counter or a schedule keeps its direction. So may a loss, and then only a running total of floats differs from it:
that starts near zero, and rises along a line. A step's verdict never depends on when it is read.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from lightning_logfix._reduce.device_transfers import Device
from lightning_logfix._types.keys import Key
from lightning_logfix._types.packed_log_calls import BatchValues, Call, Verdicts
from lightning_logfix._types.values import Number, StepValue

_FOLD_STEPS, _FIRST_STEPS = 16, 32
_MAX_PLANS = 64
_RISES = 6  # in a row; noise gives that once in 5,040 times
_WHOLE_RISES = 32  # for a count with a head start
_UNSEEN = [math.nan] * 5 + [0] * 11  # a new column of the table that `_follow_tensors` unpacks

Count = TypeVar("Count", float, Tensor)
TrendState = dict[str, dict[str, list[float]]]  # "numbers" and "tensors", each by key id


class AccumulatedStep(Protocol):
    """An optimizer step with its micro-batches, as far as `Trends` needs it."""

    x: int
    batches: list[BatchValues]
    earlier: dict[str, StepValue]

    @property
    def accumulates(self) -> bool: ...
    def in_doubt(self) -> dict[Key, list[tuple[BatchValues, Call]]]: ...


def _is_noise(turns: Count, runs: Count) -> Count:
    """Tell whether at least one move in five reverses the one before.

    Noise does so in half or more, a schedule once a cycle.
    """
    return (turns > 0) & (4 * turns >= runs)


def _follow_numbers(known: Sequence[float], values: Sequence[Number]) -> list[float]:
    """Add one step's Python numbers to a key's [turns, runs, direction], and return the new list."""
    turns, runs, direction = known
    for before, after in pairwise(values):
        earlier, direction = direction, (after > before) - (after < before)
        turns += earlier * direction < 0
        runs += earlier * direction > 0
    return [turns, runs, direction]


def _follow_tensors(known: Tensor, values: Tensor, batches: int, kinds: Tensor) -> tuple[Tensor, Tensor]:
    """Update the keys' statistics `known` with new values, and judge each step.

    `values` has the shape [step, micro-batch, key], and its first is from the fit's batch number `batches`. `kinds`
    says of each key whether it is a float, and whether it is summed. Returns the new statistics, and as [step, key]
    whether the last value is kept.
    """
    (direction, last, last_gain, first, pace), counts = known[:5], known[5:]
    series = values.flatten(0, 1)
    first = torch.where(first.isnan(), series[0].nan_to_num(-1), first)
    pace = torch.where(pace.isnan(), first / batches, pace)  # what each batch has added, if it is a total
    gains = _changes(values, last)
    bends = _changes(gains, last_gain)
    inner, rose, slack = gains[:, 1:], gains > 0, pace / 1000
    directions = torch.cat((direction[None], inner.sign().flatten(0, 1)))
    agreement = (directions[1:] * directions[:-1]).view_as(inner)
    is_early = counts[3] + rose.flatten(0, 1).cumsum(0).view_as(values) <= _RISES
    inside = agreement < 0, agreement > 0, inner != 1
    throughout = (
        rose,
        gains < 0,
        gains == 0,
        bends > 0,
        bends < 0,
        torch.minimum((gains - pace).abs(), (values - pace).abs()) > slack,  # the latter is a reset
        is_early & (values > first + 1.99 * pace),
        values.frac() != 0,
    )
    # Summed as integers, as older releases of torch refuse a `cumsum` of floats in deterministic mode.
    counts = counts[:, None] + torch.cat((torch.stack(inside).sum(2), torch.stack(throughout).sum(2))).cumsum(1)
    turns, runs, not_by_one, rises, falls, stays, faster, slower, uneven, grew_early, fractions = counts
    from_zero = (grew_early > 0) & (first >= 0)
    is_line = (rises >= _RISES * (1 + falls)) & (2 * (faster - slower).abs() <= rises)
    is_count = (fractions == 0) & (rises >= _WHOLE_RISES)
    is_total = (from_zero & (uneven == 0)) | (is_line & (from_zero | is_count))
    # 1, 2, 3, 4 is also how people try out a mean.
    is_total &= not_by_one > 0
    keeps_last = torch.where(kinds[0], is_total, ~_is_noise(turns, runs))
    keeps_last = torch.where(kinds[1], is_total & (rises > stays), keeps_last)  # a batch's own count may stand still
    newest = torch.stack((directions[-1], series[-1], gains[-1, -1], first, pace))
    return torch.cat((newest, counts[:, -1])), keeps_last


def _changes(values: Tensor, earlier: Tensor) -> Tensor:
    """Each value minus the one before it, through all steps."""
    return values - torch.cat((earlier[None], values.flatten(0, 1)[:-1])).view_as(values)


class _Group(NamedTuple):
    """Keys with the same number of values in a step."""

    columns: Tensor
    at: Tensor  # [micro-batch, key]: in the step's rows, followed by its uploaded numbers
    kinds: Tensor


@dataclass(eq=False)
class _Plan:
    """The places of the values in steps that make the same calls. A number's place is its batch and its slot."""

    numbers: dict[Key, list[tuple[int, int]]]
    uploads: list[tuple[int, int]]
    groups: list[_Group]
    places: dict[Key, int]  # in the verdicts' row


class Trends:
    """Decides from the trend of a key's values whether a step keeps the last one, with no host read.

    Steps wait, and are judged on the device 16 at a time. A key's first 32 steps each get a verdict of their own.
    Later ones take that of the last 16th step, so that reading them costs no more.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self.load({})

    def load(self, state: Mapping[str, Mapping[str, list[float]]]) -> None:
        tensors = state.get("tensors", {})
        self._numbers = dict(state.get("numbers", {}))
        self._columns = {key_id: column for column, key_id in enumerate(tensors)}
        # One attribute, so that a signal handler finds each step either waiting or in the table.
        self._state: tuple[Tensor, list[AccumulatedStep]] = self._table(list(tensors.values())), []
        self._plans: dict[object, _Plan] = {}
        self._age = 0  # in steps, of the newest column
        self._standing: tuple[dict[Key, int], Tensor | None] = {}, None

    def state(self, open_step: AccumulatedStep | None) -> TrendState:
        """Return the statistics as plain data for a checkpoint. It reads the device. A signal handler may call it."""
        self.fold()
        numbers, table = self._numbers, self._state[0]
        if open_step is not None and open_step.accumulates:
            numbers, table = self._judged_on_host(open_step), self._judged_on_device(table, [open_step])[0]
        tensors = zip(self._columns, table.T.tolist() if self._columns else (), strict=False)
        return {"numbers": numbers, "tensors": dict(tensors)}

    def add(self, step: AccumulatedStep) -> None:
        """Add a step that has ended. Its Python numbers are judged now, and its tensors at the next `fold`."""
        self._numbers = self._judged_on_host(step)
        self._state[1].append(step)
        self._age += 1
        if self._age % _FOLD_STEPS == 0:
            self._standing = self._plan(step).places, self.fold()

    def fold(self) -> Tensor | None:
        """Judge the waiting steps on the device, and return the last one's row of verdicts."""
        table, waiting = self._state
        if not waiting:
            return None
        table, row = self._judged_on_device(table, waiting)
        self._state = table, []
        return row

    def judge(self, step: AccumulatedStep) -> None:
        """Complete the verdicts of the step's last batch. An open step does not count for later ones until it ends."""
        last = step.batches[-1]
        if last.verdicts is None:
            self._judged_on_host(step)
        if last.verdicts is not None and last.verdicts.lacks_row():
            self.fold()
            if last.verdicts.lacks_row():
                self._judged_on_device(self._state[0], [step])

    def _judged_on_host(self, step: AccumulatedStep) -> dict[str, list[float]]:
        """Give the step the verdicts that take no work on the device, and return the numbers' new statistics."""
        plan, batches, numbers, on_host = self._plan(step), step.batches, dict(self._numbers), {}
        for key, places in plan.numbers.items():
            values = [batches[batch].numbers[at] for batch, at in places]
            turns, runs, _ = numbers[key.id] = _follow_numbers(numbers.get(key.id, (0, 0, 0)), values)
            on_host[key] = not _is_noise(turns, runs)
        if batches[-1].verdicts is None:  # else someone may be reading them
            places_of_row, row = self._standing
            stands = self._age >= _FIRST_STEPS and places_of_row == plan.places
            batches[-1].verdicts = Verdicts(on_host, plan.places, row if stands else None)
        return numbers

    def _judged_on_device(self, table: Tensor, steps: list[AccumulatedStep]) -> tuple[Tensor, Tensor | None]:
        """Give each step a row of verdicts, unless it has one. Return the new table, and the last step's own row."""
        row = None
        for plan, run in groupby(steps, self._plan):
            alike, row = list(run), None
            if plan.groups:
                table, rows = self._follow(table, plan, alike)
                for step, row in zip(alike, rows.unbind(), strict=True):
                    if (verdicts := step.batches[-1].verdicts) is not None and verdicts.lacks_row():
                        verdicts.row = row
        return table, row

    def _follow(self, table: Tensor, plan: _Plan, steps: list[AccumulatedStep]) -> tuple[Tensor, Tensor]:
        rows = [batch.row for step in steps for batch in step.batches if batch.row is not None]
        parts = [torch.cat(rows).view(len(steps), -1)] if rows else []
        if plan.uploads:
            numbers = [[float(step.batches[batch].numbers[at]) for batch, at in plan.uploads] for step in steps]
            parts.append(self._device.upload(numbers))
        values, unseen = torch.cat(parts, 1), len(self._columns) - table.shape[1]
        table = torch.cat((table, self._table([_UNSEEN] * unseen)), 1) if unseen else table.clone()
        verdicts = []
        for columns, at, kinds in plan.groups:
            batches = steps[0].x * len(at) + 1
            table[:, columns], keeps_last = _follow_tensors(table[:, columns], values[:, at], batches, kinds)
            verdicts.append(keeps_last)
        return table, torch.cat(verdicts, 1).to(table.dtype)

    def _table(self, columns: list[list[float]]) -> Tensor:
        return self._device.upload(columns).T if columns else self._device.zeros(len(_UNSEEN), 0)

    def _plan(self, step: AccumulatedStep) -> _Plan:
        start = step.batches[0].order
        shape = bool(step.earlier), *((batch.layout, batch.order - start) for batch in step.batches)
        if (plan := self._plans.get(shape)) is None:
            if len(self._plans) > _MAX_PLANS:
                self._plans.clear()
            plan = self._plans[shape] = self._new_plan(step)
        return plan

    def _new_plan(self, step: AccumulatedStep) -> _Plan:
        plan, order = _Plan({}, [], [], {}), {batch: index for index, batch in enumerate(step.batches)}
        starts = [0, *accumulate(0 if batch.row is None else len(batch.row) for batch in step.batches)]
        alike: dict[int, list[tuple[Key, list[int], bool]]] = {}
        for key, samples in step.in_doubt().items():
            signatures = [call.signature for _, call in samples]
            if key.reduction == "mean" and all(s.python and not s.on_device for s in signatures):
                plan.numbers[key] = [(order[batch], call.at) for batch, call in samples]
                continue
            places = []
            for batch, call in samples:
                if call.signature.on_device:
                    places.append(starts[order[batch]] + call.at)
                else:
                    places.append(starts[-1] + len(plan.uploads))
                    plan.uploads.append((order[batch], call.at))
            is_float = not all(signature.python or signature.integer for signature in signatures)
            alike.setdefault(len(places), []).append((key, places, is_float))
        for members in alike.values():
            keys, places_by_key, floats = zip(*members, strict=True)
            if any(key.id not in self._columns for key in keys):
                self._age = 0
            columns = [self._columns.setdefault(key.id, len(self._columns)) for key in keys]
            plan.places.update({key: place for place, key in enumerate(keys, len(plan.places))})
            at = self._device.index(list(zip(*places_by_key, strict=True)))
            kinds = self._device.upload([floats, [key.reduction == "sum" for key in keys]], torch.bool)
            plan.groups.append(_Group(self._device.index(columns), at, kinds))
        return plan
