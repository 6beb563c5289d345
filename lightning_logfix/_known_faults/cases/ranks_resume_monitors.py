"""Cases about several ranks, resuming and monitors."""

import contextlib
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest import mock

import torch.distributed as dist
from torch import Tensor
from torchmetrics import MeanMetric

from lightning_logfix._known_faults.case import case
from lightning_logfix._known_faults.lab import Lab, data

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule


@contextlib.contextmanager
def counted_collectives() -> Iterator[list[str]]:
    """The names of the collectives that run, as a list that grows."""
    calls: list[str] = []

    def counting(name: str) -> Callable[..., object]:
        real = getattr(dist.ProcessGroup, name)

        def call(*args: object, **kwargs: object) -> object:
            calls.append(name)
            return real(*args, **kwargs)

        return call

    with contextlib.ExitStack() as stack:
        for name in ("allgather", "allreduce", "barrier", "broadcast", "gather"):
            stack.enter_context(mock.patch.object(dist.ProcessGroup, name, counting(name)))
        yield calls


@case("C1", right=1, ranks=2)
def uneven_samples(lab: Lab) -> object:
    """The synced mean of the constant 1, with 4 and 3 samples on two ranks"""
    model = lab.module(validation_step=lambda self, batch, i: self.log("v", 1.0, sync_dist=True))
    return lab.trainer().validate(model, data(4 - lab.rank, batch_size=4), verbose=False)[0]["v"]


@case("C2", right=[10, 0.5], ranks=2)
def key_order(lab: Lab) -> object:
    """Two ranks log loss = 10 and acc = 0.5 in different order"""
    entries = [("loss", 10.0), ("acc", 0.5)][:: -1 if lab.rank else 1]
    model = lab.module(validation_step=lambda self, batch, i: self.log_dict(dict(entries), sync_dist=True))
    result = lab.trainer().validate(model, data(1), verbose=False)[0]
    return [result["loss"], result["acc"]]


@case("C3", right=7, ranks=2, patience=4)
def key_on_one_rank(lab: Lab) -> object:
    """A synced key that only rank 0 logs"""
    model = lab.module(validation_step=lambda self, b, i: None if lab.rank else self.log("v", 7.0, sync_dist=True))
    result = lab.trainer().validate(model, data(1), verbose=False)[0]
    dist.barrier()
    return result.get("v")


@case("C4", right=1, ranks=2)
def forgotten_sync(lab: Lab) -> object:
    """The best of two epochs without `sync_dist`: rank 0 sees 1 then 2, rank 1 sees 9 then 2"""
    values = [[1.0, 2.0], [9.0, 2.0]][lab.rank]
    model = lab.module(validation_step=lambda self, batch, i: self.log("v", values[self.current_epoch]))
    checkpoint = lab.checkpoint(monitor="v", filename="{epoch}", save_top_k=1)
    lab.trainer(checkpoint, max_epochs=2).fit(model, data(1), data(1))
    return int(Path(checkpoint.best_model_path).stem)


@case("C5", right=10 / 7, ranks=2)
def padded_sampler(lab: Lab) -> object:
    """The mean of one 10 and six 0 on two ranks, where the sampler repeats the 10"""
    model = lab.module(validation_step=lambda self, batch, i: self.log("v", batch.mean(), sync_dist=True))
    trainer = lab.trainer(use_distributed_sampler=True)
    return trainer.validate(model, data([10, 0, 0, 0, 0, 0, 0], batch_size=2), verbose=False)[0]["v"]


@case("C6", right=1, ranks=2)
def collectives_per_step(lab: Lab) -> object:
    """Collectives that 20 step keys with `sync_dist=True` add to a step"""

    def per_step(keys: int) -> float:
        marks = []

        def step(self: "LightningModule", batch: Tensor, i: int) -> None:
            marks.append(len(calls))
            self.log_dict({f"k{k}": batch.mean() for k in range(keys)}, sync_dist=True)

        lab.trainer(log_every_n_steps=50).fit(lab.module(training_step=step), data(8))
        return (marks[7] - marks[3]) / 4

    with counted_collectives() as calls:
        return per_step(20) - per_step(0)


