"""Runs a program in fresh processes, one per rank."""

import logging
import multiprocessing
import os
import sys
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from lightning_logfix._known_faults.lab import Lab
from lightning_logfix._verify.isolation.rank_processes import CannotConnect, Cluster, Failure, run_on_ranks

if TYPE_CHECKING:
    from multiprocessing.context import ForkServerContext, SpawnContext

__all__ = ["CannotConnect", "Failure", "Job", "run"]


class Job(NamedTuple):
    """A program, and where and on how many ranks to run it."""

    program: Callable[[Lab], object]
    namespace: str
    folder: Path
    fix: bool = True
    ranks: int = 1
    patience: float = 60  # seconds in one collective
    timeout: float = 240


def run(job: Job) -> list[object]:
    """Run the job, and return each rank's result or its `Failure`."""
    return run_on_ranks(partial(_work, job), Cluster(job.ranks, job.folder, job.patience, job.timeout), _context())


def _context() -> "SpawnContext | ForkServerContext":
    # The server listens on a Unix socket in the temporary folder, and such a path has at most 104 bytes.
    if "forkserver" not in multiprocessing.get_all_start_methods() or len(tempfile.gettempdir()) > 70:
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["lightning_logfix._known_faults.preload"])  # importing takes longer than most cases
    return context


def _work(job: Job, rank: int) -> object:
    if sys.platform == "linux":  # as in a user's own process; it also leaves no named semaphores behind a kill
        multiprocessing.set_start_method("fork", force=True)
    os.chdir(job.folder)
    os.environ.pop("LOGFIX", None)
    warnings.simplefilter("ignore")
    logging.getLogger(job.namespace).setLevel(logging.ERROR)
    return job.program(Lab(job.namespace, job.folder, job.fix, rank, job.ranks))
