"""Turns typed edits into changes to a file's text. The same changes are printed as a fix, and applied."""

import ast
import io
import re
import tokenize
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from lightning_logfix._types.edits import (
    AddImport,
    AddMethod,
    AppendLine,
    Edit,
    FileEdit,
    Fix,
    OverrideKey,
    Position,
    SetArgument,
    SetOption,
)
from lightning_logfix._types.findings import Finding
from lightning_logfix._user_code.calls import Call, SourceFile, end_of, read, start_of

_LAYOUT = (tokenize.NL, tokenize.NEWLINE, tokenize.COMMENT, tokenize.ENDMARKER, tokenize.INDENT, tokenize.DEDENT)


class Replacement(NamedTuple):
    """New text for a range of a file."""

    start: Position
    end: Position
    text: str


class _Token(NamedTuple):
    text: str
    start: Position
    end: Position


def fix_text(fix: Fix) -> str:
    """Write a fix as Python. Its statements replace the logging call, unless a comment places them."""
    edits = list(dict.fromkeys(fix.edits))
    lines = [f"# {line}" for line in fix.advice.splitlines()]
    lines += [f"{edit.code}  # at the top of the file" for edit in edits if isinstance(edit, AddImport)]
    for (path, position), own in _by_call(edits).items():
        lines += _call_text(_read(path).calls[position], own)
    for edit in edits:
        if isinstance(edit, AppendLine):
            hook = getattr(_read(edit.file).calls[edit.call].function, "name", "")
            lines.append(f"{edit.code}  # in {hook}, at its end")
    options: dict[tuple[str, str], list[str]] = {}
    for edit in edits:
        if isinstance(edit, SetOption):
            options.setdefault((edit.owner, edit.note), []).append(f"{edit.parameter}={edit.code}")
    if keys := overrides(edits):
        note = next(edit.note for edit in edits if isinstance(edit, OverrideKey))
        options.setdefault(("LogFix", note), []).append(f"keys={keys!r}")
    lines += [f"{owner}({', '.join(given)})" + f"  # {note}" * bool(note) for (owner, note), given in options.items()]
    return "\n".join(lines)


def with_fix(finding: Finding, fix: Fix) -> Finding:
    """Return the finding with another fix."""
    return replace(finding, fix=fix_text(fix), edits=fix.edits)


def overrides(edits: Iterable[Edit]) -> dict[str, dict[str, object]]:
    """Return what these edits add to `LogFix(keys=...)`."""
    keys: dict[str, dict[str, object]] = {}
    for edit in edits:
        if isinstance(edit, OverrideKey):
            keys.setdefault(edit.pattern, {})[edit.parameter] = edit.value
    return keys


def replacements(file: SourceFile, edits: Iterable[Edit]) -> list[Replacement]:
    """Return the changes that these edits make to this file, from top to bottom."""
    own = [edit for edit in dict.fromkeys(edits) if isinstance(edit, FileEdit) and edit.file == file.path]
    found = []
    for (_, position), arguments in _by_call(own).items():
        call = file.calls[position]
        inside, statements = _edit_call(call, arguments)
        found += [*inside, *(_line_after(file, call.position[0], call.node.lineno, code) for code in statements)]
    for edit in own:
        if isinstance(edit, AppendLine) and isinstance(function := file.calls[edit.call].function, ast.FunctionDef):
            found.append(_line_after(file, end_of(function)[0], function.body[0].lineno, edit.code))
    found += [_line_after(file, _end_of_imports(file), None, code) for code in _imports(file, own)]
    found += [_new_method(file, edit) for edit in own if isinstance(edit, AddMethod)]  # after a last method's new line
    return sorted(dict.fromkeys(found), key=lambda change: change[:2])


def edited(file: SourceFile, changes: Sequence[Replacement], within: tuple[Position, Position] | None = None) -> str:
    """Return the file's text with these changes, or only the range `within`."""
    position, end = within or ((1, 0), (len(file.lines), len(file.lines[-1].encode())))
    parts = []
    for change in sorted(changes, key=lambda change: change[:2]):
        parts += [file.text(position, change.start), change.text]
        position = change.end
    return "".join([*parts, file.text(position, end)])


