"""`lightning-logfix rescore`: shows each checkpoint's stored score beside today's, and which file is the best."""

import json
import math
import os
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout

from lightning_logfix._audit import names
from lightning_logfix._audit.report.output import json_number
from lightning_logfix._audit.report.text import rounded, show, table
from lightning_logfix._command.launch import run_script
from lightning_logfix._command.subprocess_protocol import Request, Scored


def rescore_checkpoints(request: Request, as_data: bool) -> int:
    """Return 0, or 2 if no checkpoint could be scored."""
    result = run_script(request)
    parts = [_table(result.scored), *_best(result.scored)] if result.scored else []
    with redirect_stdout(sys.stderr if as_data else sys.stdout):
        show("\n\n".join(filter(None, [*parts, "\n".join(result.notes)])))
    if result.error:
        print(f"lightning-logfix: nothing could be scored: {result.error.rstrip('.')}.", file=sys.stderr)
    if as_data:
        scores = [(row.path, {name: json_number(value) for name, value in row.scores.items()}) for row in result.scored]
        print(json.dumps([{"checkpoint": path, "scores": own} for path, own in scores], indent=2))
    return 2 if result.error else 0


def _table(scored: Sequence[Scored]) -> str:
    monitors = list(dict.fromkeys(row.monitor for row in scored if row.monitor))
    keys = sorted(dict.fromkeys(name for row in scored for name in row.scores), key=lambda name: name not in monitors)
    rows = [["checkpoint", *(f"stored {monitor}" for monitor in monitors), *keys]]
    for row in scored:
        numbers = [
            *(row.stored if row.monitor == monitor else None for monitor in monitors),
            *map(row.scores.get, keys),
        ]
        rows.append([row.path, *("" if number is None else rounded(float(number), 5) for number in numbers)])
    return "\n".join(table(rows))


def _best(scored: Sequence[Scored]) -> list[str]:
    """Say for each monitor whether the file with the best stored score is still the best."""
    lines = []
    for monitor, mode in dict.fromkeys((row.monitor, row.mode) for row in scored if row.stored is not None):
        choose, own = max if mode == "max" else min, [row for row in scored if row.monitor == monitor]
        alike = (name for name in scored[0].scores if names.subject(name) == names.subject(str(monitor)))
        key = monitor if monitor in scored[0].scores else next(alike, None)  # `test_acc` stands for `val_acc`
        today = {row.path: row.scores[key] for row in scored if key and math.isfinite(row.scores.get(key, math.nan))}
        stored = {row.path: row.stored for row in own if row.stored is not None and math.isfinite(row.stored)}
        if today and stored:
            then, now = choose(stored, key=stored.__getitem__), choose(today, key=today.__getitem__)
            if today.get(then) == today[now]:
                lines.append(f"By {key!r}, {then} is still the best.")
            else:
                lines.append(f"By {key!r}, {now} is now the best, and not {then}.")
    return lines


def checkpoints_in(path: str) -> list[str]:
    """Return the `.ckpt` files in a folder and below it, or that one file."""
    if os.path.isfile(path):
        return [path]
    return sorted(
        os.path.join(folder, name) for folder, _, files in os.walk(path) for name in files if name.endswith(".ckpt")
    )
