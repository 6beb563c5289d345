"""Finds a `self.log` call in its file, and the parts of it that a fix may edit."""

import ast
import linecache
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from lightning_logfix._types.edits import Position
from lightning_logfix._types.keys import Location

_OPTIONS = ("prog_bar", "logger", "on_step", "on_epoch", "reduce_fx", "enable_graph", "sync_dist", "sync_dist_group")
_OPTIONS_END = ("add_dataloader_idx", "batch_size")
_PARAMETERS = {
    "log": ("name", "value", *_OPTIONS, *_OPTIONS_END, "metric_attribute", "rank_zero_only"),
    "log_dict": ("dictionary", *_OPTIONS, *_OPTIONS_END, "rank_zero_only"),
}
_OTHER_LOGS = re.compile(r"(logger|logging|experiment|\b(log|wandb|run|math|np|numpy|torch))(\(.*\))?$", re.IGNORECASE)
_LOOPS = (ast.For, ast.While, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_WHOLE_NAME = 1_000_000
_MAX_FILES = 16

Function = ast.FunctionDef | ast.Lambda


class SourceFile:
    """A parsed file, with its calls by line. Raises `SyntaxError` or `ValueError` if it is not Python."""

    def __init__(self, path: str, lines: Sequence[str]) -> None:
        self.path, self.lines, self.tree = path, lines, ast.parse("".join(lines))
        self.parents = {child: node for node in ast.walk(self.tree) for child in ast.iter_child_nodes(node)}
        calls = (Call(self, node) for node in self.parents if isinstance(node, ast.Call))
        self.calls = {call.position: call for call in sorted(calls, key=lambda call: start_of(call.node))}
        self.logging_calls = [call for call in self.calls.values() if call.logs]
        self._by_line: dict[int, list[Call]] = {}
        for call in self.calls.values():
            for line in call.lines:
                self._by_line.setdefault(line, []).append(call)

    def imports(self, name: str) -> bool:
        """Tell whether the file imports this name from a module, at its top level."""
        imports = (node for node in self.tree.body if isinstance(node, ast.ImportFrom))
        return any(alias.name == name and not alias.asname for node in imports for alias in node.names)

    def calls_at(self, line: int) -> list["Call"]:
        """Return the calls that have a part on this line, the outer ones first."""
        return self._by_line.get(line, [])

    def return_lines(self, name: str) -> list[int]:
        """Return the lines, in order, on which a function of this name returns something other than a constant."""
        returns = (node for node in self.parents if isinstance(node, ast.Return))
        found = (node for node in returns if not isinstance(node.value, ast.Constant | None))
        return sorted(node.lineno for node in found if getattr(self.ancestors(node)[-1], "name", None) == name)

    def ancestors(self, node: ast.AST) -> list[ast.AST]:
        """Return the nodes from this one's parent up to its function, or else to the file."""
        found = [self.parents[node]]
        while not isinstance(found[-1], Function | ast.Module):
            found.append(self.parents[found[-1]])
        return found

    def text(self, start: Position, end: Position) -> str:
        """Return the source between two positions, whose columns count bytes, as in `ast`."""
        rows = [line.encode() for line in self.lines[start[0] - 1 : end[0]]]
        return b"".join([*rows[:-1], rows[-1][: end[1]]])[start[1] :].decode()

    def code(self, node: ast.expr) -> str:
        """Return an expression as it is written, or on one line if it has several."""
        return self.text(start_of(node), end_of(node)) if node.lineno == node.end_lineno else ast.unparse(node)


@dataclass(frozen=True, eq=False)
class Call:
    """A call in a file."""

    file: SourceFile
    node: ast.Call

    @property
    def position(self) -> Position:
        """The line and column where the call ends, which identify it in its file."""
        return end_of(self.node)

    @property
    def lines(self) -> range:
        return range(self.node.lineno, self.position[0] + 1)

    @property
    def method(self) -> str:
        return getattr(self.node.func, "attr", "")

    @property
    def receiver(self) -> str:
        """The code for the object whose method is called: `self`, or in a callback `pl_module`."""
        return ast.unparse(getattr(self.node.func, "value", self.node.func)).replace("super()", "self")

    @property
    def logs(self) -> bool:
        """Whether it is a module's `log` or `log_dict`, and not `torch.log(x)`, `x.log()` or `logger.log(...)`."""
        given = len(self.node.args) + len(self.node.keywords) + self.has_star
        return self.method in _PARAMETERS and given > (self.method == "log") and not _OTHER_LOGS.search(self.receiver)

    @property
    def has_star(self) -> bool:
        return any(isinstance(argument, ast.Starred) for argument in self.node.args)

    @property
    def function(self) -> Function | None:
        """The function or lambda that contains the call."""
        return last if isinstance(last := self.file.ancestors(self.node)[-1], Function) else None

    @property
    def function_name(self) -> str | None:
        return getattr(self.function, "name", None)

    @property
    def function_runs_to_its_end(self) -> bool:
        """Whether a line that is added at the end of the enclosing function would always run."""
        function = self.function
        if not isinstance(function, ast.FunctionDef) or function.body[0].lineno == function.lineno:
            return False
        return not any(isinstance(node, ast.Return) for node in ast.walk(function))

    @property
    def logging_calls_nearby(self) -> list["Call"]:
        """The logging calls in the same function, this one included."""
        scope = self.function or self.node
        lines = range(scope.lineno, end_of(scope)[0] + 1)
        return list({other: None for line in lines for other in self.file.calls_at(line) if other.logs})

    def function_mentions(self, code: str) -> bool:
        nodes = ast.walk(self.function or self.node)
        return any(isinstance(node, ast.Attribute | ast.Subscript) and ast.unparse(node) == code for node in nodes)

    @property
    def parameters(self) -> list[str]:
        """The names of the enclosing function's positional parameters."""
        function = self.function
        return [found.arg for found in (*function.args.posonlyargs, *function.args.args)] if function else []

    @property
    def statement(self) -> ast.stmt | None:
        """The statement that has the call. None in a lambda, and in the head of a block."""
        found = next((node for node in self.file.ancestors(self.node)[:-1] if isinstance(node, ast.stmt)), None)
        return None if hasattr(found, "body") else found

    @property
    def stands_alone(self) -> bool:
        """Whether the call is a statement with lines of its own, so that another can follow it."""
        before = self.file.text((self.node.lineno, 0), start_of(self.node))
        after = self.file.lines[self.position[0] - 1].encode()[self.position[1] :].strip()
        return isinstance(self.file.parents[self.node], ast.Expr) and not before.strip() and after[:1] in (b"", b"#")

    @property
    def is_in_loop(self) -> bool:
        return any(isinstance(node, _LOOPS) for node in self.file.ancestors(self.node))

    @property
    def arguments(self) -> dict[str, ast.expr]:
        """The call's arguments by parameter name.

        Unless it is a logging call, positional ones are "0", "1" and so on.
        """
        names = _PARAMETERS[self.method] if self.logs else map(str, range(len(self.node.args)))
        given = {} if self.has_star else dict(zip(names, self.node.args, strict=False))
        return given | {keyword.arg: keyword.value for keyword in self.node.keywords if keyword.arg}

    @property
    def entries(self) -> list[tuple[ast.expr | None, ast.expr]]:
        """The expressions for each key's name and value, as far as the call itself has them."""
        given = self.arguments
        if isinstance(literal := given.get("dictionary"), ast.Dict):
            return list(zip(literal.keys, literal.values, strict=True))
        return [(given["name"], given["value"])] if {"name", "value"} <= given.keys() else []

    @property
    def name(self) -> str | None:
        """The name that `log` is given, if it is written out."""
        parts = _written_parts(self.arguments.get("name"))
        return parts[0] if len(parts) == 1 else None

    def entry_of(self, name: str) -> int | None:
        """Return the index in `entries` of the one that logs this name, or None if that is unclear."""
        fits = [_fit(label, name) if label else 0 for label, _ in self.entries]
        return fits.index(max(fits)) if any(fits) and fits.count(max(fits)) == 1 else None

    def written_name(self, name: str) -> list[str]:
        """Return the parts of this name that the call spells out. They are ["", ""] if it spells out none."""
        entry = self.entry_of(name)
        return _written_parts(None if entry is None else self.entries[entry][0])

    def fit(self, name: str) -> int:
        """Score how well the call matches a name: 0 if it cannot log it, and higher the more it spells out."""
        first = self.arguments.get("name", self.arguments.get("dictionary"))
        if isinstance(first, ast.Dict):
            return max((_fit(label, name) for label in first.keys), default=0)
        return _fit(first.key if isinstance(first, ast.DictComp) else first, name)


_files: dict[str, tuple[list[str], SourceFile | None]] = {}


def read(path: str) -> SourceFile | None:
    """Parse a file as tracebacks show it, and cache it. None if it is gone or not Python, like a cell with magics."""
    lines = linecache.getlines(path)
    if path not in _files or _files[path][0] is not lines:
        if len(_files) >= _MAX_FILES:
            _files.clear()
        try:
            _files[path] = lines, SourceFile(path, lines) if lines else None
        except (SyntaxError, ValueError):
            _files[path] = lines, None
    return _files[path][1]


def logging_call(location: Location, name: str) -> Call | None:
    """Return the one call on that line that can log this name, or None."""
    file = read(location.file)
    found = likeliest([call for call in file.calls_at(location.line) if call.logs], name) if file else []
    return found[0] if len(found) == 1 else None


def likeliest(calls: Iterable[Call], name: str) -> list[Call]:
    """Return those of the calls that can log this name and spell most of it out."""
    fits = {call: call.fit(name) for call in calls}
    best = max(fits.values(), default=0)
    return [call for call, fit in fits.items() if fit == best > 0]


def start_of(node: ast.expr | ast.stmt) -> Position:
    return node.lineno, node.col_offset


def end_of(node: ast.expr | ast.stmt) -> Position:
    return node.end_lineno or node.lineno, node.end_col_offset or 0


def _fit(expression: ast.expr | None, name: str) -> int:
    if isinstance(expression, ast.IfExp):
        return max(_fit(expression.body, name), _fit(expression.orelse, name))
    parts = _written_parts(expression)
    if len(parts) == 1:
        return _WHOLE_NAME * (parts[0] == name)
    return 1 + sum(map(len, parts)) if re.fullmatch(".*".join(map(re.escape, parts)), name, re.DOTALL) else 0


def _written_parts(expression: ast.expr | None) -> list[str]:
    """Return a name's literal text around what is filled in: `f"{stage}/f1"` has "" and "/f1"."""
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
    for first, *rest in map(_written_parts, pieces):
        parts = [*parts[:-1], parts[-1] + first, *rest]
    return parts
