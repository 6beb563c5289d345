"""On a GPU: nothing waits for the device between writes."""

import pytest
import torch
from support import EPOCH_ONLY, callback
from torch.utils.data import DataLoader

from lightning_logfix._known_faults.lab import data
from lightning_logfix._lightning.callbacks import timed_bar
from lightning_logfix._reduce.device_transfers import Device

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
STEPS = 300  # enough for the totals to be folded between writes


@pytest.fixture(autouse=True)
def allow_syncs_again():
    yield
    torch.cuda.set_sync_debug_mode("default")


def fit_without_syncs(lab, step, *callbacks, compile_mode=None, **arguments):
    """Steps 5 to 289 run with any wait for the device turned into an error. The only write comes after."""

    def guard(self, trainer, module, batch, i):
        torch.cuda.set_sync_debug_mode("error" if 5 <= i < STEPS - 10 else "default")

    model = lab.module(training_step=step)
    batches = DataLoader(list(torch.arange(STEPS, device="cuda").float().unsqueeze(1)), batch_size=None)
    trainer = lab.trainer(
        callback(on_train_batch_start=guard),
        *callbacks,
        accelerator="cuda",
        devices=1,
        log_every_n_steps=1000,
        **arguments,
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


def test_a_compiled_evaluation_is_read_before_a_hook_runs_another_graph(lab):
    other = torch.compile(lambda batch: batch.mean() - 100, mode="reduce-overhead")
    model = lab.module(validation_step=lambda self, batch, i: self.log("v", batch.mean() * 2, on_step=True))
    hook = callback(on_validation_batch_end=lambda self, trainer, module, outputs, batch, i: other(batch))
    compiled = torch.compile(model, mode="reduce-overhead", fullgraph=True)
    lab.trainer(hook, accelerator="cuda", devices=1).validate(compiled, data(10), verbose=False)
    assert (lab.values("v_step"), lab.values("v_epoch")) == (list(range(0, 20, 2)), [9])


def test_a_compiled_sample_in_reused_memory_is_averaged_and_a_buffer_is_not(lab):
    def step(self, batch, i):
        self.log_dict({"t": batch.mean() * 2, "total": self.total.add_(30)})
        return self.weight * batch.mean()

    model = lab.module(training_step=step, on_train_batch_start=lambda *_: torch.compiler.cudagraph_mark_step_begin())
    model.register_buffer("total", torch.zeros(()))
    model.weight.grad = torch.zeros(())  # a gradient that outlives a replay must not be in the graph's memory
    model.optimizer_zero_grad = lambda epoch, i, optimizer: optimizer.zero_grad(set_to_none=False)
    trainer = lab.trainer(accelerator="cuda", devices=1, accumulate_grad_batches=3)
    trainer.fit(torch.compile(model, mode="reduce-overhead", fullgraph=True), data(12))
    assert (lab.values("t"), lab.values("total")) == ([2, 8, 14, 20], [90, 180, 270, 360])


@pytest.mark.parametrize(("accumulate", "samples"), [(1, [0, 2, 4, 6, 8, 10]), (3, [2, 8])])
def test_calls_recorded_into_a_cuda_graph_are_logged_after_each_replay(lab, accumulate, samples):
    graph, static = torch.cuda.CUDAGraph(), torch.zeros(1, device="cuda")

    def body(self):
        self.log("t", static.mean() * 2, on_epoch=True)
        self.log_dict({"total": self.total.add_(30)})

    def step(self, batch, i):
        static.copy_(batch)
        if i == 0:  # the warm-up
            body(self)
            return
        if i == 1:
            with torch.cuda.graph(graph):
                body(self)
        graph.replay()

    model = lab.module(training_step=step)
    model.register_buffer("total", torch.zeros(()))
    lab.trainer(accelerator="cuda", devices=1, accumulate_grad_batches=accumulate).fit(model, data(6))
    assert (lab.values("t_step"), lab.values("t_epoch")) == (samples, [5])
    assert lab.values("total") == list(range(30 * accumulate, 181, 30 * accumulate))


def test_lightnings_bar_does_not_wait_between_its_draws(lab, monkeypatch):
    monkeypatch.setattr(timed_bar, "SECONDS_BETWEEN_DRAWS", 3600)
    bar = lab.callbacks.TQDMProgressBar()
    fit_without_syncs(lab, lambda self, batch, i: self.log("t", batch.mean(), prog_bar=True), bar)
    assert bar.train_progress_bar.postfix.endswith("t=299.0")


def test_a_background_write_gets_the_values_of_its_own_step(lab):
    def step(self, batch, i):
        torch.cuda._sleep(10**7)  # so the write is queued before its values exist
        self.log("t", self.latest.copy_(batch.mean() * 2))

    model = lab.module(training_step=step)
    model.register_buffer("latest", torch.zeros(()))
    batches = DataLoader(list(torch.arange(40, device="cuda").float().unsqueeze(1)), batch_size=None)
    lab.trainer(accelerator="cuda", devices=1, logfix={"writes": "background"}).fit(model, batches)
    assert lab.points("t") == [(n, 2 * n) for n in range(40)]


def test_uploads_behind_a_busy_device_keep_their_numbers():
    device = Device(torch.device("cuda"))
    torch.cuda._sleep(10**8)
    torch.cuda.set_sync_debug_mode("error")
    uploaded = [device.upload([n, n + 0.5]) for n in range(100)]
    torch.cuda.set_sync_debug_mode("default")
    assert torch.stack(uploaded).tolist() == [[n, n + 0.5] for n in range(100)]
