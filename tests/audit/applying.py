"""Applies findings' fixes to a script as they are printed. It knows their form (docs/audit.md), and no rule.

    before, after = mend(lab, SOURCE, mode="audit")
    assert before.rules == ["some-rule"]
    assert after.values("key") == [2.5]

A script has these names without importing them: `L`, `torch`, `data`, `lab`, `Trainer`, `ModelCheckpoint` and
`EarlyStopping`, and `Module`, a LightningModule with a `weight`, an optimizer and a `training_step`. Its `Trainer` is
`lab.trainer`, so it has LogFix in the given mode. On several ranks, use `on_ranks(partial(mend, source=SOURCE))`.
"""

import ast
import copy
import itertools
import re
import textwrap
from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from lightning_logfix._regression.lab import data

_SETTINGS = ("Trainer", "LogFix", "ModelCheckpoint", "EarlyStopping", "ReduceLROnPlateau")
_AT_LINE = re.compile(r"# (in place of|before|after) line (\d+)")
_IN_METHOD = re.compile(r"# in (__init__|setup|configure_\w+|on_\w+|\w+_step)\b")
_serial = itertools.count()


class Outcome(NamedTuple):
    """What a script's last Trainer has found and written."""

    script: "Script"
    findings: list
    rows: list
    result: object  # the script's variable of that name

    @property
    def rules(self):
        return sorted({finding.rule for finding in self.findings})

    def values(self, tag):
        return [row[tag] for _, row in self.rows if tag in row]


@dataclass(frozen=True)
class Script:
    """With the `path` "site-packages/library" it is an installed one. None hides its source."""

    source: str
    mode: str = "fix"
    path: str | None = "script"
    settings: dict = field(default_factory=dict)  # arguments by class name

    def __call__(self, lab):
        file = f"<{next(_serial)}>"
        if self.path is not None:
            file = lab.folder / f"rank{lab.rank}" / f"{self.path}{next(_serial)}.py"
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(self.source)
        names = {"__name__": "script", "L": lab.lightning, "torch": torch, "data": data, "lab": lab}
        names |= {"Module": _module(lab), "Trainer": partial(self._trainer, lab)}
        names |= {name: partial(self._callback, lab, name) for name in _SETTINGS[2:]}
        exec(compile(self.source, str(file), "exec"), names)
        return Outcome(self, list(lab.logfix.findings), lab.rows, names.get("result"))

    def _trainer(self, lab, callbacks=(), logfix=None, **arguments):
        options = _merged({"mode": self.mode, **(logfix or {})}, self.settings.get("LogFix", {}))
        return lab.trainer(*callbacks, logfix=options, **{**arguments, **self.settings.get("Trainer", {})})

    def _callback(self, lab, name, *given, **arguments):
        return (getattr(lab.callbacks, name, None) or getattr(torch.optim.lr_scheduler, name))(
            *given, **{**arguments, **self.settings.get(name, {})}
        )

    def fixed(self, findings):
        """The script with these fixes, and the findings that must wait, because another's fix edits their lines."""
        tree, script = ast.parse(self.source), self
        edits, changed, waiting = [], set(), []
        for finding in findings:
            if finding.fix.startswith("# First apply the fix of"):
                waiting.append(finding)
                continue
            own, settings = _read(finding, tree)
            assert own or settings, f"the fix has no code: {finding.fix}"
            is_editable = self.path is not None and "site-packages" not in Path(self.path).parts
            assert is_editable or not own, f"the fix edits what the user cannot: {finding.fix}"
            if not all(edit in edits for edit in own):
                lines = {edit.at for edit in own if edit.how in ("in place of", "call", "def")}
                assert not lines & changed, f"two fixes edit one line: {findings}"
                changed |= lines
                edits += [edit for edit in own if edit not in edits]
            if settings.get("Trainer", {}).pop("callbacks", None) or "fix mode" in finding.fix:
                script = replace(script, mode="fix")
                settings = _merged(settings, {"LogFix": {"mode": "fix"}})
            script = replace(script, settings=_merged(script.settings, settings))
        return replace(script, source=_edited(tree, edits) if edits else self.source), waiting


