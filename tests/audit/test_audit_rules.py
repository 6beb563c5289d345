"""Each rule of one process: programs on which it fires, and near misses on which it is silent."""

import math
import random

import numpy as np
import pytest
import torch
from sklearn.metrics import f1_score
from support import EPOCH_ONLY, fit, found, logs
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MaxMetric, MeanMetric, MeanSquaredError, SumMetric
from torchmetrics.classification import BinaryAccuracy, BinaryF1Score

from lightning_logfix._known_faults.lab import data

GUESS, TRUTH = torch.tensor([1, 0, 1, 1, 0, 0]), torch.tensor([1, 0, 0, 0, 1, 0])


@pytest.fixture(params=["fix", "audit"])
def lab(lab, request):
    """Every test runs in both modes."""
    trainer = lab.trainer
    lab.fixes = request.param == "fix"
    lab.trainer = lambda *a, logfix=None, **k: trainer(*a, logfix={"mode": request.param, **(logfix or {})}, **k)
    return lab


def numbers(lab, rule, key):
    """The only finding's logged and correct values."""
    assert list(found(lab)) == [(rule, key)]
    finding = lab.logfix.findings[0]
    assert finding.location.file == __file__ or finding.location.file.endswith("support.py")
    return pytest.approx((finding.logged, finding.correct), nan_ok=True)


def check_mended_or_found(lab, rule, key, wrong, right):
    """Fix mode logs the right number, and audit mode reports both."""
    if lab.fixes:
        assert (lab.values(key)[0], lab.logfix.findings) == (pytest.approx(right), [])
        assert key in {change.key for change in lab.logfix.changes}
    else:
        assert numbers(lab, rule, key) == (wrong, right)


def classify(lab, step, metric=None, **arguments):
    model = lab.module(validation_step=step, metric=metric)
    trainer = lab.trainer(num_sanity_val_steps=1, max_epochs=2, **arguments)
    trainer.fit(model, data(1), DataLoader(TensorDataset(GUESS, TRUTH), 2))


def running_f1(self, batch, i):
    if i == 0:
        self.metric.reset()
    self.metric.update(*batch)
    self.log("score", self.metric.compute())


def test_a_mean_of_a_metrics_batch_results(lab):
    classify(lab, lambda self, batch, i: self.log("score", self.metric(*batch)), BinaryF1Score())
    check_mended_or_found(lab, "batch-averaged-metric", "score", 1 / 3, f1_score(TRUTH, GUESS))


def test_a_mean_of_a_metrics_running_results_is_measured(lab):
    classify(lab, running_f1, BinaryF1Score())
    assert numbers(lab, "batch-averaged-metric", "score") == ((1 + 0.5 + 0.4) / 3, f1_score(TRUTH, GUESS))
    assert "likely" not in lab.logfix.findings[0].message


@pytest.mark.parametrize("name", ["val_AUROC", "val/f1_macro", "valRMSE", "mAP@50", "val_map_50", "R2", "ppl"])
def test_batch_averaged_metric_by_name_is_a_hint(lab, name):
    classify(lab, lambda self, batch, i: self.log(name, float(i)))
    assert numbers(lab, "batch-averaged-metric", name) == (None, None)
    assert not lab.logfix.findings[0].certain


def test_batch_means_that_are_fine(lab):
    def step(self, batch, i):
        self.metric["f1"].update(*batch)
        self.log("f1", self.metric["f1"])
        self.log("acc", self.metric["acc"](*batch))
        self.log("mse", self.metric["mse"](*batch))
        self.log_dict(dict.fromkeys(("heatmap_loss", "attention_map", "f1_loss", "layer2", "best_f1", "of1"), 1.0 * i))
        self.log("rmse", float(i), reduce_fx="max")
        if i == 2:
            self.log("auroc", 0.5)

    classify(
        lab, step, torch.nn.ModuleDict({"f1": BinaryF1Score(), "acc": BinaryAccuracy(), "mse": MeanSquaredError()})
    )
    assert not lab.logfix.findings


def epoch_ends(lab, epoch_end, sanity=1, **module):
    """Validation sees 5 in the sanity check, then 1, then 0."""

    def step(self, batch, i):
        self.mean.update(5.0 if self.trainer.sanity_checking else 1.0 - self.current_epoch)

    hooks = {"validation_step": step, "on_validation_epoch_end": epoch_end, "mean": MeanMetric(), **module}
    fit(lab, logs(), 1, validation=1, module=hooks, max_epochs=2, num_sanity_val_steps=sanity)


@pytest.mark.parametrize("sanity", [1, 0])
@pytest.mark.parametrize("convert", [lambda value: value, float])
def test_metric_never_reset(lab, sanity, convert):
    epoch_ends(lab, lambda self: self.log("m", convert(self.mean.compute())), sanity)
    assert numbers(lab, "metric-never-reset", "m") == ((3, 1) if sanity and not lab.fixes else (0.5, 0))


