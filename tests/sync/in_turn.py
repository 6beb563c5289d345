"""Runs many programs in one set of processes, and starts a new set only after one of them fails."""

import os
import pickle
import tempfile
from functools import partial
from pathlib import Path

import torch.distributed as dist
from support import NAMESPACE, Faultless

from lightning_logfix._known_faults import isolate
from lightning_logfix._known_faults.lab import Lab


def in_turn(programs, folder, ranks=2, fix=True, patience=40):
    """For each program the list of its ranks' results, or one `Failure`. Without `fix` they run on stock."""
    results = []
    while left := programs[len(results) :]:
        home = Path(tempfile.mkdtemp(dir=folder))
        job = isolate.Job(partial(_run_all, left), NAMESPACE, home, fix, ranks, patience, 60 + 2 * len(left))
        failures = [end for end in isolate.run(job) if isinstance(end, isolate.Failure)]
        for number in range(len(left)):
            files = [home / f"{number}.{rank}.pickle" for rank in range(ranks)]
            if not all(file.exists() for file in files):
                details = "\n".join(failure.details or failure.kind for failure in failures)
                results.append(failures[0]._replace(details=details))
                break
            results.append([pickle.loads(file.read_bytes()) for file in files])
    return results


def _run_all(programs, lab):
    home = lab.folder
    for number, program in enumerate(programs):
        (folder := home / str(number)).mkdir(exist_ok=True)
        os.chdir(folder)
        result = Faultless(program)(Lab(NAMESPACE, folder, lab.fix, lab.rank, lab.ranks))
        dist.barrier()  # a collective that is left over fails this program, and not the next
        (home / f"{number}.{lab.rank}.pickle").write_bytes(pickle.dumps(result))
