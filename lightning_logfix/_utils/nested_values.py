"""Walks through nested lists, dicts and dataclasses, to copy or change what they hold. `torch.compile` can trace it."""

import copy
from collections import UserDict
from collections.abc import Callable
from dataclasses import is_dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor


def is_dense(tensor: Tensor) -> bool:
    """Tell whether a tensor has plain numbers in memory: it is not sparse, nested, quantized or on the meta device."""
    return tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)


def copied_tensors(value: Any) -> Any:
    """Copy the tensors and arrays in a value, detached, since their owner may go on to change them in place."""
    return value.detach().clone() if isinstance(value, Tensor) else mapped(value, _copy)


def _copy(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.detach().clone()
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


def mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """Rebuild nested lists, tuples, dicts and dataclasses, with `change` applied to all else that they hold."""
    kind = type(value)
    if isinstance(value, (Tensor, np.ndarray, str, int, float)) or value is None:
        return change(value)
    if kind is list or kind is tuple:
        return kind([mapped(entry, change) for entry in value])
    if kind is dict:
        return {name: mapped(entry, change) for name, entry in value.items()}
    if isinstance(value, tuple) and hasattr(kind, "_make"):
        return kind._make([mapped(entry, change) for entry in value])
    if isinstance(value, (dict, UserDict)):
        new = copy.copy(value)
        for name, entry in value.items():
            new[name] = mapped(entry, change)
        return new
    if is_dataclass(kind) and hasattr(value, "__dict__"):
        new = copy.copy(value)
        vars(new).update(mapped(vars(value), change))
        return new
    return change(value)
