"""Checkpoints are ranked by the values of their own weights."""

from pathlib import Path

import pytest
import torch
from support import EPOCH_ONLY, L, fit, found, logs
from torchmetrics import MeanMetric

BY_WEIGHT = {"validation_step": lambda self, *_: self.log("v", self.weight)}


def scores(checkpoint):
    return {int(Path(path).stem): score.item() for path, score in checkpoint.best_k_models.items()}


@pytest.mark.parametrize(("interval", "accumulate"), [(2, 1), (4, 2), (1, 1)])
def test_each_file_has_the_score_of_its_own_weights(lab, interval, accumulate):
    checkpoint = lab.checkpoint(monitor="v", every_n_train_steps=2)
    arguments = {"val_check_interval": interval, "accumulate_grad_batches": accumulate, "max_epochs": 2}
    fit(lab, logs(), 4 * accumulate, checkpoint, validation=1, module=BY_WEIGHT, **arguments)
    assert scores(checkpoint) == {step: -step for step in (2, 4, 6, 8)}
    assert torch.load("4.ckpt", weights_only=True)["state_dict"]["weight"] == -4
    assert not lab.logfix.findings


def test_without_a_validation_of_that_step_it_saves_and_is_reported(lab):
    checkpoint = lab.checkpoint(monitor="v", every_n_train_steps=3)
    fit(lab, logs(), 6, checkpoint, validation=1, module=BY_WEIGHT, val_check_interval=2)
    assert scores(checkpoint) == {3: -2, 6: -6}
    finding = found(lab)["stale-checkpoint-score", "v"]
    assert (finding.logged, finding.correct) == (-2, None)


@pytest.mark.skipif(L.__version__ == "2.0.0", reason="it cannot format a filename with both `t` and `t_epoch`")
def test_closing_validation_sees_this_epochs_training_values(lab):
    def step(self, batch, i):
        self.mean.update(batch + self.current_epoch)
        self.log("t", batch.mean() + self.current_epoch, on_epoch=True)
        self.log("m", self.mean, **EPOCH_ONLY)

    checkpoint = lab.checkpoint(monitor="t", filename="{t:.1f}-{t_epoch:.1f}-{m:.1f}")
    module = {"mean": MeanMetric()}
    fit(lab, step, [9, 9, 0], checkpoint, validation=1, module=module, max_epochs=2, check_val_every_n_epoch=2)
    assert Path(checkpoint.best_model_path).stem == "7.0-7.0-7.0"
    assert lab.values("m") == lab.values("t_epoch") == [6, 7]


def test_a_training_step_value_does_not_cover_the_validation_value_of_the_same_name(lab):
    stopper = lab.callbacks.EarlyStopping("v")
    fit(lab, logs("v"), [1], stopper, validation=[9])
    assert stopper.best_score == 9


def test_stale_score_is_reported_after_a_first_save_that_found_no_score(lab):
    checkpoint = lab.checkpoint(monitor="v", every_n_train_steps=2)
    fit(lab, logs(), 8, checkpoint, validation=1, module=BY_WEIGHT, val_check_interval=4)
    assert (scores(checkpoint), list(found(lab))) == ({4: -4, 6: -4, 8: -8}, [("stale-checkpoint-score", "v")])
