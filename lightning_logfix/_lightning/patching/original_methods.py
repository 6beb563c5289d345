"""Finds the functions that Lightning defined for a class, under whatever has wrapped them since."""

import gc
import inspect
import sys
from collections.abc import Iterable
from types import FunctionType


def original(owner: type, name: str) -> FunctionType | None:
    """Return the function that Lightning defined as this method, or None if it was replaced and no longer exists."""
    home, qualname = vars(sys.modules[owner.__module__]), f"{owner.__qualname__}.{name}"

    def among(things: Iterable[object]) -> FunctionType | None:
        # A wrapper can copy a function's names, but not its globals. A proxy can pass for all but its type.
        functions = (thing for thing in things if type(thing) is FunctionType and thing.__globals__ is home)
        return next((function for function in functions if function.__qualname__ == qualname), None)

    # Without `functools.wraps` nothing points the way, so the collector is asked who uses the module's globals.
    return among([inspect.unwrap(getattr(owner, name, len))]) or among(gc.get_referrers(home))
