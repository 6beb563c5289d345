"""The constructor's options, and the reductions that they open up."""

import math
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import root_mean_squared_error
from support import EPOCH_ONLY, NAMESPACE, RELEASE, L, fit, logs
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MeanMetric, MeanSquaredError

from lightning_logfix import LogFix, LogFixError, LogFixWarning
from lightning_logfix._known_faults.lab import data


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epoch_axis": "epochs"}, "'auto', 'epoch', 'step'"),
        ({"mode": None}, "'fix', 'audit'"),
        ({"strict": "yes"}, "False, True"),
        ({"keys": ["loss"]}, "patterns mapped to"),
        ({"keys": {"a": {"reduce": "sum"}}}, "did you mean 'reduce_fx'"),
        ({"keys": {"a": {"reduce_fx": "median"}}}, "'rms', 'geomean'"),
        ({"keys": {"a": {"on_epoch": "true"}}}, "True or False"),
        ({"ignore": ["shared-metrics:acc"]}, "Did you mean 'shared-metric'"),
    ],
)
def test_bad_option_fails_in_the_constructor(options, message):
    with pytest.raises(ValueError, match=message):
        LogFix(**options)


def test_rms_geomean_and_ratio_of_sums_are_those_of_the_whole_set(lab):
    truth, guess, surprise = torch.rand(3, 53, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    words = torch.arange(53) % 7

    def step(self, batch, i):
        y, p, nll, count = batch
        self.log("val_RMSE", (y - p).square().mean().sqrt())
        self.log("perplexity", nll.mean().exp().item(), reduce_fx="geomean")
        self.log("per_word", nll.sum() / count.sum(), batch_size=count.sum())
        self.log("index", i, reduce_fx="last")

    trainer = lab.trainer(logfix={"keys": {"*RMSE": {"reduce_fx": "rms"}}})
    loader = DataLoader(TensorDataset(truth, guess, surprise, words), 8)
    assert trainer.validate(lab.module(validation_step=step), loader, verbose=False)[0] == pytest.approx(
        {
            "val_RMSE": root_mean_squared_error(truth, guess),
            "perplexity": np.exp(np.mean(surprise.numpy())),
            "per_word": np.sum(surprise.numpy()) / np.sum(words.numpy()),
            "index": 6,
        },
        rel=1e-12,
    )


def test_keys_override_levels_and_sizes_and_later_patterns_win(lab):
    keys = {"*": {"on_epoch": True, "reduce_fx": "max"}, "t": {"reduce_fx": "mean", "batch_size": 1}}
    fit(lab, lambda s, b, i: s.log_dict({"t": b.mean(), "u": b.mean()}, batch_size=i), [1, 2, 6], logfix={"keys": keys})
    assert (lab.values("t_epoch"), lab.values("u_epoch")) == ([3], [6])


def test_unmatched_pattern_warns_with_the_nearest_names(lab):
    with pytest.warns(LogFixWarning, match=r"'\*RSME' matched no name.*'val_RMSE'"):
        fit(lab, logs("val_RMSE"), 1, logfix={"keys": {"*RSME": {"reduce_fx": "rms"}}})


def test_nonfinite_is_kept_by_default(lab):
    fit(lab, logs(**EPOCH_ONLY), [1, math.nan, 3])
    assert math.isnan(lab.values("t")[0])


def test_skip_says_how_many_and_never_gives_zero(lab):
    def step(self, batch, i):
        self.log("t", batch.mean(), on_epoch=True)
        self.log("lost", math.inf, reduce_fx="sum", **EPOCH_ONLY)

    with pytest.warns(LogFixWarning, match=r"skipped 2 non-finite values of 't'.*epoch 0, batch 1"):
        fit(lab, step, [1, math.nan, math.inf, 3], accumulate_grad_batches=2, logfix={"nonfinite": "skip"})
    assert (lab.values("t_step"), lab.values("t_epoch")) == ([1, 3], [2])
    assert math.isnan(lab.values("lost")[0])


@pytest.mark.parametrize("level", [{}, EPOCH_ONLY])
def test_raise_stops_at_the_next_write(lab, level):
    seen = []

    def step(self, batch, i):
        seen.append(i)
        self.log("t", batch.mean(), **level)

    with pytest.raises(LogFixError, match=r"'t' was NaN or inf, first in epoch 0, batch 3 \(step 1\)"):
        options = {"log_every_n_steps": 3, "accumulate_grad_batches": 2, "logfix": {"nonfinite": "raise"}}
        fit(lab, step, [1, 1, 1, math.inf, math.nan, 1, 1, 1, 1], **options)
    assert seen[-1] == 5


def test_raise_covers_a_metrics_result(lab):
    def step(self, batch, i):
        self.error.update(batch, batch * 0)
        self.log("mse", self.error, **EPOCH_ONLY)

    with pytest.raises(LogFixError, match=r"'mse' was NaN or inf, first in its result for epoch 0"):
        fit(lab, step, [1, math.nan], module={"error": MeanSquaredError()}, logfix={"nonfinite": "raise"})


def test_one_key_is_pooled_over_dataloaders(lab):
    def step(self, batch, i, dataloader_idx):
        self.mean.update(batch)
        self.log("v", batch.mean(), add_dataloader_idx=False, on_step=True)
        self.log("m", self.mean, add_dataloader_idx=False)

    model = lab.module(validation_step=step, mean=MeanMetric())
    results = lab.trainer().validate(model, [data([0, 0, 0], 2), data([8])], verbose=False)
    assert results == [{"v_epoch": 2, "m": 2}] * 2
    assert lab.points("v_step") == [(0, 0), (1, 0), (2, 8)]
    assert not lab.logfix.findings


def test_history_needs_no_logger_and_makes_a_dataframe(lab):
    module = {"validation_step": lambda self, *_: self.log("v", self.current_epoch / 2)}
    fit(lab, logs(on_epoch=True), [1, 3], validation=1, module=module, logger=False, max_epochs=2)
    frame = pd.DataFrame(lab.logfix.history["v"])
    assert frame.to_dict("list") == {"epoch": [0, 1], "step": [1, 3], "value": [0, 0.5]}
    assert lab.logfix.history["t"] == [(0, 1, 2), (1, 3, 2)]


ALL_OPTIONS = """
mode: fix
epoch_axis: step
step_values: all
nonfinite: skip
sync: explicit
drop_padding: true
strict: true
ignore: ["batch-averaged-metric:rmse"]
keys:
  "r*": {reduce_fx: rms, on_epoch: true}
"""


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch, batch_idx):
        self.log("rmse", batch.mean())
        return self.weight * 1

    def train_dataloader(self):
        return data([1, 7, math.nan])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)


