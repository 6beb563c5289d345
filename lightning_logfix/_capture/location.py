"""Finds the user's line behind a call. Runs once per key."""

import ast
import inspect
import linecache
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from types import CodeType, FrameType, FunctionType

from lightning_logfix._model.keys import Location

_LIBRARIES = ("lightning_logfix.", "lightning.", "pytorch_lightning.", "lightning_fabric.", "torch.")
_PROGRAMS = "lightning_logfix._regression."
_OTHER_LOGS = re.compile(r"(logger|logging|experiment|\b(log|wandb|run|math|np|numpy|torch))(\(.*\))?$", re.IGNORECASE)
_EXACT = 1_000_000


def caller(module: object) -> Location | None:
    """The user's frame that called `log` or `log_dict`, above any override with its helpers and decorators."""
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
        elif found is None and _is_users(name):
            found = Location(f"{code.co_filename}:{frame.f_lineno}")
        frame = frame.f_back
    return found


def _is_users(module_name: str) -> bool:
    return not module_name.startswith(_LIBRARIES) or module_name.startswith(_PROGRAMS)


def search(module: object, hook: str, *needles: str) -> Location | None:
    """The line of a hook that has the first needle that occurs, else the hook's `def`.

    For calls that left no frame: those inside a compiled graph, and `return` statements. A needle in quotes is a key's
    name. It stands for the one call that can log it, in the hook or in the functions that the hook uses.
    """
    function = inspect.unwrap(getattr(type(module), hook, len))
    if not isinstance(function, FunctionType):
        return None
    code = function.__code__
    start = Location(f"{code.co_filename}:{code.co_firstlineno}")
    if needles[0].startswith(("'", '"')):
        return _logging_line(type(module), function, needles[0][1:-1]) or start
    try:
        lines, first = inspect.getsourcelines(function)
    except OSError:
        return start
    hits = (first + i for needle in needles for i, line in enumerate(lines) if needle in line)
    return Location(f"{code.co_filename}:{next(hits, first)}")


def written_names(module: object, hooks: Iterable[str]) -> list[tuple[str, Location]]:
    """The names that the source of these hooks spells out in `self.log` and `self.log_dict`, with their lines."""
    found: list[tuple[str, Location]] = []
    if not str(getattr(type(module), "log", len).__module__).startswith(_LIBRARIES):  # an override may rename them
        return found
    for hook in (inspect.unwrap(getattr(type(module), name, len)) for name in hooks):
        if isinstance(hook, FunctionType) and _is_users(str(hook.__module__)):
            for call, place in _calls_in(type(module), hook).items():
                if ast.unparse(call.func) in ("self.log", "self.log_dict"):
                    first = _first_argument(call)
                    names = first.keys if isinstance(first, ast.Dict) else [first]
                    found += [(parts[0], place) for parts in map(written_parts, names) if len(parts) == 1]
    return found


def _logging_line(owner: type, hook: FunctionType, name: str) -> Location | None:
    places = _calls_in(owner, hook)
    best = likeliest(list(places), name)
    return places[best[0]] if len(best) == 1 or (best and fit(best[0], name) == _EXACT) else None


def _calls_in(owner: type, hook: FunctionType) -> dict[ast.Call, Location]:
    places: dict[ast.Call, Location] = {}
    for function in _used_by(owner, hook):
        file = function.__code__.co_filename
        lines = {line for code in _with_inner(function.__code__) for *_, line in code.co_lines()}
        places |= {call: Location(f"{file}:{call.lineno}") for call in logging_calls(file) if call.lineno in lines}
    return places


def _used_by(owner: type, hook: FunctionType) -> list[FunctionType]:
    """The hook, and the user's methods and functions that it names, directly or not."""
    found = [hook]
    for function in found:
        names = [name for code in _with_inner(function.__code__) for name in code.co_names]
        named = [vars(base).get(name) for name in names for base in owner.__mro__ if name not in ("log", "log_dict")]
        named += [function.__globals__.get(name) for name in names]
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # an empty one
                named.append(cell.cell_contents)
        for used in (inspect.unwrap(thing) for thing in named if isinstance(thing, FunctionType | staticmethod)):
            is_own = isinstance(used, FunctionType) and not str(used.__module__).startswith((*_LIBRARIES, "torchm"))
            if is_own and used not in found and len(found) < 64:
                found.append(used)
    return found


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)


def parsed(file: str) -> ast.Module | None:
    """Shared, so not to be changed. None if the source is gone."""
    return _parsed("".join(linecache.getlines(file)))[0]


def logging_calls(file: str) -> list[ast.Call]:
    """A file's calls of a module's `log` and `log_dict`, in the order of the source."""
    return _parsed("".join(linecache.getlines(file)))[1]


@lru_cache(maxsize=8)
def _parsed(source: str) -> tuple[ast.Module | None, list[ast.Call]]:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # the file has been edited since it was imported, or is a cell with magics
        return None, []
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call) and _is_logging(node)]
    return tree, sorted(calls, key=lambda call: (call.lineno, call.col_offset))


def _is_logging(call: ast.Call) -> bool:
    """Neither `torch.log(x)`, `x.log()` nor `logger.log(level, text)`."""
    function = call.func
    if not isinstance(function, ast.Attribute) or function.attr not in ("log", "log_dict"):
        return False
    given = len(call.args) + len(call.keywords) + any(isinstance(argument, ast.Starred) for argument in call.args)
    return given > (function.attr == "log") and not _OTHER_LOGS.search(ast.unparse(function.value))


def likeliest(calls: list[ast.Call], name: str) -> list[ast.Call]:
    """Of those that can log this name, the ones that spell most of it out."""
    fits = [fit(call, name) for call in calls]
    best = max(fits, default=0)
    return [call for call, own in zip(calls, fits, strict=True) if own == best > 0]


def _first_argument(call: ast.Call) -> ast.expr | None:
    return next(iter([*call.args, *(k.value for k in call.keywords if k.arg in ("name", "dictionary"))]), None)


def fit(call: ast.Call, name: str) -> int:
    first = _first_argument(call)
    if isinstance(first, ast.Dict):
        return max((name_fit(entry, name) for entry in first.keys), default=0)
    return name_fit(first.key if isinstance(first, ast.DictComp) else first, name)


def name_fit(expression: ast.expr | None, name: str) -> int:
    """0 if the expression cannot give this name. Else it grows with the part of the name that is written out."""
    if isinstance(expression, ast.IfExp):
        return max(name_fit(expression.body, name), name_fit(expression.orelse, name))
    parts = written_parts(expression)
    if not re.fullmatch(".*".join(map(re.escape, parts)), name, re.DOTALL):
        return 0
    return _EXACT if len(parts) == 1 else 1 + sum(map(len, parts))


def written_parts(expression: ast.expr | None) -> list[str]:
    """The text before, between and after what is filled in: `f"{stage}/f1"` has "" and "/f1"."""
    match expression:
        case ast.Constant(str(text)):
            return [text]
        case ast.Call(ast.Attribute(ast.Constant(str(text)), "format")):
            return re.split(r"\{[^}]*\}", text)
        case ast.BinOp(ast.Constant(str(text)), ast.Mod()):
            return re.split(r"%[^a-z]*[a-z]", text)
        case ast.BinOp(left, ast.Add(), right):
            pieces = [left, right]
        case ast.JoinedStr(values):
            pieces = values
        case _:
            return ["", ""]
    parts = [""]
    for first, *rest in map(written_parts, pieces):
        parts = [*parts[:-1], parts[-1] + first, *rest]
    return parts
