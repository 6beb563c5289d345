"""`changes` lists the keys whose rows differ from those of a stock run beside it."""

import dataclasses
import json
import math

import pytest
import torch
from support import EPOCH_ONLY, StatefulBatches, fit, logs
from torchmetrics import MeanMetric
from torchmetrics.classification import MulticlassAccuracy

from lightning_logfix._known_faults.lab import data


def reasons(lab):
    return {(change.key, change.reason) for change in lab.logfix.changes}


def differing(lab, run):
    """Runs `run(logfix)` under stock and LogFix, and checks the list against their rows."""
    curves = []
    for logfix in (False, True):
        run(logfix)
        tags = {tag for _, row in lab.rows for tag in row} - {"epoch"}
        curves.append(
            {
                tag: [(x, float(f"{value:.6g}" if value < 1e6 else value)) for x, value in lab.points(tag)]
                for tag in tags
            }
        )
    stock, ours = curves
    if lab.rank == 0:
        assert {key for key, _ in reasons(lab)} == {tag for tag in {*stock, *ours} if stock.get(tag) != ours.get(tag)}
    return reasons(lab)


def many(self, batch, i):
    self.log("loss", batch.mean())
    self.log("tokens", batch.sum(), reduce_fx="sum")
    self.log("constant", torch.tensor(0.5))
    self.log("lr", 0.1 / (i + 1))
    self.log("mean", batch.mean(), **EPOCH_ONLY)


def test_a_run_that_stock_gives_alike_has_none(lab):
    assert (
        differing(lab, lambda logfix: fit(lab, many, 8, validation=[1, 2], logfix=logfix, log_every_n_steps=2)) == set()
    )


def test_accumulation(lab):
    found = differing(lab, lambda logfix: fit(lab, many, 8, accumulate_grad_batches=4, logfix=logfix))
    assert found == {("loss", "averaged over 4 micro-batches"), ("tokens", "summed over 4 micro-batches")}
    fit(lab, many, 8, accumulate_grad_batches=4, logger=False)
    assert reasons(lab) == found
    fit(lab, many, 8, accumulate_grad_batches=4, logfix={"mode": "audit"})
    assert lab.logfix.changes == []


def test_a_term_that_starts_late_and_an_epochs_short_last_step(lab):
    def step(self, batch, i):
        self.log("late", batch.mean() * (i > 70))

    found = differing(lab, lambda logfix: fit(lab, step, 120, accumulate_grad_batches=2, logfix=logfix))
    assert found == {("late", "averaged over 2 micro-batches")}
    fit(lab, logs(), 34, accumulate_grad_batches=8, log_every_n_steps=5)
    assert reasons(lab) == {("t", "averaged over 8 micro-batches")}


def test_a_rare_key_of_an_evaluation(lab):
    def step(self, batch, i):
        self.log("each", batch.mean(), on_step=True, on_epoch=False)
        if i == 1:
            self.log("rare", 1.0, on_step=True, on_epoch=False)

    def run(logfix):
        lab.trainer(logfix=logfix).validate(lab.module(validation_step=step), data(4), verbose=False)

    assert differing(lab, run) == {("rare", "written once, and not 3 times")}


def test_writes(lab):
    def step(self, batch, i):
        self.log("each", batch.mean())
        if i == 0:
            self.log("rare", 1.0)

    assert differing(lab, lambda logfix: fit(lab, step, 5, logfix=logfix)) == {
        ("rare", "written once, and not 5 times")
    }
    found = differing(lab, lambda logfix: fit(lab, step, 3, logfix=logfix, log_every_n_steps=2))
    assert found == {
        ("rare", "written at its own step, not at the next write"),
        ("each", "its last step is written too"),
    }


def test_precision(lab):
    def step(self, batch, i):
        self.log_dict({"odd": 2**24 + 1, "even": 2**25})

    assert differing(lab, lambda logfix: fit(lab, step, 1, logfix=logfix)) == {
        ("odd", "kept exact, where float32 would round it")
    }


