"""A rule about gradients that are logged under mixed precision."""

import ast
import inspect
import math
from collections.abc import Iterator, Mapping, Sequence
from numbers import Integral, Real
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_logfix._audit.rule import Rule
from lightning_logfix._audit.rules.gradient_source import gradient_power, value_argument
from lightning_logfix._audit.source import CallSite, call_site, expression, is_installed
from lightning_logfix._audit.watcher import Findings, words
from lightning_logfix._model import events
from lightning_logfix._model.keys import Key, Location
from lightning_logfix._model.loop import ScaledGradients
from lightning_logfix._reduce.device import Device

Size = tuple[float, int]  # a statistic of the gradients, and the power of the scale that is in it
Measured = list[dict[str, tuple[int, Tensor]]]  # by optimizer and parameter: the elements, and their sums on the device


class _Moments(NamedTuple):
    """Of one parameter's gradient."""

    elements: float
    total: float
    absolute: float
    norm: float
    lowest: float
    highest: float


class Sizes(NamedTuple):
    """What people log of gradients. The parts are so many that one may match a value by chance."""

    whole: list[Size]
    parts: dict[str, list[Size]]  # by the path of a module or a parameter


class _Suspect(NamedTuple):
    """A key's first value."""

    key: Key
    logged: float
    power: float
    measured: bool  # it is one of the gradients' statistics
    scale: float


class ScaledGradient(Rule):
    """A gradient's norm or size is logged while a `GradScaler` has it multiplied by the loss scale.

    With `precision="16-mixed"` the gradients are 65536 times too large at first, and the factor changes during
    the run. Lightning unscales them just before `on_before_optimizer_step`, and for a fused optimizer not even
    then. LogFix compares a key's first value with the gradients. If only the source shows one, it says "likely".
    """

    name = "scaled-gradient"
    bad = 'def on_after_backward(self):\n    self.log("grad_norm", norm)'
    good = 'def on_after_backward(self):\n    self.log("grad_norm", norm / self.trainer.scaler.get_scale())'
    _MEASUREMENTS = 8  # a program that makes up new keys would pay for one in each step
    _FEW_PARTS, _SEARCHES = 20, 16  # among more parts a search is slow, and a match alone proves little

    def start(self) -> None:
        self._seen: set[Key] = set()
        self._suspects: dict[Location | None, list[_Suspect]] = {}
        self._reported: set[Location | None] = set()
        self._moment: dict[str, tuple[ScaledGradients, Sizes]] = {}  # in this batch, by hook
        self._sites: dict[Location | None, CallSite | None] = {}
        self._measurements = self._searches = 0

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
        """False if no gradient is scaled now."""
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
        if key.location not in self._sites:
            self._sites[key.location] = call_site(key.location)
        site, scale = self._sites[key.location], gradients.scale
        power = gradient_power(site, key.name) if site else 0
        named = named_like_a_gradient(key.name)
        if math.isnan(power) or (not power > 0 and logged in (scale, 1 / scale)):
            return None
        for candidates in self._candidates(key, sizes, power > 0, named):
            if not (math.isfinite(logged) and logged):  # these would match too much
                break
            for size, degree in candidates:
                if math.isclose(logged, size, rel_tol=1e-4) and power in (0, degree):
                    return _Suspect(key, logged, degree, True, scale)
            if any(math.isclose(logged, size / scale**degree, rel_tol=1e-3) for size, degree in candidates):
                return None  # the user has unscaled it
        # The first steps often overflow, until the scale has come down.
        overflows = named and not math.isfinite(logged) and not all(math.isfinite(size) for size, _ in sizes.whole)
        # Another optimizer's gradients may be left from its own step, and unscaled.
        is_theirs = gradients.only_these or key.hook != "training_step"
        return _Suspect(key, logged, power or 1, False, scale) if (power > 0 or overflows) and is_theirs else None

    def _candidates(self, key: Key, sizes: Sizes, by_source: bool, by_name: bool) -> Iterator[list[Size]]:
        """The statistics that the value may be, the likeliest first."""
        if not (by_source or by_name):
            yield sizes.whole
        else:
            yield sizes.whole + [size for path, own in sizes.parts.items() if path in key.name for size in own]
            self._searches += 1
            if len(sizes.parts) <= self._FEW_PARTS or (by_source and self._searches <= self._SEARCHES):
                yield [size for own in sizes.parts.values() for size in own]

    def on_batch(self, event: events.BatchEnded) -> Findings:
        """One finding for each call, however many keys it logs."""
        suspects, self._suspects, self._moment, self.watches_batches = self._suspects, {}, {}, False
        for location, found in suspects.items():
            key, logged, power, measured, scale = max(found, key=lambda s: (s.measured, "total" in s.key.name))
            self._reported.add(location)
            others = f" So are {len(found) - 1} more keys of this call." * (len(found) > 2)
            message = (
                f"{key.tag!r} is {'' if measured else 'likely '}taken from gradients that the GradScaler still has"
                f" multiplied by its scale, now {scale:g}, in `{key.hook}`.{others}"
            )
            fix = self._fix(key, power, [suspect.key.name for suspect in found if suspect.power == power])
            numbers = (logged, logged / scale**power) if measured else ()
            yield self.finding(key, message, fix, *numbers)

    def _fix(self, key: Key, power: float, names: list[str]) -> str:
        site = call_site(key.location)
        if key.location and is_installed(key.location):
            return "# No `keys=` override can mend it. Divide the values by `trainer.scaler.get_scale()` to read them."
        if key.hook == "on_train_batch_end":
            return f"# Log {key.name!r} in `on_before_optimizer_step`, which runs once a step, on whole gradients."
        value, trainer = site and value_argument(site), site and self._trainer_in(site)
        if not (site and value and trainer):
            return f"# Divide the gradients behind {key.name!r} by `trainer.scaler.get_scale()`."
        scale = f"{trainer}.scaler.get_scale()" + f" ** {power:g}" * (power != 1)
        all_keys = len(names) == sum(other.location == key.location and other.hook == key.hook for other in self.keys)
        given, is_dict = ast.unparse(value), site.method == "log_dict"
        if is_dict:
            only = "" if all_keys else f" if name in {names!r} else value"
            unscaled = f"{{name: value / {scale}{only} for name, value in ({given}).items()}}"
        elif all_keys or not site.call.args:
            unscaled = f"({given}) / {scale}"
        else:
            unscaled = f"({given}) / ({scale} if ({ast.unparse(site.call.args[0])}) in {names!r} else 1)"
        node = expression(unscaled)
        site.call.args = [node if argument is value else argument for argument in site.call.args]
        for keyword in site.call.keywords:
            keyword.value = node if keyword.value is value else keyword.value
        return ast.unparse(site.call)

    def _trainer_in(self, site: CallSite) -> str | None:
        """An expression for the Trainer. A callback's `self.log` works, but it has no `self.trainer`."""
        if (function := site.function) is None:
            return None
        parameters = [argument.arg for argument in function.args.args]
        if "trainer" in parameters:
            return "trainer"
        if site.receiver != "self":
            return f"{site.receiver}.trainer"
        methods = (vars(base).get(function.name) for base in type(self.trainer.module).__mro__)
        codes = (getattr(inspect.unwrap(method), "__code__", None) for method in methods if callable(method))
        first_line = min([function.lineno, *(decorator.lineno for decorator in function.decorator_list)])
        if any(code and code.co_firstlineno == first_line for code in codes):
            return "self.trainer"
        return parameters[1] if function.name.startswith("on_") and parameters[2:] else None


