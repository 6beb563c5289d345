"""Runs a function on gloo ranks, each in a process of its own, so that a hang or a crash is only a result."""

import os
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.distributed as dist

if TYPE_CHECKING:
    from multiprocessing.context import ForkContext, ForkServerContext, SpawnContext

_LAUNCHER_VARIABLES = ("RANK", "GROUP_RANK", "NODE_RANK", "SLURM_NTASKS", "SLURM_PROCID", "TORCHELASTIC_RUN_ID")
_LOOPBACKS = ("lo", "lo0", "Loopback Pseudo-Interface 1")  # on Linux, macOS and Windows


class CannotConnect(Exception):
    """Raised if the ranks cannot connect on this machine, whatever their work is."""


class Failure(NamedTuple):
    """How a rank ended without a result."""

    kind: str  # the exception's class, "hangs" or "crashes"
    details: str = ""
    message: str = ""


class Cluster(NamedTuple):
    """The settings for a group of ranks. They meet through a file in `folder`, which also gets their output."""

    ranks: int
    folder: Path
    patience: float  # seconds in one collective
    timeout: float


def run_on_ranks(
    work: Callable[[int], object], cluster: Cluster, context: "ForkContext | ForkServerContext | SpawnContext"
) -> list[object]:
    """Run `work(rank)` in a process for each rank, and return each one's result or `Failure`."""
    pipes, processes = [], []
    results: dict[object, object] = {}
    try:
        for rank in range(cluster.ranks):
            receiver, sender = context.Pipe(duplex=False)
            process = context.Process(target=_work, args=(work, cluster, rank, sender))
            process.start()
            processes.append(process)
            sender.close()
            pipes.append(receiver)
        deadline = time.monotonic() + cluster.timeout
        while len(results) < cluster.ranks and (left := deadline - time.monotonic()) > 0:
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


def _work(work: Callable[[int], object], cluster: Cluster, rank: int, results: Connection) -> None:
    try:
        _prepare(cluster, rank)
        result = work(rank)
    except BaseException as error:
        result = Failure(type(error).__name__, traceback.format_exc(), str(error))
    results.send(result)
    if not isinstance(result, Failure):
        time.sleep(cluster.timeout)  # the other ranks may still be reading from this one
    os._exit(0)


def _prepare(cluster: Cluster, rank: int) -> None:
    with open(cluster.folder / f"rank{rank}.log", "ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    torch.set_num_threads(1)  # a fork has none of its parent's threads, and would wait for them
    for name in _LAUNCHER_VARIABLES:
        os.environ.pop(name, None)
    if cluster.ranks > 1:
        try:
            connect(cluster, rank)
        except (RuntimeError, OSError) as error:
            raise CannotConnect(f"gloo cannot connect ranks here: {error}".splitlines()[0]) from error


def connect(cluster: Cluster, rank: int) -> None:
    """Join this process to a new gloo group, on the loopback interface."""
    # LOCAL_RANK tells Lightning that the processes exist.
    os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME=_loopback())
    store = dist.FileStore(str(cluster.folder / "rendezvous"), cluster.ranks)  # type: ignore[attr-defined]
    store.set(f"ready{rank}", "")
    store.wait([f"ready{other}" for other in range(cluster.ranks)])  # a slow start must not use up the patience
    dist.GroupMember.WORLD = None  # a forked copy of the parent's
    timeout = timedelta(seconds=cluster.patience)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=cluster.ranks, timeout=timeout)


def _loopback() -> str:
    """Return the first loopback interface that gloo accepts. Without one it would listen on the machine's network."""
    for name in _LOOPBACKS:
        with suppress(RuntimeError, ValueError):
            dist.ProcessGroupGloo.create_device(interface=name)
            return name
    raise OSError(f"no loopback interface, by the name of {' or '.join(map(repr, _LOOPBACKS))}")
