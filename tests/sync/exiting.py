"""Short fits on two ranks, each of which ends its interpreter at once: `exiting.py NAMESPACE COUNT`.

Prints each rank's wait status. Forking spares the imports, and unlike `multiprocessing` leaves the exit as it is.
"""

import gc
import logging
import os
import sys
import warnings
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from lightning_logfix import LogFix
from lightning_logfix._known_faults.lab import Lab, data


def starve_other_threads(rank):
    """As on a busy machine: gloo's threads run only while the main one waits."""
    cores = sorted(os.sched_getaffinity(0))
    for thread in map(int, os.listdir("/proc/self/task")):
        os.sched_setaffinity(thread, {cores[rank % len(cores)]})
        if thread != os.getpid():
            os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))


def fit(rank, store_file):
    os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    store = dist.FileStore(store_file, 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=60))
    lab = Lab(sys.argv[1], Path(), rank=rank, ranks=2)
    model = lab.module(training_step=lambda self, batch, i: self.log("t", 1.0, on_epoch=True))
    starve_other_threads(rank)
    lab.trainer(lab.callbacks.EarlyStopping("t"), LogFix(), logfix=False).fit(model, data(2))


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    gc.freeze()
    for run in range(int(sys.argv[2])):
        children = []
        for rank in range(2):
            if (child := os.fork()) == 0:
                fit(rank, f"store{run}")
                sys.exit(0)
            children.append(child)
        print(*(os.waitpid(child, 0)[1] for child in children), flush=True)
