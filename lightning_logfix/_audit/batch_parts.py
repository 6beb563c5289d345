"""Looks into a batch."""

from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass


def attribute_or_none(thing: object, name: str) -> object:
    """None if it has none. A `__getattr__` that reads from a dict says so with a KeyError."""
    try:
        return getattr(thing, name)
    except Exception:
        return None


def batch_parts(
    batch: object, names: tuple[type, ...] | None = None, path: str = "batch", depth: int = 0
) -> Iterator[tuple[str, object]]:
    """The batch and what is in it, each with the expression that reaches it.

    `names` limits a mapping to the entries whose names have these types.
    """
    yield path, batch
    if isinstance(batch, Mapping):
        children = [(f"{path}[{name!r}]", child) for name, child in batch.items() if not names or type(name) in names]
    elif isinstance(batch, list | tuple):
        children = [(f"{path}[{i}]", child) for i, child in enumerate(batch[:8])]
    elif is_dataclass(batch):
        children = [(f"{path}.{field.name}", attribute_or_none(batch, field.name)) for field in fields(batch)]
    else:
        return
    if depth < 3:
        for child_path, child in children:
            yield from batch_parts(child, names, child_path, depth + 1)
