"""Walks through a batch's tensors, lists and dicts."""

from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from itertools import islice
from typing import Any

from lightning_logfix._utils.access_paths import Field, Path

_MAX_PARTS, _MAX_DEPTH = 16, 3


def parts_of(batch: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield the batch and its nested parts, each with its path. Of a long list or dict, only the first entries."""
    yield path, batch
    children: Any = ()
    if isinstance(batch, Mapping):
        children = batch.items()
    elif isinstance(batch, list | tuple):
        children = enumerate(batch)
    elif is_dataclass(batch):
        children = ((Field(field.name), attribute_or_none(batch, field.name)) for field in fields(batch))
    for step, child in islice(children, _MAX_PARTS if len(path) < _MAX_DEPTH else 0):
        yield from parts_of(child, (*path, step))


def attribute_or_none(thing: object, name: str) -> object:
    """Return an attribute, or None on any error. A `__getattr__` that reads from a dict raises `KeyError`."""
    try:
        return getattr(thing, name)
    except Exception:
        return None
