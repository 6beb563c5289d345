"""A rule about gradients that are logged under mixed precision."""

import math
from collections.abc import Iterator
from numbers import Integral, Real
from typing import NamedTuple

from torch import Tensor

from lightning_logfix._audit import names
from lightning_logfix._audit.observe.base import Findings
from lightning_logfix._audit.observe.gradient_sizes import Size, Sizes, measure, sizes_of
from lightning_logfix._audit.rule import Rule
from lightning_logfix._types import events
from lightning_logfix._types.edits import Fix
from lightning_logfix._types.keys import Key, Location
from lightning_logfix._types.trainer_records import ScaledGradients
from lightning_logfix._user_code.calls import Call


class _Suspect(NamedTuple):
    """A key whose first value seems to come from scaled gradients."""

    key: Key
    logged: float
    power: float
    measured: bool  # it is one of the gradients' statistics
    scale: float


class ScaledGradient(Rule):
    """A gradient's norm or size is logged while a `GradScaler` has it multiplied by the loss scale.

    With `precision="16-mixed"` the gradients are 65536 times too large at first, and the factor changes during
    the run. Lightning unscales them just before `on_before_optimizer_step`, and for a fused optimizer not even
    then. LogFix compares a key's first value with the gradients. If they have overflowed, you get a hint by the name.
    """

    name = "scaled-gradient"
    bad = 'def on_after_backward(self):\n    self.log("grad_norm", norm)'
    good = 'def on_after_backward(self):\n    self.log("grad_norm", norm / self.trainer.scaler.get_scale())'
    _MEASUREMENTS = 8  # a program that makes up new keys would pay for one in each step
    _FEW_PARTS = 20  # among more, a match proves little

    def start(self) -> None:
        self._seen: set[Key] = set()
        self._suspects: dict[Location | None, list[_Suspect]] = {}
        self._reported: set[Location | None] = set()
        self._moment: dict[str, tuple[ScaledGradients, Sizes]] = {}  # in this batch, by hook
        self._measurements = 0

    def on_value(self, event: events.ValueLogged) -> None:
        _, key, value = event
        if not (key.training and key.per_batch) or key in self._seen or key.location in self._reported:
            return
        averaged = key.on_epoch or (self.options.fixes and isinstance(value, Tensor) and key.reduction != "last")
        if key.hook == "on_train_batch_end" and not averaged:
            return  # only a step's last micro-batch counts, and by then the gradients are unscaled
        if not self._measure(key.hook) or not self.is_open(key):
            return
        self._seen.add(key)
        if isinstance(value, Tensor) and value.is_floating_point() and not value.requires_grad:
            logged = self.trainer.device.read([value])[0]
        elif isinstance(value, Real) and not isinstance(value, Integral):
            logged = float(value)
        else:
            return  # a count, or a part of the loss such as a gradient penalty
        if suspect := self._examine(key, logged, *self._moment[key.hook]):
            self._suspects.setdefault(key.location, []).append(suspect)

    def _measure(self, hook: str) -> bool:
        """Measure the gradients, once for each batch and hook.

        Return False if none is scaled, or the tries are spent.
        """
        if self._measurements >= self._MEASUREMENTS and hook not in self._moment:
            return False
        if not self.trainer.has_scaled_gradients(hook):
            return False
        if hook not in self._moment:
            self._measurements += 1
            gradients = self.trainer.scaled_gradients(hook)
            if gradients is None or gradients.scale == 1:
                return False
            sizes = sizes_of(measure(gradients.by_optimizer), self.trainer.device)
            self._moment[hook] = gradients._replace(by_optimizer=[]), sizes
            self.watches_batches = True
        return True

    def _examine(self, key: Key, logged: float, gradients: ScaledGradients, sizes: Sizes) -> _Suspect | None:
        scale, is_named = gradients.scale, names.has(key.name, names.GRADIENTS)
        if logged in (scale, 1 / scale):
            return None
        for candidates in self._candidates(key, sizes, is_named) if math.isfinite(logged) and logged else ():
            for size, degree in candidates:
                if math.isclose(logged, size, rel_tol=1e-4):
                    return _Suspect(key, logged, degree, True, scale)
            if any(math.isclose(logged, size / scale**degree, rel_tol=1e-3) for size, degree in candidates):
                return None  # the user has unscaled it
        # The first steps often overflow, until the scale has come down.
        overflows = is_named and not math.isfinite(logged) and not all(math.isfinite(size) for size, _ in sizes.whole)
        # Another optimizer's gradients may be left from its own step, and unscaled.
        is_theirs = gradients.only_these or key.hook != "training_step"
        return _Suspect(key, logged, 1, False, scale) if overflows and is_theirs else None

    def _candidates(self, key: Key, sizes: Sizes, is_named: bool) -> Iterator[list[Size]]:
        """Yield the statistics that the value may be, the likeliest first."""
        yield sizes.whole + [size for path, own in sizes.parts.items() if path in key.name for size in own]
        if is_named and len(sizes.parts) <= self._FEW_PARTS:
            yield [size for own in sizes.parts.values() for size in own]

    def on_batch(self, event: events.BatchEnded) -> Findings:
        """Yield one finding for each call, however many keys it logs."""
        suspects, self._suspects, self._moment, self.watches_batches = self._suspects, {}, {}, False
        for location, found in suspects.items():
            key, logged, power, measured, scale = max(found, key=lambda s: (s.measured, "total" in s.key.name))
            self._reported.add(location)
            others = " So are other keys of this call." * (len(found) > 1)
            message = (
                f"{key.tag!r} is {'' if measured else 'likely '}taken from gradients that the GradScaler still has"
                f" multiplied by its scale, now {scale:g}, in `{key.hook}`.{others}"
            )
            if measured:
                yield self.finding(key, message, self._fix(key, power, len(found)), logged, logged / scale**power)
            else:
                yield self.hint(key, message, "To measure it, compare with a run in 32-bit precision.")

    def _fix(self, key: Key, power: float, keys: int) -> Fix:
        if key.hook == "on_train_batch_end":
            return self.fixes.in_words(
                key, f"log {key.name!r} in `on_before_optimizer_step`, on a step's whole gradients"
            )
        call, value, code = self.fixes.call(key), self.fixes.value(key), None
        if call and value and keys == 1 and call.function_name:
            trainer = self._code_for_the_trainer(call, key)
            code = trainer and f"({value}) / {trainer}.scaler.get_scale()" + f" ** {power:g}" * (power != 1)
        return self.fixes.with_value(
            key, code, f"divide the gradients behind {key.name!r} by `trainer.scaler.get_scale()`"
        )

    def _code_for_the_trainer(self, call: Call, key: Key) -> str | None:
        """Return the code that reaches the Trainer from this call.

        A callback's `self.log` works, but it has no `self.trainer`. Its hooks get the Trainer first.
        """
        method = getattr(getattr(type(self.trainer.module), call.function_name or "", None), "__code__", None)
        is_modules = method is not None and any(line in call.lines for *_, line in method.co_lines())
        if is_modules or call.receiver != "self":
            return f"{call.receiver}.trainer"
        return next(iter(call.parameters[1:]), None) if call.function_name == key.hook else None
