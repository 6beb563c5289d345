"""A batch with `batch_size=0` has no value, under any reduction."""

import math

import pytest
import torch
from support import EPOCH_ONLY, fit, found

from lightning_logfix._known_faults.lab import data

SIZES = [0, 3, 1, 0]
EXPECTED = {"min": 2, "max": 6, "sum": 8, "last": 2, "mean": 5, "rms": 28**0.5, "geomean": 432**0.25}
FORMS = pytest.mark.parametrize(
    ("as_value", "as_size"),
    [(float, int), (torch.tensor, int), (float, torch.tensor), (torch.tensor, torch.tensor)],
    ids=["numbers", "tensor-value", "tensor-size", "tensors"],
)


def logs_all(as_value=torch.tensor, as_size=int, sizes=SIZES, names=EXPECTED, **levels):
    def step(self, batch, i):
        for name in names:
            self.log(name, as_value(batch.item()), reduce_fx=name, batch_size=as_size(sizes[i]), **levels)

    return step


@FORMS
@pytest.mark.parametrize("values", [[-9, 6, 2, 40], [math.nan, 6, 2, math.inf]], ids=["finite", "nonfinite"])
def test_epoch_values(lab, as_value, as_size, values):
    model = lab.module(validation_step=logs_all(as_value, as_size))
    assert lab.trainer().validate(model, data(values), verbose=False) == [pytest.approx(EXPECTED)]
    assert lab.logfix.findings == []


@FORMS
def test_step_values_under_accumulation(lab, as_value, as_size):
    read = {}
    module = {"on_train_batch_end": lambda self, *_: read.update(self.trainer.callback_metrics)}
    fit(lab, logs_all(as_value, as_size), [-9, 6, 2, 40], module=module, accumulate_grad_batches=4)
    assert {name: lab.values(name)[0] for name in EXPECTED} == pytest.approx(EXPECTED)
    assert {name: float(read[name]) for name in EXPECTED} == pytest.approx(EXPECTED)


@FORMS
def test_a_sum_of_only_empty_batches_is_zero(lab, as_value, as_size):
    step = logs_all(as_value, as_size, [0, 0], ["sum"], on_epoch=True)
    fit(lab, step, [-9, 40], accumulate_grad_batches=2)
    assert (lab.values("sum_step"), lab.values("sum_epoch")) == ([0], [0])


@pytest.mark.parametrize("logfix", [False, True, {"mode": "audit"}], ids=["stock", "fix", "audit"])
@pytest.mark.parametrize("as_value", [float, torch.tensor])
def test_a_size_of_zero_that_was_inferred_for_a_mean_drops_no_other_value(lab, as_value, logfix):
    def step(self, batch, i):
        value = as_value([5.0, 40.0][i])
        self.log("mean", value, **EPOCH_ONLY)
        self.log("sum", value, reduce_fx="sum", **EPOCH_ONLY)
        self.log("max", value, reduce_fx="max", **EPOCH_ONLY)

    lab.trainer(logfix=logfix).fit(lab.module(training_step=step), iter([torch.ones(2), torch.ones(0)]))
    assert [lab.values(name) for name in ("mean", "sum", "max")] == [[5], [45], [40]]
    assert not logfix or lab.logfix.findings == []


@pytest.mark.parametrize("as_size", [int, torch.tensor])
@pytest.mark.parametrize("as_value", [float, torch.tensor])
def test_audit_mode_names_the_empty_batch(lab, as_value, as_size):
    step = logs_all(as_value, as_size, names=["min", "max", "sum", "mean"], **EPOCH_ONLY)
    fit(lab, step, [-9, 6, 2, 40], logfix={"mode": "audit"})
    assert {slot: (finding.logged, finding.correct) for slot, finding in found(lab).items()} == {
        ("empty-batch-value", "min"): (-9, 2),
        ("empty-batch-value", "max"): (40, 6),
        ("empty-batch-value", "sum"): (39, 8),
    }
