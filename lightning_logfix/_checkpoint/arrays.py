"""Converts a Metric's state into types that load with `weights_only=True`, and back."""

import sys
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

_ARRAY, _NUMBER = "logfix_numpy_array", "logfix_numpy_number"
_ENTRIES = "logfix_numpy_entries"  # for strings and objects, which no tensor holds


def to_plain(value: Any) -> Any:
    """Replace the NumPy arrays and numbers in a value with tensors and plain Python data.

    Raises TypeError for anything but tensors, NumPy's numbers and arrays, and Python's plain data.
    """
    kind, numpy = type(value), sys.modules.get("numpy")
    if kind in (Tensor, bool, int, float, str, type(None)):
        return value
    if kind in (list, tuple):
        return kind(map(to_plain, value))
    if kind is dict and set(map(type, value)) in (set(), {str}, {int}):
        return {name: to_plain(entry) for name, entry in value.items()}
    if numpy and kind in (numpy.ndarray, numpy.str_) and value.dtype.kind in "UO":
        shape = list(value.shape) if kind is numpy.ndarray else None
        return {_ENTRIES: (to_plain(value.reshape(-1).tolist()), value.dtype.str, shape)}
    if numpy and (kind is numpy.ndarray or isinstance(value, numpy.generic)) and value.dtype.isnative:
        return {_ARRAY if kind is numpy.ndarray else _NUMBER: torch.from_numpy(numpy.array(value))}
    raise TypeError(f"a {kind.__name__} is not plain data")


def from_plain(value: Any) -> Any:
    """Undo `to_plain`."""
    if isinstance(value, list | tuple):
        return type(value)(map(from_plain, value))
    if not isinstance(value, dict):
        return value
    if set(value) == {_ENTRIES}:
        entries, dtype, shape = from_plain(value[_ENTRIES])
        array = import_module("numpy").empty(len(entries), dtype)
        for at, entry in enumerate(entries):
            array[at] = entry
        return array[0] if shape is None else array.reshape(shape)
    if set(value) in ({_ARRAY}, {_NUMBER}):
        return value[_ARRAY].cpu().numpy() if _ARRAY in value else value[_NUMBER].cpu().numpy()[()]
    return {name: from_plain(entry) for name, entry in value.items()}
