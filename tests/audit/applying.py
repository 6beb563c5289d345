"""Runs a script, applies its findings' edits, and runs it again.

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
import textwrap
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from lightning_logfix._known_faults.lab import data
from lightning_logfix._types.edits import FileEdit, SetOption
from lightning_logfix._user_code.calls import SourceFile
from lightning_logfix._user_code.editing import edited, overrides, replacements

_SETTINGS = ("Trainer", "LogFix", "ModelCheckpoint", "EarlyStopping", "ReduceLROnPlateau")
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
        """The script with these fixes, and the findings that must wait, because another's fix edits their argument."""
        waiting = [finding for finding in findings if finding.fix.startswith("# First apply the fix of")]
        assert all(finding.edits or finding in waiting for finding in findings), f"a fix has no code: {findings}"
        edits, script = [edit for finding in findings for edit in finding.edits], self
        for edit in (edit for edit in edits if isinstance(edit, SetOption)):
            settings = {} if edit.parameter == "callbacks" else {edit.owner: {edit.parameter: eval(edit.code)}}
            if edit.parameter == "callbacks" or "fix mode" in edit.note:
                script, settings = replace(script, mode="fix"), _merged(settings, {"LogFix": {"mode": "fix"}})
            script = replace(script, settings=_merged(script.settings, settings))
        if keys := overrides(edits):
            script = replace(
                script, mode="fix", settings=_merged(script.settings, {"LogFix": {"keys": keys, "mode": "fix"}})
            )
        for path in {edit.file for edit in edits if isinstance(edit, FileEdit)}:
            assert "site-packages" not in Path(path).parts, f"the fix edits what the user cannot: {findings}"
            file = SourceFile(path, self.source.splitlines(keepends=True))  # another rank's has other data
            script = replace(script, source=edited(file, replacements(file, edits)))
        return script, waiting


def mend(lab, source, mode="fix", path="script", verify=False):
    """Runs the script, applies all its fixes, and runs it again. That run must have no finding. Returns both."""
    before = now = Script(textwrap.dedent(source), mode, path, {"LogFix": {"verify": True}} if verify else {})(lab)
    assert before.findings, "the script has no finding"
    for _ in before.findings:
        script, waiting = now.script.fixed([f for f in now.findings if f.certain] or now.findings)
        now = script(lab)
        if not waiting:
            break
    assert not now.findings, f"{now.findings}\nare found in\n{now.script.source}"
    return before, now


def follow(lab, source, old, new, mode="fix"):
    """As `mend`, for a fix that is a sentence: `new` in place of `old` is what it says to do."""
    before = Script(source, mode)(lab)
    assert before.findings and all(is_comment(finding.fix) for finding in before.findings) and old in source
    after = Script(source.replace(old, new), mode)(lab)
    assert not after.findings
    return before, after


def right_in_the_end(lab, source, mode, by_itself, path="script", verify=False):
    """The run after the printed fixes. With `by_itself`, fix mode must need none, and list its mend instead."""
    if not (by_itself and mode == "fix"):
        return mend(lab, source, mode, path, verify)[1]
    outcome = Script(textwrap.dedent(source), mode, path)(lab)
    assert not outcome.findings and lab.logfix.changes
    return outcome


def is_comment(fix):
    """The fix says what to do, and has no code."""
    return bool(fix.strip()) and not ast.parse(fix).body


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
