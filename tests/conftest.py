import logging
import os
import signal
import tempfile
from pathlib import Path

import pytest
import torch
from support import NAMESPACE, Faultless, recorded_faults

from lightning_logfix._known_faults import isolate
from lightning_logfix._known_faults.lab import Lab

os.environ.update(
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    WANDB_SILENT="true",
    MLFLOW_DISABLE_TELEMETRY="true",
    MLFLOW_ALLOW_FILE_STORE="true",
    DO_NOT_TRACK="1",
)
os.environ.pop("LOGFIX", None)
os.environ.pop("GITHUB_ACTIONS", None)  # the tests' findings are meant
torch.set_num_threads(1)


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for item in items:
        if "on_ranks" in item.fixturenames:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def faults():
    """A rule that crashes finds nothing, so a test of its silence would pass. A test that wants a fault clears it."""
    with recorded_faults() as found:
        yield found
    assert not found, "\n".join(found)


@pytest.fixture
def lab(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    made = Lab(NAMESPACE, tmp_path)
    logging.getLogger(NAMESPACE).setLevel(logging.ERROR)
    handler = signal.getsignal(signal.SIGINT)
    yield made
    signal.signal(signal.SIGINT, handler)  # Lightning ignores it after a Ctrl-C


@pytest.fixture
def on_ranks(tmp_path):
    """Runs `program(lab)` in real processes, and returns each rank's result."""

    def run(program, ranks=2, may_fail=False, folder=None):
        folder = folder or Path(tempfile.mkdtemp(dir=tmp_path))
        (folder / "rendezvous").unlink(missing_ok=True)
        results = isolate.run(isolate.Job(Faultless(program), NAMESPACE, folder, ranks=ranks, patience=40, timeout=120))
        failures = [f"{r.kind}\n{r.details}" for r in results if isinstance(r, isolate.Failure)]
        assert may_fail or not failures, "\n".join(failures)
        return results

    return run
