"""The rule about gradients that are logged before their backward pass."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from lightning_logfix._audit import names
from lightning_logfix._audit.observe.base import Findings
from lightning_logfix._audit.observe.gradient_sizes import Measured, Sizes, measure, sizes_of
from lightning_logfix._audit.rule import Rule
from lightning_logfix._types import events
from lightning_logfix._types.keys import Key
from lightning_logfix._types.values import Number
from lightning_logfix._utils.compare_numbers import differs

_HOOK = "on_before_optimizer_step"


class _Sample(NamedTuple):
    """One batch's suspect values, with the gradients from before it and after it."""

    values: dict[Key, Tensor | Number]
    before: Measured
    after: Measured


class StaleGradient(Rule):
    """A gradient's norm or size is logged in `training_step`, so it is the previous batch's.

    Lightning clears the gradients and runs the backward pass after `training_step` has returned. A spike then shows
    one step late, and already clipped. LogFix reports a value that is a size of the gradients from before its batch,
    and not of those after it. It compares the keys that are named like a gradient, or that start as a plain 0.0.
    """

    name = "stale-gradient"
    bad = "def training_step(self, batch, batch_idx):\n    self.log_dict(grad_norm(self, 2))"
    good = "def on_before_optimizer_step(self, optimizer):\n    self.log_dict(grad_norm(self, 2))"
    _SAMPLES, _BATCHES = 3, 4096  # after either many, it stops looking

    def start(self) -> None:
        self._suspects: set[Key] = set()
        self._samples: list[_Sample] = []
        self._before: Measured = []
        self._batch = self._taken = 0
        self._last = self._due = -1  # the batch that last had a suspect, and the next that should have one

    def on_value(self, event: events.ValueLogged) -> None:
        _, key, value = event
        if key.hook in ("training_step", "on_train_batch_start") and not getattr(value, "requires_grad", False):
            is_zero = isinstance(value, float) and value == 0  # before the first step there are no gradients
            is_suspect = is_zero or (names.has(key.name, names.GRADIENTS) and not isinstance(value, int))
            if is_suspect and getattr(self.trainer.module, "automatic_optimization", False) and self.is_open(key):
                self._suspects.add(key)
                self._update_watch()

    def _update_watch(self) -> None:
        self.watches_batches = bool(self._suspects) and self._taken < self._SAMPLES and self._batch < self._BATCHES

    def on_batch(self, event: events.BatchEnded) -> None:
        if not event.training:
            return
        values = {
            call.signature.key: batch.row[call.at]
            if batch.row is not None and call.signature.on_device
            else batch.numbers[call.at]
            for batch in event.values
            for call in batch.layout.calls
            if call.signature.key in self._suspects and not call.signature.integer
        }
        before, self._before, now = self._before, [], []
        if values:  # a key may be logged only every so many batches
            self._last, self._due = self._batch, self._batch + (self._batch - self._last if self._last >= 0 else 1)
        self._batch += 1
        next_is_due = self._batch == max(self._due, 1)
        if (values and before) or next_is_due:
            now, self._taken = self._measure(), self._taken + bool(before)
            self._before = now if next_is_due else []
        if values and before and now:
            self._samples.append(_Sample(values, before, now))
        self._update_watch()

    def _measure(self) -> Measured:
        module: Any = self.trainer.module
        # Reading a DTensor, or any other subclass, may be a collective.
        found = {name: p.grad for name, p in module.named_parameters() if p.requires_grad and type(p.grad) is Tensor}
        return measure([found]) if found else []

    def on_epoch_end(self, event: events.EpochEnded) -> Findings:
        if not event.at.training:
            return
        samples, self._samples, device = self._samples, [], self.trainer.device
        for values, *gradients in samples:
            before, after = (sizes_of(measured, device) for measured in gradients)
            numbers = iter(device.read([value for value in values.values() if isinstance(value, Tensor)]))
            logged = {key: next(numbers) if isinstance(value, Tensor) else value for key, value in values.items()}
            for key in sorted(logged, key=lambda key: "total" not in key.name):
                same = [new for old, new in _pairs(key, before, after) if math.isclose(logged[key], old, rel_tol=1e-5)]
                if key in self._suspects and same and logged[key] and all(differs(logged[key], new) for new in same):
                    self._suspects = {other for other in self._suspects if other.location != key.location}
                    message = f"{key.tag!r} is taken in `{key.hook}`, from the gradients of the batch before."
                    fix = self.fixes.in_words(key, f"work {key.name!r} out, and log it, in `{_HOOK}`")
                    yield self.finding(key, message, fix, logged[key])
        self._update_watch()


def _pairs(key: Key, before: Sizes, after: Sizes) -> Iterator[tuple[float, float]]:
    """Yield each size that the key may be, from before its batch and after.

    Any one of many parts may match by chance.
    """
    parts = [path for path in before.parts.keys() & after.parts.keys() if path in key.name or len(before.parts) <= 20]
    for old, new in [(before.whole, after.whole), *((before.parts[path], after.parts[path]) for path in parts)]:
        yield from ((was, now) for (was, _), (now, _) in zip(old, new, strict=True))
