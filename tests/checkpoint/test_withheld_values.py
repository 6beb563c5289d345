"""A value that a resume withholds does not cost the run its readers, its schedulers or its checkpoints."""

import math

import pytest
import torch
from support import EPOCH_ONLY

from lightning_logfix import LogFixWarning
from lightning_logfix._known_faults.lab import data


def model(lab, reduce_fx="mean", **hooks):
    """Its epoch value is 10 less the epoch."""

    def step(self, batch, i):
        self.log("t", 10.0 - self.current_epoch, reduce_fx=reduce_fx, **EPOCH_ONLY)

    return lab.module(training_step=step, **hooks)


def resume(lab, *callbacks, epochs=1, **hooks):
    """The reduction has changed, so the first epoch's value is withheld."""
    lab.trainer(lab.checkpoint(every_n_train_steps=2)).fit(model(lab, "max", **hooks), data(4))
    trainer = lab.trainer(*callbacks, max_epochs=epochs)
    with pytest.warns(LogFixWarning, match="no value of 't'"):
        trainer.fit(model(lab, **hooks), data(4), ckpt_path="2.ckpt")
    return trainer


def test_a_hook_that_reads_it_gets_nan(lab):
    seen = []

    def read(self):
        entries = self.trainer.callback_metrics
        seen.append(("t" in entries, entries["t"].item()))
        with pytest.raises(KeyError):
            entries["other"]

    trainer = resume(lab, epochs=2, on_train_epoch_end=read)
    assert seen[1:] == [(False, pytest.approx(math.nan, nan_ok=True)), (True, 9)]
    assert (type(trainer.callback_metrics), lab.values("t")) == (dict, [9])


@pytest.mark.parametrize(("epochs", "best"), [(1, "epoch=0-t=nan.ckpt"), (2, "epoch=1-t=9.ckpt")])
def test_its_checkpoint_keeps_the_weights_until_a_real_score_comes(lab, epochs, best):
    saver = lab.callbacks.ModelCheckpoint("best", "{epoch}-{t:.0f}", monitor="t", save_last=True)
    trainer = resume(lab, saver, epochs=epochs)
    assert sorted(path.name for path in (lab.folder / "best").iterdir()) == [best, "last.ckpt"]
    assert ("t" in trainer.callback_metrics) == (epochs == 2)


def test_a_plateau_scheduler_sits_that_epoch_out(lab):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=1)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "t"}}

    (config,) = resume(lab, epochs=2, configure_optimizers=configure_optimizers).lr_scheduler_configs
    assert (config.scheduler.best, config.scheduler.optimizer.param_groups[0]["lr"], config.strict) == (9, 1, True)
