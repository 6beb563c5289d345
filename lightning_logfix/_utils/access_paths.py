"""Paths of attributes, keys and indexes that lead into an object, such as `batch[1]['mask']` or `self.outputs[0]`."""

from typing import Any, NamedTuple


class Field(NamedTuple):
    """An attribute name, as one step of a path. Any other step is a key or an index."""

    name: str


Path = tuple[Any, ...]


def part_at(root: Any, path: Path) -> Any:
    """Return the part at that path. Raise `AttributeError`, `LookupError` or `TypeError` if there is none."""
    for step in path:
        root = getattr(root, step.name) if isinstance(step, Field) else root[step]
    return root


def code_for(path: Path, root: str = "batch") -> str:
    """Return a path as Python code."""
    return root + "".join(f".{step.name}" if isinstance(step, Field) else f"[{step!r}]" for step in path)


def attributes_of(thing: object) -> dict[str, Any] | None:
    """Return an object's `__dict__`, or None. Its own `__getattr__` is not asked, as that may raise anything."""
    try:
        return object.__getattribute__(thing, "__dict__")
    except AttributeError:
        return None
