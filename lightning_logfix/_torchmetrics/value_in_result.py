"""Finds a logged value in the results that Metrics have returned, by its memory and never by its name."""

from collections.abc import Iterator, Mapping
from typing import Any, Generic, TypeVar

from torch import Tensor

_WITH_POINTERS = ("cpu", "cuda", "mps")
Entry = tuple[Any, ...]  # the way to one number of a result: its labels or positions, then its index in the tensor
Record = TypeVar("Record")


def tensors_in(result: object, way: Entry = ()) -> Iterator[tuple[Entry, Tensor]]:
    """Yield each plain tensor in a result, with its labels or positions. Reading a DTensor would be a collective."""
    if type(result) is Tensor and not result.is_sparse:
        yield way, result
    elif isinstance(result, Mapping | tuple | list):
        for label, inner in result.items() if isinstance(result, Mapping) else enumerate(result):
            yield from tensors_in(inner, (*way, label)) if type(label) in (str, int) else ()


def entry_in(result: object, value: object) -> Entry | None:
    """Find a value in a Metric's result, as that very object or as a view of its memory. None if it is not there."""
    if type(value) is not Tensor:
        return None
    for way, tensor in tensors_in(result):
        if tensor is value:
            return *way, 0
        is_alike = (tensor.device, tensor.dtype) == (value.device, value.dtype) and tensor.is_contiguous()
        if is_alike and value.device.type in _WITH_POINTERS:
            index = (value.data_ptr() - tensor.data_ptr()) // tensor.element_size()
            if 0 <= index < tensor.numel():
                return *way, index
    return None


def number_at(result: Any, entry: Entry) -> Tensor:
    """Return the one number of a result that `entry` leads to."""
    for label in entry[:-1]:
        result = result[label]
    return result.reshape(-1)[entry[-1]] if result.ndim or entry[-1] else result


def is_altered(value: Tensor, copy: object, entry: Entry) -> Tensor:
    """Tell whether the user has changed a result in place since it was copied, as with `f1 *= 100`."""
    logged, returned = value.reshape(()) if value.ndim else value, number_at(copy, entry)
    return (logged < returned) | (logged > returned)


def memory_of(tensor: Tensor) -> int:
    """Return a number that identifies the tensor's storage, or the tensor itself on a device without pointers."""
    return tensor.untyped_storage().data_ptr() if tensor.device.type in _WITH_POINTERS else id(tensor)


class ResultIndex(Generic[Record]):
    """Finds the result that a value is, or is a view of, at a cost that does not grow with the number of results."""

    def __init__(self) -> None:
        self._by_memory: dict[int, list[tuple[Tensor, Record]]] = {}

    def add(self, tensor: Tensor, record: Record) -> bool:
        """Enter one tensor of a result. Return False if it is there already, as a cached result is."""
        known = self._by_memory.setdefault(memory_of(tensor), [])
        if is_new := not any(other is tensor for other, _ in known):
            known.append((tensor, record))
        return is_new

    def find(self, value: object) -> Record | None:
        """Return the record of this very tensor, or else of the first that shares its memory."""
        known = self._by_memory.get(memory_of(value), []) if type(value) is Tensor else []
        return next((record for tensor, record in known if tensor is value), known[0][1] if known else None)
