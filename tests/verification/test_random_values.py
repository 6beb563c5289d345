"""Values that draw noise are checked with that noise held constant."""

import random

import pytest
import torch
from subjects import evaluating, numbers
from torch import distributions

from lightning_logfix import verify

NOISE = {
    "randn_like": torch.randn_like,
    "rsample": lambda x: distributions.Normal(x, 1).rsample(),
    "sample": lambda x: distributions.Normal(x, 1).sample(),
    "gamma": lambda x: distributions.Gamma(x, 1).sample(),
    "categorical": lambda x: distributions.Categorical(logits=x.unsqueeze(1) * torch.arange(4) / 20).sample(),
    "randint": lambda x: torch.randint(0, 10, x.shape),
    "dropout": torch.nn.functional.dropout,
    "uniform": lambda x: torch.empty_like(x).uniform_(1, 3),
}


@pytest.mark.parametrize("name", NOISE)
def test_a_mean_is_right_and_a_root_of_one_is_not(lab, name):
    def step(self, batch):
        errors = (batch + NOISE[name](batch)).square()
        self.log("mean", errors.mean())
        self.log("root", errors.mean().sqrt())

    result = verify(evaluating(lab, step), numbers())
    assert result.verdicts == {"mean": "random", "root": "unstable"}
    assert "stable with its noise held constant" in result.reasons["mean"]
    (finding,) = result.findings
    assert (finding.key, finding.correct, "reduce_fx='rms'" in finding.fix) == ("root", None, True)


def test_noise_from_elsewhere_leaves_the_value_random(lab):
    result = verify(evaluating(lab, lambda self, batch: self.log("top", batch.max() + random.random())), numbers())
    assert (result.verdicts, result.reasons, result.findings) == (
        {"top": "random"},
        {"top": "it moves from run to run"},
        [],
    )
