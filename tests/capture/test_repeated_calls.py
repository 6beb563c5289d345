"""A call site's later calls take a shorter way, and give the same numbers."""

import numpy as np
import pytest
import torch
from support import EPOCH_ONLY, fit
from torchmetrics import MeanMetric

SIZES = {
    "tensor": torch.tensor,
    "one element": lambda n: torch.tensor([n]),
    "with a gradient": lambda n: torch.tensor(float(n), requires_grad=True) * 1,
    "NumPy": np.int8,
    "changing": lambda n: [int, torch.tensor, np.int64, lambda n: torch.tensor([n])][n % 4](n),
}


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("value", [torch.tensor, float, np.float32, np.int8])
@pytest.mark.parametrize("together", [False, True])
def test_every_form_of_value_and_size(lab, value, size, together):
    def step(self, batch, i):
        entries, weight = {"a": value(100 + i), "b": value(i)}, SIZES[size](100 + i)
        for part in [entries] if together else [{name: entry} for name, entry in entries.items()]:
            log = self.log_dict if together else lambda part, **given: self.log(*part.popitem(), **given)
            log(part, batch_size=weight, **EPOCH_ONLY)
        if isinstance(weight, torch.Tensor):
            weight.detach().zero_()

    fit(lab, step, 9)
    mean = np.average(range(9), weights=range(100, 109))
    assert lab.values("a") + lab.values("b") == pytest.approx([100 + mean, mean], rel=1e-12)


@pytest.mark.parametrize("together", [False, True])
def test_a_size_that_turns_into_a_vector_is_refused(lab, together):
    def step(self, batch, i):
        size = torch.ones(2) if i == 3 else torch.tensor(2.0)
        if together:
            self.log_dict({"a": batch[0], "b": batch[0]}, batch_size=size)
        self.log("a", batch[0], batch_size=size)

    with pytest.raises(ValueError, match=r"'a'.*batch_size is a tensor of shape \(2,\)"):
        fit(lab, step, 5)


def test_a_metric_with_and_without_a_step_value(lab):
    def step(self, batch, i):
        (self.mean if i >= 2 else self.mean.update)(batch)
        self.log("m", self.mean, on_step=True, on_epoch=True)

    fit(lab, step, [1, 2, 3, 10], module={"mean": MeanMetric()}, max_epochs=2)
    assert (lab.values("m_step"), lab.values("m_epoch")) == ([3, 10] * 2, [4, 4])
