"""Starts the user's script as `__main__`, and ends the process with a result."""

import os
import pickle
import runpy
import sys
import traceback
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

import psutil
import torch

from lightning_logfix import _env_and_pyproject
from lightning_logfix._command.in_subprocess import no_trace, takeover
from lightning_logfix._command.in_subprocess.first_trainer_call import Job
from lightning_logfix._command.in_subprocess.rescoring import SEED, keep_last_batches, rescore
from lightning_logfix._command.in_subprocess.verify_each_stage import measure
from lightning_logfix._command.launch import end_with_children
from lightning_logfix._command.subprocess_protocol import REQUEST, RESULT, Request, Result
from lightning_logfix._utils.random_state import seed_all
from lightning_logfix._verify.trials.largest_batch import describe


def main() -> None:
    folder, result = Path(sys.argv[1]), Result()
    request: Request = pickle.loads((folder / REQUEST).read_bytes())
    finish = partial(_finish, folder, result, os.getpid())
    try:
        settings = _read_settings()
    except ValueError as error:
        finish(str(error))

    def take_over(job: Job) -> NoReturn:
        try:
            (measure if request.command == "verify" else rescore)(job, request, settings, result)
        except BaseException as error:  # the script must not catch it, and go on
            traceback.print_exc()
            finish(f"the run failed with {describe(error)}")
        finish(result.error)

    if request.command == "rescore":
        keep_last_batches()
    no_trace.install(folder, request.weights, result.digests, [] if request.is_module else [request.script])
    takeover.install(folder, request.ranks > 1, take_over)
    seed_all(SEED, torch.device("cpu"))  # a script that sets no seed still gives the same data in each run
    finish(_run(request))


def _read_settings() -> dict[str, object]:
    """Return the options of `[tool.logfix]` and `LOGFIX`. Only the variable puts LogFix into the user's own runs."""
    words, table = _env_and_pyproject.from_variable(), _env_and_pyproject.from_file()
    os.environ.pop("LOGFIX", None)
    settings = _env_and_pyproject.joined(table, words or {})
    return settings if words else {**settings, "mode": "audit"}


def _run(request: Request) -> str:
    """Run the script as Python would. It only returns if no Trainer was called, and says why."""
    sys.argv = [request.script, *request.arguments]
    sys.path.insert(0, os.getcwd() if request.is_module else os.path.dirname(os.path.realpath(request.script)))
    ending = "ended"
    try:
        if request.is_module:
            runpy.run_module(request.script, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(os.path.abspath(request.script), run_name="__main__")
    except SystemExit as stop:
        ending = f"exited with {stop.code!r}" if stop.code else ending
    except BaseException as error:
        traceback.print_exc()
        return f"the script failed before any `fit`, `validate` or `test`, with {describe(error)}"
    return f"the script {ending} without calling a Trainer's `fit`, `validate` or `test` in its own process"


def _finish(folder: Path, result: Result, first_process: int, error: str | None) -> NoReturn:
    """Hand the result over, and end at once: no `finally` of the script runs, and no `atexit` function."""
    result.error = error
    (folder / RESULT).write_bytes(pickle.dumps(result))
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    if os.getpid() != first_process:  # the script has forked, and waits for this one
        psutil.Process(first_process).kill()
    end_with_children(psutil.Process())
    os._exit(0)
