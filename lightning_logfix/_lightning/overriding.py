"""Stands in for a method of one object for the length of a run or for good, and tells whether anyone else has."""

from collections.abc import Callable
from contextlib import ExitStack
from copy import deepcopy
from typing import Any

_MAKERS = {"lightning", "lightning_fabric", "lightning_utilities", "pytorch_lightning", "torch"}


class _Override:
    def __init__(self, owner: object, name: str, around: Callable[..., object]) -> None:
        self._place, self._around, self.__wrapped__ = (owner, name), around, getattr(owner, name)

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self._around(self.__wrapped__, *args, **kwargs)

    def __getattr__(self, name: str) -> object:
        return getattr(self.__wrapped__, name)  # such as the `__name__` that a user's decorator reads

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, self._place  # a copy of the owner is not in the run, so it gets its class's method


class _Lasting(_Override):
    def __deepcopy__(self, memo: dict[int, Any]) -> "_Lasting":
        owner, name = self._place
        return _Lasting(deepcopy(owner, memo), name, deepcopy(self._around, memo))


def is_untouched(method: object) -> bool:
    """Lightning's or torch's own, through all its decorators. A wrapper can copy `__module__`, but not its globals."""
    if isinstance(method, _Override):
        return is_untouched(method.__wrapped__)
    function = getattr(method, "__func__", method)
    while str(getattr(function, "__globals__", {}).get("__name__")).partition(".")[0] in _MAKERS:
        if (function := getattr(function, "__wrapped__", None)) is None:
            return True
    return False


def replace(owner: object, name: str, ours: object, undo: ExitStack) -> None:
    """Set an attribute of a class or a module until `undo` closes. What someone has set since then stays."""
    before = vars(owner)[name]
    setattr(owner, name, ours)

    @undo.callback
    def restore() -> None:
        if vars(owner).get(name) is ours:
            setattr(owner, name, before)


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


def override_for_good(owner: object, name: str, around: Callable[..., object]) -> None:
    """Override the method in `owner` and its deep copies. A pickle is left out, so that it loads without LogFix."""
    vars(owner)[name] = _Lasting(owner, name, around)
