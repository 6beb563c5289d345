"""Cases about which samples count, with what weight, in which step and in which Metric's state."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader
from torchmetrics import MaxMetric, MeanMetric
from torchmetrics.classification import BinaryF1Score

from lightning_logfix._known_faults.case import case
from lightning_logfix._known_faults.lab import Lab, data

_EPOCH_ONLY = {"on_step": False, "on_epoch": True}


def _log_mean(self: Any, batch: Tensor, i: int, dataloader_idx: int = 0) -> None:
    self.mean.update(batch)
    self.log("t" if self.training else "v", self.mean, **_EPOCH_ONLY)


@case("M1", right=2, ranks=2)
def repeated_sample(lab: Lab) -> object:
    """A `MeanMetric` of 10, 0, 0, 0, 0 on two ranks, where the sampler repeats the 10"""
    model, trainer = lab.module(validation_step=_log_mean, mean=MeanMetric()), lab.trainer(use_distributed_sampler=True)
    return trainer.validate(model, data([10, 0, 0, 0, 0], batch_size=2), verbose=False)[0]["v"]


@case("M2", right=[2.0, 2, 3], ranks=2)
def gathered_outputs(lab: Lab) -> object:
    """The same mean, and the shape that `all_gather` gives the samples at the epoch's end"""
    batches, shape = [], []

    def step(self: Any, batch: Tensor, i: int) -> None:
        batches.append(batch)
        self.log("v", batch.mean(), sync_dist=True)

    model = lab.module(
        validation_step=step,
        on_validation_epoch_end=lambda self: shape.extend(self.all_gather(torch.cat(batches)).shape),
    )
    trainer = lab.trainer(use_distributed_sampler=True)
    return [trainer.validate(model, data([10, 0, 0, 0, 0], batch_size=3), verbose=False)[0]["v"], *shape]


@case("M3", right=5)
def time_major_batches(lab: Lab) -> object:
    """The mean of 2, 2, 2, 14 in batches of 3, with time as the first dimension"""
    sequences = [torch.full((7,), value) for value in (2.0, 2.0, 2.0, 14.0)]
    loader = DataLoader(sequences, batch_size=3, collate_fn=partial(torch.stack, dim=1))  # type: ignore[arg-type, var-annotated]
    model = lab.module(validation_step=lambda self, batch, i: self.log("v", batch.mean()))
    return lab.trainer().validate(model, loader, verbose=False)[0]["v"]


@case("M4", right=5)
def mean_metric_of_means(lab: Lab) -> object:
    """The same mean, from a `MeanMetric` that gets each batch's mean"""
    model = lab.module(validation_step=lambda self, batch, i: _log_mean(self, batch.mean(), i), mean=MeanMetric())
    return lab.trainer().validate(model, data([2, 2, 2, 14], batch_size=3), verbose=False)[0]["v"]


@case("M5", right=0.8)
def batch_results(lab: Lab) -> object:
    """The epoch value of a Metric's F1 for each batch: 1111 for 1111, then 1000 for 0100"""
    pairs = torch.tensor([[1, 1]] * 4 + [[1, 0], [0, 1], [0, 0], [0, 0]])
    model = lab.module(validation_step=lambda self, batch, i: self.log("v", self.f1(*batch.T)), f1=BinaryF1Score())
    return lab.trainer().validate(model, DataLoader(pairs, batch_size=4), verbose=False)[0]["v"]  # type: ignore[arg-type]


@case("M6", right=[4, 8])
def metric_for_two_loaders(lab: Lab) -> object:
    """One `MeanMetric` for two dataloaders, of 4s and of 8s"""
    model = lab.module(validation_step=_log_mean, mean=MeanMetric())
    results = lab.trainer().validate(model, [data([4, 4], batch_size=2), data([8, 8], batch_size=2)], verbose=False)
    return [result[f"v/dataloader_idx_{index}"] for index, result in enumerate(results)]


@case("M6-stages", right=[4, 8])
def metric_for_two_stages(lab: Lab) -> object:
    """One `MeanMetric` for training on 4s and validation on 8s"""
    model = lab.module(training_step=_log_mean, validation_step=_log_mean, mean=MeanMetric())
    lab.trainer().fit(model, data([4, 4], batch_size=2), data([8, 8], batch_size=2))
    return lab.values("t") + lab.values("v")


@case("M7", right=3)
def reset_after_the_call(lab: Lab) -> object:
    """A `MeanMetric` of 2 and 4 that is logged at the epoch's end, and reset on the next line"""

    def end(self: Any) -> None:
        self.log("v", self.mean)
        self.mean.reset()

    model = lab.module(
        validation_step=lambda self, batch, i: self.mean.update(batch), on_validation_epoch_end=end, mean=MeanMetric()
    )
    return lab.trainer().validate(model, data([2, 4], batch_size=2), verbose=False)[0]["v"]


@case("M8", right=[1, 2])
def best_so_far(lab: Lab) -> object:
    """The best so far of the scores 1 and 2, after a sanity check that scored 9"""

    def end(self: Any) -> None:
        self.best.update(9.0 if self.trainer.sanity_checking else self.current_epoch + 1.0)
        self.log("v", self.best.compute())

    model = lab.module(validation_step=lambda self, batch, i: None, on_validation_epoch_end=end, best=MaxMetric())
    lab.trainer(max_epochs=2, num_sanity_val_steps=1).fit(model, data(1), data(1))
    return lab.values("v")


@case("M9", right=[5, 5])
def python_samples(lab: Lab) -> object:
    """Step values of the Python numbers 1, 9, 2, 8, twice, with `accumulate_grad_batches=4`"""
    model = lab.module(training_step=lambda self, batch, i: self.log("t", batch.item()))
    lab.trainer(accumulate_grad_batches=4).fit(model, data([1, 9, 2, 8] * 2))
    return lab.values("t")


@case("M10", right=[90, 180])
def running_total(lab: Lab) -> object:
    """Step values of a tensor that gains 30 a batch, with `accumulate_grad_batches=3`"""
    model = lab.module(training_step=lambda self, batch, i: self.log("t", torch.tensor(30.0 * (i + 1))))
    lab.trainer(accumulate_grad_batches=3).fit(model, data(6))
    return lab.values("t")


@case("M11", right=2**24 + 1)
def early_reference(lab: Lab) -> object:
    """The int 2**24 + 1, through a `partial(self.log, ...)` from before the run"""
    model = lab.module(training_step=lambda self, batch, i: self.note(2**24 + 1))
    model.note = partial(model.log, "t")
    lab.trainer().fit(model, data(1))
    return lab.values("t")[0]
