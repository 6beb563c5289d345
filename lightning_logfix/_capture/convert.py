"""Brings a logged value and its `batch_size` into plain form: a 0-dim tensor or a Python number."""

import numbers
from typing import Any

from torch import Size, Tensor

from lightning_logfix._types.values import Number


class BadArgument(Exception):
    """An argument of `self.log` is invalid. `kind` is the type of exception that stock raises for it."""

    def __init__(self, kind: type[Exception], problem: str) -> None:
        super().__init__(problem)
        self.kind = kind


def plain_value(name: str, value: object, on_cpu: bool, traced: bool) -> Tensor | Number:
    """Return a logged value as a 0-dim tensor or a Python number, or raise `BadArgument`."""
    if isinstance(value, Tensor):
        if value.numel() != 1:
            problem = not_scalar(value.shape, f"self.log({name!r}, value.mean())")
            per_class = " For one value a class, log the Metric object itself, or a dict of the values."
            raise BadArgument(ValueError, problem + per_class * (value.ndim == 1 and len(value) > 1))
        return _plain_tensor(value, on_cpu)
    # A NumPy number comes out of a compiled graph as an array without dimensions.
    if isinstance(value, numbers.Number) or (traced and getattr(value, "shape", None) == ()):
        return plain_number(value)
    fix = "Convert it with `float(value)`, or log a number, a tensor, a Metric or a dict of these."
    raise BadArgument(ValueError, f"`{type(value).__name__}` values cannot be logged. {fix}")


def plain_size(size: object, on_cpu: bool) -> Tensor | Number | None:
    """Return a `batch_size` as a 0-dim tensor, a Python number or None, or raise `BadArgument`."""
    if size is None:
        return None
    if isinstance(size, Tensor) and size.numel() == 1:
        return _plain_tensor(size, on_cpu)
    if isinstance(size, numbers.Real) or getattr(size, "shape", None) == ():
        return plain_number(size)
    found = f"a tensor of shape {tuple(size.shape)}" if isinstance(size, Tensor) else f"a {type(size).__name__}"
    problem = f"batch_size is {found}, but must be one number, such as `len(y)` or `mask.sum()`."
    raise BadArgument(ValueError if isinstance(size, Tensor) else TypeError, problem)


def not_scalar(shape: Size, example: str) -> str:
    """Return the error text for a tensor that is empty or has several elements."""
    if 0 in shape:
        return f"the tensor of shape {tuple(shape)} is empty, but must have a single element. Skip an empty selection."
    return (
        f"the tensor has shape {tuple(shape)}, but must have a single element."
        f' The likely cause is a loss or metric with reduction="none". Reduce it first: `{example}`.'
    )


def _plain_tensor(tensor: Tensor, on_cpu: bool) -> Tensor | Number:
    if type(tensor) is not Tensor:
        tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor  # a DTensor
        tensor = tensor.detach().as_subclass(Tensor)
    if tensor.is_cpu and not on_cpu:
        return tensor.item()  # it is on the host already, and an upload would wait for the device
    return tensor.reshape(()) if tensor.ndim else tensor


def plain_number(value: Any) -> Number:
    value = value.item() if hasattr(value, "item") else value
    return int(value) if isinstance(value, numbers.Integral) else float(value)
