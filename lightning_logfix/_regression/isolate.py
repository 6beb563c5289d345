"""Runs a program in processes of its own, one per rank, so that a hang or a crash is only a result."""

import logging
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from lightning_logfix._regression.lab import Lab

if TYPE_CHECKING:
    from multiprocessing.context import ForkServerContext, SpawnContext

_LAUNCHER_VARIABLES = ("LOGFIX", "RANK", "GROUP_RANK", "SLURM_NTASKS", "SLURM_PROCID", "TORCHELASTIC_RUN_ID")


class Failure(NamedTuple):
    """How a rank ended without a result."""

    kind: str  # the exception's class, "hangs" or "crashes"
    details: str = ""
    message: str = ""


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
    """Each rank's result, or its `Failure`."""
    context = _context()
    pipes, processes = [], []
    for rank in range(job.ranks):
        receiver, sender = context.Pipe(duplex=False)
        process = context.Process(target=_work, args=(job, rank, sender))
        process.start()
        sender.close()
        pipes.append(receiver)
        processes.append(process)
    results: dict[object, object] = {}
    deadline = time.monotonic() + job.timeout
    try:
        while len(results) < job.ranks and (left := deadline - time.monotonic()) > 0:
            ready = wait([pipe for pipe in pipes if pipe not in results], left)
            results.update({pipe: _receive(pipe) for pipe in pipes if pipe in ready})
    finally:
        for process in processes:
            process.kill()
            process.join()
    return [results.get(pipe, Failure("hangs")) for pipe in pipes]


def _receive(pipe: Connection) -> object:
    try:
        return pipe.recv()
    except EOFError:
        return Failure("crashes")


def _context() -> "SpawnContext | ForkServerContext":
    # The server listens on a Unix socket in the temporary folder, and such a path has at most 104 bytes.
    if "forkserver" not in multiprocessing.get_all_start_methods() or len(tempfile.gettempdir()) > 70:
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["lightning_logfix._regression.preload"])  # importing takes longer than most cases
    return context


def _work(job: Job, rank: int, results: Connection) -> None:
    try:
        _prepare(job, rank)
        result = job.program(Lab(job.namespace, job.folder, job.fix, rank, job.ranks))
    except BaseException as error:
        result = Failure(type(error).__name__, traceback.format_exc(), str(error))
    results.send(result)
    if not isinstance(result, Failure):
        time.sleep(job.timeout)  # the other ranks may still be reading from this one
    os._exit(0)


def _prepare(job: Job, rank: int) -> None:
    import torch
    import torch.distributed as dist

    if sys.platform == "linux":  # as in a user's own process; it also leaves no named semaphores behind a kill
        multiprocessing.set_start_method("fork", force=True)
    os.chdir(job.folder)
    with open(f"rank{rank}.log", "ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    warnings.simplefilter("ignore")
    logging.getLogger(job.namespace).setLevel(logging.ERROR)
    torch.set_num_threads(1)
    for name in _LAUNCHER_VARIABLES:
        os.environ.pop(name, None)
    if job.ranks > 1:
        # LOCAL_RANK tells Lightning that the processes exist. They meet through a file, and talk over loopback.
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME=loopback)
        store = dist.FileStore(str(job.folder / "rendezvous"), job.ranks)  # type: ignore[attr-defined]
        store.set(f"ready{rank}", "")
        store.wait([f"ready{other}" for other in range(job.ranks)])  # a slow start must not use up the patience
        timeout = timedelta(seconds=job.patience)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=job.ranks, timeout=timeout)
