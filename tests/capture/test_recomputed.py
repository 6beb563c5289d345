"""`self.log` inside `torch.utils.checkpoint`, which runs its function again in the backward pass."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from lightning_logfix._known_faults.lab import data

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()
    yield
    torch._dynamo.reset()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(("logfix", "compiled"), [(False, False), (True, False), (True, True)], ids=str)
def test_a_recomputed_block_logs_its_value(lab, logfix, compiled, reentrant):
    def step(self, batch, i):
        def block(value):  # Dynamo rewrites the step into code that cannot be hashed
            self.log("t", value, on_epoch=True)
            return value.square()

        return checkpoint(block, self.weight * 0 + batch.mean(), use_reentrant=reentrant)

    model = lab.module(training_step=step)
    lab.trainer(logfix=logfix).fit(torch.compile(model, backend="aot_eager") if compiled else model, data([1, 2, 6]))
    assert (lab.values("t_step"), lab.values("t_epoch")) == ([1, 2, 6], [3])