@pytest.mark.parametrize(
    ("epoch_axis", "listed"), [("auto", {("mean", "plotted by epoch"), ("v", "plotted by epoch")}), ("step", set())]
)
def test_the_epoch_axis_and_the_report(lab, epoch_axis, listed):
    fit(lab, many, 4, validation=[1], logger=lab.tensorboard(), logfix={"epoch_axis": epoch_axis})
    assert reasons(lab) == listed
    report = json.loads((lab.folder / "tensorboard/version_0/logfix-report.json").read_text())
    assert {(change["key"], change["reason"]) for change in report["changes"]} == listed


def test_a_resume(lab):
    def step(self, batch, i):
        many(self, batch, i)
        self.log("constant_mean", 0.5, **EPOCH_ONLY)
        self.log("top", batch.max(), reduce_fx="max", **EPOCH_ONLY)
        self.log("low", batch.min(), reduce_fx="min", **EPOCH_ONLY)
        self.meter.update(batch)
        self.log("meter", self.meter, **EPOCH_ONLY)

    def run(logfix):
        for path in (None, str(lab.folder / "2.ckpt")):
            trainer = lab.trainer(lab.checkpoint(every_n_train_steps=2), logfix=logfix)
            trainer.fit(
                lab.module(training_step=step, meter=MeanMetric()), StatefulBatches([1, 2, 3, 4]), ckpt_path=path
            )

    run(True)
    assert reasons(lab) == {(key, "carried through a resume") for key in ("mean", "low", "meter")}


def test_options(lab):
    keys = {"mean": {"reduce_fx": "rms"}, "loss": {"reduce_fx": "mean", "on_step": True, "sync_dist": True}}
    fit(lab, many, 4, logfix={"keys": keys})
    assert reasons(lab) == {("mean", "overridden by keys: reduce_fx='rms'")}
    with pytest.raises(dataclasses.FrozenInstanceError):
        lab.logfix.changes[0].key = "other"
    fit(lab, logs(**EPOCH_ONLY), [1, math.nan], logfix={"nonfinite": "skip"})
    assert reasons(lab) == {("t", "NaN and inf are left out (nonfinite='skip')")}
    for step_values in ("mean", "all"):
        fit(lab, logs(), 4, log_every_n_steps=2, logfix={"step_values": step_values})
        assert [step_values in reason for _, reason in reasons(lab)] == [True]


def test_calls_that_stock_refuses(lab):
    def step(self, batch, i):
        self.log("last", batch.mean(), reduce_fx="last", **EPOCH_ONLY)
        self.acc.update(batch.long(), batch.long())
        self.log("acc", self.acc, **EPOCH_ONLY)

    fit(lab, step, 2, module={"acc": MulticlassAccuracy(2, average=None)})
    assert {key for key, reason in reasons(lab) if "stock refuses" in reason} == {"last", "acc"}


def on_two_ranks(lab):
    def step(self, batch, i):
        self.log("share", batch.mean(), **EPOCH_ONLY)
        self.log("same", 1.0, **EPOCH_ONLY)
        self.log("low", batch.min(), reduce_fx="min", **EPOCH_ONLY)
        self.log("synced", batch.mean(), sync_dist=True, batch_size=2, **EPOCH_ONLY)
        self.log("uneven", batch.mean(), sync_dist=True, batch_size=1 + lab.rank, **EPOCH_ONLY)
        self.log("step_synced", batch.mean(), sync_dist=True)
        self.log("step_uneven", batch.mean(), sync_dist=True, batch_size=1 + lab.rank)

    found = differing(lab, lambda logfix: fit(lab, step, [1 + 4 * lab.rank], logfix=logfix))
    trainer = lab.trainer(use_distributed_sampler=True)
    trainer.validate(lab.module(validation_step=logs(sync_dist=True)), data([9, 0, 0], 2), verbose=False)
    return found, ("t", "padded samples count once") in reasons(lab)


def test_ranks(on_ranks):
    weighted = "merged over 2 ranks, each by its samples"
    listed = {("share", "merged over 2 ranks"), ("uneven", weighted), ("step_uneven", weighted)}
    assert on_ranks(on_two_ranks) == [(listed, True)] * 2
