"""Finds the lists and numbers that a module holds, in which its hooks may gather their batches' results."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from numbers import Real

from torch import Tensor
from torch.nn import Module

from lightning_logfix._batches.contents import Field, Path

_MAX_ENTRIES = 64
_OF_ANY_MODULE = frozenset(vars(Module())) | {"_hparams", "_hparams_initial", "_trainer", "_param_requires_grad_state"}


def is_scalar(value: object) -> bool:
    if isinstance(value, Tensor):
        return value.is_floating_point() and value.numel() == 1
    if type(value).__name__ == "ndarray":
        return getattr(value, "shape", None) == () and getattr(value, "dtype").kind == "f"  # noqa: B009
    return isinstance(value, Real) and not isinstance(value, bool)


def lists_and_numbers(module: object, is_number: Callable[[object], bool] | None = None) -> dict[Path, object]:
    """Find the module's lists and numbers: attributes, or inside small dicts, lists and objects such as a meter."""
    own = vars(module) | (module._buffers if isinstance(module, Module) else {})
    named = ((name, value) for name, value in own.items() if name not in _OF_ANY_MODULE)
    wanted = is_number or is_scalar
    return {path: found for name, value in named for path, found in _inside(value, (Field(name),), wanted)}


def _inside(value: object, path: Path, is_number: Callable[[object], bool]) -> Iterator[tuple[Path, object]]:
    if type(value) is list or is_number(value):
        yield path, value
    if len(path) == 3:
        return
    children: list[tuple[object, object]]
    if isinstance(value, dict) and len(value) <= _MAX_ENTRIES:
        children = [(name, child) for name, child in value.items() if type(name) in (str, int)]
    elif isinstance(value, list | tuple) and len(value) <= _MAX_ENTRIES:
        children = list(enumerate(value))
    elif isinstance(value, Tensor | Module) or callable(value):
        return
    else:
        children = []
        with suppress(Exception):  # it has no attributes of its own, or is a proxy that refuses
            children = [(Field(name), child) for name, child in vars(value).items() if is_number(child)]
    for step, child in children:
        yield from _inside(child, (*path, step), is_number)


def fields_of(entry: object) -> list[str | int | None]:
    """Return the keys or indices of the numbers in an entry of a list. None stands for the entry itself."""
    if isinstance(entry, Mapping):
        return [name for name, value in entry.items() if isinstance(name, str) and is_scalar(value)]
    if isinstance(entry, tuple):
        return [i for i, value in enumerate(entry[:_MAX_ENTRIES]) if is_scalar(value)]
    return [None] if is_scalar(entry) else []
