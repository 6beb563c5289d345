"""Joins the arguments that `over_epoch` got batch by batch, and calls its function with them on the CPU."""

import ctypes
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import combinations, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_logfix._over_epoch import Arguments, copied, name_of
from lightning_logfix._utils.nested_values import mapped

# A batch's arguments, and its size if its last sample is `DistributedSampler`'s repeat, or else 0.
Batch = tuple[Arguments, int]
_MAX_READINGS = 8
_KINDS = {"tensor": Tensor, "NumPy array": np.ndarray, "list": (list, tuple)}
_AS_SETTING = "Pass what is known of each sample as a tensor, a NumPy array or a list, and keep all else the same."


class CannotJoin(Exception):
    """The batches' arguments cannot be joined. The message has the cause and the fix."""


class FunctionFailed(Exception):
    """The user's function has raised the exception that is the cause of this one."""


class Called(NamedTuple):
    """What the user's function has returned for the joined batches."""

    result: object
    is_spared: bool  # a batch had a repeated sample, and each such sample was left out


def call_joined(function: Callable[..., object], batches: Sequence[Batch], others: Arguments) -> Called:
    """Join the batches' arguments, and call the function with them.

    The batches are on the CPU. `others` are the arguments that are not data, and are passed as they are.
    """
    columns = _columns([arguments for arguments, _ in batches])
    repeats = {at: size for at, (_, size) in enumerate(batches) if size}
    failures = []
    for samples in islice(_readings(function, columns), _MAX_READINGS):
        cut = [at for at, size in repeats.items() if size == 1 or all(len(columns[s][at]) == size for s in samples)]
        # A batch that is only the repeat goes as a whole, however many entries its sample has.
        ends = {at: 0 if repeats[at] == 1 else -1 for at in cut}
        given = {
            slot: _joined(slot, [p[: ends[at]] if at in ends else p for at, p in enumerate(parts)])
            if slot in samples
            else copied(parts[0])
            for slot, parts in columns.items()
        }
        shapes = ", ".join(f"{_label(slot)}: {_described(given[slot])}" for slot in samples)
        try:
            return Called(_call(function, given | others), 0 < len(cut) == len(repeats))
        except Exception as error:
            failures.append((error, shapes))
    first, shapes = failures[0]
    raise FunctionFailed(
        f"`{name_of(function)}` raised {type(first).__name__}: {first}\nIt was called on the CPU with {shapes}."
        " Mend the function, or what it is given."
    ) from first


def _call(function: Callable[..., object], given: Arguments) -> object:
    positional = [given.pop(str(position)) for position in range(sum(map(str.isdigit, given)))]
    return function(*positional, **given)


def _columns(batches: Sequence[Arguments]) -> dict[str, list[Any]]:
    """Return each argument's value in each batch."""
    for batch in batches:
        if odd := batch.keys() ^ batches[0].keys():
            raise CannotJoin(f"{_label(min(odd))} is given for some batches only. Pass the same arguments in each.")
    return {slot: _unsqueezed([batch[slot] for batch in batches]) for slot in batches[0]}


def _unsqueezed(parts: list[Any]) -> list[Any]:
    """Give back the first dimension that `squeeze()` has taken from a batch of one sample."""
    shapes = [part.shape if isinstance(part, Tensor | np.ndarray) else None for part in parts]
    longest = max(filter(None, shapes), key=len, default=None)
    return [
        part[None] if longest and shape == longest[1:] and shape != (0,) else part
        for part, shape in zip(parts, shapes, strict=True)
    ]


def _readings(function: Callable[..., object], columns: dict[str, list[Any]]) -> Iterator[list[str]]:
    """Yield guesses at which arguments hold samples, the likeliest first.

    One that varies does. One that never varies is a setting, unless it is always as long as the samples: `[0, 1, 2]`
    in batches of three may be the classes, or each batch's labels.
    """
    varying = [slot for slot, parts in columns.items() if not all(is_same(parts[0], part) for part in parts[1:])]
    for slot in varying:
        _check(slot, columns[slot])
    lengths = {slot: list(map(len, parts)) for slot, parts in columns.items() if _kind(parts[0])}
    if len(next(iter(columns.values()), ())) == 1:  # with a single batch, all readings give the same call
        yield list(lengths)
        return
    if not lengths:
        raise CannotJoin(f"no argument has a first dimension to join along. {_AS_SETTING}")
    sure = varying or list(lengths)[:1]
    unsure = [slot for slot in lengths if slot not in sure and lengths[slot] in map(lengths.get, sure)]
    # Scores take their samples first. A later argument whose entries are all alike is a mask, or equal weights.
    optional, leading = _optional(function) if unsure else set(), list(lengths)[:2]
    alike = {slot for slot in unsure if all(is_same(entry, columns[slot][0][0]) for entry in columns[slot][0])}
    # A wrong length of one would be broadcast, where any other raises.
    likely = {s for s in unsure if (s not in optional and (s in leading or s in alike)) or lengths[s][0] == 1}
    for count in range(len(unsure) + 1):
        for flipped in combinations(unsure, count):
            yield [slot for slot in columns if slot in sure or slot in likely.symmetric_difference(flipped)]


