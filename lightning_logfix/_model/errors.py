"""LogFix's own exception and warning."""

import difflib
import logging
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class LogFixError(RuntimeError):
    """LogFix stopped a run: it cannot vouch for the numbers, or an option asked it to stop."""


class LogFixWarning(UserWarning):
    """Something about the logged numbers needs the user's attention."""


def warn(message: str, never_raise: bool = False) -> None:
    """With `never_raise`, a filter that turns warnings into errors cannot end the run or hide another error."""
    try:
        warnings.warn(message, LogFixWarning, stacklevel=2)
    except LogFixWarning:
        if not never_raise:
            raise
        print(message, file=sys.stderr)


def report_fault(message: str) -> None:
    """LogFix itself is at fault, and the run goes on. The traceback goes to the Python logger "lightning_logfix"."""
    logging.getLogger("lightning_logfix").debug(message, exc_info=True)
    warn(message, never_raise=True)


@contextmanager
def contained(purpose: str) -> Iterator[None]:
    """For LogFix's extras, which must not end a run, and for work after an error, which must not hide it."""
    try:
        yield
    except Exception as error:
        report_fault(f"LogFix could not {purpose}: {error!r}")


def nearest(word: str, choices: Iterable[str], count: int = 1) -> str:
    """The choices most like `word`, quoted for a message."""
    return ", ".join(map(repr, difflib.get_close_matches(word, list(choices), n=count, cutoff=0)))
