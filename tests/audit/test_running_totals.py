"""`averaged-running-total`: a copy of a total looks like any other tensor, so only its values give it away."""

import random
from itertools import accumulate

import pytest
import torch
from support import fit, found
from torchmetrics import SumMetric

from lightning_logfix._regression.lab import data

RULE = "averaged-running-total"
COPIES = {
    "clone": lambda self: self.floats.clone(),
    "float": lambda self: self.integers.float(),
    "tensor": lambda self: torch.tensor(float(self.integers)),
    "scaled": lambda self: self.metric.compute() * 1,
}


def fit_copies(lab, log, **arguments):
    """Each total gains 30 in each of 6 batches, with 3 batches to a step."""

    def step(self, batch, i):
        self.floats += 30
        self.integers += 30
        self.metric.update(30)
        for name, copy in COPIES.items():
            log(self, name, copy(self))

    model = lab.module(training_step=step, metric=SumMetric())
    model.register_buffer("floats", torch.tensor(0.0))
    model.register_buffer("integers", torch.tensor(0))
    lab.trainer(accumulate_grad_batches=3, **arguments).fit(model, data(6))


def fit_series(lab, series, batches, **arguments):
    """Logs each list of numbers as new tensors, in epochs of so many batches. Returns the reported keys."""

    def step(self, batch, i):
        at = self.current_epoch * batches + i
        self.log_dict({name: torch.tensor(float(values[at])) for name, values in series.items()})

    epochs = len(next(iter(series.values()))) // batches
    fit(lab, step, batches, max_epochs=epochs, **{"accumulate_grad_batches": 2, **arguments})
    return {key for rule, key in found(lab) if rule == RULE}


@pytest.mark.parametrize("interval", [1, 50])
def test_a_copy_is_reported_and_the_printed_fix_gives_the_total(lab, interval):
    fit_copies(lab, lambda self, name, value: self.log(name, value), log_every_n_steps=interval)
    findings = found(lab)
    assert {slot: (f.logged, f.correct) for slot, f in findings.items()} == {(RULE, n): (150, 180) for n in COPIES}
    keys = {name: given for f in findings.values() for name, given in eval(f.fix, {"LogFix": dict})["keys"].items()}
    fit_copies(lab, lambda self, name, value: self.log(name, value), logfix={"keys": keys})
    assert ([lab.values(name) for name in COPIES], lab.logfix.findings) == ([[90, 180]] * 4, [])


@pytest.mark.parametrize("interval", [1, 2, 50])
def test_audit_mode_faults_stock_for_the_sample_only(lab, interval):
    def log(self, name, value):
        self.log(name, value)
        self.log("sample", self.floats % 90)

    fit_copies(lab, log, logfix={"mode": "audit"}, log_every_n_steps=interval)
    assert set(found(lab)) == {("last-micro-batch", "sample")}


@pytest.mark.parametrize("interval", [1, 10])
def test_uneven_totals_are_reported_whatever_their_name_or_reset(lab, interval):
    draw = random.Random(0)
    gains = [draw.randint(200, 900) for _ in range(80)]
    totals = {
        "n": list(accumulate(gains)),
        "hours": [total / 7000 for total in accumulate(gains)],
        "tokens_this_epoch": [*accumulate(gains[:40]), *accumulate(gains[40:])],
        "tokens_seen": [1_000_000 + total for total in accumulate(gains)],
    }
    assert fit_series(lab, totals, 40, log_every_n_steps=interval) == set(totals)


@pytest.mark.parametrize(("mode", "rules"), [("fix", {RULE}), ("audit", set())])
def test_a_total_that_goes_on_after_a_resume_is_recognised(lab, mode, rules):
    def step(self, batch, i):
        self.log("tokens", torch.tensor(3000.0 + 30 * i))

    trainer = fit(lab, lambda *_: None, 6, accumulate_grad_batches=3)
    trainer.save_checkpoint("first.ckpt")
    resumed = lab.trainer(accumulate_grad_batches=3, max_epochs=2, logfix={"mode": mode})
    resumed.fit(lab.module(training_step=step), data(6), ckpt_path="first.ckpt")
    assert {rule for rule, _ in found(lab)} == rules


@pytest.mark.parametrize(
    ("batches", "epochs", "interval"),
    [(4, 1, 1), (2, 4, 1), (6, 2, 50), (40, 1, 10)],
    ids=["smoke-test", "tiny-epochs", "no-write", "two-writes"],
)
def test_noise_with_a_name_like_a_count_is_not_reported(lab, batches, epochs, interval):
    draw = random.Random(0)
    names = [f"task{n}/{name}" for n in range(25) for name in ("num_tokens", "samples_per_sec", "total_reward")]
    noise = {name: [round(draw.gauss(500, 30)) for _ in range(batches * epochs)] for name in names}
    assert fit_series(lab, noise, batches, log_every_n_steps=interval) == set()


def test_wide_noise_that_rises_only_in_the_written_steps_is_not_reported(lab):
    tokens = [50, 10] * 9 + [60, 70] + [50, 10] * 9 + [120, 130]
    assert fit_series(lab, {"num_tokens": tokens}, 40, log_every_n_steps=10) == set()


def test_samples_that_rise_for_a_reason_are_not_reported(lab):
    samples = {
        "seq_len": [200 + 3 * n for n in range(40)],  # the data is sorted by length
        "num_frames": [1600 + 24 * n for n in range(40)],
        "accuracy": [0.5 + 0.01 * n for n in range(40)],
        "nll": [2 * 1.02**n for n in range(40)],
        "total_loss": [1 + n for n in range(40)],
        "samples_per_sec": [900 - 400 / (n + 1) for n in range(40)],
        "batch_idx": list(range(40)),
        "lr": [1e-4 * (1 + n // 2) for n in range(40)],
        "curriculum_level": [1 + n // 7 for n in range(40)],
        "num_samples": [32] * 39 + [7],
    }
    assert fit_series(lab, samples, 40) == set()


def test_nothing_is_reported_without_accumulation(lab):
    assert fit_series(lab, {"tokens_seen": range(30, 1230, 30)}, 40, accumulate_grad_batches=1) == set()
