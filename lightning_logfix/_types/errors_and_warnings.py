"""LogFix's own exception and warning, and the helpers that issue and word them."""

import difflib
import logging
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from traceback import walk_stack
from types import FrameType

from tqdm import tqdm

from lightning_logfix._types.keys import Location

_FRAMEWORKS = {"lightning_logfix", "lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities"}
_FRAMEWORKS |= {"torch", "torchmetrics", "contextlib", "functools"}
_PROGRAMS = "lightning_logfix._known_faults."  # the cases of `check` stand for a user's code


class LogFixError(RuntimeError):
    """LogFix stopped a run: it cannot vouch for the numbers, or an option asked it to stop."""

    __module__ = "lightning_logfix"  # where a pickle finds it


class LogFixWarning(UserWarning):
    """Something about the logged numbers needs the user's attention."""

    __module__ = "lightning_logfix"  # where a pickle finds it


def warn(message: str, never_raise: bool = False, at: Location | None = None) -> None:
    """Issue a `LogFixWarning` that points at the user's line: `at`, or else the nearest one in the stack.

    With `never_raise`, a filter that turns warnings into errors cannot end the run or hide another error.
    """
    with _own_line():
        try:
            if at is None:
                frames = enumerate((frame for frame, _ in walk_stack(sys._getframe())), start=1)
                warnings.warn(message, LogFixWarning, next((level for level, frame in frames if is_users(frame)), 2))
            else:
                warnings.warn_explicit(message, LogFixWarning, at.file, at.line)
        except LogFixWarning:
            if not never_raise:
                raise
            print(message, file=sys.stderr)


@contextmanager
def _own_line() -> Iterator[None]:
    """Give the block's output a line of its own, by wiping any tqdm bar and drawing it again below.

    A tqdm bar leaves the cursor at its end. Rich makes room by itself.
    """
    with tqdm.external_write_mode(sys.stderr, nolock=True):
        with suppress(AttributeError, OSError, ValueError):  # there is none, or it is closed
            sys.stdout.flush()
        yield


def is_framework(module: str) -> bool:
    """Tell whether the Python module of that name is part of LogFix, Lightning, torch or their helpers."""
    return module.partition(".")[0] in _FRAMEWORKS and not module.startswith(_PROGRAMS)


def is_users(frame: FrameType) -> bool:
    """Tell whether a stack frame is outside the frameworks. It may be that of a library which is built on them."""
    return not is_framework(str(frame.f_globals.get("__name__")))


def report_fault(message: str) -> None:
    """Warn of an error in LogFix itself, and go on. The traceback goes to the Python logger "lightning_logfix"."""
    logging.getLogger("lightning_logfix").debug(message, exc_info=True)
    warn(message, never_raise=True)


@contextmanager
def contained(purpose: str) -> Iterator[None]:
    """Turn an exception in the block into a warning that LogFix could not do `purpose`.

    It is for LogFix's extras, which must not end a run, and for work after an error, which must not hide it.
    """
    try:
        yield
    except Exception as error:
        report_fault(f"LogFix could not {purpose}: {error!r}")


def nearest(word: str, choices: Iterable[str], count: int = 1) -> str:
    """Return the `count` choices most like `word`, quoted for a message."""
    matchers = {choice: difflib.SequenceMatcher(None, choice, word) for choice in choices}
    # `quick_ratio` ignores the letters' order, so it sees through two that were swapped.
    ranked = sorted(matchers, key=lambda choice: -matchers[choice].ratio() - matchers[choice].quick_ratio())
    return ", ".join(map(repr, ranked[:count]))
