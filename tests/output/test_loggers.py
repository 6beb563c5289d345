"""Axes and saving, read back from real loggers."""

import json
import time

import pytest
from support import EPOCH_ONLY, csv_rows, fit, logs
from wandb_files import wandb_records

from lightning_logfix._known_faults.lab import data


def xs(lab, tag):
    return [x for x, _ in lab.tensorboard_points(tag, hidden_too=True)]


@pytest.mark.parametrize(
    ("axis", "tensorboard", "csv"),
    [("auto", [0, 1, 2], [3, 7, 11]), ("epoch", [0, 1, 2], [0, 1, 2]), ("step", [3, 7, 11], [3, 7, 11])],
)
def test_epoch_axis_in_tensorboard_and_csv_at_once(lab, axis, tensorboard, csv):
    table = lab.loggers.CSVLogger(lab.folder)
    arguments = {"logger": [lab.tensorboard(), table], "logfix": {"epoch_axis": axis}}
    fit(lab, logs(on_epoch=True), 4, validation=[5], max_epochs=3, log_every_n_steps=3, **arguments)
    assert xs(lab, "t_epoch") == xs(lab, "v") == tensorboard
    assert xs(lab, "t_step") == [2, 5, 8, 11]
    assert xs(lab, "epoch") == sorted(xs(lab, "epoch"))
    assert {value for _, value in lab.tensorboard_points("epoch")} == {0, 1, 2}
    assert [(row["step"], row["epoch"], row["v"]) for row in csv_rows(table) if "v" in row] == list(
        zip(csv, range(3), [5] * 3, strict=True)
    )


def test_mid_epoch_validation_keeps_the_global_step(lab):
    fit(lab, logs(**EPOCH_ONLY), 4, validation=1, max_epochs=2, val_check_interval=2, logger=lab.tensorboard())
    assert (xs(lab, "v"), xs(lab, "t")) == ([1, 3, 5, 7], [0, 1])


def test_users_step_key_wins(lab):
    module = {"on_validation_epoch_end": lambda self: self.log("step", 100 + self.current_epoch)}
    fit(lab, logs(), 2, validation=1, module=module, max_epochs=2, logger=lab.tensorboard())
    assert xs(lab, "v") == [100, 101]


def test_validate_before_and_after_fit_hides_nothing(lab):
    model = lab.module(validation_step=logs("v", on_step=True))
    trainer = lab.trainer(logger=lab.tensorboard(), max_epochs=2)
    trainer.validate(model, data(2), verbose=False)
    trainer.fit(model, data(3), data(2))
    trainer.validate(model, data(2), verbose=False)
    assert (xs(lab, "v_epoch"), xs(lab, "v_step")) == ([-1, 0, 1, 2], list(range(8)))


@pytest.mark.parametrize("levels", [{}, EPOCH_ONLY, {"on_step": True, "on_epoch": True}])
def test_no_x_goes_back_when_stages_share_a_name(lab, levels):
    def step(self, batch, i):
        if i == 1:
            self.log("loss", 1.0, **levels)

    module = {"validation_step": logs("loss", on_step=levels.get("on_step", False))}
    fit(lab, step, 4, validation=6, module=module, max_epochs=3, log_every_n_steps=5, logger=lab.tensorboard())
    axes = [xs(lab, tag) for tag in ("loss", "loss_step", "loss_epoch", "epoch")]
    assert axes == [sorted(axis) for axis in axes]
    assert len(axes[0] or axes[2]) == 6


def test_a_logger_that_pops_keys_does_not_rob_the_next(lab):
    greedy = lab.loggers.CSVLogger(lab.folder)
    greedy.log_metrics = lambda metrics, step: metrics.clear()
    table = lab.loggers.CSVLogger(lab.folder, name="second")
    fit(lab, logs(), [4], logger=[greedy, table])
    assert csv_rows(table) == [{"t": 4, "epoch": 0, "step": 0}]


def test_a_write_after_thirty_seconds_saves(lab, monkeypatch):
    table, clock, saved = lab.loggers.CSVLogger(lab.folder), time.monotonic, []

    def step(self, batch, i):
        monkeypatch.setattr(time, "monotonic", lambda: clock() + 31 * (i >= 2))
        saved.append(len(csv_rows(table)) if i > 2 else None)
        self.log_dict({"t": 1.0, "step": 1000 * i})

    fit(lab, step, 5, logger=table)
    assert (saved[3:], len(csv_rows(table))) == ([3, 3], 5)


def test_mlflow_and_wandb_at_once(lab, monkeypatch):
    pytest.importorskip("mlflow")
    wandb = pytest.importorskip("wandb")

    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(lab.folder))
    mlflow = lab.loggers.MLFlowLogger(tracking_uri=f"file:{lab.folder}/mlruns")
    weights = lab.loggers.WandbLogger(save_dir=str(lab.folder), offline=True, prefix="p")
    try:
        fit(lab, logs(), 4, validation=[5], max_epochs=2, log_every_n_steps=2, logger=[mlflow, weights])
    finally:
        wandb.finish()
        wandb.teardown()

    def steps(tag):
        return [point.step for point in mlflow.experiment.get_metric_history(mlflow.run_id, tag)]

    assert (steps("v"), steps("t"), steps("epoch")) == ([0, 1], [1, 3, 5, 7], [1, 3, 5, 7])
    records = wandb_records(next(lab.folder.rglob("*.wandb")))
    rows = [{i.key or i.nested_key[0]: json.loads(i.value_json) for i in r.history.item} for r in records]
    assert [(row["p-epoch"], row["trainer/global_step"], row["p-v"]) for row in rows if "p-v" in row] == [
        (0, 3, 5),
        (1, 7, 5),
    ]
    axes = {record.metric.name: record.metric.step_metric for record in records if record.HasField("metric")}
    assert (axes["p-v"], axes.get("p-t", "trainer/global_step")) == ("p-epoch", "trainer/global_step")
