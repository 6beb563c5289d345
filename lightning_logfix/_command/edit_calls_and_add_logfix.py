"""Turns findings into new contents for the user's files, with `LogFix()` added where an edit needs it."""

import ast
from collections.abc import Sequence

from lightning_logfix._command.read_diff_write import CannotEdit, UserFile
from lightning_logfix._command.subprocess_protocol import Result
from lightning_logfix._types.edits import AddImport, AddMethod, Edit, FileEdit, OverrideKey, SetArgument, adds_logfix
from lightning_logfix._types.findings import Finding
from lightning_logfix._user_code.calls import Call, end_of, read, start_of
from lightning_logfix._user_code.editing import overrides
from lightning_logfix._user_code.user_or_library import is_installed

_IMPORT = "from lightning_logfix import LogFix"


class Editor:
    """Edits the files as one run of the script has seen them."""

    def __init__(self, result: Result) -> None:
        self._result = result
        self.files: dict[str, UserFile] = {}

    def sort(self, findings: Sequence[Finding]) -> tuple[list[Finding], dict[Finding, str]]:
        """Return the certain findings whose fixes can be written, and why each of the others' cannot."""
        possible, left_out = [], {}
        for finding in (finding for finding in findings if finding.certain):
            try:
                self.contents([finding])
                possible.append(finding)
            except CannotEdit as reason:
                left_out[finding] = str(reason)
        return possible, left_out

    def contents(self, findings: Sequence[Finding]) -> dict[UserFile, bytes]:
        """Return each file that these findings' fixes edit, with its new content."""
        edits = [edit for finding in findings for edit in self._checked(finding)]
        in_files = [edit for edit in edits if isinstance(edit, FileEdit)]
        if len(in_files) < len(edits):
            in_files += self._add_logfix(overrides(edits))
        return {self._file(path): self._file(path).with_edits(in_files) for path in {edit.file for edit in in_files}}

    def _checked(self, finding: Finding) -> Sequence[Edit]:
        if not finding.edits:
            raise CannotEdit("its fix is no small and sure edit")
        for edit in finding.edits:
            if isinstance(edit, OverrideKey) and (finding.location is None or is_installed(finding.location.file)):
                raise CannotEdit("the call is a library's. Give LogFix the `keys` entry that the finding shows")
            if not (isinstance(edit, FileEdit | OverrideKey) or adds_logfix(edit)):
                raise CannotEdit("it is an argument for an object that you make. Set it there")
        return finding.edits

    def _file(self, path: str) -> UserFile:
        if path not in self.files:
            self.files[path] = UserFile(path, self._result.digests)
        return self.files[path]

    def _add_logfix(self, keys: dict[str, dict[str, object]]) -> list[FileEdit]:
        """Give the callback to the module, so that each Trainer that runs it has it, or else to the one Trainer."""
        if self._result.has_logfix or self._result.mode == "fix":
            raise CannotEdit("it changes the options of your LogFix. Set them there")
        code = f"LogFix(keys={keys!r})" if keys else "LogFix()"
        if edits := self._to_module(code) or self._to_trainer(code):
            return [*edits, AddImport(edits[0].file, _IMPORT)]
        raise CannotEdit("it needs `LogFix()`, and there is no sure place for that. Add it to each Trainer's callbacks")

    def _to_module(self, code: str) -> list[FileEdit]:
        if self._result.places.module is None:
            return []
        path, name = self._result.places.module
        found = [n for n in self._file(path).source.parents if isinstance(n, ast.ClassDef) and n.name == name]
        # Lightning would drop a LogFix that the user gives the Trainer later, and its options with it.
        body = f"return [] if LogFix in map(type, self.trainer.callbacks) else [{code}]"
        method = f"def configure_callbacks(self):\n\t{body}"
        return [AddMethod(path, node.lineno, method) for node in found if node.body[0].lineno > node.lineno]

    def _to_trainer(self, code: str) -> list[FileEdit]:
        """Edit the call that has made the Trainer, unless the user's code makes another one, which has not run."""
        line, given = self._result.places.trainer, self._result.places.callbacks
        if line is None:
            return []
        seen = next(filter(_makes_a_trainer, self._file(line.file).source.calls_at(line.line)), None)
        if seen is None or ("callbacks" not in seen.arguments and given != "none"):
            return []  # they come from a configuration
        calls = (call for file in filter(None, map(read, self._result.digests)) for call in file.calls.values())
        if sum(_callee(call) in ("Trainer", _callee(seen)) for call in filter(_makes_a_trainer, calls)) > 1:
            return []
        return [SetArgument(line.file, seen.position, "callbacks", _with_callback(seen, given, code))]


def _callee(call: Call) -> str:
    return ast.unparse(call.node.func).rpartition(".")[2]


def _makes_a_trainer(call: Call) -> bool:
    return _callee(call).endswith("Trainer") or "callbacks" in call.arguments


def _with_callback(call: Call, given: str, code: str) -> str:
    """Return the call's `callbacks` with one more. `given` is what that was in the run, as in `Places`."""
    node, file = call.arguments.get("callbacks"), call.file
    if node is None or ast.unparse(node) in ("None", "[]"):
        return f"[{code}]"
    if isinstance(node, ast.List):  # its comments stay
        last = end_of(node.elts[-1])
        return f"{file.text(start_of(node), last)}, {code}{file.text(last, end_of(node))}"
    old = file.text(start_of(node), end_of(node))
    if given == "one":
        return f"[{old}, {code}]"
    is_plain = given == "list" and isinstance(node, ast.Name | ast.Attribute | ast.Call | ast.Subscript)
    return f"[*{old}, {code}]" if is_plain else f"[*(({old}) or []), {code}]"
