"""Counts the samples or tokens of each batch, and takes the mean of per-batch values with and without those weights."""

import ast
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_logfix._audit.batch_parts import batch_parts
from lightning_logfix._audit.facts import TrainerFacts
from lightning_logfix._audit.flow import expressions as ex
from lightning_logfix._audit.flow.meaning import Tokens
from lightning_logfix._audit.watcher import differs
from lightning_logfix._model.values import Number
from lightning_logfix._reduce.device import Device

Scalar = Tensor | Number
_FOLD_BATCHES = 256
_WRITABLE = (str, int)  # the names in a batch whose repr is Python


class Counter(NamedTuple):
    """How to count what a batch's mean is over."""

    unit: str
    expression: ast.expr
    function: Callable[[object], object]
    is_sure: bool = True

    def of(self, batch: object) -> Scalar | None:
        try:
            count = self.function(batch)
        except Exception:  # a batch of another form
            return None
        return count if isinstance(count, int) or (isinstance(count, Tensor) and not count.ndim) else None


def loader_of(trainer: TrainerFacts, training: bool, index: int | None) -> object:
    """None where several dataloaders make up each batch."""
    loaders = trainer.dataloaders(training)
    loaders = loaders if index is None else loaders[index : index + 1]
    return loaders[0] if len(loaders) == 1 else None


def _plan(loader: Any) -> tuple[int, int] | None:
    """A plain DataLoader's batch size and its number of samples. With size 1 a data set often yields whole batches."""
    try:
        size, samples = int(loader.batch_size), len(loader.sampler)
        return (size, samples - samples % size * loader.drop_last) if size > 1 else None
    except Exception:  # each kind of iterable says in its own way that it has neither
        return None


def has_equal_batches(loader: object) -> bool:
    plan = _plan(loader)
    return plan is not None and (plan[1] % plan[0] == 0 or plan[1] < plan[0])


def has_sequences(batch: object) -> bool:
    return any(isinstance(part, Tensor) and part.ndim == 2 for _, part in batch_parts(batch, _WRITABLE))


def sample_counter(batch: object, loader: object) -> Counter | None:
    """From a dataloader's first batch. None unless the dataloader, or all of the batch, bears the count out."""
    contents = list(batch_parts(batch, _WRITABLE))
    graphs = [f"{path}.num_graphs" for path, part in contents if hasattr(type(part), "num_graphs")]
    tensors = {path: part for path, part in contents if isinstance(part, Tensor) and part.ndim}
    sources = graphs + [f"len({path})" for path in sorted(tensors, key=lambda path: tensors[path].ndim > 1)]
    if (plan := _plan(loader)) is not None:
        sources += [f"{path}.size(1)" for path, part in tensors.items() if part.ndim > 1]
        sources += [f"len({path})" for path, part in contents[::-1] if isinstance(part, list | tuple)]
    elif not graphs and len(set(map(len, tensors.values()))) > 1:
        return None
    for source in sources:
        if (function := ex.evaluator(expression := ex.filled(source))) is not None:
            counter = Counter("samples", expression, function)
            if (count := counter.of(batch)) is not None and (plan is None or count == min(plan)):
                return counter
    return None


def token_counter(tokens: Tokens | None, batch: object) -> Counter | None:
    """None unless the count is taken from a tensor of the batch that has several tokens in each sequence."""
    if tokens is None:
        return None
    paths = {ex.batch_path(part) for part in ex.parts(tokens.number)}
    tensors = [part for path, part in batch_parts(batch, _WRITABLE) if path in paths and isinstance(part, Tensor)]
    if not any(part.ndim == 2 and part.shape[1] > 1 for part in tensors):
        return None
    if not tokens.is_selection and any(part.is_floating_point() for part in tensors):  # soft labels, or features
        return None
    return entry_counter(tokens, batch, "tokens")


def entry_counter(tokens: Tokens, batch: object, unit: str) -> Counter | None:
    """None unless the batch alone gives the count."""
    if (function := ex.evaluator(tokens.number)) is None:
        return None
    counter = Counter(unit, tokens.number, function, tokens.is_sure)
    return None if counter.of(batch) is None else counter


class Means(NamedTuple):
    """Two means of the same values."""

    plain: float
    weighted: float
    magnitude: float  # the mean of the absolute values, which rounding scales with
    resolution: float  # of the values' dtype

    def times(self, factor: int) -> "Means":
        return Means(factor * self.plain, factor * self.weighted, factor * self.magnitude, self.resolution)

    def differ(self) -> bool:
        return differs(self.plain, self.weighted, self.magnitude, max(1e-4, 2 * self.resolution))

    def is_plain(self, number: Number) -> bool:
        """The number is the plain mean, and is not as near to the weighted one."""
        is_near = not differs(number, self.plain, self.magnitude, max(1e-5, 2 * self.resolution))
        return is_near and abs(number - self.plain) < abs(number - self.weighted)


class Weighing:
    """Keeps its sums on the device. With `start`, each value is a running sum that began there."""

    def __init__(self, device: Device, start: Scalar | None = None) -> None:
        self._device, self._last = device, start
        self._pending: list[tuple[Scalar, Scalar, Scalar]] = []
        self._sums: Tensor | int = 0
        self._resolution = 0.0
        self.batches = 0

    def add(self, value: Scalar, weight: Scalar, plain_weight: Scalar = 1) -> None:
        self._pending.append((value, weight, plain_weight))
        self.batches += 1
        if len(self._pending) >= _FOLD_BATCHES:
            self._fold()

    def means(self) -> Means | None:
        """Reads the device. None if there is no finite mean."""
        self._fold()
        if not isinstance(sums := self._sums, Tensor):
            return None
        means = self._device.read([sums[:3] / sums[3:]])
        return Means(means[0], means[1], means[2], self._resolution) if abs(sum(means)) < float("inf") else None

    @torch.no_grad()
    def _fold(self) -> None:
        pending, self._pending = self._pending, []
        if not pending:
            return
        if isinstance(last := pending[-1][0], Tensor) and last.is_floating_point():
            self._resolution = torch.finfo(last.dtype).eps
        values, weights, plain = map(self._vector, zip(*pending, strict=True))
        if self._last is not None:
            values, self._last = values.diff(prepend=self._vector((self._last,))), last
        terms = (values * plain, values * weights, values.abs() * plain, plain, weights, plain)
        self._sums = self._sums + torch.stack(terms).sum(1)

    def _vector(self, scalars: tuple[Scalar, ...]) -> Tensor:
        device, tensors = self._device, [scalar for scalar in scalars if isinstance(scalar, Tensor)]
        if not tensors:
            return device.upload([float(scalar) for scalar in scalars])
        if len(tensors) < len(scalars) or len({(tensor.device, tensor.shape) for tensor in tensors}) > 1:
            return torch.cat([self._vector((scalar,)) for scalar in scalars])
        vector = torch.stack(tensors).reshape(-1).to(device.dtype)
        if vector.is_cpu and device.device.type != "cpu":
            return device.upload(vector.tolist())
        return vector.to(device.device)
