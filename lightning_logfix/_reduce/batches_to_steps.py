"""Groups batches into steps, and reduces a step's values only when someone asks for them."""

import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lightning_logfix._reduce.accumulation_mean_or_last import Trends
from lightning_logfix._reduce.device_transfers import Device, Readable, fetch
from lightning_logfix._reduce.merge_steps_on_host import reduce_values
from lightning_logfix._reduce.reductions import REDUCTIONS, Reduction
from lightning_logfix._types.keys import AXIS, Key
from lightning_logfix._types.packed_log_calls import BatchValues, Call, Layout, Verdicts
from lightning_logfix._types.values import Number, StepValue

Sample = tuple[BatchValues, Call]


@dataclass(eq=False, slots=True)
class Step:
    """One optimizer step with its micro-batches, or one evaluation batch."""

    x: int
    epoch: int
    loader: int = 0
    batches: list[BatchValues] = field(default_factory=list)
    anchor: Sample | None = None  # the newest call that logged the `step` key
    earlier: dict[str, StepValue] = field(default_factory=dict)  # micro-batches from before a resume
    ran: bool = True  # False if the epoch ended before the optimizer stepped: its values are shown, but not written
    trends: Trends | None = None  # set in training only

    @property
    def accumulates(self) -> bool:
        """Whether the step has values from more than one micro-batch."""
        return bool(self.batches) and (bool(self.earlier) or self.batches[0].order != self.batches[-1].order)

    def samples(self) -> dict[Key, list[Sample]]:
        """Return for each key the calls that make up its value. `verdicts` may still say that only the last counts."""
        if len(self.batches) == 1:
            batch = self.batches[0]
            return {key: [(batch, call)] for key, call in batch.layout.steps.items()}
        samples: dict[Key, list[Sample]] = {}
        for batch in self.batches:
            for key, call in batch.layout.steps.items():
                calls = samples.setdefault(key, [])
                if calls and calls[-1][0].order == batch.order:
                    calls.pop()
                calls.append((batch, call))
        return {key: calls[-1:] if _is_state(calls) else calls for key, calls in samples.items()}

    def in_doubt(self) -> dict[Key, list[Sample]]:
        """Return the keys that may be samples to reduce or counters to keep, so that only their values can tell."""
        return {
            key: calls
            for key, calls in self.samples().items()
            if _may_be_counter(key) and (len(calls) > 1 or self.earlier) and not (_is_state(calls) or _is_sample(calls))
        }

    def verdicts(self) -> Verdicts | None:
        """Return whether each key of `in_doubt` keeps its last value, judging it if needed. There is no host read."""
        if self.trends is not None and self.accumulates:
            self.trends.judge(self)
        return self.batches[-1].verdicts

    def seed(self, samples: list[Sample]) -> StepValue | None:
        """Return the key's value from this step's micro-batches before a resume, if these calls add to one."""
        return None if not self.earlier or _is_state(samples) else self.earlier.get(samples[0][1].signature.key.id)


Selection = dict[Key, tuple[Step, list[Sample]]]


def _may_be_counter(key: Key) -> bool:
    """Tell whether the key's reduction leaves open that its value is a counter.

    The mean is the default, and a sum may be meant for the ranks alone. Any other reduction is meant for batches.
    """
    return key.reduction == "mean" or (key.reduction == "sum" and key.asks_for_sync and not key.on_epoch)


def _is_state(samples: list[Sample]) -> bool:
    """Tell whether the calls are known to log running state, such as a buffer, whatever their values."""
    signatures = [call.signature for _, call in samples]
    return (
        signatures[0].key.name == AXIS
        or (signatures[-1].state == "held" and all(signature.state for signature in signatures))
        or all(signature.state == "repeated" for signature in signatures[1:] or signatures)
    )


def _is_sample(samples: list[Sample]) -> bool:
    """Tell whether the calls are known to log each batch's own value: with a gradient, or a Metric's for a batch."""
    last = samples[-1][1].signature
    return bool(last.key.metric) or last.state == "restarted" or any(c.signature.has_gradient for _, c in samples)


