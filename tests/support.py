"""Shared by the tests."""

import contextlib
import csv
import logging
import os
from importlib import import_module
from pathlib import Path

import pytest
import torchmetrics
from packaging.version import Version

from lightning_logfix._known_faults.lab import data

NAMESPACE = os.environ.get("LOGFIX_TEST_NAMESPACE", "lightning.pytorch")
L = import_module(NAMESPACE)
RELEASE = Version(L.__version__).release[:2]
ROOT = Path(__file__).parent.parent
Misconfiguration = import_module(f"{NAMESPACE}.utilities.exceptions").MisconfigurationException
needs_torchmetrics_1 = pytest.mark.skipif(Version(torchmetrics.__version__).major < 1, reason="needs torchmetrics 1.0")
EPOCH_ONLY = {"on_step": False, "on_epoch": True}


def fit(lab, step, values, *callbacks, validation=None, module=None, **arguments):
    """Fit a module whose training step is `step(self, batch, i)` on batches of one number."""
    trainer = lab.trainer(*callbacks, **arguments)
    hooks = {"training_step": step, **(module or {})}
    if validation is not None:
        hooks.setdefault("validation_step", lambda self, batch, i: self.log("v", batch.mean()))
    trainer.fit(lab.module(**hooks), data(values), None if validation is None else data(validation))
    return trainer


def logs(name="t", **arguments):
    """A step that logs the batch's mean."""
    return lambda self, batch, *_, **__: self.log(name, batch.mean(), **arguments)


def callback(**hooks):
    return type("Custom", (L.Callback,), hooks)()


def interruptible():
    """From 2.4 on Lightning exits after a Ctrl-C."""
    return contextlib.suppress(SystemExit)


def csv_rows(logger):
    with open(Path(logger.log_dir) / "metrics.csv") as file:
        return [{name: float(cell) for name, cell in row.items() if cell} for row in csv.DictReader(file)]


def found(lab):
    return {(finding.rule, finding.key): finding for finding in lab.logfix.findings}


@contextlib.contextmanager
def recorded_faults():
    """LogFix's own faults, with their tracebacks. It only warns of them, so that a run goes on."""
    found, logger, handler = [], logging.getLogger("lightning_logfix"), logging.Handler()
    handler.emit = lambda record: found.append(handler.format(record))
    logger.setLevel(logging.DEBUG)
    logger.addHandler(handler)
    try:
        yield found
    finally:
        logger.removeHandler(handler)


class Faultless:
    """A program for another process, which fails if LogFix reports a fault of its own there."""

    def __init__(self, program):
        self.program = program

    def __call__(self, lab):
        with recorded_faults() as found:
            try:
                return self.program(lab)
            finally:
                assert not found, "\n".join(found)


class StatefulBatches:
    """A dataloader of single numbers that goes on where a checkpoint left it."""

    def __init__(self, values, batch_size=1):
        self.batches, self.position = list(data(values, batch_size)), 0

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        self.position %= len(self.batches)
        while self.position < len(self.batches):
            self.position += 1
            yield self.batches[self.position - 1]

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


needs_exact_loader_state = pytest.mark.skipif(
    RELEASE < (2, 5), reason="older releases resume a dataloader's state one batch off, or not at all"
)
