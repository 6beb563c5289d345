"""Finds the lists and numbers that a module holds, in which its hooks may gather their batches' results."""

from collections.abc import Callable, Mapping
from numbers import Real

from torch import Tensor
from torch.nn import Module

from lightning_logfix._user_code.held_values import held_by
from lightning_logfix._utils.access_paths import Field, Path, attributes_of

_MAX_ENTRIES = 64
_SETTINGS = {Field(name) for name in ("_hparams", "_hparams_initial", "_param_requires_grad_state")}


def is_scalar(value: object) -> bool:
    if isinstance(value, Tensor):
        return value.is_floating_point() and value.numel() == 1
    if type(value).__name__ == "ndarray":
        return getattr(value, "shape", None) == () and getattr(value, "dtype").kind == "f"  # noqa: B009
    return isinstance(value, Real) and not isinstance(value, bool)


def lists_and_numbers(module: object, is_number: Callable[[object], bool] = is_scalar) -> dict[Path, object]:
    """Find the lists and numbers that a module holds, also the numbers in a library's object such as a meter."""
    found = {}
    for path, value in held_by(module):
        if path[0] in _SETTINGS:
            continue
        if type(value) is list or is_number(value):
            found[path] = value
        elif not (isinstance(value, Tensor | Module) or callable(value)):
            own = attributes_of(value) or {}
            found.update({(*path, Field(name)): number for name, number in own.items() if is_number(number)})
    return found


def fields_of(entry: object) -> list[str | int | None]:
    """Return the keys or indices of the numbers in an entry of a list. None stands for the entry itself."""
    if isinstance(entry, Mapping):
        return [name for name, value in entry.items() if isinstance(name, str) and is_scalar(value)]
    if isinstance(entry, tuple):
        return [i for i, value in enumerate(entry[:_MAX_ENTRIES]) if is_scalar(value)]
    return [None] if is_scalar(entry) else []
