"""An evaluation writes each batch's step values, and reads the device for many batches at once."""

import signal
import time

import pytest

from lightning_logfix._known_faults.cases.one_process import HostReads
from lightning_logfix._known_faults.lab import data


def logs_each_batch(self, batch, i, dataloader_idx=0):
    self.log("v", batch.mean(), on_step=True, prog_bar=True)


def test_each_point_is_written_with_few_reads(lab, monkeypatch):
    monkeypatch.setattr(time, "monotonic", lambda: 0.0)
    trainer = lab.trainer(lab.callbacks.TQDMProgressBar())
    with HostReads() as reads:
        trainer.validate(lab.module(validation_step=logs_each_batch), [data(330), data(170)], verbose=False)
    assert lab.points("v_step/dataloader_idx_0") == [(n, n) for n in range(330)]
    assert lab.points("v_step/dataloader_idx_1") == [(n, n) for n in range(170)]
    assert reads.count < 0.1 * 500


def test_an_exception_loses_no_waiting_point(lab):
    def step(self, batch, i):
        if i == 40:
            raise KeyError("mine")
        logs_each_batch(self, batch, i)

    with pytest.raises(KeyError, match="mine"):
        lab.trainer().validate(lab.module(validation_step=step), data(50), verbose=False)
    assert lab.points("v_step") == [(n, n) for n in range(40)]


@pytest.mark.parametrize("from_handler", [False, True])
def test_a_resume_from_within_a_validation_goes_on_after_the_finished_batches(lab, monkeypatch, from_handler):
    monkeypatch.setattr(time, "monotonic", lambda: 0.0)

    def step(self, batch, i):
        if i == 20:
            before = signal.signal(signal.SIGTERM, lambda *_: self.trainer.save_checkpoint("cut.ckpt"))
            signal.raise_signal(signal.SIGTERM) if from_handler else self.trainer.save_checkpoint("cut.ckpt")
            signal.signal(signal.SIGTERM, before)
            assert len(lab.points("v_step")) == (0 if from_handler else 20)
            raise KeyError("mine")
        logs_each_batch(self, batch, i)

    with pytest.raises(KeyError, match="mine"):
        lab.trainer(max_epochs=2).fit(lab.module(validation_step=step), data(2), data(30))
    lab.trainer(max_epochs=2).fit(lab.module(validation_step=logs_each_batch), data(2), data(30), ckpt_path="cut.ckpt")
    assert lab.points("v_step")[0][0] == 20