@pytest.mark.parametrize("care", [None, "skip", "reset"])
def test_best_so_far_must_leave_out_the_sanity_check(lab, care):
    def epoch_end(self):
        self.log("m", value := self.mean.compute())
        self.mean.reset()
        if not (care == "skip" and self.trainer.sanity_checking):
            self.best(value)
            self.log("best", self.best.compute())

    epoch_ends(lab, epoch_end, best=MaxMetric(), on_train_start=lambda self: care == "reset" and self.best.reset())
    if care:
        assert not lab.logfix.findings
    else:
        check_mended_or_found(lab, "metric-never-reset", "best", 5, 1)


def test_reset_at_the_start_and_a_running_counter_are_fine(lab):
    epoch_ends(
        lab,
        lambda self: self.log("m", self.mean.compute()),
        on_validation_epoch_start=lambda self: self.mean.reset(),
        tokens=SumMetric(),
        on_train_batch_end=lambda self, *_: self.tokens.update(1),
        on_train_epoch_end=lambda self: self.log("n", self.tokens.compute()),
    )
    assert not lab.logfix.findings


def test_metric_reset_early(lab):
    epoch_ends(lab, lambda self: (self.log("m", self.mean), self.mean.reset()))
    empty = 0 if lab.values("m")[0] == 0 else math.nan  # by the release of torchmetrics
    check_mended_or_found(lab, "metric-reset-early", "m", empty, 1)
    epoch_ends(lab, lambda self: self.log("m", self.mean))
    assert not lab.logfix.findings


@pytest.mark.parametrize("method", ["update", "forward"])
def test_metric_without_step_value(lab, method):
    fit(lab, lambda s, b, i: (getattr(s.mean, method)(b), s.log("m", s.mean)), 2, module={"mean": MeanMetric()})
    assert list(found(lab)) == [("metric-without-step-value", "m")] * (method == "update")


def updates(attribute, name):
    def step(self, batch, i, dataloader_idx=0):
        getattr(self, attribute).update(batch)
        self.log(name, getattr(self, attribute), **EPOCH_ONLY)

    return step


@pytest.mark.parametrize("second", ["one", "two"])
def test_metric_shared_by_training_and_validation(lab, second):
    module = {"validation_step": updates(second, "v"), "one": SumMetric(), "two": SumMetric()}
    fit(lab, updates("one", "t"), [4, 5], validation=[1], module=module, num_sanity_val_steps=1)
    measured = {key: (f.logged, f.correct) for (rule, key), f in found(lab).items() if rule == "shared-metric"}
    assert measured == ({"t": (0, 9), "v": (10, 1)} if second == "one" and not lab.fixes else {})
    assert measured or lab.values("t") + lab.values("v") == [9, 1]
    assert len(found(lab)) == len(measured)


@pytest.mark.parametrize("resets", [False, True])
def test_metric_shared_by_two_dataloaders(lab, resets):
    def start(self, batch, i, dataloader_idx):
        if resets and i == 0:
            self.mean.reset()

    model = lab.module(validation_step=updates("mean", "v"), on_validation_batch_start=start, mean=MeanMetric())
    lab.trainer().validate(model, [data([0, 0]), data([10, 10])], verbose=False)
    if resets:
        assert not lab.logfix.findings
    else:
        check_mended_or_found(lab, "shared-metric", "v/dataloader_idx_1", 5, 10)


COLLATE = {
    "time-major": lambda samples: torch.zeros(5, len(samples), 2),
    "images": lambda samples: {"images": [torch.zeros(4, 8, 8) for _ in samples]},
    "graphs": lambda samples: {"edge_index": torch.zeros(2, 9 * len(samples)), "x": torch.zeros(7 * len(samples), 1)},
}


def weigh(lab, collate, samples=4, **arguments):
    model = lab.module(validation_step=lambda self, batch, i: self.log("v", float(i), **arguments))
    lab.trainer().validate(model, DataLoader(range(samples), 3, collate_fn=collate), verbose=False)


@pytest.mark.parametrize("kind", COLLATE)
def test_batch_size_guess(lab, kind):
    weigh(lab, COLLATE[kind])
    check_mended_or_found(lab, "batch-size-guess", "v", 0.5, 0.25)


@pytest.mark.parametrize(
    "arguments",
    [
        {"collate": COLLATE["time-major"], "batch_size": 1},
        {"collate": COLLATE["time-major"], "samples": 6},
        {"collate": lambda samples: torch.zeros(len(samples), 3)},
        {"collate": lambda samples: {name: torch.zeros(5 + samples[0]) for name in ("x", "y", "edge_weight")}},
        {"collate": lambda samples: torch.zeros(2 * len(samples), 3)},
        {"collate": lambda samples: torch.zeros(len(samples), 1 + samples[0])},
    ],
)
def test_batch_sizes_that_are_fine(lab, arguments):
    weigh(lab, **arguments)
    assert not lab.logfix.findings


