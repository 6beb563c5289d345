"""On a GPU: nothing waits for the device between writes."""

import pytest
import torch
from support import EPOCH_ONLY, callback
from torch.utils.data import DataLoader

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
STEPS = 300  # enough for the totals to be folded between writes


@pytest.fixture(autouse=True)
def allow_syncs_again():
    yield
    torch.cuda.set_sync_debug_mode("default")


def fit_without_syncs(lab, step, compile_mode=None, **arguments):
    """Steps 5 to 289 run with any wait for the device turned into an error. The only write comes after."""

    def guard(self, trainer, module, batch, i):
        torch.cuda.set_sync_debug_mode("error" if 5 <= i < STEPS - 10 else "default")

    model = lab.module(training_step=step)
    batches = DataLoader(list(torch.arange(STEPS, device="cuda").float().unsqueeze(1)), batch_size=None)
    trainer = lab.trainer(
        callback(on_train_batch_start=guard), accelerator="cuda", devices=1, log_every_n_steps=1000, **arguments
    )
    trainer.fit(torch.compile(model, mode=compile_mode, fullgraph=True) if compile_mode else model, batches)
    return trainer


def test_logging_and_reading_never_wait(lab):
    def step(self, batch, i):
        self.log("t", batch.mean(), on_epoch=True, prog_bar=True)
        self.log("ratio", batch.mean(), batch_size=batch.sum(), **EPOCH_ONLY)
        self.log_dict({"a": batch.max(), "b": batch.min()}, reduce_fx="max", **EPOCH_ONLY)
        assert self.trainer.callback_metrics["t"].is_cuda

    fit_without_syncs(lab, step, accumulate_grad_batches=2)
    ratio = sum(n * n for n in range(STEPS)) / sum(range(STEPS))
    assert [lab.values(tag) for tag in ("t_step", "t_epoch", "a", "ratio")] == [
        [298.5],
        [149.5],
        [299],
        [pytest.approx(ratio)],
    ]


def test_cuda_graphs_do_not_overwrite_logged_values(lab):
    def step(self, batch, i):
        self.log("t", batch.mean() * 2, on_epoch=True)
        return self.weight * batch.mean()

    fit_without_syncs(lab, step, compile_mode="reduce-overhead", logfix={"step_values": "all"})
    assert (lab.values("t_step"), lab.values("t_epoch")) == ([2 * n for n in range(STEPS)], [299])


def test_bf16_autocast_accumulates_in_higher_precision(lab):
    def step(self, batch, i):
        three = torch.ones(1, 3, device="cuda") @ torch.ones(3, 1, device="cuda")
        assert three.dtype == torch.bfloat16
        self.log("n", three, reduce_fx="sum", **EPOCH_ONLY)

    trainer = fit_without_syncs(lab, step, precision="bf16-mixed")
    assert (lab.values("n"), trainer.callback_metrics["n"].dtype) == ([3 * STEPS], torch.float32)


def test_cpu_and_cuda_values_mix(lab):
    def step(self, batch, i):
        value = [batch.mean(), torch.tensor(float(i)), float(i)][i % 3]
        self.log("t", value, batch_size=torch.tensor(2), **EPOCH_ONLY)
        self.log_dict({"host": torch.tensor(1.0), "device": batch.mean()}, **EPOCH_ONLY)

    fit_without_syncs(lab, step)
    assert [lab.values(tag) for tag in ("t", "host", "device")] == [[149.5], [1], [149.5]]
