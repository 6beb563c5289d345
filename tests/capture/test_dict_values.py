"""A dict as the value of `self.log`."""

from enum import Enum
from types import MappingProxyType

import pytest
import torch
from support import EPOCH_ONLY, fit
from torchmetrics import MaxMetric, MeanMetric, MetricCollection, SumMetric


class Part(str, Enum):
    HEAD = "head"


def losses(self, batch, i):
    x = batch.mean()
    self.log("losses", {"a": x, "b": 3 * x}, on_epoch=True, prog_bar=True)


def test_each_entry_is_a_key_with_the_arguments_of_the_call(lab):
    trainer = fit(lab, losses, [4, 6])
    assert [lab.values(f"losses/{name}") for name in ("a_step", "a_epoch", "b_epoch")] == [[4, 6], [5], [15]]
    assert trainer.progress_bar_metrics["losses/b_epoch"] == 15
    assert {change.key for change in lab.logfix.changes if "stock refuses" in change.reason} == {"losses/a", "losses/b"}


def test_kinds_of_dicts_labels_and_entries(lab):
    def step(self, batch, i):
        x = batch.mean()
        self.total(x)
        self.both.update(x)
        deep = {0: {Part.HEAD: x}, "view": MappingProxyType({"n": i}), "total": self.total, "none": {}}
        self.log("d", deep, batch_size=i + 1, **EPOCH_ONLY)
        self.log_dict({"plain": x, "in": {"dict": x}, "both": self.both, "empty": {}}, reduce_fx="max", **EPOCH_ONLY)

    both = MetricCollection({"mean": MeanMetric(), "max": MaxMetric()})
    trainer = fit(lab, step, [3, 6], module={"total": SumMetric(), "both": both})
    right = {"d/0/head": 5, "d/view/n": 2 / 3, "d/total": 9, "plain": 6, "in/dict": 6, "both/mean": 4.5, "both/max": 6}
    assert {name: value.item() for name, value in trainer.callback_metrics.items()} == pytest.approx(right)


def test_a_bad_entry_is_named(lab):
    with pytest.raises(ValueError, match=r"'losses/b/c'.*test_dict_values.py.*shape \(2,\)"):
        fit(lab, lambda self, *_: self.log("losses", {"a": 1.0, "b": {"c": torch.ones(2)}}), 1)


def test_audit_mode_leaves_the_refusal(lab):
    with pytest.raises(ValueError, match="cannot be logged"):
        fit(lab, losses, 1, logfix={"mode": "audit"})


def test_a_printed_fix_does_not_take_the_dict_for_the_entry(lab):
    def step(self, batch, i):
        self.log("scores", {"rmse": batch.square().mean().sqrt(), "n": batch.mean()})

    fit(lab, losses, 1, validation=[1, 7], module={"validation_step": step}, logfix={"verify": True})
    assert [finding.fix for finding in lab.logfix.findings] == ["LogFix(keys={'scores/rmse': {'reduce_fx': 'rms'}})"]
    keys = {"scores/rmse": {"reduce_fx": "rms"}}
    fit(lab, losses, 1, validation=[1, 7], module={"validation_step": step}, logfix={"keys": keys})
    assert (lab.values("scores/rmse"), lab.values("scores/n")) == ([5], [4])
