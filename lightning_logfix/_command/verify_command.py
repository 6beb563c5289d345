"""`lightning-logfix verify`: prints what was found as text, as JSON or as a patch, and gives the exit status."""

import json
import linecache
import os
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from lightning_logfix._audit.report import text
from lightning_logfix._audit.report.output import as_json
from lightning_logfix._command.edit_calls_and_add_logfix import Editor
from lightning_logfix._command.launch import run_script
from lightning_logfix._command.repair import Repair, repair
from lightning_logfix._command.subprocess_protocol import Request, Result


def verify_script(request: Request, as_data: bool, diff: bool, fix: bool) -> int:
    """Return 0 with no certain finding, 1 with one, and 2 if nothing could be checked."""
    with TemporaryDirectory(prefix="logfix-") as folder:
        request = replace(request, weights=str(Path(folder, "weights.pt")) if fix else None)
        done = Repair(first := run_script(request))
        if fix and not first.error:
            done = repair(first, lambda: run_script(replace(request, samples=first.samples)))
    result, patch = done.result, _patch(done) if diff else b""
    linecache.checkcache()
    with redirect_stdout(sys.stderr if as_data or diff else sys.stdout):
        _print(done, suggests_fix=not (fix or diff))
    if result.error:
        print(f"lightning-logfix: nothing could be checked: {result.error.rstrip('.')}.", file=sys.stderr)
    if as_data:
        print(json.dumps(_report(done), indent=2))
    elif diff:
        sys.stdout.buffer.write(patch)
    return 2 if result.error else int(any(finding.certain for finding in result.findings))


def _patch(done: Repair) -> bytes:
    editor = Editor(done.result)
    possible, impossible = editor.sort(done.result.findings)
    for finding in list(possible):
        if outside := [file.name for file in editor.contents([finding]) if file.name.startswith(os.pardir)]:
            possible.remove(finding)
            impossible[finding] = f"{outside[0]} is outside the working directory"
    done.left_out = {(finding.rule, finding.key): reason for finding, reason in impossible.items()}
    contents = editor.contents(possible)
    return b"".join(file.patch(contents[file]) for file in sorted(contents, key=lambda file: file.name))


def _print(done: Repair, suggests_fix: bool) -> None:
    result = done.result
    parts = [*result.tables, *text.in_full(result.findings), "\n".join(result.notes)]
    parts.append("\n".join(f"Fixed {finding.rule} for {finding.key!r}." for finding in done.fixed))
    parts.append(
        "\n".join(f"Left out the fix of {rule} for {key!r}: {why}." for (rule, key), why in done.left_out.items())
    )
    parts += [] if result.error else [_summary(done, suggests_fix)]
    if os.environ.get("GITHUB_ACTIONS") == "true":
        parts.append("\n".join(text.annotation(finding, "error") for finding in text.first_of_each(result.findings)[0]))
    if any(parts):
        text.show("\n\n".join(filter(None, parts)))


def _summary(done: Repair, suggests_fix: bool) -> str:
    result = done.result
    certain, checked = [f for f in result.findings if f.certain], sum(key.is_checked for key in result.keys.values())
    counts = [
        f"{text.count(checked, 'key')} checked",
        f"{len(result.keys) - checked} unchecked",
        text.count(len(certain), "finding"),
    ]
    counts += [text.count(len(result.findings) - len(certain), "hint")] * (len(certain) < len(result.findings))
    line = f"LogFix: {', '.join(counts)}."
    if done.files:
        return f"{line} Edited {', '.join(sorted(done.files))}."
    possible = len(Editor(result).sort(certain)[0]) if suggests_fix else 0
    return line + f" --fix can repair {possible}." * bool(possible)


def _report(done: Repair) -> dict[str, object]:
    """Return the JSON report, with the verdicts."""
    result: Result = done.result
    return {
        **as_json(result.mode, result.findings, ()),
        "verdicts": {name: key.verdict for (_, name), key in result.keys.items()},
        "reasons": {name: key.reason for (_, name), key in result.keys.items() if key.verdict != "stable"},
        "fixed": [{"rule": finding.rule, "key": finding.key} for finding in done.fixed],
        "notes": result.notes,
        "error": result.error,
    }
