"""Works out the norms and other sizes that people log of gradients, to compare a logged value with."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_logfix._reduce.device_transfers import Device

Size = tuple[float, int]  # a statistic of the gradients, and the power of the scale that is in it
Measured = list[dict[str, tuple[int, Tensor]]]  # by optimizer and parameter: the elements, and their sums on the device


class _Moments(NamedTuple):
    """The summary statistics of one parameter's gradient."""

    elements: float
    total: float
    absolute: float
    norm: float
    lowest: float
    highest: float


class Sizes(NamedTuple):
    """The statistics that people log of gradients: for the whole model, and for its parts.

    The parts are so many that one may match a value by chance.
    """

    whole: list[Size]
    parts: dict[str, list[Size]]  # by the path of a module or a parameter


@torch.no_grad()
def measure(groups: Sequence[Mapping[str, Tensor]]) -> Measured:
    """Reduce each gradient to a few sums, in one pass that reads nothing from the device."""
    return [{name: (g.numel(), _sums(g)) for name, g in group.items() if g.numel()} for group in groups]


def sizes_of(measured: Measured, device: Device) -> Sizes:
    """Work the statistics out from those sums, with one read. The first of `whole` is the 2-norm of all gradients."""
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
