"""Runs fixes before they are printed: the functions that they edit get the new code for one run."""

import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import CodeType, FunctionType

from lightning_logfix._patch_tools.apply import replace
from lightning_logfix._patch_tools.inventory import Patch
from lightning_logfix._types.edits import (
    AddImport,
    AppendLine,
    Edit,
    FileEdit,
    Fix,
    SetArgument,
    SetOption,
    adds_logfix,
    contradict,
)
from lightning_logfix._types.keys import Key
from lightning_logfix._user_code.calls import SourceFile, read
from lightning_logfix._user_code.editing import Replacement, edited, overrides, replacements
from lightning_logfix._verify.trials.recorder import Measurement
from lightning_logfix._verify.trials.runner import Plan, TrialRunner

_MOST_RUNS = 4


def first_that_work(
    runner: TrialRunner,
    plan: Plan,
    as_given: bool,
    fixes: Mapping[Key, Sequence[Fix]],
    is_right: Callable[[Key, Measurement], bool],
) -> dict[Key, Fix]:
    """Find for each key the first of its fixes with which these batches give the right value.

    One run tries a fix of each key. If it fails, the fixes take turns in the runs that are left.
    """
    waiting = {key: [fix for fix in own if fix.edits and all(map(_can_run, fix.edits))] for key, own in fixes.items()}
    working, most = {}, len(fixes)
    for _ in range(_MOST_RUNS):
        tried: dict[Key, Fix] = {}
        for key, own in waiting.items():
            if own and len(tried) < most and all(_go_together(own[0], other, runner) for other in tried.values()):
                tried[key] = own[0]
        if not tried:
            break
        edits = [edit for fix in tried.values() for edit in fix.edits]
        within = partial(_applied, edits, runner)
        run = runner.run("with the fixes", plan, keys=overrides(edits), as_given=as_given, within=within)
        if run.error is not None and len(tried) > 1:
            most = len(tried) // 2
            continue
        for key, fix in tried.items():
            del waiting[key][0]
            if run.error is None and is_right(key, run):
                working[key], waiting[key] = fix, []
    return working


def _can_run(edit: Edit) -> bool:
    return not isinstance(edit, SetOption) or adds_logfix(edit)


def _go_together(fix: Fix, other: Fix, runner: TrialRunner) -> bool:
    """Tell whether one run can judge both. Fix mode must not vouch for a fix that does not ask for it."""
    modes = {any(map(adds_logfix, each.edits)) for each in (fix, other)}
    clash = any(contradict(edit, rival) for edit in fix.edits for rival in other.edits)
    return not clash and (runner.subject.is_mended or len(modes) == 1)


@contextmanager
def _applied(edits: Sequence[Edit], runner: TrialRunner) -> Iterator[None]:
    paths = {edit.file for edit in edits if isinstance(edit, FileEdit)}
    functions = [f for f in gc.get_objects() if type(f) is FunctionType and f.__code__.co_filename in paths]
    with ExitStack() as undo:
        if any(map(adds_logfix, edits)):
            undo.enter_context(runner.in_fix_mode())
        for file in filter(None, map(read, paths)):
            own = [edit for edit in edits if isinstance(edit, FileEdit) and edit.file == file.path]
            _give_new_code(file, own, [f for f in functions if f.__code__.co_filename == file.path], undo)
        yield


def _give_new_code(file: SourceFile, edits: Sequence[Edit], functions: Sequence[FunctionType], undo: ExitStack) -> None:
    """Compile the edited file, without running it, and put its functions' code in place of the old."""
    changes, imported = replacements(file, edits), {}  # type: ignore[var-annotated]
    exec("\n".join(edit.code for edit in edits if isinstance(edit, AddImport)), {}, imported)
    old_lines = _old_lines(file, changes)
    compiled = _codes_in(compile(edited(file, changes), file.path, "exec", dont_inherit=True))
    codes = {(old_lines[code.co_firstlineno], *_signature(code)): code for code in compiled}
    lines = {line for e in edits if isinstance(e, SetArgument | AppendLine) for line in file.calls[e.call].lines}
    for function in functions:
        old = function.__code__
        new = codes.get((old.co_firstlineno, *_signature(old)))
        if new is not None and any(line in lines for code in (old, *_codes_in(old)) for *_, line in code.co_lines()):
            replace(Patch.TRIALS, function, "__code__", new, undo)
            for name in imported.keys() - function.__globals__.keys():
                function.__globals__[name] = imported[name]
                undo.callback(function.__globals__.pop, name)


def _old_lines(file: SourceFile, changes: Sequence[Replacement]) -> list[int]:
    """Return, for each line of the edited file, the line that it was or that it was added to."""
    lines = list(range(len(file.lines) + 2))
    for start, end, text in reversed(changes):
        lines[start[0] : start[0] + file.text(start, end).count("\n")] = [start[0]] * text.count("\n")
    return lines


def _signature(code: CodeType) -> tuple[object, ...]:
    return code.co_name, code.co_freevars, code.co_varnames[: code.co_argcount]


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield inner
            yield from _codes_in(inner)
