"""Runs the command as a user does, on a small script whose parts a test chooses."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from textwrap import dedent, indent

from support import NAMESPACE

PROJECTS = Path(__file__).parent / "projects"
# The validation samples are 1 to 10. In batches of 4, the mean of the batches' RMSEs is 5.636, and the RMSE 6.205.
SCRIPT = """\
import torch
from torch.utils.data import DataLoader

import {namespace} as L
{top}

class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def training_step(self, batch, batch_idx):
        return 0 * self.weight

    def validation_step(self, batch, batch_idx):
        x = batch * self.weight
{step}
{methods}
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


data = DataLoader(torch.arange(1.0, {samples} + 1), batch_size=4)
{main}
"""
MEAN, RMSE = 'self.log("mean", x.mean())', 'self.log("error", x.square().mean().sqrt())'
FIT = "trainer = L.Trainer(max_epochs=1)\ntrainer.fit(Model(), data, data)"
RIGHT_RMSE = (385 / 10) ** 0.5


def script(step=MEAN, main=FIT, top="", methods="", samples=10):
    parts = {"top": dedent(top), "step": indent(dedent(step), " " * 8), "methods": indent(dedent(methods), " " * 4)}
    return SCRIPT.format(namespace=NAMESPACE, main=dedent(main), samples=samples, **parts)


def copy_of(project, folder):
    return Path(shutil.copytree(PROJECTS / project, folder / project, ignore=shutil.ignore_patterns("__pycache__")))


def python(folder, *words, text=True, **variables):
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "1", **variables}
    command = [sys.executable, *words]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=text, timeout=250)


def logfix(folder, *words, **options):
    return python(folder, "-m", "lightning_logfix", *words, **options)


def verify(folder, source, *options, **variables):
    """Return the exit status and the JSON report for this script."""
    (folder / "train.py").write_text(source)
    done = logfix(folder, "verify", "--json", *options, "train.py", **variables)
    print(done.stderr)
    return done.returncode, json.loads(done.stdout)


def found(report):
    return {(finding["rule"], finding["key"]) for finding in report["findings"] if finding["certain"]}


def files(folder):
    """Each path in the folder, with a file's content and time."""
    return {path: path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*")}
