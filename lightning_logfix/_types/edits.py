"""The typed edits that make up a fix. `_user_code/editing.py` prints and applies them."""

from collections.abc import Iterable
from dataclasses import astuple, dataclass
from typing import Any, NamedTuple, get_args

Position = tuple[int, int]  # a line, from 1, and a column in UTF-8 bytes


@dataclass(frozen=True)
class SetArgument:
    """Gives a call an argument, in place of any that it has for that parameter.

    Attributes:
        file: The call's file.
        call: Where the call ends. Chained calls start at the same place, but none ends where another does.
        parameter: A name, or "0" and "1" for a position.
        code: The new argument.
        entry: The place in `log_dict`'s dict of the one key that is to get it. That key gets a call of its own.
    """

    file: str
    call: Position
    parameter: str
    code: str
    entry: int | None = None


@dataclass(frozen=True)
class AppendLine:
    """Adds a statement at the end of the function that has this call."""

    file: str
    call: Position
    code: str


@dataclass(frozen=True)
class AddMethod:
    """Adds a method at the end of the class that starts on this line. A tab in `code` is one level of indentation."""

    file: str
    line: int
    code: str


@dataclass(frozen=True)
class AddImport:
    """Adds an import statement to a file."""

    file: str
    code: str


@dataclass(frozen=True)
class SetOption:
    """Gives an argument to a `Trainer`, to `LogFix` or to a monitor, wherever the user makes that."""

    owner: str
    parameter: str
    code: str
    note: str = ""


@dataclass(frozen=True)
class OverrideKey:
    """Gives the keys that match a glob an argument through `LogFix(keys=...)`, where their call cannot be edited."""

    pattern: str
    parameter: str
    value: object
    note: str = ""


FileEdit = SetArgument | AppendLine | AddMethod | AddImport
Edit = FileEdit | SetOption | OverrideKey
_KINDS = {kind.__name__: kind for kind in get_args(Edit)}


class Fix(NamedTuple):
    """The remedy for a finding: edits where they are small and sure, and else a sentence of advice."""

    edits: tuple[Edit, ...] = ()
    advice: str = ""


def add_logfix(note: str) -> SetOption:
    """Return the edit that turns fix mode on."""
    return SetOption("Trainer", "callbacks", "[LogFix()]", note)


def adds_logfix(edit: Edit) -> bool:
    return isinstance(edit, SetOption) and (edit.owner, edit.parameter) == ("Trainer", "callbacks")


FIX_MODE = Fix((add_logfix("or LOGFIX=fix"),))


def target_of(edit: Edit) -> object:
    """Return the call or the `keys=` entry that an edit changes. Fixes with one target must be printed as one."""
    if isinstance(edit, SetArgument):
        return edit.file, edit.call
    return edit.pattern if isinstance(edit, OverrideKey) else None


def contradict(edit: Edit, other: Edit) -> bool:
    """Tell whether two edits give one parameter of one call different arguments."""
    if isinstance(edit, OverrideKey) and isinstance(other, OverrideKey):
        return (edit.pattern, edit.parameter) == (other.pattern, other.parameter) and edit.value != other.value
    if not (isinstance(edit, SetArgument) and isinstance(other, SetArgument)):
        return False
    is_same_key = edit.entry == other.entry or None in (edit.entry, other.entry)
    is_same_call = (edit.file, edit.call) == (other.file, other.call)
    return is_same_call and is_same_key and edit.parameter == other.parameter and edit.code != other.code


def to_plain(edits: Iterable[Edit]) -> list[tuple[Any, ...]]:
    """Convert the edits to tuples, for a pickle."""
    return [(type(edit).__name__, *astuple(edit)) for edit in edits]


def from_plain(plain: Iterable[tuple[Any, ...]]) -> tuple[Edit, ...]:
    return tuple(_KINDS[kind](*fields) for kind, *fields in plain)
