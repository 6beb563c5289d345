"""Under `mode="reduce-overhead"` the next graph to run may overwrite a step's outputs. A backend stands in for it."""

import math

import pytest
import torch
from support import EPOCH_ONLY, callback

from lightning_logfix._known_faults.lab import data

pytestmark = pytest.mark.slow


class SharedPool:
    """A compile backend that keeps the outputs of its graphs, for `overwrite` to spoil."""

    __name__ = "shared_pool"

    def __init__(self):
        self.outputs, self.overwritten = [], 0

    def __call__(self, graph, inputs):
        def run(*args):
            outputs = graph.forward(*args)
            self.outputs += outputs
            return outputs

        return run

    def overwrite(self, *_):
        while self.outputs:
            self.outputs.pop().data.fill_(math.nan)
            self.overwritten += 1


@pytest.fixture
def pool():
    torch._dynamo.reset()
    yield SharedPool()
    torch._dynamo.reset()


def step(self, batch, i):
    self.log("v", batch.mean() * 2, on_step=True, on_epoch=True)
    self.log_dict({"weighted": batch.mean() + 0}, batch_size=batch.sum(), **EPOCH_ONLY)


@pytest.mark.parametrize("owner", ["callback", "module"])
def test_an_evaluation_step_is_read_before_the_next_hook(lab, pool, owner):
    hook = {"on_validation_batch_end": lambda *_: pool.overwrite()}
    model = lab.module(validation_step=step, **(hook if owner == "module" else {}))
    trainer = lab.trainer(*([callback(**hook)] if owner == "callback" else []))
    trainer.validate(torch.compile(model, backend=pool, fullgraph=True), data([1, 3]), verbose=False)
    assert [lab.values(tag) for tag in ("v_step", "v_epoch", "weighted")] == [[2, 6], [4], [2.5]]
    assert pool.overwritten >= 6


def test_a_training_step_is_read_before_the_backward_pass(lab, pool):
    model = lab.module(training_step=step, on_before_backward=lambda *_: pool.overwrite())
    lab.trainer(accumulate_grad_batches=2).fit(torch.compile(model, backend=pool, fullgraph=True), data([1, 3]))
    assert [lab.values(tag) for tag in ("v_step", "v_epoch", "weighted")] == [[4], [4], [2.5]]
    assert pool.overwritten >= 6