def rank_scale(samples: list[Sample]) -> Number:
    """Return the factor on a step value's weight among ranks: the mean inferred batch size, or 1.

    Without a `batch_size` micro-batches count equally, but ranks count by their samples.
    """
    signature = samples[0][1].signature
    if not (signature.infers_size and signature.key.shares_steps):
        return 1
    return sum(batch.size for batch, _ in samples) / len(samples)


def newest(steps: list[Step], wanted: Callable[[Key], bool] | None = None, since: int = -1) -> Selection:
    """Select each key's newest step, oldest first, among the steps with a batch newer than `since`."""
    seen: set[Layout] = set()
    found: set[Key] = set()
    selections = []
    for step in reversed(steps):
        if step.batches[-1].serial <= since:
            break
        layouts = {batch.layout for batch in step.batches}
        if layouts <= seen:
            continue
        seen |= layouts
        fresh = {k: (step, s) for k, s in step.samples().items() if k not in found and (wanted is None or wanted(k))}
        found.update(fresh)
        selections.append(fresh)
    return {key: entry for selection in reversed(selections) for key, entry in selection.items()}


class Steps:
    """The recent steps. One is dropped once all its keys have newer values."""

    def __init__(self) -> None:
        self.recent: list[Step] = []
        self.open: Step | None = None
        self._anchor: Sample | None = None
        self.serial = 0  # of the newest batch
        self._limit = 16

    def add(self, batch: BatchValues) -> None:
        """Add a batch's values to the open step."""
        step = self.open
        if step is None or not batch.layout.steps:
            return
        self.serial = batch.serial = self.serial + 1
        step.batches.append(batch)
        if len(step.batches) == 1:  # only now, so that an interrupt cannot leave an empty step among them
            if len(self.recent) >= self._limit:
                self.recent = list(dict.fromkeys(step for step, _ in newest(self.recent).values()))
                self._limit = 2 * len(self.recent) + 128
            self.recent.append(step)
        if batch.layout.axis is not None:
            self._anchor = (batch, batch.layout.axis)
        step.anchor = self._anchor

    def seal(self) -> Step | None:
        """Close the open step, and return it."""
        step, self.open = self.open, None
        return step

    def end_epoch(self) -> None:
        self._anchor = None


def parts_of(steps: Collection[Step]) -> list[Readable]:
    """Return everything that has to be fetched to read these steps' values and their x."""
    parts: list[Readable] = [batch for step in steps for batch in step.batches]
    return parts + [step.anchor[0] for step in steps if step.anchor] + list(filter(None, map(Step.verdicts, steps)))


def to_step_values(selections: Iterable[Selection], skip: bool, also: Iterable[Readable] = ()) -> list[StepValue]:
    """Reduce the selected steps to values on the host. If that takes a transfer, `also` is fetched in it too."""
    entries = [entry for selection in selections for entry in selection.items()]
    steps = dict.fromkeys(step for _, (step, _) in entries)
    parts = parts_of(steps)
    if any(part.unread() is not None for part in parts):
        fetch([*parts, *also])
    xs = {step: _user_x(step) for step in steps}
    points = []
    for key, (step, samples) in entries:
        batch, call = samples[-1]
        signature = call.signature
        value, weight = batch.value(call), batch.step_weight(call)
        counter = key.name == AXIS or (signature.integer and key.reduction == "mean")
        if len(samples) > 1 or step.earlier or not math.isfinite(value):
            values, weights = [r.value(c) for r, c in samples], [r.step_weight(c) for r, c in samples]
            if seed := step.seed(samples):
                values, weights = [seed.value, *values], [seed.weight, *weights]
            value, weight = reduce_values(key, values, weights, skip)
            if (verdicts := step.batches[-1].verdicts) is not None and verdicts.keeps_last(key):
                # With the whole step's weight, as another rank may have averaged it.
                value, counts = reduce_values(key, values[-1:], weights[-1:], skip)
                weight = weight if counts else 0
            elif len(values) > 1:
                counter = False
        sized, scale = signature.sizing != "implicit", rank_scale(samples) if key.shares_steps else 1
        points.append(
            StepValue(key.id, step.x, step.epoch, step.loader, value, weight, sized, counter, xs[step], scale)
        )
    return points


