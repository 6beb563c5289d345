"""Metrics that hold other Metrics."""

import pytest
import torch
from support import EPOCH_ONLY, fit, found, needs_torchmetrics_1
from torchmetrics import MeanMetric, MeanSquaredError, MetricCollection, MinMaxMetric, wrappers
from torchmetrics.classification import MulticlassAccuracy
from torchmetrics.wrappers import ClasswiseWrapper, MultioutputWrapper

from lightning_logfix._known_faults.lab import data

RULE = "metric-loses-batches"


def raw(lab):
    (tag,) = {tag for _, row in lab.rows for tag in row if tag.endswith("raw")}
    return lab.values(tag)


def largest(lab):
    return [value for _, row in lab.rows for tag, value in row.items() if tag.endswith("max")]


@pytest.mark.parametrize("stage", ["training_step", "validation_step"])
def test_calling_a_wrapper_that_forgets_is_reported_and_update_mends_it(lab, stage):
    def run(feed):
        def step(self, batch, i):
            feed(self.best, batch)
            self.log("m", self.best, **EPOCH_ONLY)

        model = lab.module(**{"validation_step": lambda *_: None, stage: step}, best=MinMaxMetric(MeanMetric()))
        lab.trainer().fit(model, data([2, 4, 9]), data([2, 4, 9]))

    run(lambda metric, batch: metric(batch))
    assert (raw(lab), set(found(lab))) == ([9], {(RULE, "m")})
    assert "self.best.update" in found(lab)[RULE, "m"].fix
    run(lambda metric, batch: metric.update(batch))
    assert (raw(lab), lab.logfix.findings) == ([5], [])


@pytest.mark.parametrize("mode", ["fix", "audit"])
def test_it_is_reported_for_a_computed_result_too(lab, mode):
    def end(self):
        self.log("m", self.best.compute()["raw"])
        self.best.reset()

    def step(self, batch, i):
        self.best(batch)

    module = {"best": MinMaxMetric(MeanMetric()), "on_train_epoch_end": end}
    fit(lab, step, [2, 4, 9], module=module, logfix={"mode": mode})
    assert (lab.values("m"), set(found(lab))) == ([9], {(RULE, "m")})


@pytest.mark.parametrize(
    ("build", "arguments", "expected"),
    [
        pytest.param(
            lambda: wrappers.Running(MeanMetric(), window=2), lambda x: (x,), [6.5], marks=needs_torchmetrics_1
        ),
        (lambda: MeanMetric() * 2, lambda x: (x,), [10]),
        pytest.param(
            lambda: MultioutputWrapper(MeanSquaredError(), 1),
            lambda x: (x[None], x[None] - 2),
            [4],
            marks=needs_torchmetrics_1,
        ),
        (lambda: ClasswiseWrapper(MulticlassAccuracy(2, average=None)), lambda x: ((x > 3).long(),) * 2, [1, 1]),
    ],
    ids=["running", "arithmetic", "multioutput", "classwise"],
)
def test_wrappers_that_keep_their_batches_are_not_reported(lab, build, arguments, expected):
    def step(self, batch, i):
        self.metric(*arguments(batch))
        self.log("m", self.metric, **EPOCH_ONLY)

    fit(lab, step, [2, 4, 9], module={"metric": build()})
    assert [value for tag, value in lab.rows[-1][1].items() if tag != "epoch"] == expected
    assert lab.logfix.findings == []


def test_a_wrapper_that_is_called_once_an_epoch_is_not_reported(lab):
    def step(self, batch, i):
        if i == 0:
            self.best(batch)
            self.log("m", self.best, **EPOCH_ONLY)

    fit(lab, step, [2, 4, 9], module={"best": MinMaxMetric(MeanMetric())}, max_epochs=2)
    assert (raw(lab), lab.logfix.findings) == ([2, 2], [])


def fit_after_a_sanity_check_of_40(lab, best, in_step=lambda self: None, at_end=lambda self: None, **arguments):
    """The validations see 5, then 3."""

    def step(self, batch, i):
        self.best.update(torch.tensor(40.0 if self.trainer.sanity_checking else 5.0 - 2 * self.current_epoch))
        in_step(self)

    module = {"best": best, "validation_step": step, "on_validation_epoch_end": at_end}
    fit(lab, lambda *_: None, 1, validation=2, module=module, max_epochs=2, num_sanity_val_steps=2, **arguments)


@pytest.mark.parametrize("place", ["in_step", "at_end"])
@pytest.mark.parametrize("in_collection", [False, True])
def test_the_sanity_check_sets_no_record(lab, place, in_collection):
    def log(self):
        self.log_dict(self.best if in_collection else {"m": self.best})

    best = MinMaxMetric(MeanMetric())
    fit_after_a_sanity_check_of_40(lab, MetricCollection({"m": best}) if in_collection else best, **{place: log})
    assert (raw(lab), largest(lab), lab.logfix.findings) == ([5, 3], [5, 5], [])


@pytest.mark.parametrize("mode", ["fix", "audit"])
def test_a_record_from_the_sanity_check_that_the_user_computes_is_mended_or_reported(lab, mode):
    def at_end(self):
        self.log("max", self.best.compute()["max"])
        self.best.reset()

    fit_after_a_sanity_check_of_40(lab, MinMaxMetric(MeanMetric()), at_end=at_end, logfix={"mode": mode})
    right = ([5, 5], set()) if mode == "fix" else ([40, 40], {("metric-never-reset", "max")})
    assert (largest(lab), set(found(lab))) == right
