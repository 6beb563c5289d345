"""Findings and changes as text: for a warning, the terminal and GitHub Actions."""

import linecache
import os
import re
import sys
import textwrap
from collections.abc import Sequence

from lightning_logfix._types.changes import Change
from lightning_logfix._types.findings import Finding

_WIDTH = 100
_MOST_NAMES, _MOST_REASONS = 3, 8
MOST_ALIKE = 10  # findings of one rule at one line that are shown one by one


def show(text: str) -> None:
    """Print the text after an empty line, as a progress bar may not have ended its own."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print("\n" + text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def count(number: int, thing: str) -> str:
    """Return a number with its noun: "1 key", "2 keys"."""
    return f"{number} {thing}{'s' * (number != 1)}"


def brief(finding: Finding) -> str:
    """Return the rule and the first sentence, or the whole of a hint. A key's name may have full stops of its own."""
    if not finding.certain:
        return f"{finding.rule} (a hint): {finding.message}"
    name = re.escape(repr(finding.key))
    first = re.match(rf"(?:{name}|.)*?(?:\.(?= [A-Z`])|$)", finding.message, re.DOTALL)
    return f"{finding.rule}: {first[0] if first else finding.message}"


def in_full(findings: Sequence[Finding]) -> list[str]:
    """Return the paragraphs of a report: each finding with its source line, numbers and fix, and then the hints."""
    shown, rest = first_of_each(findings)
    hints = "\n".join(f"hint[{f.rule}]{place_of(f)}: {f.message}" for f in shown if not f.certain)
    return [*(_block(finding) for finding in shown if finding.certain), *filter(None, [hints]), *rest]


def origin(finding: Finding) -> object:
    """Return what findings are grouped by: their rule and their line."""
    return finding.rule, finding.location


def first_of_each(findings: Sequence[Finding]) -> tuple[list[Finding], list[str]]:
    """Return the first few findings of each rule and line, and a line of text for each group's rest."""
    alike: dict[object, list[Finding]] = {}
    shown = []
    for finding in findings:
        (same := alike.setdefault(origin(finding), [])).append(finding)
        if len(same) <= MOST_ALIKE:
            shown.append(finding)
    left_out = (same[MOST_ALIKE:] for same in alike.values() if len(same) > MOST_ALIKE)
    return shown, [
        f"{rest[0].rule}{place_of(rest[0])}: also for {some([repr(finding.key) for finding in rest])}."
        " The JSON report has them all."
        for rest in left_out
    ]


def place_of(finding: Finding) -> str:
    return f" ({short(finding.location)})" if finding.location else ""


def where_to_read_on(finding: Finding) -> str:
    return f"More on a rule: python -m lightning_logfix explain {finding.rule}"


def by_reason(changes: Sequence[Change]) -> list[str]:
    """Return a line for each reason for a change, with the keys that it applies to."""
    keys: dict[str, list[str]] = {}
    for change in changes:
        keys.setdefault(change.reason, []).append(change.key)
    lines = [f"  {some(list(map(repr, names)))}: {reason}" for reason, names in keys.items()]
    return lines if len(lines) <= _MOST_REASONS else [*lines[: _MOST_REASONS - 1], "  and more, in `logfix.changes`"]


def some(names: Sequence[str]) -> str:
    """Join the names, and cut a long list short: "a, b, c and 4 more"."""
    rest = len(names) - _MOST_NAMES
    return ", ".join(names) if rest < 2 else f"{', '.join(names[:_MOST_NAMES])} and {rest} more"


def annotation(finding: Finding, level: str) -> str:
    """Format a finding as a GitHub Actions workflow command, which shows it on its line in a pull request."""
    properties = {"title": f"LogFix {finding.rule}"}
    if (place := finding.location) is not None:
        root = os.path.realpath(os.environ.get("GITHUB_WORKSPACE") or os.getcwd())
        file = os.path.realpath(place.file).removeprefix(root + os.sep).replace(os.sep, "/")
        properties = {"file": file, "line": str(place.line), **properties}
    listed = ",".join(f"{name}={_escaped(value, ':,')}" for name, value in properties.items())
    if not finding.certain:
        return f"::notice {listed}::{_escaped(finding.message)}"
    message = "\n".join(filter(None, (finding.message, _numbers(finding), f"Fix: {finding.fix}")))
    return f"::{level} {listed}::{_escaped(message)}"


def _escaped(text: str, also: str = "") -> str:
    return "".join(f"%{ord(letter):02X}" if letter in f"%\r\n{also}" else letter for letter in text)


def _block(finding: Finding) -> str:
    lines = textwrap.wrap(f"warning[{finding.rule}]: {finding.message}", _WIDTH, subsequent_indent="    ")
    number = str(finding.location.line) if finding.location else " "
    margin = " " * len(number)
    if finding.location:
        lines.append(f"{margin}--> {short(finding.location)}")
        if source := linecache.getline(finding.location.file, finding.location.line).strip():
            lines.append(f"{number} | {source}")
    if numbers := _numbers(finding):
        lines.append(f"{margin} = {numbers}")
    label = f"{margin} = fix: "
    return "\n".join([*lines, label + finding.fix.replace("\n", "\n" + " " * len(label))])


def _numbers(finding: Finding) -> str:
    pairs = [(label, n) for label, n in (("logged", finding.logged), ("correct", finding.correct)) if n is not None]
    digits = next((d for d in range(4, 18) if len({f"{n:.{d}g}" for _, n in pairs}) == len(pairs)), 4)
    epoch = f" (epoch {finding.epoch})" * (finding.epoch is not None and bool(pairs))
    return ", ".join(f"{label} {rounded(n, digits)}" for label, n in pairs) + epoch


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return the rows as lines with aligned columns. A cell with a line break or the like is quoted."""
    cells = [[cell if cell.isprintable() else repr(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def rounded(number: float, digits: int) -> str:
    """Format a number with so many significant digits. A count keeps all of its own."""
    return f"{number:.0f}" if number.is_integer() and abs(number) < 1e16 else f"{number:.{digits}g}"


def short(path: str) -> str:
    """Return the path relative to the working directory, if it is inside that."""
    return path.removeprefix(os.getcwd() + os.sep)
