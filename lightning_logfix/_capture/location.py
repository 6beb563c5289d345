"""Finds the user's line behind a call. Runs once per key."""

import inspect
import sys
from types import FrameType
from typing import Any

from lightning_logfix._keys import Location

_LIBRARIES = ("lightning_logfix.", "lightning.", "pytorch_lightning.", "lightning_fabric.", "torch.")
_PROGRAMS = "lightning_logfix._regression."


def caller() -> Location | None:
    """The nearest frame outside the libraries and outside overrides of `log` and `log_dict`."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        module = frame.f_globals.get("__name__") or ""
        in_library = module.startswith(_LIBRARIES) and not module.startswith(_PROGRAMS)
        if not in_library and frame.f_code.co_name not in ("log", "log_dict"):
            return Location(f"{frame.f_code.co_filename}:{frame.f_lineno}")
        frame = frame.f_back
    return None


def search(module: Any, hook: str, *needles: str) -> Location | None:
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