def test_key_collision(lab):
    stopper = lab.callbacks.EarlyStopping("v")
    fit(lab, logs("v", **EPOCH_ONLY), [1], stopper, validation=[9])
    assert numbers(lab, "key-collision", "v") == (1, 9)
    module = {"on_validation_epoch_end": lambda self: self.log("step", 5), "test_step": logs("v")}
    trainer = fit(lab, lambda self, *_: self.log("step", 1), 1, validation=[9], module=module)
    trainer.test(trainer.lightning_module, data(1), verbose=False)
    assert not lab.logfix.findings


def test_last_batch_monitor(lab):
    fit(lab, logs(), [10, 10, 0], lab.checkpoint(monitor="t"))
    assert numbers(lab, "last-batch-monitor", "t") == (0, 20 / 3)
    for step, name, extra in (
        (logs(on_epoch=True), "t", {}),
        (logs("global_step"), "global_step", {}),
        (logs(), "t", {"every_n_train_steps": 1}),
    ):
        fit(lab, step, [10, 10, 0], lab.checkpoint(monitor=name, **extra))
        assert not lab.logfix.findings


def plateau(frequency):
    def optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=1)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
        return [optimizer], [{"scheduler": scheduler, "monitor": "v", "frequency": frequency}]

    return {"configure_optimizers": optimizers}


@pytest.mark.parametrize("every", [1, 2])
@pytest.mark.parametrize("judge", ["stopping", "plateau"])
def test_stale_monitor(lab, every, judge):
    module = {"on_train_epoch_end": lambda self: self.current_epoch % every or self.log("v", 1.0)}
    callbacks = [lab.callbacks.EarlyStopping("v", patience=9)] * (judge == "stopping")
    fit(lab, logs(), 1, *callbacks, module={**module, **(plateau(1) if judge == "plateau" else {})}, max_epochs=3)
    assert list(found(lab)) == [("stale-monitor", "v")] * (every > 1)


def test_monitors_in_step_with_a_sparse_validation_are_fine(lab):
    stopper = lab.callbacks.EarlyStopping("v", patience=9)
    fit(lab, logs(), 1, stopper, validation=1, module=plateau(2), max_epochs=6, check_val_every_n_epoch=2)
    assert not lab.logfix.findings


def test_nonfinite_value_names_the_first_and_counts_all(lab):
    def step(self, batch, i):
        self.log("t", batch.mean() if self.current_epoch else 0.0)

    fit(lab, step, [1, 1, math.inf, math.nan], max_epochs=3, log_every_n_steps=50)
    assert list(found(lab)) == [("nonfinite-value", "t")]
    assert "4 times, first in epoch 1, batch 2" in lab.logfix.findings[0].message
    fit(lab, logs(batch_size=0), [math.nan])
    assert not lab.logfix.findings


def test_never_reset_metric_as_a_percentage(lab):
    epoch_ends(lab, lambda self: self.log_dict({"m": self.mean.compute() * 100}))
    assert numbers(lab, "metric-never-reset", "m") == (50 if lab.fixes else 300, None)
    assert lab.logfix.findings[0].certain


def test_metric_shared_in_the_compute_and_reset_style(lab):
    def epoch_end(name):
        return lambda self: (self.log(name, self.sum.compute()), self.sum.reset())

    def step(self, batch, i):
        self.sum.update(batch)

    ends = {"on_train_epoch_end": epoch_end("t"), "on_validation_epoch_end": epoch_end("v")}
    fit(lab, step, [4, 5], validation=[1], module={"validation_step": step, "sum": SumMetric(), **ends})
    measured = {slot: (finding.logged, finding.correct) for slot, finding in found(lab).items()}
    if lab.fixes:
        assert (measured, lab.values("t"), lab.values("v")) == ({}, [9], [1])
    else:
        assert measured == {("shared-metric", "t"): (0, 9), ("shared-metric", "v"): (10, 1)}


def test_metric_result_that_is_not_finite(lab):
    def step(self, batch, i):
        self.error.update(batch, batch * 0)
        self.log("mse", self.error, **EPOCH_ONLY)

    fit(lab, step, [math.nan], module={"error": MeanSquaredError()})
    assert numbers(lab, "nonfinite-value", "mse") == (math.nan, None)


def test_measuring_a_metric_leaves_all_random_state_alone(lab):
    class Bootstrapped(BinaryF1Score):
        def compute(self):
            draws.append((np.random.rand(), random.random(), torch.rand(()).item()))
            return super().compute()

    def run(build):
        lab.lightning.seed_everything(0)
        model = lab.module(validation_step=lambda self, batch, i: self.log("s", self.f1(*batch)), f1=Bootstrapped())
        build().validate(model, DataLoader(TensorDataset(GUESS, TRUTH), 2), verbose=False)
        return np.random.rand(), random.random(), torch.rand(()).item()

    draws = []
    assert run(lab.trainer) == run(lambda: type(lab).trainer(lab, logfix=False))
    assert len(draws) > 3 + 3
