"""Runs each command of docs/adopting.md, with the package from a built wheel."""

import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import NAMESPACE, RELEASE, ROOT
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif((NAMESPACE, RELEASE) != ("lightning.pytorch", (2, 6)), reason="once"),
]

PAGE = (ROOT / "docs" / "adopting.md").read_text()
TRAIN = """
import os, sys
import lightning as L, lightning_logfix, torch
from torch.utils.data import DataLoader

assert lightning_logfix.__file__.startswith(os.environ["WHEEL"])

class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch, batch_idx):
        self.log("grad_norm", float("nan"))
        return self.weight * 1

    def validation_step(self, batch, batch_idx):
        self.log("val_rmse", batch.square().mean().sqrt())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)

def test_fit(devices=1):
    trainer = L.Trainer(accelerator="cpu", devices=devices, max_epochs=2, log_every_n_steps=1)
    trainer.fit(Model(), DataLoader(torch.zeros(4)), DataLoader(torch.tensor([1.0, 7.0, 1.0, 7.0])))

if __name__ == "__main__":
    test_fit(*map(int, sys.argv[1:]))
"""
ON_TWO_RANKS = "LOGFIX=audit,strict python train.py 2"
MENDED = "LOGFIX=audit,strict python train.py"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder, pip = tmp_path_factory.mktemp("wheel"), [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", folder, ROOT], check=True)
    subprocess.run([*pip, "install", "--no-deps", "--target", folder / "site", *folder.glob("*.whl")], check=True)
    return folder / "site"


def run(command, folder, wheel):
    folder.mkdir()
    table = re.search(r"```toml\n(.*?)```", PAGE, re.DOTALL)[1]
    (folder / "pyproject.toml").write_text(table if "=fix" in command or command == MENDED else table.split("keys")[0])
    for name in ("train.py", "test_train.py"):
        (folder / name).write_text(TRAIN)
    python = shlex.quote(sys.executable)
    command = command.replace("python ", f"{python} ").replace(" pytest", f" {python} -m pytest")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST")}
    environment |= {
        "WHEEL": str(wheel),
        "PYTHONPATH": str(wheel),
        "MASTER_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    done = subprocess.run(command, shell=True, cwd=folder, env=environment, capture_output=True, text=True, timeout=200)
    return done.returncode, done.stdout + done.stderr, folder


def curve(folder):
    events = EventAccumulator(str(folder / "lightning_logs" / "version_0")).Reload().Scalars("val_rmse")
    return [(event.step, event.value) for event in events]


def test_every_command_does_what_the_page_says(wheel, tmp_path):
    commands = [*"".join(re.findall(r"```console\n(.*?)```", PAGE, re.DOTALL)).splitlines(), ON_TWO_RANKS, MENDED]
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda pair: run(pair[1], tmp_path / str(pair[0]), wheel), enumerate(commands)))
    assert [code != 0 for code, *_ in results] == ["strict" in c and c != MENDED for c in commands], results
    audit, explain, verified, gate, fixed, old_axis, two_ranks, _ = results
    assert "LogFix (audit mode): 2 keys checked, 0 changes, 0 findings, 1 hint." in audit[1]
    assert curve(audit[2]) == [(3, 4), (7, 4)]
    assert "averaged over batches" in explain[1]
    assert "logged 4, correct 5" in verified[1]
    assert all("LogFixError" in output and "batch-averaged-metric" in output for _, output, _ in (gate, two_ranks))
    assert "2 changes, 0 findings" in fixed[1] and "'val_rmse': plotted by epoch" in fixed[1]
    assert (curve(fixed[2]), curve(old_axis[2])) == ([(0, 5), (1, 5)], [(3, 5), (7, 5)])
