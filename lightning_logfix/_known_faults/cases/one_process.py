"""Cases about wrong numbers and wasted work in one process."""

import math
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_logfix._known_faults.case import case
from lightning_logfix._known_faults.lab import Lab, data

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule


class HostReads(TorchFunctionMode):
    """Counts the calls that would wait for a device."""

    count = 0

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        self.count += getattr(func, "__name__", "") in ("item", "tolist", "numpy", "__float__", "__int__", "__bool__")
        return func(*args, **(kwargs or {}))


@case("B1", right=[2.5, 6.5])
def accumulation(lab: Lab) -> object:
    """Step values of 1 to 8 with `accumulate_grad_batches=4`"""
    model = lab.module(training_step=lambda self, batch, i: self.log("t", batch.mean()))
    lab.trainer(accumulate_grad_batches=4).fit(model, data(range(1, 9)))
    return lab.values("t")


@case("B2", right=[0])
def logged_once(lab: Lab) -> object:
    """The steps at which a key is written that is logged at step 0 of 5"""
    model = lab.module(training_step=lambda self, batch, i: self.log("t", 1.0) if i == 0 else None)
    lab.trainer().fit(model, data(5))
    return [x for x, _ in lab.points("t")]


@case("B3", right=[2**24 + 1, 2**24 + 3])
def large_counts(lab: Lab) -> object:
    """The int 2**24 + 1, and the sum 2**24 + 1 + 1 + 1"""

    def step(self: "LightningModule", batch: Tensor, i: int) -> None:
        self.log("count", 2**24 + 1)
        self.log("sum", batch.sum(), reduce_fx="sum", on_step=False, on_epoch=True)

    lab.trainer().fit(lab.module(training_step=step), data([2**24, 1, 1, 1]))
    return [lab.values("count")[0], *lab.values("sum")]


@case("B4", right=14001)
def step_key(lab: Lab) -> object:
    """The x of a row whose `step` key is 14001 in each of 40 batches of 33"""
    model = lab.module(validation_step=lambda self, batch, i: self.log_dict({"step": 14001, "v": 1.0}, batch_size=33))
    lab.trainer().validate(model, data(40), verbose=False)
    return int(lab.points("v")[0][0])


@case("B5", right=4)
def hooks_in_turn(lab: Lab) -> object:
    """Four 1s summed under manual optimization, with another hook logging in between"""

    def step(self: "LightningModule", batch: Tensor, i: int) -> None:
        self.log("n", 1.0, reduce_fx="sum", on_step=False, on_epoch=True)
        self.manual_backward(self.get_parameter("weight") * 1)
        self.log("n", 1.0, reduce_fx="sum", on_step=False, on_epoch=True)

    model = lab.module(
        training_step=step, on_after_backward=lambda self: self.log("other", 0.0), automatic_optimization=False
    )
    lab.trainer().fit(model, data(2))
    return lab.values("n")[0]


@case("B6", right=2)
def empty_batch(lab: Lab) -> object:
    """The mean of 1, NaN, 3, where the NaN has `batch_size=0`"""
    model = lab.module(validation_step=lambda self, batch, i: self.log("v", batch.mean(), batch_size=int(i != 1)))
    lab.trainer().validate(model, data([1, math.nan, 3]), verbose=False)
    return lab.values("v")[0]


@case("B7", right=0)
def host_reads(lab: Lab) -> object:
    """Host reads a step with 20 `prog_bar` keys, and no bar or logger"""
    reads, marks = HostReads(), []

    def step(self: "LightningModule", batch: Tensor, i: int) -> None:
        marks.append(reads.count)
        self.log_dict({f"k{k}": batch.mean() for k in range(20)}, prog_bar=True)

    with reads:
        lab.trainer(logger=False, log_every_n_steps=50).fit(lab.module(training_step=step), data(12))
    return (marks[11] - marks[1]) / 10


@case("B8", right=0)
def csv_saves(lab: Lab) -> object:
    """Saves between 20 writes to `CSVLogger(flush_logs_every_n_steps=100)`"""
    saves, marks = [], []

    class Counting(lab.loggers.CSVLogger):  # type: ignore[name-defined, misc]
        def save(self) -> None:
            saves.append(1)
            super().save()

    def step(self: "LightningModule", batch: Tensor, i: int) -> None:
        marks.append(len(saves))
        self.log("t", 1.0)

    lab.trainer(logger=Counting(lab.folder, flush_logs_every_n_steps=100)).fit(lab.module(training_step=step), data(20))
    return marks[-1] - marks[0]
