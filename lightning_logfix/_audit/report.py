"""The report: as text, as JSON in the log folder, and in TensorBoard."""

import json
import linecache
import math
import os
import sys
import textwrap
import uuid
from dataclasses import asdict
from typing import Any

import fsspec

from lightning_logfix._compat import loggers
from lightning_logfix._compat.view import TrainerView
from lightning_logfix._model.errors import warn
from lightning_logfix._model.findings import Finding

VERSION = 1
_WIDTH = 100


def count(findings: list[Finding]) -> str:
    return f"{len(findings)} finding{'s' * (len(findings) != 1)}"


def one_line(finding: Finding) -> str:
    place = f" ({_short(finding.location)})" if finding.location else ""
    numbers = f" [{shown}]" if (shown := _numbers(finding)) else ""
    return f"LogFix {finding.rule}{place}: {finding.message}{numbers} Fix: {finding.fix}"


def text(findings: list[Finding], saved_to: str | None = None) -> str:
    footer = f"LogFix: {count(findings)}. More on a rule: python -m lightning_logfix explain {findings[0].rule}"
    saved = f"\nSaved as {_short(saved_to)}" if saved_to else ""
    return "\n\n".join([*map(_block, findings), footer + saved])


def _block(finding: Finding) -> str:
    lines = textwrap.wrap(f"warning[{finding.rule}]: {finding.message}", _WIDTH, subsequent_indent="    ")
    number = str(finding.location.line) if finding.location else " "
    margin = " " * len(number)
    if finding.location:
        lines.append(f"{margin}--> {_short(finding.location)}")
        if source := linecache.getline(finding.location.file, finding.location.line).strip():
            lines.append(f"{number} | {source}")
    if numbers := _numbers(finding):
        lines.append(f"{margin} = {numbers}")
    return "\n".join([*lines, f"{margin} = fix: {finding.fix}"])


def _numbers(finding: Finding) -> str:
    pairs = [(label, n) for label, n in (("logged", finding.logged), ("correct", finding.correct)) if n is not None]
    digits = next((d for d in range(4, 18) if len({f"{n:.{d}g}" for _, n in pairs}) == len(pairs)), 4)
    return ", ".join(
        f"{label} {n:.0f}" if n.is_integer() and abs(n) < 1e16 else f"{label} {n:.{digits}g}" for label, n in pairs
    )


def _short(path: str) -> str:
    return path.removeprefix(os.getcwd() + os.sep)


def show(report: str) -> None:
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print("\n" + report.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def _plain(finding: Finding) -> dict[str, Any]:
    plain = asdict(finding)
    plain["location"] = finding.location and {"file": finding.location.file, "line": finding.location.line}
    for name in ("logged", "correct"):
        if plain[name] is not None and not math.isfinite(plain[name]):
            plain[name] = str(plain[name])  # JSON has no NaN or inf
    return plain


class Files:
    """The copies that outlive the process."""

    def __init__(self, view: TrainerView) -> None:
        self._view = view
        self._failed = False
        self.path: str | None = None

    def save_json(self, findings: list[Finding], mode: str, follows_fit: bool) -> None:
        if self._failed:
            return
        trainer = self._view.trainer
        # An evaluation by another Trainer must not overwrite the fit's report.
        name = "logfix-report.json" if follows_fit else f"logfix-report-{trainer.state.fn.value}.json"
        content = {"version": VERSION, "mode": mode, "findings": list(map(_plain, findings))}
        path = name
        try:
            folder = loggers.log_folder(trainer)
            path = f"{folder or trainer.default_root_dir}/{name}"
            files, inner = fsspec.core.url_to_fs(path)
            if findings or folder or files.exists(inner):  # a clean run with no log folder leaves no file
                _write_atomically(files, inner, json.dumps(content, indent=2))
                self.path = path
        except Exception as error:  # each file system has errors of its own
            self._failed = True
            warn(f"LogFix could not save its report as {path}: {error!r}", never_raise=True)

    def show_in_tensorboard(self, findings: list[Finding]) -> None:
        for logger in self._view.trainer.loggers if findings else ():
            if loggers.kind_of(logger) == "tensorboard":
                # Indented, it is a code block, where Markdown and HTML in a key's name stay plain text.
                logger.experiment.add_text("LogFix", textwrap.indent(text(findings), "    "), self._view.step)
                logger.experiment.flush()


def _write_atomically(files: Any, path: str, content: str) -> None:
    files.makedirs(path.rpartition("/")[0], exist_ok=True)
    draft = f"{path}.{uuid.uuid4().hex}.tmp"
    try:
        files.pipe_file(draft, content.encode())
        files.mv(draft, path)
    finally:
        if files.exists(draft):
            files.rm(draft)
