"""The report: in the terminal, as JSON in the log folder, and in the loggers that show text."""

import json
import math
import os
import uuid
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict
from typing import NamedTuple, Protocol

import fsspec

from lightning_logfix._audit.report import text as text
from lightning_logfix._output.fsspec_files import Files
from lightning_logfix._types.changes import Change, Changes
from lightning_logfix._types.errors_and_warnings import warn
from lightning_logfix._types.findings import Finding
from lightning_logfix._types.options import Options

VERSION = 1
# For the whole process, so that a sweep of many fits says each thing once.
_warned: set[object] = set()
_printed: set[object] = set()


class Summary(NamedTuple):
    """What one run reports: the number of keys checked, the changes and the findings."""

    keys: int
    changes: list[Change]
    findings: list[Finding]


def _identity(finding: Finding) -> object:
    return finding.rule, finding.key, finding.location


def _plain(finding: Finding) -> dict[str, object]:
    plain = {name: value for name, value in vars(finding).items() if name != "edits"}
    plain["location"] = finding.location and {"file": finding.location.file, "line": finding.location.line}
    return plain | {"logged": json_number(finding.logged), "correct": json_number(finding.correct)}


def json_number(number: float | None) -> float | str | None:
    """Return a number as JSON can hold it: NaN and inf become text."""
    return number if number is None or math.isfinite(number) else str(number)


def as_json(mode: str, findings: Iterable[Finding], changes: Iterable[Change]) -> dict[str, object]:
    """Return the content of the JSON report."""
    return {
        "version": VERSION,
        "mode": mode,
        "findings": list(map(_plain, findings)),
        "changes": list(map(asdict, changes)),
    }


class Loggers(Protocol):
    """Where the report can go."""

    def folder(self) -> str | None: ...
    def show_report(self, text: str) -> None: ...


class Report:
    """Shows and saves the findings and changes, from rank 0.

    The file has all of `store` and `changes`, also what earlier runs have left.
    """

    def __init__(
        self,
        loggers: Loggers,
        root: str,
        suffix: str,
        options: Options,
        store: dict[tuple[str, str], Finding],
        changes: Changes,
    ) -> None:
        self._loggers, self._root, self._options, self._store, self._changes = loggers, root, options, store, changes
        self._name = f"logfix-report{suffix}.json"
        self._failed = False
        self._path: str | None = None
        self._announced: Counter[object] = Counter()

    def announce(self, finding: Finding) -> None:
        """Warn of a new finding at once. If one line makes many, as a loop does, the rest wait for the run's end."""
        self._announced[text.origin(finding)] += 1
        if self._announced[text.origin(finding)] > text.MOST_ALIKE:
            return
        self._save_json()  # now, because some of these mistakes end in a hang
        if _identity(finding) not in _warned:
            _warned.add(_identity(finding))
            warn(f"LogFix {text.brief(finding)}", never_raise=True, at=finding.location)

    def save(self, summary: Summary) -> None:
        """Write the JSON file, and send any findings to the loggers that show text."""
        self._save_json()
        if summary.findings:
            # With the fit's findings, whose text a test replaces in some loggers.
            whole = Summary(summary.keys, list(self._changes.values()), list(self._store.values()))
            end = "\n".join([self._line(whole), *text.by_reason(whole.changes)])
            self._loggers.show_report("\n\n".join([*text.in_full(whole.findings), end]))

    def print(self, summary: Summary, always: bool) -> None:
        """Print the run's report. What an earlier run of this process has shown is only counted, or named."""
        if not (always or summary.changes or summary.findings):
            return
        fresh = [finding for finding in summary.findings if _identity(finding) not in _printed]
        line = self._line(summary)
        known = [
            f"{finding.rule} for {finding.key!r}" for finding in summary.findings if _identity(finding) in _printed
        ]
        if same := sum(change in _printed for change in summary.changes):
            known.append(text.count(same, "change"))
        if known:
            line += f" As in an earlier run: {text.some(known)}."
        end = [line, *text.by_reason([change for change in summary.changes if change not in _printed])]
        _printed.update(map(_identity, fresh), summary.changes)
        if fresh:
            end += [text.where_to_read_on(fresh[0]), *([f"Saved as {text.short(self._path)}"] if self._path else [])]
        if os.environ.get("GITHUB_ACTIONS") == "true":
            # pytest shows only a failed test's output, and the first run with a finding may have passed.
            level, findings = ("error", summary.findings) if self._options.strict else ("warning", fresh)
            end += [text.annotation(finding, level) for finding in text.first_of_each(findings)[0]]
        text.show("\n\n".join([*text.in_full(fresh), "\n".join(end)]))

    def _line(self, summary: Summary) -> str:
        hints = sum(not finding.certain for finding in summary.findings)
        counts = [text.count(len(summary.changes), "change"), text.count(len(summary.findings) - hints, "finding")]
        counts += [text.count(hints, "hint")] * bool(hints)
        return f"LogFix ({self._options.mode} mode): {text.count(summary.keys, 'key')} checked, {', '.join(counts)}."

    @staticmethod
    def listing(findings: list[Finding]) -> str:
        """Return the number of findings, and a short line for each."""
        shown, rest = text.first_of_each(findings)
        lines = (text.brief(finding) + text.place_of(finding) for finding in shown)
        return "\n  ".join([f"{text.count(len(findings), 'finding')}.", *lines, *rest])

    def _save_json(self) -> None:
        if self._failed:
            return
        content = as_json(self._options.mode, self._store.values(), self._changes.values())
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
    with Files(files, draft=f"{path}.{uuid.uuid4().hex}.tmp").replacing(path) as file:
        file.write(content.encode())
