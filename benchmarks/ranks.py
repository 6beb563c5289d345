"""Two gloo ranks on the CPU, with 20 synced keys."""

import tempfile
import time
from functools import partial
from pathlib import Path

from harness import Step, compared, in_turn, seconds_per_step
from per_key import log, values

from lightning_logfix._known_faults import isolate
from lightning_logfix._known_faults.cases.ranks_resume_monitors import counted_collectives

STEPS = 50


def _on_rank(rounds, lab):
    works = {"no logging": (None, False), "stock": (log(values(20, "cpu"), sync_dist=True), False)}
    works["LogFix"] = works["stock"][0], True

    def milliseconds(work, logfix, steps=STEPS):
        return 1e3 * seconds_per_step(
            Step(work), "cpu", logfix, steps, clock=time.perf_counter, strategy="ddp", devices=2
        )

    def collectives(work, logfix, steps):
        with counted_collectives() as calls:
            milliseconds(work, logfix, steps)
        return len(calls)

    # The difference between two lengths leaves out the set-up and the epoch's end.
    counts = {name: (collectives(*work, 100) - collectives(*work, 50)) / 50 for name, work in works.items()}
    return in_turn({name: partial(milliseconds, *work) for name, work in works.items()}, rounds), counts


def two_ranks(settings):
    with tempfile.TemporaryDirectory() as folder:
        job = isolate.Job(
            partial(_on_rank, max(settings.rounds // 3, 1)), "lightning.pytorch", Path(folder), ranks=2, timeout=900
        )
        result = isolate.run(job)[0]
    if isinstance(result, isolate.Failure):
        raise RuntimeError(result.details or result.kind)
    samples, counts = result
    table = compared("A step on two gloo ranks with 20 synced keys", samples, "ms", ["LogFix"])
    for row in table.rows:
        row["collectives that logging adds"] = counts[row[""]] - counts["no logging"]
    return [table]
