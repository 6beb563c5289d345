"""No row is written for a step that the optimizer did not take."""

import pytest
from support import fit, logs

MODES = pytest.mark.parametrize("step_values", ["latest", "mean", "all"])


def ends_the_epoch_at(index):
    def start(self, batch, i):
        self.log("started", batch.mean())
        return -1 if i == index else None

    return {"on_train_batch_start": start}


@MODES
def test_a_batch_that_its_start_hook_refuses(lab, step_values):
    fit(lab, logs(), [1, 2, 60, 70], module=ends_the_epoch_at(2), max_epochs=2, logfix={"step_values": step_values})
    assert lab.points("started") == lab.points("t") == [(0, 1), (1, 2), (2, 1), (3, 2)]
    assert max(x for x, _ in lab.rows) == 3


def test_stock_writes_the_same_steps(lab):
    fit(lab, logs(), [1, 2, 60, 70], module=ends_the_epoch_at(2), max_epochs=2, logfix=False)
    assert lab.points("started") == [(0, 1), (1, 2), (2, 1), (3, 2)]


@MODES
@pytest.mark.parametrize("interval", [1, 50])
@pytest.mark.parametrize("index", [2, 3])
def test_a_refused_batch_under_accumulation(lab, index, interval, step_values):
    arguments = {"accumulate_grad_batches": 2, "log_every_n_steps": interval, "logfix": {"step_values": step_values}}
    fit(lab, logs(), [1, 3, 60, 70], module=ends_the_epoch_at(index), **arguments)
    assert lab.points("started") == lab.points("t") == [(0, 2)]


@pytest.mark.parametrize("steps", [15, 16, 17])
def test_a_step_that_never_ran_does_not_displace_the_last_one_in_a_long_run(lab, steps):
    fit(lab, logs(), 40, module=ends_the_epoch_at(steps), log_every_n_steps=1000)
    assert lab.points("started") == [(steps - 1, steps - 1)]


def test_a_strategy_that_steps_for_leftover_batches_gets_their_point(lab):
    fit(lab, logs(), [1, 3, 5, 7, 84], accumulate_grad_batches=2)
    assert lab.points("t") == [(0, 2), (1, 6), (2, 84)]
