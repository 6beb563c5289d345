"""Stands in for a method of one object, such as a logger, for the length of a run."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any


class _Override:
    def __init__(self, owner: object, name: str, around: Callable[..., object]) -> None:
        self._place, self._around, self.__wrapped__ = (owner, name), around, getattr(owner, name)

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self._around(self.__wrapped__, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, self._place  # a copy of the owner is not in the run, so it gets its class's method


def without_overrides(method: object) -> object:
    return without_overrides(method.__wrapped__) if isinstance(method, _Override) else method


def override(owner: object, name: str, around: Callable[..., object], undo: ExitStack) -> None:
    """Until `undo` closes, `owner.name(...)` calls `around(the method as it was, ...)`."""
    attributes, ours = vars(owner), _Override(owner, name, around)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = ours

    @undo.callback
    def restore() -> None:
        if attributes.get(name) is ours:
            del attributes[name]
            attributes.update(before)
