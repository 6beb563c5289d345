"""Resumes as jobs meet them: torchrun's restart of a node, a checkpoint saved by a thread, torchdata's loader."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from pytest import approx
from support import EPOCH_ONLY, NAMESPACE, ROOT, StatefulBatches, csv_rows, needs_exact_loader_state
from torchmetrics import SumMetric

from lightning_logfix._known_faults.lab import data

SAMPLES = [float(n * n) for n in range(1, 17)]
MEAN, TOTAL = sum(SAMPLES) / 16, sum(SAMPLES)
VALIDATION = [10.0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 33]  # its mean is 8, and two ranks repeat the 10
pytestmark = needs_exact_loader_state


def module_for(lab, **hooks):
    def training_step(self, batch, i):
        self.log("t", batch.mean(), on_epoch=True, sync_dist=True)
        self.total.update(batch)
        self.log("total", self.total, **EPOCH_ONLY)

    def validation_step(self, batch, i):
        self.log("v", batch.mean(), sync_dist=True)

    return lab.module(training_step=training_step, validation_step=validation_step, total=SumMetric(), **hooks)


def fit(lab, mode, loader, validation, *callbacks, path=None, **arguments):
    trainer = lab.trainer(*callbacks, logfix=mode != "stock" and {"mode": mode}, **arguments)
    trainer.fit(module_for(lab), loader, validation, ckpt_path=path)
    return {tag: lab.values(tag) for tag in ("t_step", "t_epoch", "total", "v")}


def whole_and_resumed(fit_in_mode, lab):
    seen = {}
    for mode in ("stock", "audit", "fix"):
        whole = fit_in_mode(mode, lab.checkpoint(every_n_train_steps=2, dirpath=mode))
        torch.distributed.barrier()
        seen[mode] = whole, fit_in_mode(mode, path=f"{mode}/2.ckpt")
    return seen


def saved_by_a_thread(lab):
    def fit_in_mode(mode, *callbacks, path=None):
        plugins = [import_module(f"{NAMESPACE}.plugins.io").AsyncCheckpointIO()]
        loaders = StatefulBatches(SAMPLES[lab.rank :: 2], 2), data(VALIDATION, 4)
        return fit(lab, mode, *loaders, *callbacks, path=path, plugins=plugins, use_distributed_sampler=True)

    return whole_and_resumed(fit_in_mode, lab)


def from_torchdata(workers, lab):
    from torchdata.stateful_dataloader import StatefulDataLoader
    from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

    def loader(samples, batch_size):
        is_lightnings = workers and samples is VALIDATION
        sampler = None if is_lightnings else StatefulDistributedSampler(samples, lab.ranks, lab.rank, shuffle=False)
        return StatefulDataLoader(torch.tensor(samples), batch_size, sampler=sampler, num_workers=workers)

    def fit_in_mode(mode, *callbacks, path=None):
        arguments = {"use_distributed_sampler": True, "num_sanity_val_steps": 1}
        return fit(lab, mode, loader(SAMPLES, 2), loader(VALIDATION, 4), *callbacks, path=path, **arguments)

    return whole_and_resumed(fit_in_mode, lab)


@pytest.mark.parametrize(
    "program",
    [saved_by_a_thread, partial(from_torchdata, 0), partial(from_torchdata, 1)],
    ids=["AsyncCheckpointIO", "torchdata", "torchdata with workers"],
)
def test_values_with_padding_and_through_a_resume_in_mid_epoch(on_ranks, program):
    if program is not saved_by_a_thread:
        pytest.importorskip("torchdata.stateful_dataloader")
    seen = on_ranks(program)[0]
    whole, resumed = seen["fix"]
    steps = [sum(SAMPLES[start : start + 4]) / 4 for start in range(0, 16, 4)]
    assert whole == {"t_step": steps, "t_epoch": [MEAN], "total": [TOTAL], "v": approx([8])}
    assert resumed == {**whole, "t_step": steps[2:]}
    assert seen["audit"] == seen["stock"] and seen["stock"][1]["t_epoch"] != [MEAN]


def node(mode):
    """One rank under torchrun. In the first attempt, rank 1 is killed in the second epoch."""
    import signal

    from lightning_logfix._known_faults.lab import Lab

    def kill(self, batch, i):
        if (self.global_rank, self.global_step) == (1, 7) and not Path("killed").exists():
            Path("killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    lab = Lab(NAMESPACE, Path.cwd(), rank=int(os.environ["RANK"]), ranks=2)
    logger = lab.loggers.CSVLogger(".", name="logs", version=0, flush_logs_every_n_steps=1)
    checkpoints = lab.checkpoint(every_n_train_steps=2, save_last=True)
    arguments = {"devices": 1, "num_nodes": 2, "use_distributed_sampler": True, "max_epochs": 2, "logger": logger}
    loaders = StatefulBatches(SAMPLES[lab.rank :: 2], 2), data(VALIDATION, 4)
    trainer = lab.trainer(checkpoints, logfix={"mode": mode}, **arguments)
    trainer.fit(module_for(lab, on_train_batch_start=kill), *loaders, ckpt_path="last")
    history = {name: [point.value for point in lab.logfix.history[name]] for name in ("t_epoch", "total", "v")}
    Path(f"{lab.rank}.json").write_text(json.dumps(history))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or torch.__version__ < "2.4", reason="needs torchrun on loopback")
@pytest.mark.parametrize("mode", ["fix", "audit"])
def test_torchrun_restarts_two_nodes_after_a_kill(tmp_path, mode):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1", "--max-restarts=3"]
    command += ["--local-addr=127.0.0.1", "--rdzv-backend=c10d", "--rdzv-id=job", f"--rdzv-endpoint=127.0.0.1:{port}"]
    variables = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, (os.environ.get("PYTHONPATH"), str(ROOT / "tests"))))
    with ExitStack() as stack, open(tmp_path / "output", "w") as output:
        nodes = []
        for is_host in (1, 0):
            arguments = [*command, f"--rdzv-conf=is_host={is_host}", __file__, mode]
            nodes.append(
                subprocess.Popen(arguments, cwd=tmp_path, env=os.environ | variables, stdout=output, stderr=output)
            )
            stack.callback(nodes[-1].terminate)  # torchrun then ends its worker
        assert [each.wait(timeout=240) for each in nodes] == [0, 0], (tmp_path / "output").read_text()
    assert (tmp_path / "killed").exists()
    right = {"t_epoch": [MEAN] * 2, "total": [TOTAL] * 2, "v": approx([8] * 2)}
    histories = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1)]
    if mode == "audit":  # stock counts the repeat, and loses the batches from before the checkpoint
        stock = {
            "t_epoch": [MEAN, sum(SAMPLES[8:]) / 8],
            "total": [TOTAL, sum(SAMPLES[8:])],
            "v": approx([98 / 12] * 2),
        }
        assert histories == [stock] * 2
        return
    assert histories == [right] * 2
    rows = csv_rows(SimpleNamespace(log_dir=tmp_path / "logs" / "version_0"))
    steps = [sum(SAMPLES[start : start + 4]) / 4 for start in range(0, 16, 4)]
    assert [(row["step"], row["t_step"]) for row in rows if "t_step" in row] == list(enumerate(steps * 2))
    assert {name: [row[name] for row in rows if name in row] for name in right} == right


if __name__ == "__main__":
    node(sys.argv[1])
