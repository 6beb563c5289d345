"""Adds up this rank's counters. Amounts wait on the device, and are added on the host, where integers stay exact."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from typing import NamedTuple, cast

import torch
from torch import Tensor

from lightning_logfix._reduce.device_transfers import Device
from lightning_logfix._types.counters import Counter, Place, RankCounters, counter_name
from lightning_logfix._types.keys import Key
from lightning_logfix._types.packed_log_calls import BatchValues, Call, Layout
from lightning_logfix._types.values import Number

_MAX_WAITING = 65_536  # only a run that never writes gets there
_MAX_LAYOUTS = 64


class CounterUpdate(NamedTuple):
    """One call's change to a counter: a number to add, or its new value."""

    name: str
    merge: str | None
    group: list[int] | None
    place: Place
    value: Tensor | Number
    adds: bool = True  # else it is the counter's new value
    occasion: int | None = None  # as in `Counter`


class OwnCounters:
    """This rank's counters: the `cumsum` keys, and the keys that `also` picks, which the user counts up."""

    def __init__(self, device: Device, skip: bool, also: Callable[[Key], bool]) -> None:
        self._device, self._skip, self._also = device, skip, also
        self._calls: dict[Layout, list[Call]] = {}
        self._origin: tuple[RankCounters, int] = {}, 0  # of a copy: the state that it was made of
        self.load({})

    def load(self, counters: RankCounters) -> None:
        # One attribute, so that a signal handler finds each amount either waiting or added.
        self._state: tuple[RankCounters, list[CounterUpdate]] = counters, []
        self._sums: tuple[int, dict[str, Tensor | Number]] = 0, {}  # a count n, and the first n amounts' sums
        self._repeats = {name: (c.occasion, c.added) for name, c in counters.items() if c.occasion is not None}

    def follows(self, key: Key) -> bool:
        """Tell whether the key is one of the counters."""
        return key.reduction == "cumsum" or self._also(key)

    def add_calls(self, batches: Iterable[BatchValues], place: Place, occasion: int | None = None) -> None:
        for amount in self._amounts(batches, place, occasion):
            self.add(amount)

    def add(self, amount: CounterUpdate) -> None:
        """Queue an amount. If a resume repeats the hooks of its `occasion`, undo what they added before."""
        waiting = self._state[1]
        occasion, added = self._repeats.pop(amount.name, (None, 0))
        if amount.adds and occasion is not None and occasion == amount.occasion:
            waiting.append(amount._replace(value=-added))
        waiting.append(amount)
        if len(waiting) >= _MAX_WAITING:
            self.fetch()

    def _amounts(self, batches: Iterable[BatchValues], place: Place, occasion: int | None) -> Iterator[CounterUpdate]:
        for batch in batches:
            if (calls := self._calls.get(batch.layout)) is None:
                if len(self._calls) > _MAX_LAYOUTS:
                    self._calls.clear()
                calls = self._calls[batch.layout] = [c for c in batch.layout.calls if self.follows(c.signature.key)]
            for call in calls:
                key = call.signature.key
                adds = key.reduction == "cumsum"
                merge = ("sum" if adds else key.reduction) if key.sync_dist and not key.rank_zero_only else None
                value = self._value(batch, call, adds)
                yield CounterUpdate(counter_name(key), merge, key.group, place, value, adds, occasion)

    def _value(self, batch: BatchValues, call: Call, adds: bool) -> Tensor | Number:
        sizing = call.signature.sizing
        if adds and sizing == "number" and not batch.sizes[call.size_at]:
            return 0
        if batch.row is None or not call.signature.on_device:
            number = batch.numbers[call.at]
            return 0 if adds and self._skip and number - number != 0 else number
        value = batch.row[call.at].clone()  # a view would keep the whole row
        if adds and sizing == "tensor":
            value = value.masked_fill(batch.row[call.size_at] == 0, 0)
        return value.nan_to_num(0, 0, 0) if adds and self._skip else value

    def copy(self) -> "OwnCounters":
        """Return a copy for another thread to fetch. `adopt` then saves this one the work."""
        other = copy(self)
        known, waiting = self._state
        other._state, other._origin = (known, list(waiting)), (known, len(waiting))
        return other

    def adopt(self, fetched: "OwnCounters") -> None:
        """Take over the totals of a fetched `copy`, unless this one has fetched or changed them since."""
        (known, waiting), (origin, count) = self._state, fetched._origin
        if origin is known and count:  # else this one has moved on by itself
            self._sums, self._state = (0, {}), (fetched.fetch(), waiting[count:])

    def unread(self) -> Tensor | None:
        tensors = [amount.value for amount in self._state[1] if isinstance(amount.value, Tensor)]
        return torch.stack(tensors) if tensors else None

    def receive(self, values: list[float]) -> None:
        self._state = self._state[0], list(_on_host(self._state[1], values))

    def read(self) -> RankCounters:
        """Return a copy of the counters with the waiting amounts added. It changes nothing, so it is always safe."""
        known, waiting = self._state
        counters, waiting = {name: counter.since() for name, counter in known.items()}, list(waiting)
        tensors = [amount.value for amount in waiting if isinstance(amount.value, Tensor)]
        for amount in _on_host(waiting, torch.stack(tensors).tolist() if tensors else []):
            value = cast(Number, amount.value)
            counter = counters.setdefault(amount.name, Counter(amount.merge))
            counter.merge, counter.group = amount.merge, amount.group
            counter.set(amount.place, (counter.at() or 0) + value if amount.adds else value)
            if amount.adds and amount.occasion is not None:
                counter.added = value + (counter.added if counter.occasion == amount.occasion else 0)
                counter.occasion = amount.occasion
        return counters

    def fetch(self) -> RankCounters:
        """Add the waiting amounts to the counters, and return those. It may read the device."""
        if self._state[1]:
            self._sums, self._state = (0, {}), (self.read(), [])
        return self._state[0]

    def forget_steps(self, training: bool, until: Place | None) -> None:
        """Drop the training or evaluation counters' step values up to `until`, or all: none is left to write."""
        known, waiting = self._state
        if known:
            self._state = (
                {n: c.since(until) if n.startswith("train") == training else c for n, c in known.items()},
                waiting,
            )

    def tensor(self, names: Sequence[str], offsets: Sequence[Number], open_batch: Iterable[BatchValues]) -> Tensor:
        """Return the named totals on the device, each with the open batch and its offset. There is no host read."""
        (known, waiting), (count, sums) = self._state, self._sums
        self._sums = len(waiting), _summed(sums, waiting[count:])
        sums = _summed(self._sums[1], self._amounts(open_batch, (0, 0), None))
        parts = [sums.get(name, 0) for name in names]
        starts = [(known[name].at() or 0 if name in known else 0) + o for name, o in zip(names, offsets, strict=True)]
        host = self._device.upload([float(start) for start in starts])
        return torch.stack([start + part for start, part in zip(host, parts, strict=True)])


def _on_host(amounts: Iterable[CounterUpdate], values: list[float]) -> Iterator[CounterUpdate]:
    """Replace the amounts' tensors by their fetched `values`. A whole number becomes an int, to add up exactly."""
    numbers = (int(value) if value.is_integer() else value for value in values)
    return (amount._replace(value=next(numbers)) if isinstance(amount.value, Tensor) else amount for amount in amounts)


def _summed(sums: dict[str, Tensor | Number], amounts: Iterable[CounterUpdate]) -> dict[str, Tensor | Number]:
    sums = dict(sums)
    for amount in amounts:
        if amount.adds:
            sums[amount.name] = sums.get(amount.name, 0) + amount.value
    return sums
