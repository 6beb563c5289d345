"""The real DVCLive, which syncs a row only for certain callers. It runs without a repository or Studio."""

import inspect
import os
import tempfile

import pytest
from support import fit, logs

from lightning_logfix._known_faults.lab import data


@pytest.fixture
def dvclive(lab, monkeypatch):
    """Makes a logger whose `synced` has each value that was the newest of its key at a sync."""
    for name in [name for name in os.environ if name.startswith(("DVC", "STUDIO_"))]:
        monkeypatch.delenv(name)
    for name in ("DVCLIVE_TEST", "DVC_NO_ANALYTICS", "DVC_STUDIO_OFFLINE"):
        monkeypatch.setenv(name, "true")
    monkeypatch.setattr(tempfile, "tempdir", str(lab.folder))
    stack = inspect.stack
    monkeypatch.setattr(inspect, "stack", lambda context=0: stack(context))  # it needs no source lines
    logger_class = pytest.importorskip("dvclive.lightning").DVCLiveLogger

    def make():
        logger = logger_class(dir="live", save_dvc_exp=False)
        live, logger.synced, fresh = logger.experiment, [], {}
        log_metric, sync = live.log_metric, live.sync

        def note(name, val):
            fresh[name] = val
            log_metric(name, val)

        def note_sync():
            logger.synced += [item for item in fresh.items() if item[0] != "epoch"]
            fresh.clear()
            sync()

        live.log_metric, live.sync, live.end = note, note_sync, fresh.clear  # `end` would sync whatever is left
        return logger

    return make


@pytest.mark.parametrize("logfix", [False, True, {"mode": "audit"}], ids=["stock", "fix", "audit"])
def test_every_row_of_a_fit_and_a_test_syncs(lab, dvclive, logfix):
    logger, model = dvclive(), lab.module(training_step=logs(on_epoch=True), validation_step=logs("v"))
    trainer = lab.trainer(max_epochs=2, logger=logger, logfix=logfix)
    trainer.fit(model, data([1, 3]), data([10, 30]))
    trainer.test(lab.module(test_step=logs("tested")), data([7]), verbose=False)
    assert logger.synced == [("t_step", 1), ("t_step", 3), ("v", 20), ("t_epoch", 2)] * 2 + [("tested", 7)]


def test_the_last_step_syncs_off_the_schedule(lab, dvclive):
    logger = dvclive()
    fit(lab, logs(), [1, 2, 3, 4, 5], log_every_n_steps=2, logger=logger)
    assert logger.synced == [("t", 2), ("t", 4), ("t", 5)]


def test_the_last_step_before_an_exception_syncs(lab, dvclive):
    logger = dvclive()
    with pytest.raises(ZeroDivisionError):
        fit(lab, lambda self, batch, i: self.log("t", 6 / (2 - i)), 3, log_every_n_steps=50, logger=logger)
    assert logger.synced == [("t", 6)]


@pytest.mark.parametrize("logfix", [False, True], ids=["stock", "fix"])
def test_evaluation_steps_wait_for_the_evaluations_end(lab, dvclive, logfix):
    logger, model = dvclive(), lab.module(validation_step=logs("v", on_step=True))
    lab.trainer(logger=logger, logfix=logfix).validate(model, data([1, 2, 6]), verbose=False)
    assert logger.synced == [("v_step", 6), ("v_epoch", 3)]
