"""Finds the keys whose micro-batch values look like a running total, although each is a new tensor."""

from collections import deque
from collections.abc import Iterable, Sequence
from itertools import pairwise

from torch import Tensor

from lightning_logfix._audit.watcher import words
from lightning_logfix._model import events
from lightning_logfix._model.batches import BatchValues
from lightning_logfix._model.keys import AXIS, Key
from lightning_logfix._model.values import Number
from lightning_logfix._reduce.device import fetch

_TOTALS = {"seen", "cumulative", "cum", "consumed", "processed", "elapsed"}
# These also name one batch's number: "num_tokens", "total_reward".
_COUNTERS = _TOTALS | {"total", "count", "counter", "tokens", "samples", "examples", "frames", "flops", "batches"}
_SAMPLES = {"len", "length", "size", "weight", "lr", "alpha", "beta", "temperature"}  # sorted batches, and schedules
_ENOUGH = 32  # rising values; a sample all but never gives that many


class RisingValues:
    """Uses the steps that a write has read anyway. Only a key that is undecided at an epoch's end costs a read."""

    def __init__(self) -> None:
        self._series: dict[Key, dict[int, tuple[int, Number]]] = {}  # by the batch's serial: the epoch and the value
        self._unread: deque[tuple[int, Sequence[BatchValues]]] = deque(maxlen=8)
        self._epoch = 0
        self._indices: set[Key] = set()  # they rise by one, as a batch's index does
        self._may_have_head_start: set[Key] = set()
        self.last_step: dict[Key, list[Number]] = {}

    def note_call(self, event: events.ValueLogged) -> None:
        at, key, value = event
        plain = isinstance(value, Tensor) and value.is_floating_point() and not value.requires_grad
        averaged = key.training and key.on_step and key.reduction == "mean" and key.name != AXIS
        if plain and averaged and not any("loss" in word or word in _SAMPLES for word in words(key.name)):
            self._series.setdefault(key, {})
            if at.global_step or _TOTALS.intersection(words(key.name)):
                self._may_have_head_start.add(key)

    def note_step(self, event: events.StepEnded) -> None:
        if any(map(self.is_undecided, self._series)):
            self._unread.append((self._epoch, event.values))

    def look_at_written(self) -> None:
        self._look([step for step in self._unread if all(batch.unread() is None for batch in step[1])])

    def end_epoch(self) -> None:
        if any(map(self.is_undecided, self._series)):
            fetch(batch for _, batches in self._unread for batch in batches)
        self.look_at_written()
        self._unread.clear()
        self._epoch += 1

    def is_undecided(self, key: Key) -> bool:
        return key in self._series and len(self._series[key]) < _ENOUGH

    def is_total(self, key: Key) -> bool:
        """It has never fallen inside an epoch. The less that it looks like a count, the more rises it takes."""
        values = [value for _, (_, value) in sorted(self._series.get(key, {}).items())]
        rises = [(before, after) for before, after in pairwise(values) if after > before]
        distinct = len(set(rises))  # an epoch that repeats the last one's values is no new evidence
        if not rises or not (key in self._may_have_head_start or self._starts_at_zero(key)):
            return False
        if _COUNTERS.intersection(words(key.name)):
            return distinct >= 3 and 2 * len(rises) >= len(values)
        if key in self._indices:
            return False
        counts = values[0] > 0 and all(value % 1 == 0 for value in values)
        return distinct >= (4 if counts else 11) and 3 * len(rises) >= 2 * len(values)

    def _starts_at_zero(self, key: Key) -> bool:
        """Its first value is about what the batches until then have added. A sample is far larger than its rises."""
        points = [(serial, epoch, value) for serial, (epoch, value) in sorted(self._series[key].items())]
        spans = [(b[0] - a[0], b[2] - a[2]) for a, b in pairwise(points) if a[1] == b[1]]
        batches, gained = sum(span for span, _ in spans), sum(gain for _, gain in spans)
        serial, _, first = points[0]
        return gained > 0 and 0 <= first <= 3 * serial * gained / batches

    def _look(self, steps: Iterable[tuple[int, Sequence[BatchValues]]]) -> None:
        for epoch, batches in steps:
            for key in list(filter(self.is_undecided, self._series)):
                calls = [(batch, call) for batch in batches if (call := batch.layout.steps.get(key)) is not None]
                series = self._series[key]
                series.update({batch.serial: (epoch, batch.value(call)) for batch, call in calls})
                pairs = pairwise(point for _, point in sorted(series.items()))
                fell = any(not after[1] >= before[1] for before, after in pairs if before[0] == after[0])
                if fell or any(call.signature.state or call.signature.python for _, call in calls[1:]):
                    del self._series[key]
                elif len(set(values := [batch.value(call) for batch, call in calls])) > 1:
                    self.last_step[key] = values
                    if all(after - before == 1 for before, after in pairwise(values)):
                        self._indices.add(key)
