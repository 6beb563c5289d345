"""Finds the user's line behind a call. Runs once per key."""

import inspect
import sys
from types import FrameType

from lightning_logfix._model.keys import Location

_LIBRARIES = ("lightning_logfix.", "lightning.", "pytorch_lightning.", "lightning_fabric.", "torch.")
_PROGRAMS = "lightning_logfix._regression."


def caller(module: object) -> Location | None:
    """The user's frame that called `log` or `log_dict`, above any override with its helpers and decorators."""
    # By id, because a code object that Dynamo has rewritten may not be hashable.
    entries = {id(getattr(getattr(type(module), name), "__code__", None)) for name in ("log", "log_dict")}
    found = None
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not (name := str(frame.f_globals.get("__name__"))).endswith(".trainer.call"):
        code = frame.f_code
        if id(code) in entries or code.co_name in ("log", "log_dict"):
            found = None
        elif found is None and (not name.startswith(_LIBRARIES) or name.startswith(_PROGRAMS)):
            found = Location(f"{code.co_filename}:{frame.f_lineno}")
        frame = frame.f_back
    return found


def search(module: object, hook: str, *needles: str) -> Location | None:
    """The first line of a hook's source with the first needle that occurs, else its `def`.

    For calls that left no frame: those inside a compiled graph, and `return` statements.
    """
    try:
        function = inspect.unwrap(getattr(type(module), hook))
        code = function.__code__
    except AttributeError:
        return None
    try:
        lines, first = inspect.getsourcelines(function)
    except OSError:
        lines, first = [], code.co_firstlineno
    hits = (first + i for needle in needles for i, line in enumerate(lines) if needle in line)
    return Location(f"{code.co_filename}:{next(hits, first)}")
