"""The places in which a module gathers one number per batch: a `MeanMetric`, a list, or a running sum."""

import ast
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from numbers import Real
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module
from torchmetrics import Metric

from lightning_logfix._audit.flow import expressions as ex
from lightning_logfix._audit.flow.trace import Call, Place, Trace
from lightning_logfix._audit.weighing import Scalar
from lightning_logfix._metrics import means
from lightning_logfix._metrics.state import updates

_MAX_ENTRIES = 64
_OF_ANY_MODULE = frozenset(vars(Module())) | {"_hparams", "_hparams_initial", "_trainer", "_param_requires_grad_state"}


class Irregular(Exception):
    """A tally did not get one number from a batch, so its mean is not one of batch means."""


class Feed(NamedTuple):
    """The user's statement that adds a batch's value to a tally."""

    value: ast.expr
    place: Place
    call: Call | None = None


class Step(NamedTuple):
    """One step on the way from the module to an object."""

    name: Any
    is_attribute: bool


Path = tuple[Step, ...]


def source_of(path: Path) -> str:
    return "self" + "".join(f".{name}" if is_attribute else f"[{name!r}]" for name, is_attribute in path)


class Tally(ABC):
    """`path` is dotted, as in "losses.0"."""

    path: str
    field: str | int | None = None
    start: Scalar | None = None  # set if `take` gives a running sum

    @abstractmethod
    def take(self) -> Scalar | None:
        """After a batch: its number, or None if it added none. Does not read the device."""

    @abstractmethod
    def feeds(self, trace: Trace) -> list[Feed]: ...

    @property
    def name(self) -> str:
        return self.path if self.field is None else f"{self.path}.{self.field}"

    def is_unweighted(self) -> bool:
        """May read the device."""
        return True


class MetricTally(Tally):
    """A `MeanMetric` that was empty before this batch."""

    start = 0

    def __init__(self, path: str, metric: Metric) -> None:
        self.path, self.metric, self._updates = ".".join(re.findall(r"[^.\[\]']+", path)), metric, 0

    def take(self) -> Scalar | None:
        count = updates(self.metric)
        added, self._updates = count - self._updates, count
        if added not in (0, 1):
            raise Irregular
        self._weight = means.sum_of_weights(self.metric).clone()  # now, as fix mode weighs it when the batches end
        return means.sum_of_values(self.metric).detach().clone() if added else None

    def feeds(self, trace: Trace) -> list[Feed]:
        found = []
        paths = [self.path, self.path.rpartition(".")[0]] if "." in self.path else [self.path]  # or its collection's
        for call in trace.calls:
            func, given = call.node.func, call.node.args or [k.value for k in call.node.keywords if k.arg == "value"]
            owner = func.value if isinstance(func, ast.Attribute) and func.attr in ("update", "forward") else func
            if given and any(ex.may_be_at(owner, trace.module, path) for path in paths):
                is_weighted = len(given) > 1 or ex.keyword(call.node, "weight") is not None
                found.append(Feed(ast.Constant(None) if is_weighted else given[0], call.place, call))
        return found

    def is_unweighted(self) -> bool:
        return float(self._weight) == self._updates


class _OnModule(Tally):
    def __init__(self, module: object, steps: Path) -> None:
        self._module, self._steps = module, steps
        self.path = ".".join(str(step.name) for step in steps)
        self.source = source_of(steps)

    def _current(self) -> Any:
        found: Any = self._module
        for name, is_attribute in self._steps:
            if isinstance(found, dict) and name not in found:  # a `defaultdict` would grow
                raise Irregular
            try:
                found = getattr(found, name) if is_attribute else found[name]
            except (AttributeError, LookupError, TypeError):
                raise Irregular from None
        return found


