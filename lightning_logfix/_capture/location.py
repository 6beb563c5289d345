"""Finds the user's line behind a `self.log` call. Runs once per key."""

import inspect
import sys
from contextlib import suppress
from types import CodeType, FrameType, FunctionType
from typing import Any

from lightning_logfix._types.errors_and_warnings import is_framework
from lightning_logfix._types.keys import Location
from lightning_logfix._user_code import calls


def caller(module: object) -> Location | None:
    """Return the user's line that called `log` or `log_dict`, above any override with its helpers and decorators."""
    # By id, because a code object that Dynamo has rewritten may not be hashable.
    logs = [getattr(type(module), name) for name in ("log", "log_dict")]
    logs += [entry for log in logs for entry in (type(log).__call__, getattr(log, "_self_wrapper", None))]  # proxies
    entries = {id(getattr(log, "__code__", None)) for log in logs}
    found = None
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not (name := str(frame.f_globals.get("__name__"))).endswith(".trainer.call"):
        code = frame.f_code
        if id(code) in entries or code.co_name in ("log", "log_dict"):
            found = None
        elif found is None and not is_framework(name):
            found = Location(f"{code.co_filename}:{frame.f_lineno}")
        frame = frame.f_back
    return found


def search(module: object, hook: str, name: str) -> Location | None:
    """Find the call that logs this name in the source, or else return the hook's first line.

    This serves compiled graphs, which leave no stack frame. Among equally likely calls, one in the hook comes first,
    and then one in another method of the module.
    """
    if (own := _code_of_hook(module, hook)) is None:
        return None
    bases = (base for base in type(module).__mro__ if not is_framework(base.__module__))
    methods = [own, *filter(None, (_code_of(member) for base in bases for member in vars(base).values()))]
    files = filter(None, map(calls.read, dict.fromkeys(code.co_filename for code in methods)))
    everywhere = [call for file in files for call in file.logging_calls if call.fit(name)]
    in_methods = [call for call in everywhere if any(_has(code, call) for code in methods)]
    best = calls.likeliest(in_methods or everywhere, name)
    best = [call for call in best if _has(own, call)] or best
    if best and (len(best) == 1 or len(best[0].written_name(name)) == 1):
        return Location(f"{best[0].file.path}:{best[0].node.lineno}")
    return Location(f"{own.co_filename}:{own.co_firstlineno}")


def first_return(module: object, hook: str) -> Location | None:
    """Find a hook's first line that returns a value, or else its first line."""
    if (code := _code_of_hook(module, hook)) is None:
        return None
    returns = file.return_lines(code.co_name) if (file := calls.read(code.co_filename)) else []
    return Location(f"{code.co_filename}:{next(filter(_lines(code).__contains__, returns), code.co_firstlineno)}")


def _code_of_hook(module: object, hook: str) -> CodeType | None:
    """Return a hook's code, also under a decorator that does not use `functools.wraps`."""
    member: Any = getattr(type(module), hook, None)
    for cell in getattr(member, "__closure__", None) or ():
        with suppress(ValueError):  # it is empty
            if isinstance(inner := cell.cell_contents, FunctionType) and inner.__name__ == hook != member.__name__:
                return _code_of(inner)
    return _code_of(member)


def _code_of(member: object) -> CodeType | None:
    function = inspect.unwrap(member) if isinstance(member, FunctionType | staticmethod) else None
    return function.__code__ if isinstance(function, FunctionType) else None


def _lines(code: CodeType) -> range:
    return range(code.co_firstlineno, max(line or 0 for *_, line in code.co_lines()) + 1)


def _has(code: CodeType, call: calls.Call) -> bool:
    return code.co_filename == call.file.path and call.node.lineno in _lines(code)
