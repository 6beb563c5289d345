"""Step values: accumulation, what a write holds, and the last write."""

import gc

import pytest
import torch
from support import callback, fit, interruptible, logs

from lightning_logfix._known_faults.lab import data


def test_a_step_covers_its_micro_batches(lab):
    def step(self, batch, i):
        value = batch.mean()
        for name in ("min", "max", "sum"):
            self.log(name, value, reduce_fx=name)
        self.log("weighted", value, batch_size=[1, 1, 2][i % 3])
        self.log_dict({"equal": value, "python": value.item(), "integer": value.long()})
        self.log("python_sum", 1, reduce_fx="sum")

    seen = []
    reader = callback(
        on_train_batch_end=lambda s, t, *_: seen.append({k: v.item() for k, v in t.callback_metrics.items()})
    )
    fit(lab, step, [1, 8, 3, 5], reader, accumulate_grad_batches=3)
    whole = {"min": 1, "max": 8, "sum": 12, "weighted": 3.75, "equal": 4, "python": 4, "integer": 4, "python_sum": 3}
    assert lab.rows[0] == (0, {**whole, "epoch": 0})
    assert seen[2] == whole
    assert lab.points("equal") == [(0, 4), (1, 5)]


def test_step_key_keeps_its_last_value_and_is_the_axis(lab):
    def step(self, batch, i):
        self.log("step", torch.tensor(100.0 * i))
        if i == 1:
            self.log("rare", 1.0)
        self.log("t", batch.mean())

    fit(lab, step, 4, accumulate_grad_batches=2, log_every_n_steps=2)
    assert lab.rows == [(100, {"rare": 1}), (300, {"t": 2.5})]


def test_each_value_goes_out_once_at_its_own_step(lab):
    def step(self, batch, i):
        self.log("often", batch.mean())
        if i in (1, 2, 6):
            self.log("rare", batch.mean())

    fit(lab, step, 300, log_every_n_steps=250)
    assert (lab.points("often"), lab.points("rare")) == ([(249, 249), (299, 299)], [(6, 6)])


def stop_early(self, trainer, module, outputs, batch, i):
    trainer.should_stop = i == 2


def interrupt(self, trainer, module, outputs, batch, i):
    if i == 2:
        raise KeyboardInterrupt


@pytest.mark.parametrize("ending", [stop_early, interrupt])
def test_last_step_is_written_once(lab, ending):
    with interruptible():
        fit(lab, logs(), 9, callback(on_train_batch_end=ending), log_every_n_steps=50, max_epochs=3)
    assert lab.points("t") == [(2, 2)]


def test_interrupt_inside_a_step_keeps_the_last_whole_one(lab):
    with interruptible():
        fit(lab, logs(), 9, callback(on_train_batch_end=interrupt), log_every_n_steps=50, accumulate_grad_batches=2)
    assert lab.points("t") == [(0, 0.5), (1, 2)]


def test_mean_covers_the_steps_since_the_last_write(lab):
    def step(self, batch, i):
        self.log_dict({"t": batch.mean(), "python": batch.item(), "counter": i})
        self.log("peak", batch.mean(), reduce_fx="max")

    fit(lab, step, [1, 100, 1, 2, 4], log_every_n_steps=3, logfix={"step_values": "mean"})
    assert lab.points("t") == lab.points("python") == [(2, 34), (4, 3)]
    assert (lab.values("counter"), lab.values("peak")) == ([2, 4], [100, 4])


@pytest.mark.parametrize("mode", ["mean", "all"])
def test_long_windows_spill_without_loss(lab, mode):
    fit(lab, logs(), 1100, log_every_n_steps=5000, logfix={"step_values": mode})
    assert lab.values("t") == ([549.5] if mode == "mean" else list(range(1100)))


def test_all_writes_every_step_and_an_exception_flushes(lab):
    def step(self, batch, i):
        written.append(len(lab.rows))
        self.log("t", 1 / (6 - i))

    written = []
    with pytest.raises(ZeroDivisionError):
        fit(lab, step, 9, log_every_n_steps=4, logfix={"step_values": "all"})
    assert lab.points("t") == [(i, 1 / (6 - i)) for i in range(6)]
    assert written == [0, 0, 0, 0, 4, 4, 4]


@pytest.mark.slow
def test_memory_is_flat_in_steps_even_with_changing_keys(lab):
    counts = []

    def step(self, batch, i):
        self.log_dict({f"k{bit}": batch.mean() for bit in range(11) if i >> bit & 1}, on_epoch=True)
        if i in (600, 1500):
            gc.collect()
            counts.append(sum(type(thing) is torch.Tensor for thing in gc.get_objects()))

    fit(lab, step, 1501, logger=False)
    assert counts[1] < counts[0] + 800


def test_manual_optimization_has_one_step_a_batch(lab):
    def step(self, batch, i):
        for optimizer in self.optimizers():
            optimizer.step()
        self.log("t", batch.mean())

    two = {"configure_optimizers": lambda self: [torch.optim.SGD(self.parameters(), lr=1) for _ in range(2)]}
    fit(lab, step, 3, module={"automatic_optimization": False, **two})
    assert lab.points("t") == [(0, 0), (1, 1), (2, 2)]


def test_evaluation_counters_run_on_for_each_dataloader(lab):
    model = lab.module(validation_step=lambda self, batch, i, dataloader_idx: self.log("v", 1.0, on_step=True))
    lab.trainer(max_epochs=2).fit(model, data(1), [data(2), data(3)])
    assert [[x for x, _ in lab.points(f"v_step/dataloader_idx_{n}")] for n in (0, 1)] == [
        [0, 1, 2, 3],
        [0, 1, 2, 3, 4, 5],
    ]


@pytest.mark.parametrize(
    "options", [{"accumulate_grad_batches": 4}, {"log_every_n_steps": 4, "logfix": {"step_values": "mean"}}]
)
def test_a_tensor_that_is_sometimes_a_plain_zero_is_averaged(lab, options):
    fit(lab, lambda self, batch, i: self.log("aux", batch.mean() if batch else 0), [8, 0, 10, 0], **options)
    assert lab.values("aux") == [4.5]


def test_interval_zero_writes_no_step(lab):
    fit(lab, logs(on_epoch=True), [1, 3], log_every_n_steps=0)
    assert lab.rows == [(1, {"t_epoch": 2, "epoch": 0})]