def _read(path: str) -> SourceFile:
    if (file := read(path)) is None:
        raise FileNotFoundError(path)
    return file


def _by_call(edits: Iterable[Edit]) -> dict[tuple[str, Position], list[SetArgument]]:
    found: dict[tuple[str, Position], list[SetArgument]] = {}
    for edit in edits:
        if isinstance(edit, SetArgument):
            found.setdefault((edit.file, edit.call), []).append(edit)
    return found


def _call_text(call: Call, edits: Sequence[SetArgument]) -> list[str]:
    inside, statements = _edit_call(call, edits)
    whole = call.node if call.logs or call.statement is None else call.statement
    code = edited(call.file, inside, (start_of(whole), end_of(whole)))
    place = "" if call.logs else f"  # in place of line {whole.lineno}"
    return [ast.unparse(ast.parse(text)) + place for text in (code, *statements)]


def _edit_call(call: Call, edits: Sequence[SetArgument]) -> tuple[list[Replacement], list[str]]:
    """Return the changes inside a call, and the new `log` calls for the entries that move out of a `log_dict`."""
    for_all = {edit.parameter: edit.code for edit in edits if edit.entry is None}
    by_entry: dict[int, dict[str, str]] = {}
    for edit in edits:
        if edit.entry is not None:
            by_entry.setdefault(edit.entry, {})[edit.parameter] = edit.code
    # A new name or value fits into the dict. Any other argument takes a call of its own.
    moved = {entry: new for entry, new in sorted(by_entry.items()) if not new.keys() <= {"name", "value"}}
    statements = [_own_call(call, entry, for_all | new) for entry, new in moved.items()]
    if moved and len(moved) == len(call.entries):
        return [Replacement(start_of(call.node), call.position, statements[0])], statements[1:]
    changes = [*_set_arguments(call, for_all), *(_without_entry(call, entry) for entry in moved)]
    for entry in by_entry.keys() - moved.keys():
        for parameter, node in zip(("name", "value"), call.entries[entry], strict=True):
            if node is not None and parameter in by_entry[entry]:
                changes.append(Replacement(start_of(node), end_of(node), by_entry[entry][parameter]))
    return changes, statements


def _set_arguments(call: Call, arguments: dict[str, str]) -> Iterator[Replacement]:
    given = call.arguments
    yield from (Replacement(start_of(given[p]), end_of(given[p]), code) for p, code in arguments.items() if p in given)
    if not (new := {parameter: code for parameter, code in arguments.items() if parameter not in given}):
        return
    if unpacked := [keyword.value for keyword in call.node.keywords if keyword.arg is None]:
        # The dict may hold the argument too, and passing it twice is an error.
        yield Replacement(start_of(unpacked[-1]), end_of(unpacked[-1]), _merged(unpacked[-1], new))
        return
    written = [f"{parameter}={code}" for parameter, code in new.items()]
    *_, last, closing = _tokens(call.file, call.node)
    if last.text == "," and last.end[0] < closing.start[0]:
        yield from (_line_after(call.file, closing.start[0] - 1, last.end[0], f"{code},") for code in written)
    else:
        yield Replacement(last.end, last.end, "," * (last.text not in ",(") + " " + ", ".join(written))


def _merged(dictionary: ast.expr, arguments: dict[str, str]) -> str:
    entries = (f"{parameter!r}: {code}" for parameter, code in arguments.items())
    return f"{{{ast.unparse(ast.Dict([None], [dictionary]))[1:-1]}, {', '.join(entries)}}}"


def _own_call(call: Call, entry: int, new: dict[str, str]) -> str:
    """Write a call of `log` for one entry of `log_dict`, with that call's other arguments."""
    code, (label, value) = call.file.code, call.entries[entry]
    given = {parameter: code(node) for parameter, node in call.arguments.items() if parameter != "dictionary"} | new
    first = [given.pop("name", code(label or value)), given.pop("value", code(value))]
    rest = [f"{parameter}={argument}" for parameter, argument in given.items()]
    if unpacked := [keyword.value for keyword in call.node.keywords if keyword.arg is None]:
        rest = [*(f"**{code(node)}" for node in unpacked[:-1]), f"**{_merged(unpacked[-1], given)}"]
    return f"{code(call.node.func).removesuffix('_dict')}({', '.join([*first, *rest])})"


