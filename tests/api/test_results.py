"""`best` and `to_dataframe`."""

import math
import sys

import pytest
from support import EPOCH_ONLY, fit, logs

from lightning_logfix._known_faults.lab import data


def scored(lab, scores, **arguments):
    """Four batches an epoch. Each validation logs the next score."""
    left = iter(scores)
    hooks = {"validation_step": lambda self, batch, i: self.log("val_loss", next(left))}
    step = lambda self, batch, i: self.log("loss", batch.mean() + self.current_epoch, **EPOCH_ONLY)  # noqa: E731
    return fit(lab, step, [1, 2, 3, 4], validation=[0], module=hooks, **arguments)


@pytest.mark.parametrize("mode", ["fix", "audit"])
def test_best_is_the_first_best_and_never_nan(lab, mode):
    scored(lab, [math.nan, 3.0, 1.0, 1.0, math.nan], max_epochs=5, logfix={"mode": mode})
    assert lab.logfix.best("val_loss", "min") == (2, 11, 1.0)
    assert lab.logfix.best("val_loss", mode="max").epoch == 1


def test_best_says_what_is_wrong(lab):
    scored(lab, [math.nan])
    with pytest.raises(KeyError, match=r"'val_los'.*nearest keys are 'val_loss'"):
        lab.logfix.best("val_los", "min")
    with pytest.raises(ValueError, match="'min' or 'max'"):
        lab.logfix.best("loss", "lowest")
    with pytest.raises(ValueError, match="NaN in every epoch"):
        lab.logfix.best("val_loss", "min")


def rows(lab):
    frame = lab.logfix.to_dataframe()
    return frame[["epoch", "step", "loss", "val_loss"]].fillna(-1).values.tolist()


@pytest.mark.parametrize("mode", ["fix", "audit"])
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, [[0, 3, 2.5, 9], [1, 7, 3.5, 8]]),
        ({"accumulate_grad_batches": 3}, [[0, 1, 2.5, 9], [1, 3, 3.5, 8]]),
        ({"check_val_every_n_epoch": 2}, [[0, 3, 2.5, -1], [1, 7, 3.5, 9]]),
        ({"val_check_interval": 2}, [[0, 1, -1, 9], [0, 3, 2.5, 8], [1, 5, -1, 7], [1, 7, 3.5, 6]]),
        (
            {"val_check_interval": 2, "accumulate_grad_batches": 4},
            [[0, 0, -1, 9], [0, 0, 2.5, 8], [1, 1, -1, 7], [1, 1, 3.5, 6]],
        ),
        ({"max_steps": 6}, [[0, 3, 2.5, 9], [1, 5, 2.5, -1]]),
    ],
)
def test_training_and_validation_stand_side_by_side(lab, mode, arguments, expected):
    scored(lab, [9.0, 8.0, 7.0, 6.0], max_epochs=2, logfix={"mode": mode}, **arguments)
    assert rows(lab) == expected


def test_a_key_named_step_keeps_its_own_column(lab):
    trainer = lab.trainer()
    assert list(lab.logfix.to_dataframe().columns) == ["epoch", "step"]
    trainer.fit(lab.module(training_step=logs("step", **EPOCH_ONLY)), data([10, 30]))
    assert lab.logfix.to_dataframe().to_dict("records") == [{"epoch": 0, "step": 1, "step (logged)": 20}]


def test_pandas_is_optional(lab, monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    scored(lab, [1.0])
    assert lab.logfix.best("val_loss", "min").value == 1
    with pytest.raises(ImportError, match="pip install pandas"):
        lab.logfix.to_dataframe()
