"""Notes which entries of `callback_metrics` and `logged_metrics` the callbacks ask for at a training epoch's end.

The dicts are plain ones, which cannot tell. But the connector sees which function fetches one, and that function's
source says which names it looks up there.
"""

import ast
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from inspect import getattr_static
from types import FrameType

from lightning_logfix._capture.location import parsed
from lightning_logfix._lightning.interruptions import current_frames, module_of
from lightning_logfix._lightning.view import TrainerView
from lightning_logfix._model.errors import contained
from lightning_logfix._model.keys import Location
from lightning_logfix._model.loop import MetricRead

_HOOK = "on_train_epoch_end"
_INLINE = ("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>")
_MAX_FETCHES = 256  # that are looked at in one epoch


class MetricReads:
    """Idle unless the module has an `on_train_epoch_end`, which runs after the callbacks'."""

    def __init__(self, view: TrainerView, is_on: bool) -> None:
        self._view, self._is_on, self._fetches_left = view, is_on, 0
        self._reads: dict[tuple[int, str, str], MetricRead] = {}

    @contextmanager
    def noting(self) -> Iterator[Mapping[tuple[int, str, str], MetricRead]]:
        """The result fills with the first read of each name by each callback."""
        self._reads, self._fetches_left = {}, _MAX_FETCHES if self._is_on and self._view.overrides(_HOOK) else 0
        try:
            yield self._reads
        finally:
            self._fetches_left = 0

    def note_fetch(self, source: str, entries: Mapping[str, object]) -> None:
        if self._fetches_left > 0:
            self._fetches_left -= 1
            with contained("note a callback's read"):
                self._note(source, entries, current_frames())

    def _note(self, source: str, entries: Mapping[str, object], frames: list[FrameType]) -> None:
        at = next((at for at, frame in enumerate(frames) if frame.f_code.co_name == "_call_callback_hooks"), 0)
        call, namespace = frames[at].f_locals, self._view.namespace
        reader, own = call.get("callback"), (f"{namespace.name}.", "lightning_logfix.")
        users = (f for f in frames[:at] if not module_of(f).startswith(own) and f.f_code.co_name not in _INLINE)
        is_bar = isinstance(reader, namespace.root.callbacks.ProgressBar)  # which fix mode runs last
        if call.get("hook_name") != _HOOK or is_bar or (frame := next(users, None)) is None:
            return
        code, scope = frame.f_code, {**frame.f_globals, **frame.f_locals}
        lines = range(code.co_firstlineno, max(line or 0 for *_, line in code.co_lines()) + 1)
        for key in _keys(parsed(code.co_filename), lines, source):
            for name in (name for name in _values(key, scope) if isinstance(name, str)):
                line = Location(f"{code.co_filename}:{key.lineno}")
                read = MetricRead(name, source, entries.get(name), type(reader).__name__, line, _definition(reader))
                self._reads.setdefault((id(reader), source, name), read)


@lru_cache(maxsize=64)
def _keys(tree: ast.Module | None, lines: range, source: str, is_parameter: bool = False) -> list[ast.expr]:
    """What these lines look up in the dict, themselves or through a helper in the same file that they pass it to.

    A variable that they set once stands for its value, or for its loop's items.
    """
    everything = list(ast.walk(tree)) if tree else []
    nodes = [node for node in everything if getattr(node, "lineno", 0) in lines]
    nodes += [loop for node in nodes for loop in getattr(node, "generators", ())]
    bound: dict[str, list[ast.expr]] = {}
    for node in nodes:
        match node:
            case ast.Assign([target], value) | ast.For(target, value) | ast.comprehension(target, value):
                bound.setdefault(ast.unparse(target), []).append(value)

    def meant(node: ast.expr) -> ast.expr:
        return values[0] if len(values := bound.get(ast.unparse(node), [])) == 1 else node

    def is_dict(node: ast.expr) -> bool:
        return getattr(meant(node), "id" if is_parameter else "attr", None) == source

    keys = []
    for node in nodes:
        match node:
            case (
                ast.Subscript(held, key, ast.Load())
                | ast.Compare(key, [ast.In() | ast.NotIn()], [held])
                | ast.Call(ast.Attribute(held, "get"), [key, *_])
            ) if is_dict(held):
                keys.append(meant(key))
            case ast.Call(ast.Name(name) | ast.Attribute(ast.Name("self"), name) as called, args) if not is_parameter:
                helpers = [found for found in everything if isinstance(found, ast.FunctionDef) and found.name == name]
                for helper in helpers[: len(helpers) == 1]:
                    parameters = [found.arg for found in helper.args.args[isinstance(called, ast.Attribute) :]]
                    passed = dict(zip(parameters, args, strict=False))
                    body = range(helper.lineno, (helper.end_lineno or 0) + 1)
                    inner = [key for held in passed if is_dict(passed[held]) for key in _keys(tree, body, held, True)]
                    keys += [meant(passed.get(ast.unparse(key), key)) for key in inner]
    return keys


def _values(node: ast.expr, scope: Mapping[str, object]) -> list[object]:
    """Of a literal, a variable or an attribute, or the items of that. None of the user's code runs."""
    value: object = None
    match node:
        case ast.Tuple(items) | ast.List(items):
            return [value for item in items for value in _values(item, scope)]
        case ast.Constant(constant):
            value = constant
        case ast.Name(name):
            value = scope.get(name)
        case ast.Attribute(owner, name):
            value = next((getattr_static(found, name, None) for found in _values(owner, scope)), None)
    return list(value) if isinstance(value, list | tuple | set | dict) else [value]


def _definition(callback: object) -> Location | None:
    """The `def` of the callback's hook, if it is a plain method that serves this class alone."""
    code = getattr(vars(type(callback)).get(_HOOK), "__code__", None)
    if code is None or code.co_name != _HOOK or _HOOK in getattr(callback, "__dict__", ()):
        return None
    return Location(f"{code.co_filename}:{code.co_firstlineno}")