def mend(lab, source, mode="fix", path="script"):
    """Runs the script, applies all its fixes, and runs it again. That run must have no finding. Returns both."""
    before = now = Script(textwrap.dedent(source), mode, path)(lab)
    assert before.findings, "the script has no finding"
    for _ in before.findings:
        script, waiting = now.script.fixed(now.findings)
        now = script(lab)
        if not waiting:
            break
    assert not now.findings, f"{now.findings}\nare found in\n{now.script.source}"
    return before, now


def right_in_the_end(lab, source, mode, by_itself, path="script"):
    """The run after the printed fixes. With `by_itself`, fix mode must need none, and list its mend instead."""
    if not (by_itself and mode == "fix"):
        return mend(lab, source, mode, path)[1]
    outcome = Script(textwrap.dedent(source), mode, path)(lab)
    assert not outcome.findings and lab.logfix.changes
    return outcome


def is_comment(fix):
    """The fix says what to do, and has no code."""
    return bool(fix.strip()) and not ast.parse(fix).body


class _Edit(NamedTuple):
    how: str
    at: object  # a node of the script, or a class and the name of its method
    code: str


def _read(finding, tree):
    """A fix's edits, and the arguments that it sets."""
    edits, settings, lines = [], {}, finding.fix.splitlines()
    for statement in ast.parse(finding.fix).body:
        first, code = lines[statement.lineno - 1], ast.unparse(statement)
        called = isinstance(statement, ast.Expr) and getattr(getattr(statement.value, "func", None), "id", None)
        if called in _SETTINGS:
            assert not statement.value.args
            settings |= eval(code, {name: partial(lambda name, **given: {name: given}, name) for name in _SETTINGS})
        elif at_line := _AT_LINE.search(first):
            starting = (n for n in ast.walk(tree) if isinstance(n, ast.stmt) and n.lineno == int(at_line[2]))
            edits.append(_Edit(at_line[1], next(starting), code))
        elif "# at the top of the file" in first:
            edits.append(_Edit("before", tree.body[0], code))
        elif in_method := _IN_METHOD.search(first):
            edits.append(_Edit("in", (_around(tree, finding, ast.ClassDef)[-1], in_method[1]), code))
        elif isinstance(statement, ast.FunctionDef):
            edits.append(_Edit("def", (_around(tree, finding, ast.ClassDef)[-1], statement.name), code))
        else:
            edits.append(_Edit("call", _call(tree, finding), code))
    return edits, settings


def _around(tree, finding, kind):
    line = finding.location.line
    return [node for node in ast.walk(tree) if isinstance(node, kind) and node.lineno <= line <= node.end_lineno]


def _call(tree, finding):
    calls = [n for n in _around(tree, finding, ast.Call) if getattr(n.func, "attr", "") in ("log", "log_dict")]
    return max(calls, key=lambda call: repr(finding.key) in ast.unparse(call))


def _edited(tree, edits):
    code = defaultdict(list)
    for how, at, text in edits:
        code[how, at] += ast.parse(text).body

    class Editor(ast.NodeTransformer):
        def visit(self, node):
            if isinstance(node, ast.Call) and (new := code.get(("call", node))):
                (only,) = new  # several statements cannot stand inside an expression
                return only.value
            if not isinstance(node, ast.stmt):
                return self.generic_visit(node)
            new = code.get(("in place of", node)) or (isinstance(node, ast.Expr) and code.get(("call", node.value)))
            return [
                *code.get(("before", node), ()),
                *(new or [self.generic_visit(node)]),
                *code.get(("after", node), ()),
            ]

    Editor().visit(tree)
    for (how, at), statements in code.items():
        if how in ("in", "def"):
            owner, name = at
            methods = {node.name: node for node in owner.body if isinstance(node, ast.FunctionDef)}
            if how == "def":
                assert name not in methods, f"the fix would hide the class's own {name}"
                owner.body += statements
                continue
            if name == "__init__" and name not in methods:
                methods[name] = ast.parse("def __init__(self): super().__init__()").body[0]
                owner.body.append(methods[name])
            methods[name].body += statements
    return ast.unparse(tree) + "\n"


def _merged(old, new):
    merged = copy.copy(old)
    for name, value in new.items():
        merged[name] = _merged(old[name], value) if isinstance(old.get(name), dict) else value
    return merged


def _module(lab):
    class Module(lab.lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))

        def training_step(self, batch, batch_idx):
            return self.weight * 1

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1.0)

    return Module