class ListTally(_OnModule):
    """A list of numbers, or with `field` one entry of the dicts or tuples in a list."""

    def __init__(self, module: object, steps: Path, field: str | int | None) -> None:
        super().__init__(module, steps)
        self.field, self._length = field, 0
        self.last = f"{self.source}[-1]" + ("" if field is None else f"[{field!r}]")

    def take(self) -> Scalar | None:
        try:
            entries = self._current()
            added, self._length = len(entries) - self._length, len(entries)
            if not added:
                return None
            value = entries[-1] if self.field is None else entries[-1][self.field]
        except (LookupError, TypeError):
            raise Irregular from None
        if added != 1 or not is_scalar(value):
            raise Irregular
        return value

    def feeds(self, trace: Trace) -> list[Feed]:
        found = []
        for call in trace.calls:
            match call.node:
                case ast.Call(ast.Attribute(owner, "append"), [value]) if ex.may_be_at(owner, trace.module, self.path):
                    found.append(Feed(self._field_of(value), call.place, call))
        for target, value, place in trace.assignments:
            match value:
                case ast.BinOp(_, ast.Add(), ast.List([added])) if ex.may_be_at(target, trace.module, self.path):
                    found.append(Feed(self._field_of(added), place))
        return found

    def _field_of(self, entry: ast.expr) -> ast.expr:
        return entry if self.field is None else ex.entry(entry, ast.Constant(self.field))


class SumTally(_OnModule):
    """A number to which each batch adds."""

    def __init__(self, module: object, steps: Path, start: Scalar) -> None:
        super().__init__(module, steps)
        self.start = start

    def take(self) -> Scalar | None:
        if not is_scalar(value := self._current()):
            raise Irregular
        return value.detach().clone() if isinstance(value, Tensor) else value

    def feeds(self, trace: Trace) -> list[Feed]:
        found = []
        for target, value, place in trace.assignments:
            match value:
                case ast.BinOp(old, ast.Add(), added):
                    if all(ex.may_be_at(node, trace.module, self.path) for node in (target, old)):
                        found.append(Feed(added, place))
        return found


def is_scalar(value: object) -> bool:
    if isinstance(value, Tensor):
        return value.is_floating_point() and value.numel() == 1
    if type(value).__name__ == "ndarray":
        return getattr(value, "shape", None) == () and getattr(value, "dtype").kind == "f"  # noqa: B009
    return isinstance(value, Real) and not isinstance(value, bool)


def lists_and_numbers(module: object, is_number: Callable[[object], bool] | None = None) -> dict[Path, object]:
    """Those that the module holds: as attributes, in small dicts and lists, or in a plain object such as a meter."""
    own = vars(module) | (module._buffers if isinstance(module, Module) else {})
    named = ((name, value) for name, value in own.items() if name not in _OF_ANY_MODULE)
    wanted = is_number or is_scalar
    return {path: found for name, value in named for path, found in _inside(value, (Step(name, True),), wanted)}


def _inside(value: object, path: Path, is_number: Callable[[object], bool]) -> Iterator[tuple[Path, object]]:
    if type(value) is list or is_number(value):
        yield path, value
    if len(path) == 3:
        return
    if isinstance(value, dict) and len(value) <= _MAX_ENTRIES:
        children = [(Step(name, False), child) for name, child in value.items() if type(name) in (str, int)]
    elif isinstance(value, list | tuple) and len(value) <= _MAX_ENTRIES:
        children = [(Step(i, False), child) for i, child in enumerate(value)]
    elif isinstance(value, Tensor | Module) or callable(value):
        return
    else:
        children = []
        with suppress(Exception):  # it has no attributes of its own, or is a proxy that refuses
            children = [(Step(name, True), child) for name, child in vars(value).items() if is_number(child)]
    for step, child in children:
        yield from _inside(child, (*path, step), is_number)


def fields_of(entry: object) -> list[str | int | None]:
    """Where the numbers are in an entry of a list. None stands for the entry itself."""
    if isinstance(entry, Mapping):
        return [name for name, value in entry.items() if isinstance(name, str) and is_scalar(value)]
    if isinstance(entry, tuple):
        return [i for i, value in enumerate(entry[:_MAX_ENTRIES]) if is_scalar(value)]
    return [None] if is_scalar(entry) else []
