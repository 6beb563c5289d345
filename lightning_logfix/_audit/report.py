"""The report: as text, as JSON in the log folder, and in the loggers that show text."""

import json
import linecache
import math
import os
import sys
import textwrap
import uuid
from dataclasses import asdict
from typing import Protocol

import fsspec

from lightning_logfix._model.errors import warn
from lightning_logfix._model.findings import Finding

VERSION = 1
_WIDTH = 100
# For the whole process, so that a sweep of many fits says each thing once.
_warned: set[tuple[object, ...]] = set()
_printed: set[tuple[object, ...]] = set()


def _count(findings: list[Finding]) -> str:
    return f"{len(findings)} finding{'s' * (len(findings) != 1)}"


def _brief(finding: Finding) -> str:
    place = f" ({_short(finding.location)})" if finding.location else ""
    numbers = f" [{shown}]" if (shown := _numbers(finding)) else ""
    fix = "\n" + textwrap.indent(finding.fix, "    ") if "\n" in finding.fix else f" {finding.fix}"
    return f"LogFix {finding.rule}{place}: {finding.message}{numbers} Fix:{fix}"


def _text(findings: list[Finding], saved_to: str | None = None) -> str:
    footer = f"LogFix: {_count(findings)}. More on a rule: python -m lightning_logfix explain {findings[0].rule}"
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
    label = f"{margin} = fix: "
    return "\n".join([*lines, label + finding.fix.replace("\n", "\n" + " " * len(label))])


def _numbers(finding: Finding) -> str:
    pairs = [(label, n) for label, n in (("logged", finding.logged), ("correct", finding.correct)) if n is not None]
    digits = next((d for d in range(4, 18) if len({f"{n:.{d}g}" for _, n in pairs}) == len(pairs)), 4)
    return ", ".join(
        f"{label} {n:.0f}" if n.is_integer() and abs(n) < 1e16 else f"{label} {n:.{digits}g}" for label, n in pairs
    )


def _short(path: str) -> str:
    return path.removeprefix(os.getcwd() + os.sep)


def _plain(finding: Finding) -> dict[str, object]:
    plain = asdict(finding)
    plain["location"] = finding.location and {"file": finding.location.file, "line": finding.location.line}
    for name in ("logged", "correct"):
        if plain[name] is not None and not math.isfinite(plain[name]):
            plain[name] = str(plain[name])  # JSON has no NaN or inf
    return plain


class Loggers(Protocol):
    """Where the report can go."""

    def folder(self) -> str | None: ...
    def show_report(self, text: str) -> None: ...


class Report:
    """Tells the user of findings, from rank 0. The file has all in `store`, also those of earlier runs."""

    def __init__(
        self, loggers: Loggers, root: str, suffix: str, mode: str, store: dict[tuple[str, str], Finding]
    ) -> None:
        self._loggers, self._root, self._mode, self._store = loggers, root, mode, store
        self._name = f"logfix-report{suffix}.json"
        self._failed = False
        self._path: str | None = None

    def announce(self, finding: Finding) -> None:
        self._save_json()  # now, because some of these mistakes end in a hang
        if (identity := (finding.rule, finding.key, finding.location)) not in _warned:
            _warned.add(identity)
            warn(_brief(finding), never_raise=True)

    def save(self, findings: list[Finding]) -> None:
        self._save_json()
        if findings:
            self._loggers.show_report(_text(findings))

    def print(self, findings: list[Finding]) -> None:
        if fresh := [f for f in findings if (f.rule, f.key, f.location) not in _printed]:
            _printed.update((f.rule, f.key, f.location) for f in fresh)
            encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
            print("\n" + _text(fresh, self._path).encode(encoding, "backslashreplace").decode(encoding), flush=True)

    @staticmethod
    def listing(findings: list[Finding]) -> str:
        return "\n  ".join([f"{_count(findings)}.", *map(_brief, findings)])

    def _save_json(self) -> None:
        if self._failed:
            return
        content = {"version": VERSION, "mode": self._mode, "findings": list(map(_plain, self._store.values()))}
        path = self._name
        try:
            folder = self._loggers.folder()
            path = f"{folder or self._root}/{self._name}"
            files, inner = fsspec.core.url_to_fs(path)
            if self._store or folder or files.exists(inner):  # a clean run with no log folder leaves no file
                _write_atomically(files, inner, json.dumps(content, indent=2))
                self._path = path
        except Exception as error:  # each file system has errors of its own
            self._failed = True
            warn(f"LogFix could not save its report as {path}: {error!r}", never_raise=True)


def _write_atomically(files: fsspec.AbstractFileSystem, path: str, content: str) -> None:
    files.makedirs(path.rpartition("/")[0], exist_ok=True)
    draft = f"{path}.{uuid.uuid4().hex}.tmp"
    try:
        files.pipe_file(draft, content.encode())
        files.mv(draft, path)
    finally:
        if files.exists(draft):
            files.rm(draft)