def test_from_hydra(lab):
    pytest.importorskip("hydra")
    from hydra import compose, initialize_config_dir
    from hydra.utils import instantiate

    (lab.folder / "logfix.yaml").write_text(f"_target_: lightning_logfix.LogFix{ALL_OPTIONS}")
    with initialize_config_dir(str(lab.folder), version_base=None):
        logfix = instantiate(compose("logfix"))
    lab.trainer(logfix, lab.checkpoint(), logfix=False).fit(Model())
    assert logfix.history["rmse"][0].value == 5
    assert "LogFix" in torch.load(lab.folder / "3.ckpt", weights_only=True)["callbacks"]


@pytest.mark.skipif(RELEASE < (2, 6), reason="older LightningCLIs do not run on today's jsonargparse")
def test_from_lightning_cli(lab, monkeypatch):
    pytest.importorskip("jsonargparse")
    arguments = ALL_OPTIONS.replace("\n", "\n        ")
    config = "trainer:\n  max_epochs: 1\n  accelerator: cpu\n  callbacks:\n"
    config += "    - class_path: lightning_logfix.LogFix\n      init_args:"
    (lab.folder / "fit.yaml").write_text(config + arguments)
    monkeypatch.setattr(sys, "argv", ["train.py", "fit", "--config", "fit.yaml"])
    cli = pytest.importorskip(f"{NAMESPACE}.cli").LightningCLI(Model)
    assert cli.trainer.callback_metrics["rmse_epoch"] == 5