def _user_x(step: Step) -> int | None:
    if step.anchor is None:
        return None
    value = step.anchor[0].value(step.anchor[1])
    return int(value) if math.isfinite(value) else None


class _Pool:
    """Device rows and host numbers, laid end to end so that one index reaches them all."""

    def __init__(self, parts: Iterable[BatchValues | Verdicts]) -> None:
        self._starts: dict[BatchValues | Verdicts, int] = {}
        self._rows: list[Tensor] = []
        self._numbers: list[Number] = [1]
        self._size = 0
        for part in parts:
            if part.row is not None and part not in self._starts:
                self._starts[part] = self._size
                self._rows.append(part.row)
                self._size += part.row.numel()

    def number(self, value: Number) -> int:
        self._numbers.append(value)
        return self._size + len(self._numbers) - 1

    def places(self, batch: BatchValues, call: Call) -> tuple[int, int]:
        """Return the positions of the call's value and weight in the pool."""
        signature = call.signature
        value = self._starts[batch] + call.at if signature.on_device else self.number(batch.value(call))
        if signature.sizing == "implicit":
            return value, self._size
        if signature.sizing == "number":
            return value, self.number(batch.step_weight(call))
        return value, self._starts[batch] + call.size_at

    def verdict(self, verdicts: Verdicts, key: Key) -> int:
        if key in verdicts.places:
            return self._starts[verdicts] + verdicts.places[key]
        return self.number(verdicts.on_host[key])

    def tensor(self, device: Device) -> Tensor:
        return torch.cat([*self._rows, device.upload(self._numbers)])


def to_tensors(selection: Selection, device: Device, skip: bool) -> tuple[list[Key], Tensor]:
    """Reduce the selected steps on the device. Return the keys, and their values and weights as [2, key]."""
    verdicts = {step: step.verdicts() for step in dict.fromkeys(step for step, _ in selection.values())}
    pool = _Pool([*(batch for step in verdicts for batch in step.batches), *filter(None, verdicts.values())])
    alike: dict[tuple[str, int, bool], dict[Key, list[tuple[int, int]]]] = {}
    for key, (step, samples) in selection.items():
        places = [pool.places(batch, call) for batch, call in samples]
        if seed := step.seed(samples):
            places.insert(0, (pool.number(seed.value), pool.number(seed.weight)))
        count, judged = len(places), verdicts[step]
        if judged is not None and key in judged:
            places.append((pool.verdict(judged, key), 0))  # it travels as one more value
        alike.setdefault((key.reduction if count > 1 else "", count, len(places) > count), {})[key] = places
    packed = pool.tensor(device)
    parts = []
    for (name, count, is_judged), members in alike.items():
        part = packed[device.index([place for places in members.values() for pair in places for place in pair])]
        part = part.view(len(members), -1, 2).permute(2, 1, 0)
        last = _without_nonfinite(part[:, count - 1]) if skip else part[:, count - 1]
        whole = reduce_rows(REDUCTIONS[name], part[0, :count], part[1, :count], skip) if count > 1 else last
        if is_judged:
            whole = torch.where(part[0, count] != 0, torch.stack((last[0], whole[1] * (last[1] != 0))), whole)
        parts.append(whole)
    return [key for members in alike.values() for key in members], parts[0] if len(parts) == 1 else torch.cat(parts, 1)


def reduce_rows(reduction: Reduction, values: Tensor, weights: Tensor, skip: bool) -> Tensor:
    """Reduce each column as `reduce_values` does, and return the results and weights as [2, key]."""
    total, weight = reduction.combine(*reduction.terms(values, weights, torch.ones_like(values), skip))
    return torch.stack((reduction.finish(total, weight), weight if reduction.weighted else weight.clamp(max=1)))


def _without_nonfinite(part: Tensor) -> Tensor:
    bad = ~part[0].isfinite()
    return torch.stack((part[0].masked_fill(bad, math.nan), part[1].masked_fill(bad, 0)))
