"""One side of the comparison: runs programs under the copy of the package that `PYTHONPATH` selects.

Each part of a program gets fresh processes, because LogFix says each thing once per process.
"""

import multiprocessing.forkserver
import pickle
import re
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

HERE = Path(__file__).resolve().parent
_STUCK = re.compile(r"gloo|timed out|connection (closed|reset)", re.IGNORECASE)


def check_copy(copy):
    # An editable install would quietly stand in for a copy that is not found.
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "lightning_logfix" and not Path(module.__file__).resolve().is_relative_to(copy):
            raise ImportError(f"{name} came from {module.__file__}, not from {copy}")


def checked(part, copy, lab):
    seen = part(lab)
    check_copy(copy)
    if seen:
        seen["warnings"] = {_portable(text, lab.folder) for text in seen["warnings"]}
    return seen


def _portable(text, folder):
    return text.replace(f"{HERE}/", "").replace(f"{folder}/", "")


def run_part(part, ranks, folder, task):
    """What each rank saw, or "hangs"."""
    from differential.either_copy import helper

    isolate = helper("isolate")
    (folder / "rendezvous").unlink(missing_ok=True)
    patience = task["patience"]
    job = isolate.Job(partial(checked, part, task["copy"]), task["namespace"], folder, ranks=ranks, patience=patience)
    results = isolate.run(job._replace(timeout=10 + 3 * patience))
    for result in results:
        if isinstance(result, isolate.Failure):
            # gloo aborts when ranks meet in different collectives.
            if result.kind in ("hangs", "crashes") or _STUCK.search(result.message):
                return "hangs"
            if result.kind == "ImportError":
                sys.exit(result.details)
        elif result and _STUCK.search(result.get("error text", "")):
            return "hangs"
    return [{"failure": r.kind, "error text": r.details} if isinstance(r, isolate.Failure) else r for r in results]


def run_program(program, task):
    """With `task["cuts"]`, only the resume runs, from the files that the other side left there."""
    from differential.running import from_start, resumed

    seen = {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        if task["cuts"]:
            shutil.copytree(task["cuts"] / f"{program.seed}.cut", folder, dirs_exist_ok=True)
        else:
            seen["run"] = run_part(partial(from_start, program), program.ranks, folder, task)
        if program.cut and seen.get("run") != "hangs":
            shutil.copytree(folder, task["out"] / f"{program.seed}.cut", dirs_exist_ok=True)
            seen["resume"] = run_part(partial(resumed, program), program.cut.ranks, folder, task)
    return seen


def main(task):
    if "forkserver" in multiprocessing.get_all_start_methods():
        multiprocessing.set_forkserver_preload(["differential.warm"])
        multiprocessing.forkserver.ensure_running()  # before `isolate` starts one with its own list
    from differential.generator import generate

    check_copy(task["copy"])
    for seed in task["seeds"]:
        program = generate(seed, task["ranks"], task["mode"])
        seen = run_program(program, task)
        if task["retry"] and "hangs" in seen.values():  # a busy machine must not pass for a difference
            seen = run_program(program, {**task, "patience": 4 * task["patience"]})
        draft = task["out"] / f"{seed}.{multiprocessing.current_process().pid}"
        draft.write_bytes(pickle.dumps((program.describe(), seen)))
        draft.replace(task["out"] / f"{seed}.pickle")


if __name__ == "__main__":
    main(pickle.load(sys.stdin.buffer))
