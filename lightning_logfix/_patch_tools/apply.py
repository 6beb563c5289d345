"""The three ways in which LogFix patches: it replaces an attribute, changes an object's class, or wraps a method.

Each takes its entry of the inventory, and an `ExitStack` whose closing undoes it. What someone else has changed in
the meantime stays.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from copy import deepcopy
from inspect import getattr_static
from typing import Any

from lightning_logfix._patch_tools.inventory import Patch

_MAKERS = {"lightning", "lightning_fabric", "lightning_utilities", "pytorch_lightning", "torch"}
_ABSENT = object()
active: Counter[Patch] = Counter()  # how many of each are in place


def _count(patch: Patch, undo: ExitStack | None) -> None:
    if undo is not None:
        active[patch] += 1
        undo.callback(active.subtract, [patch])


def replace(patch: Patch, owner: object, name: str, ours: object, undo: ExitStack | None) -> None:
    """Set an attribute of a class, a module, a function or an object until `undo` closes, or for good without it."""
    is_slot = hasattr(getattr_static(type(owner), name, None), "__set__")  # such as a function's `__code__`
    is_plain = not (is_slot or isinstance(owner, type))  # `setattr` may be refused, or register a submodule

    def current() -> object:
        return getattr(owner, name) if is_slot else vars(owner).get(name, _ABSENT)

    def put(value: object) -> None:
        if value is _ABSENT:
            vars(owner).pop(name) if is_plain else delattr(owner, name)
        elif is_plain:
            vars(owner)[name] = value
        else:
            setattr(owner, name, value)

    before = current()
    put(ours)
    _count(patch, undo)
    if undo is not None:
        undo.callback(lambda: put(before) if current() is ours else None)


def nothing(*_: object, **__: object) -> None:
    """Take any arguments, and do nothing."""


def switch_off(patch: Patch, owner: object, names: Iterable[str], undo: ExitStack | None = None) -> None:
    """Make these methods of one object do nothing."""
    for name in names:
        replace(patch, owner, name, nothing, undo)


def change_class(patch: Patch, thing: object, subclass: type, undo: ExitStack) -> None:
    """Change an object's class to a subclass, which is the only way to reach its properties and special methods."""
    replace(patch, thing, "__class__", subclass, undo)


class StandIn:
    """Replaces a method of one object, and keeps the original as `method`. Other stand-ins may be stacked on it."""

    def __init__(self, patch: Patch, owner: object, name: str, undo: ExitStack | None) -> None:
        self.owner, self.name, self.method = owner, name, getattr(owner, name)
        self.__wrapped__ = self.method  # for `inspect.signature`
        self.was_own = name in vars(owner)
        vars(owner)[name] = self
        _count(patch, undo)
        if undo is not None:
            undo.callback(self._remove)

    def _remove(self) -> None:
        above, current = None, vars(self.owner).get(self.name)
        while current is not self and isinstance(current, StandIn):
            above, current = current, current.method
        if current is not self:
            return
        if above is not None:
            above.method, above.__wrapped__, above.was_own = self.method, self.method, self.was_own
        elif self.was_own:
            vars(self.owner)[self.name] = self.method
        else:
            del vars(self.owner)[self.name]


class _Wrapper(StandIn):
    def __init__(
        self, patch: Patch, owner: object, name: str, around: Callable[..., object], undo: ExitStack | None
    ) -> None:
        self._patch, self._around, self._lasts = patch, around, undo is None
        super().__init__(patch, owner, name, undo)

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self._around(self.method, *args, **kwargs)

    def __getattr__(self, name: str) -> object:
        return getattr(vars(self)["method"], name)  # such as the `__name__` that a user's decorator reads

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.owner, self.name)  # so that a pickle gets its class's method, and loads without LogFix

    def __deepcopy__(self, memo: dict[int, Any]) -> object:
        owner = deepcopy(self.owner, memo)
        if not self._lasts:  # the copy is not in the run
            return getattr(owner, self.name)
        return _Wrapper(self._patch, owner, self.name, deepcopy(self._around, memo), None)


def wrap(patch: Patch, owner: object, name: str, around: Callable[..., object], undo: ExitStack | None) -> None:
    """Make `owner.name(...)` call `around(the method as it was, ...)`.

    The caller's keywords are passed on, so `around` must end its own parameters with `/` where users call the method.
    Without `undo` it is for good, and in the owner's deep copies too.
    """
    _Wrapper(patch, owner, name, around, undo)


def is_untouched(method: object) -> bool:
    """Tell whether a method is Lightning's or torch's own, through all its decorators.

    It goes by the globals, since a wrapper can copy `__module__`.
    """
    if isinstance(method, StandIn):
        return is_untouched(method.method)
    function = getattr(method, "__func__", method)
    while str(getattr(function, "__globals__", {}).get("__name__")).partition(".")[0] in _MAKERS:
        if (function := getattr(function, "__wrapped__", None)) is None:
            return True
    return False