def _without_entry(call: Call, entry: int) -> Replacement:
    """Take an entry out of the dict, with its comma. A comment beside it stays."""
    tokens, (label, value) = _tokens(call.file, call.arguments["dictionary"]), call.entries[entry]
    commas = [at for at, token in enumerate(tokens) if token.text == ","]
    first = max((at for at in commas if tokens[at].end <= start_of(label or value)), default=0) + 1
    last = min((at for at in commas if tokens[at].start >= end_of(value)), default=len(tokens) - 2)
    start, end = tokens[first].start, tokens[last].end
    rest = call.file.lines[end[0] - 1].encode()[end[1] :]
    if not rest.strip() and not call.file.text((start[0], 0), start).strip():
        return Replacement((start[0], 0), (end[0], end[1] + len(rest)), "")
    return Replacement(start, (end[0], end[1] + len(rest) - len(rest.lstrip(b" "))), "")


def _tokens(file: SourceFile, node: ast.expr) -> list[_Token]:
    """Return an expression's tokens, which unlike its nodes show commas and brackets."""
    text = file.text(start_of(node), end_of(node))
    rows = io.StringIO(text, newline="").readlines()

    def position(row: int, column: int) -> Position:
        return node.lineno + row - 1, len(rows[row - 1][:column].encode()) + node.col_offset * (row == 1)

    found = tokenize.generate_tokens(io.StringIO(text, newline="").readline)
    return [_Token(t.string, position(*t.start), position(*t.end)) for t in found if t.type not in _LAYOUT]


def _new_method(file: SourceFile, edit: AddMethod) -> Replacement:
    owner = next(node for node in file.parents if isinstance(node, ast.ClassDef) and node.lineno == edit.line)
    like = owner.body[0].lineno
    level = _indent(file, like).removeprefix(_indent(file, owner.lineno))
    parts = [_line_after(file, end_of(owner)[0], like, line.replace("\t", level)) for line in edit.code.splitlines()]
    return parts[0]._replace(text=_line_after(file, 1, None, "").text + "".join(part.text for part in parts))


def _indent(file: SourceFile, line: int) -> str:
    return re.split(r"[^ \t]", file.lines[line - 1])[0]


def _line_after(file: SourceFile, line: int, like: int | None, code: str) -> Replacement:
    """Return the change that adds a line after `line`, indented as the line `like`. Line 0 is the file's start."""
    ending = file.lines[0][len(file.lines[0].rstrip("\r\n")) :] or "\n"
    if not line:
        return Replacement((1, 0), (1, 0), code + ending)
    indent = "" if like is None else _indent(file, like)
    end = line, len(file.lines[line - 1].rstrip("\r\n").encode())
    return Replacement(end, end, ending + indent + code)


def _imports(file: SourceFile, edits: Iterable[Edit]) -> list[str]:
    """Return the import statements that these edits add, one for each module, without what the file has."""
    names: dict[str, list[str]] = {}
    for start, _, name in sorted(edit.code.rpartition(" ") for edit in edits if isinstance(edit, AddImport)):
        if not file.imports(name):
            names.setdefault(start, []).append(name)
    return [f"{start} {', '.join(own)}" for start, own in names.items()]


def _end_of_imports(file: SourceFile) -> int:
    """Return the last line of the imports ahead of the first definition, or else the last ahead of any code."""
    body = file.tree.body
    first = next((at for at, node in enumerate(body) if isinstance(node, ast.ClassDef | ast.FunctionDef)), len(body))
    if imports := [node for node in body[:first] if isinstance(node, ast.Import | ast.ImportFrom)]:
        return end_of(imports[-1])[0]
    if ast.get_docstring(file.tree) is not None:
        return end_of(body[0])[0]
    return min(node.lineno for node in (body[0], *getattr(body[0], "decorator_list", ()))) - 1
