"""Small evaluations for `verify`."""

import torch
from torch.utils.data import DataLoader, TensorDataset

from lightning_logfix._known_faults.lab import data

# Squares, so that no two batches have the same mean by chance.
NUMBERS = [float(i * i % 23 + i / 4) for i in range(1, 23)]


def numbers(batch_size=4, values=NUMBERS, **arguments):
    return data(values, batch_size, **arguments)


def scored(count=60, batch_size=8):
    """Scores and labels, sorted by label."""
    chance = torch.Generator().manual_seed(0)
    labels = (torch.arange(count) >= count // 2 - 2).long()
    scores = (labels + torch.randn(count, generator=chance)).sigmoid()
    return DataLoader(TensorDataset(scores, labels), batch_size=batch_size)


def evaluating(lab, step, **hooks):
    """A module whose validation step is `step(self, batch)`."""
    return lab.module(validation_step=lambda self, batch, batch_idx, dataloader_idx=0: step(self, batch), **hooks)


def mean_and_rmse(self, batch):
    self.log("mean", batch.mean())
    self.log("error", batch.square().mean().sqrt())


def mean(values):
    return sum(values) / len(values)


def rms(values):
    return mean([value * value for value in values]) ** 0.5


def batch_average(score, values, size):
    """What a plain `self.log` gives."""
    batches = [values[start : start + size] for start in range(0, len(values), size)]
    return sum(score(batch) * len(batch) for batch in batches) / len(values)


def only(result):
    (finding,) = result.findings
    return finding