@torch.no_grad()
def measure(groups: Sequence[Mapping[str, Tensor]]) -> Measured:
    """One pass over these gradients, which reads nothing."""
    return [{name: (g.numel(), _sums(g)) for name, g in group.items() if g.numel()} for group in groups]


def sizes_of(measured: Measured, device: Device) -> Sizes:
    """One read. The first of the whole sizes is the 2-norm of all gradients."""
    named = {name: entry for group in measured for name, entry in group.items()}
    numbers = iter(device.read([sums for _, sums in named.values()]))
    moments = {name: _Moments(count, *(next(numbers) for _ in range(5))) for name, (count, _) in named.items()}
    modules: dict[str, list[_Moments]] = {}
    for name, own in moments.items():
        path = name.split(".")
        for depth in range(1, len(path) + 1):
            modules.setdefault(".".join(path[:depth]), []).append(own)
    wholes = [[moments[name] for name in group if name in moments] for group in (named, *measured)]
    whole = [size for group in wholes if group for size in _statistics(group)]
    return Sizes(whole, {path: list(_statistics(group)) for path, group in modules.items()})


def named_like_a_gradient(name: str) -> bool:
    return not {"grad", "grads", "gradient", "gradients", "gradnorm", "gnorm"}.isdisjoint(words(name))


def _sums(gradient: Tensor) -> Tensor:
    values = gradient.detach().coalesce().values() if gradient.is_sparse else gradient.detach()
    values = values.abs() if values.is_complex() else values
    values = values if values.dtype == torch.float64 else values.float()
    if not values.numel():
        return values.new_zeros(5)
    return torch.stack([values.sum(), values.norm(1), values.norm(2), values.min(), values.max()])


def _statistics(parts: list[_Moments]) -> Iterator[Size]:
    count, total = sum(part.elements for part in parts), sum(part.total for part in parts)
    absolute, squares = sum(part.absolute for part in parts), sum(part.norm * part.norm for part in parts)
    lowest, highest = min(part.lowest for part in parts), max(part.highest for part in parts)
    norms, variance = [part.norm for part in parts], max(squares - total * total / count, 0) / max(count - 1, 1)
    mean_size = sum(part.absolute / part.elements for part in parts) / len(parts)
    sizes = [squares**0.5, absolute, max(highest, -lowest), lowest, highest, total / count, absolute / count, mean_size]
    sizes += [(squares / count) ** 0.5, variance**0.5, sum(norms), sum(norms) / len(norms), max(norms), min(norms)]
    yield from ((size, 1) for size in sizes)
    yield from ((size, 2) for size in (squares, squares / count, variance))
