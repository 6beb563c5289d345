"""Checkpoints that work in stock work as well with LogFix."""

import pytest
import torch
from support import EPOCH_ONLY
from torchmetrics import CatMetric

from lightning_logfix._known_faults.lab import data


@pytest.mark.parametrize("logfix", [False, True], ids=["stock", "fix"])
def test_logging_goes_on_after_a_resume_into_shorter_epochs(lab, logfix):
    def step(self, batch, i):
        self.log("t", batch.mean())
        self.log("mean", batch.mean(), **EPOCH_ONLY)

    lab.trainer(lab.checkpoint(every_n_train_steps=5), logfix=logfix).fit(lab.module(training_step=step), data(6))
    trainer = lab.trainer(max_epochs=3, logfix=logfix)
    trainer.fit(lab.module(training_step=step), data([1, 3, 10, 30, 100, 300], 2), ckpt_path=lab.folder / "5.ckpt")
    # What becomes of the cut epoch differs by release. The two after it are whole.
    assert lab.values("t")[-6:] == [2, 20, 200] * 2
    assert lab.values("mean")[-2:] == [222 / 3] * 2


def test_audit_mode_keeps_a_metrics_state_out_of_the_checkpoint(lab):
    def step(self, batch, i):
        self.seen.update(torch.rand(50_000))
        self.log("t", batch.mean(), on_epoch=True)

    sizes = []
    for name, logfix in (("stock", False), ("audit", {"mode": "audit"})):
        checkpoint = lab.checkpoint(filename=name, every_n_train_steps=3)
        lab.trainer(checkpoint, logfix=logfix).fit(lab.module(training_step=step, seen=CatMetric()), data(4))
        sizes.append((lab.folder / f"{name}.ckpt").stat().st_size)
    assert sizes[1] - sizes[0] < 5_000  # the state has 3 * 50,000 floats of 4 bytes