@case("C7", right="nan", ranks=2)
def nan_on_one_rank(lab: Lab) -> object:
    """The synced maximum of 1 on rank 0 and NaN on rank 1"""
    value = math.nan if lab.rank else 1.0
    model = lab.module(validation_step=lambda self, batch, i: self.log("v", value, reduce_fx="max", sync_dist=True))
    return lab.trainer().validate(model, data(1), verbose=False)[0]["v"]


@case("C8", right=[2.5, 2.5])
def resume_in_mid_epoch(lab: Lab) -> object:
    """The mean of 1 to 4, resumed after the second batch: a number, and a Metric"""

    def step(self: Any, batch: Tensor, i: int) -> None:
        self.mean.update(i + 1.0)
        self.log_dict({"number": i + 1.0, "metric": self.mean}, on_step=False, on_epoch=True)

    lab.trainer(lab.checkpoint(every_n_train_steps=2)).fit(lab.module(training_step=step, mean=MeanMetric()), data(4))
    lab.trainer().fit(lab.module(training_step=step, mean=MeanMetric()), data(4), ckpt_path=lab.folder / "2.ckpt")
    return lab.values("number") + lab.values("metric")


@case("C9", right=[2, 3])
def validation_axis_after_resume(lab: Lab) -> object:
    """The x of validation steps in the second epoch, after a resume"""
    model = lab.module(validation_step=lambda self, batch, i: self.log("v", 1.0, on_step=True))
    lab.trainer(lab.checkpoint()).fit(model, data(2), data(2))
    lab.trainer(max_epochs=2).fit(model, data(2), data(2), ckpt_path=lab.folder / "2.ckpt")
    return [x for x, _ in lab.points("v_step")]


@case("C10", right=[2.5])
def crash_in_validation(lab: Lab) -> object:
    """The validation mean of 1 to 4, resumed from a crash in its third batch"""
    crash_at, values = [2], data([1, 2, 3, 4])

    def step(self: "LightningModule", batch: Tensor, i: int) -> None:
        if i in crash_at:
            raise OSError(crash_at.pop())
        self.log("v", batch.mean())

    with contextlib.suppress(OSError):
        saver = lab.callbacks.OnExceptionCheckpoint(lab.folder, "crash")
        lab.trainer(saver).fit(lab.module(validation_step=step), data(2), values)
    lab.trainer().fit(lab.module(validation_step=step), data(2), values, ckpt_path=lab.folder / "crash.ckpt")
    return lab.values("v")


@case("C11", right=2)
def early_stopping_after_resume(lab: Lab) -> object:
    """Epochs reached with `EarlyStopping`, resumed from the end of the first validation"""
    model = lab.module(validation_step=lambda self, batch, i: self.log("v", 1.0))
    checkpoint = lab.checkpoint(save_on_train_epoch_end=False)
    lab.trainer(lab.callbacks.EarlyStopping("v"), checkpoint).fit(model, data(2), data(2))
    trainer = lab.trainer(lab.callbacks.EarlyStopping("v"), max_epochs=2)
    trainer.fit(model, data(2), data(2), ckpt_path=lab.folder / "2.ckpt")
    return trainer.current_epoch


@case("C12", right=4)
def step_checkpoint(lab: Lab) -> object:
    """The step kept by a checkpoint every 2 steps, when the validation after step 4 is best"""
    model = lab.module(validation_step=lambda self, batch, i: self.log("v", abs(self.global_step - 4.0)))
    checkpoint = lab.checkpoint(monitor="v", every_n_train_steps=2, save_top_k=1)
    lab.trainer(checkpoint, val_check_interval=2).fit(model, data(8), data(1))
    return int(Path(checkpoint.best_model_path).stem)


@case("C13", right=20 / 3)
def training_value_at_validation_end(lab: Lab) -> object:
    """A checkpoint's score for the training values 10, 10, 0, with `check_val_every_n_epoch=2`"""
    model = lab.module(
        training_step=lambda self, batch, i: self.log("t", batch.mean(), on_epoch=True),
        validation_step=lambda self, batch, i: None,
    )
    checkpoint = lab.checkpoint(monitor="t")
    lab.trainer(checkpoint, max_epochs=2, check_val_every_n_epoch=2).fit(model, data([10, 10, 0]), data(1))
    return float(checkpoint.best_model_score)
