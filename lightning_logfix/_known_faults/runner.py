"""Runs the cases of the `check` command with and without LogFix, and formats the results."""

import math
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from lightning_logfix._known_faults import isolate
from lightning_logfix._known_faults.case import CASES, CannotRun, Case, matches
from lightning_logfix._types.errors_and_warnings import nearest

for _module in (
    "compile_bar_axes_errors",
    "one_process",
    "ranks_resume_monitors",
    "curves_and_refused_calls",
    "metrics_and_accumulation",
):
    import_module(f"{__package__}.cases.{_module}")
for _name in sorted(CASES, key=lambda name: name[0]):  # by letter, whichever module was imported first
    CASES[_name] = CASES.pop(_name)

VERSION = 1


def select(patterns: Sequence[str]) -> list[Case]:
    """Return the cases that match any name or glob, or all if none is given. "A2" includes "A2-rich"."""

    def fits(name: str, pattern: str) -> bool:
        return any(fnmatchcase(part.lower(), pattern.lower()) for part in (name, name.partition("-")[0]))

    for pattern in patterns:
        if not any(fits(name, pattern) for name in CASES):
            raise ValueError(f"no case {pattern!r}. Did you mean {nearest(pattern, CASES)}? Cases: {', '.join(CASES)}")
    return [case for name, case in CASES.items() if not patterns or any(fits(name, p) for p in patterns)]


def outcome(case: Case, namespace: str, fix: bool, root: Path) -> tuple[object, str]:
    """Run a case, and return its answer on rank 0 or how it failed, and any traceback."""
    if reason := case.obstacle():
        raise CannotRun(reason)
    folder = Path(tempfile.mkdtemp(prefix=f"{case.name}-", dir=root))
    results = isolate.run(isolate.Job(case.program, namespace, folder, fix, case.ranks, 60 if fix else case.patience))
    failures = [result for result in results if isinstance(result, isolate.Failure)]
    if not failures:
        return _plain(results[0]), ""
    for failure in failures:
        if failure.kind in (CannotRun.__name__, isolate.CannotConnect.__name__):
            raise CannotRun(failure.message)
    # Collectives that do not match time out or abort, by chance.
    stuck = any(failure.kind in ("hangs", "crashes") or "gloo" in failure.details for failure in failures)
    return "hangs or crashes" if stuck else failures[0].kind, failures[0].details


def _plain(value: object) -> object:
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def check(cases: Sequence[Case], namespace: str, progress: Callable[[dict[str, Any]], None]) -> dict[str, Any]:
    """Run each case with and without LogFix, and return the report. `progress` gets each case's row as it ends."""

    def one(case: Case) -> dict[str, Any]:
        row = {"name": case.name, "description": case.description, "right": case.right}
        try:
            (stock, _), (fixed, details) = (outcome(case, namespace, fix, Path(root)) for fix in (False, True))
        except CannotRun as reason:
            row.update(status="skipped", reason=str(reason), stock=None, logfix=None, stock_is_right=None)
        else:
            row.update(stock=stock, logfix=fixed, stock_is_right=matches(stock, case.right))
            row.update(status="passed" if matches(fixed, case.right) else "failed", reason=details or None)
        progress(row)
        return row

    with (
        tempfile.TemporaryDirectory(prefix="logfix-check-") as root,
        ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as pool,
    ):
        # For the workers, which all start from here. torch has filled in its default cache folder on import.
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ.get("LOGFIX_COMPILE_CACHE") or f"{root}/inductor"
        os.environ.update(TMPDIR=root, TORCHINDUCTOR_COMPILE_THREADS="1")
        os.environ["TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS"] = "0"  # they would be built in TMPDIR, for one use
        rows = list(pool.map(one, cases))
    return {
        "version": VERSION,
        "namespace": namespace,
        "lightning": import_module(namespace).__version__,
        "torch": str(torch.__version__),
        "python": sys.version.split()[0],
        "cases": rows,
    }


def shown(value: object) -> str:
    """Format an answer for a table."""
    if isinstance(value, list):
        return ", ".join(map(shown, value)) or "nothing"
    return f"{value:.5g}" if isinstance(value, float) else str(value)


def table(result: dict[str, Any]) -> str:
    """Format the result of `check` for the terminal."""
    rows, failures = [("fault", "stock", "LogFix", "right", "")], []
    for case in result["cases"]:
        answers = shown(case["stock"]), shown(case["logfix"])
        verdict = "right in stock too" if case["stock_is_right"] else "fixed"
        if case["status"] == "skipped":
            answers, verdict = ("-", "-"), f"skipped: {case['reason']}"
        elif case["status"] == "failed":
            verdict = "LOGFIX IS WRONG"
            failures.append(f"\n{case['name']}: {case['description']}\n{case['reason'] or ''}")
        rows.append((case["name"], *answers, shown(case["right"]), verdict))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    statuses = [case["status"] for case in result["cases"]]
    counts = ", ".join(f"{statuses.count(status)} {status}" for status in ("passed", "failed", "skipped"))
    head = f"{result['namespace']} {result['lightning']}, torch {result['torch']}\n"
    return "\n".join([head, *lines, *failures, "", counts])
