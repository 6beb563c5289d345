"""Runs printed fixes before they are printed: the functions that they edit get the new code for one run."""

import ast
import copy
import gc
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import CodeType, FunctionType
from typing import NamedTuple

from lightning_logfix._audit.advice import Advice
from lightning_logfix._capture.location import parsed
from lightning_logfix._model.keys import Key
from lightning_logfix._verification.bench import Bench, Plan
from lightning_logfix._verification.rounding import Rounding

_AT_LINE = re.compile(r"# (in place of|before|after) line (\d+)")
_MOST_RUNS = 3


class _Edit(NamedTuple):
    """`how` is "import", "call", or one of the words before "line"."""

    file: str
    how: str
    line: int
    column: int
    code: str


def first_that_work(
    bench: Bench, plan: Plan, advice: Advice, fixes: Mapping[Key, list[str]], right: Mapping[str, float], by: Rounding
) -> dict[Key, str]:
    """For each key, the first of its fixes with which the user's batches give the right value."""
    waiting = {key: [(fix, e) for fix in own if (e := _edits(key, fix, advice))] for key, own in fixes.items()}
    working = {}
    for _ in range(_MOST_RUNS):
        tried: dict[Key, str] = {}
        edits: dict[_Edit, None] = {}
        for key, own in waiting.items():
            if own and not any(_clash(edit, other) for edit in own[0][1] for other in edits):
                tried[key], new = own.pop(0)
                edits |= dict.fromkeys(new)
        if not tried:
            break
        values = bench.run("your batches with the fixes", plan, as_given=True, within=partial(_edited, [*edits])).values
        for key, fix in tried.items():
            if key.id in values and not by.differ(key.id, values[key.id], right[key.id]):
                working[key], waiting[key] = fix, []
    return working


def _clash(edit: _Edit, other: _Edit) -> bool:
    replaces = {edit.how, other.how} <= {"call", "in place of"}
    return replaces and edit != other and (edit.file, edit.line) == (other.file, other.line)


def _edits(key: Key, fix: str, advice: Advice) -> list[_Edit]:
    """None at all if a part of the fix goes anywhere but into a function that exists."""
    site, lines, edits = advice.site(key), fix.splitlines(), []
    if site is None or key.location is None:
        return []
    for statement in ast.parse(fix).body:
        first, code = lines[statement.lineno - 1], ast.unparse(statement)
        if isinstance(statement, ast.Import | ast.ImportFrom):
            edits.append(_Edit(key.location.file, "import", 0, 0, code))
        elif place := _AT_LINE.search(first):
            edits.append(_Edit(key.location.file, place[1], int(place[2]), 0, code))
        elif "  # in " in first or code.startswith("LogFix(") or isinstance(statement, ast.FunctionDef):
            return []
        elif not code.startswith("Trainer("):
            edits.append(_Edit(key.location.file, "call", site.call.lineno, site.call.col_offset, code))
    return edits


class _Editor(ast.NodeTransformer):
    """New statements keep the line of the old ones, so that the keys keep their places."""

    def __init__(self, edits: Sequence[_Edit]) -> None:
        self._edits = edits

    def _new(self, how: str, node: ast.stmt | ast.expr) -> list[ast.stmt]:
        own = [e for e in self._edits if (e.how, e.line) == (how, node.lineno)]
        statements = [s for e in own if how != "call" or e.column == node.col_offset for s in ast.parse(e.code).body]
        for part in (part for statement in statements for part in ast.walk(statement)):
            ast.copy_location(part, node)
        return statements

    def visit(self, node: ast.AST) -> object:
        if isinstance(node, ast.Call) and len(new := self._new("call", node)) == 1 and isinstance(new[0], ast.Expr):
            return new[0].value
        if not isinstance(node, ast.stmt):
            return self.generic_visit(node)
        new = self._new("in place of", node) or (self._new("call", node.value) if isinstance(node, ast.Expr) else [])
        kept = [] if new else [self.generic_visit(node)]
        return [*self._new("before", node), *new, *kept, *self._new("after", node)]


@contextmanager
def _edited(edits: Sequence[_Edit]) -> Iterator[None]:
    files = {edit.file for edit in edits}
    functions = [f for f in gc.get_objects() if type(f) is FunctionType and f.__code__.co_filename in files]
    with ExitStack() as undo:
        for file in files:
            own, names = [edit for edit in edits if edit.file == file], {}  # type: ignore[var-annotated]
            exec("\n".join(edit.code for edit in own if edit.how == "import"), {}, names)
            tree = _Editor(own).visit(copy.deepcopy(parsed(file)))  # type: ignore[arg-type]
            codes = {_place(code): code for code in _codes_in(compile(tree, file, "exec", dont_inherit=True))}  # type: ignore[call-overload]
            for function in functions:
                old = function.__code__
                is_edited = any(line == edit.line for *_, line in old.co_lines() for edit in own)
                if old.co_filename == file and is_edited and _place(old) in codes:
                    undo.callback(setattr, function, "__code__", old)
                    function.__code__ = codes[_place(old)]
                    for name in names.keys() - function.__globals__.keys():
                        function.__globals__[name] = names[name]
                        undo.callback(function.__globals__.pop, name)
        yield


def _place(code: CodeType) -> tuple[object, ...]:
    return code.co_name, code.co_firstlineno, code.co_freevars, code.co_varnames[: code.co_argcount]


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield inner
            yield from _codes_in(inner)