def _optional(function: Callable[..., object]) -> set[str]:
    """Return the names and positions of the parameters that have a default."""
    with suppress(TypeError, ValueError):  # it has no signature
        parameters = enumerate(inspect.signature(function).parameters.values())
        optional = [(at, p) for at, p in parameters if p.default is not p.empty]
        return {p.name for _, p in optional} | {str(at) for at, p in optional if p.kind is not p.KEYWORD_ONLY}
    return set()


def _kind(value: object) -> str | None:
    """Return "tensor", "NumPy array" or "list", or None for what cannot be joined."""
    kinds = (name for name, kind in _KINDS.items() if isinstance(value, kind))  # type: ignore[arg-type]
    return next(kinds, None) if getattr(value, "ndim", 1) else None


def _check(slot: str, parts: list[Any]) -> None:
    for part in parts:
        if _kind(part) is None:
            raise CannotJoin(changing_setting(slot, part))
        if _kind(part) != _kind(parts[0]):
            raise CannotJoin(
                f"{_label(slot)} is {_described(parts[0])} in one batch and {_described(part)} in another, which"
                " cannot be joined. Pass the same type in each."
            )


def changing_setting(slot: str, value: object) -> str:
    """Return the error message for an argument that changes between batches, but cannot be joined."""
    return f"{_label(slot)} changes from batch to batch, but {_described(value)} cannot be joined. {_AS_SETTING}"


def _joined(slot: str, parts: list[Any]) -> Any:
    parts = [part for part in parts if len(part)] or parts[:1]  # an empty one may have any shape and dtype
    first = parts[0]
    if isinstance(first, list | tuple):
        return type(first)(copied(entry) for part in parts for entry in part)
    if (odd := next((part for part in parts if part.shape[1:] != first.shape[1:]), None)) is not None:
        raise CannotJoin(
            f"{_label(slot)} is {_described(first)} in one batch and {_described(odd)} in another, which cannot be"
            " joined along the first dimension. Pad them to one shape, flatten them, or pass a list of the samples."
        )
    return torch.cat(parts) if isinstance(first, Tensor) else np.concatenate(parts)


def _label(slot: str) -> str:
    return f"argument {int(slot) + 1}" if slot.isdigit() else f"argument `{slot}`"


def _described(value: object) -> str:
    if isinstance(value, Tensor | np.ndarray):
        return f"a {'tensor' if isinstance(value, Tensor) else 'NumPy array'} of shape {tuple(value.shape)}"
    return f"a list of {len(value)}" if isinstance(value, list | tuple) else f"a value of type {type(value).__name__}"


def on_host(arguments: Arguments) -> Arguments:
    """Move the tensors to the CPU, with floats of at least 32 bits.

    NumPy has no bfloat16, and half precision overflows in sums.
    """

    def move(leaf: object) -> object:
        if not isinstance(leaf, Tensor):
            return leaf
        return leaf.cpu().float() if leaf.is_floating_point() and leaf.element_size() < 4 else leaf.cpu()

    return mapped(arguments, move)


def is_same(first: Any, second: Any) -> bool:
    """Tell whether two values are equal in type and content, where NaN equals NaN. Tensors must be on the CPU."""
    if first is second:
        return True
    if type(first) is not type(second):
        return False
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(is_same, first, second))
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(is_same(entry, second[name]) for name, entry in first.items())
    with suppress(Exception):  # it has no plain memory, or no plain answer to `==`
        if not isinstance(first, Tensor | np.ndarray):
            return bool(first == second) or bool(first != first and second != second)
        if (first.dtype, first.shape) == (second.dtype, second.shape):
            return is_same(_content(first), _content(second))
    return False


def _content(values: Tensor | np.ndarray) -> object:
    if isinstance(values, np.ndarray):
        return values.tolist() if values.dtype.hasobject else values.tobytes()
    if type(values) is not Tensor or not values.is_cpu:
        raise TypeError("its memory cannot be read")
    values = values.contiguous()
    return ctypes.string_at(values.data_ptr(), values.numel() * values.element_size())
