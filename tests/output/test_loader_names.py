"""`LogFix(loader_names=True)`."""

import json
from importlib import import_module

import pytest
import torch
from support import NAMESPACE, L, csv_rows, found, logs
from torchmetrics.classification import MulticlassRecall
from wandb_files import wandb_records

from lightning_logfix import LogFixError
from lightning_logfix._known_faults.lab import data

NAMED = {"loader_names": True}
Combined = import_module(f"{NAMESPACE}.utilities.combined_loader").CombinedLoader


def two():
    return {"id": data([1, 3]), "ood": data([5, 9])}


@pytest.mark.parametrize(
    ("loaders", "right"),
    [
        (two(), {"acc/id": 2, "acc/ood": 7}),
        (Combined(two(), "sequential"), {"acc/id": 2, "acc/ood": 7}),
        ({7: data([1]), "far": {"a": data([2]), "b": [data([3])]}}, {"acc/7": 1, "acc/far/a": 2, "acc/far/b/0": 3}),
        ({"only": data([1])}, {"acc": 1}),
        ([data([1]), data([2])], {"acc/dataloader_idx_0": 1, "acc/dataloader_idx_1": 2}),
        ({"": data([1]), "b": data([2])}, {"acc/dataloader_idx_0": 1, "acc/b": 2}),
    ],
)
def test_shapes_of_dataloaders(lab, loaders, right):
    trainer = lab.trainer(logfix=NAMED)
    results = trainer.validate(lab.module(validation_step=logs("acc")), loaders, verbose=False)
    assert results == [{name: value} for name, value in right.items()]
    assert trainer.callback_metrics == right


def test_every_place_has_the_name_and_each_stage_its_own(lab, capsys):
    def step(self, batch, i, dataloader_idx):
        self.log("acc", batch.mean(), on_step=True, prog_bar=True)
        self.log("all", batch.mean(), add_dataloader_idx=False)
        self.recall[dataloader_idx].update(torch.tensor([0, dataloader_idx]), torch.tensor([0, 1]))
        self.log("recall", self.recall[dataloader_idx])

    recall = torch.nn.ModuleList(MulticlassRecall(2, average=None) for _ in range(2))
    model = lab.module(validation_step=step, test_step=logs("acc"), recall=recall)
    checkpoint = lab.checkpoint(monitor="acc/ood")
    trainer = lab.trainer(checkpoint, logfix=NAMED, num_sanity_val_steps=1)
    trainer.fit(model, data(1), two())
    tags = ("acc_step/ood", "acc_epoch/ood", "all", "recall/1/id", "recall/1/ood")
    assert list(map(lab.values, tags)) == [[5, 9], [7], [4.5], [0], [1]]
    assert checkpoint.best_model_score == trainer.progress_bar_metrics["acc_epoch/ood"] == 7
    assert lab.logfix.history["acc/ood"][0].value == 7
    assert "acc/ood" in {change.key for change in lab.logfix.changes}
    assert trainer.test(model, {"near": data([1]), "far": data([2])}) == [{"acc/near": 1}, {"acc/far": 2}]
    assert "acc/far" in capsys.readouterr().out


@pytest.mark.parametrize("logfix", [True, {"mode": "audit", **NAMED}])
def test_numbers_stay_without_the_option_and_in_audit_mode(lab, logfix):
    results = lab.trainer(logfix=logfix).validate(lab.module(validation_step=logs("acc")), two(), verbose=False)
    assert results[1] == {"acc/dataloader_idx_1": 7}


def test_a_monitor_with_the_number_is_told_the_name(lab):
    stopping = lab.callbacks.EarlyStopping("acc/dataloader_idx_1", strict=False)
    with pytest.raises(LogFixError, match=r"EarlyStopping monitors 'acc/dataloader_idx_1'.*Monitor 'acc/ood'"):
        lab.trainer(stopping, logfix=NAMED).fit(lab.module(validation_step=logs("acc")), data(1), two())


def test_a_name_that_is_logged_by_hand_too_is_a_collision(lab):
    model = lab.module(validation_step=logs("acc"), on_validation_epoch_end=lambda self: self.log("acc/ood", 0.0))
    lab.trainer(logfix=NAMED).fit(model, data(1), two())
    assert list(found(lab)) == [("key-collision", "acc/ood")]


def test_names_follow_reloaded_dataloaders(lab):
    def loaders(self):
        names = [("a", "b"), ("b", "a"), ("a", "c")][self.current_epoch]
        return {name: data(["abc".index(name)]) for name in names}

    model = lab.module(validation_step=logs("acc"), val_dataloader=loaders)
    stopping = lab.callbacks.EarlyStopping("acc/b", patience=9)
    lab.trainer(stopping, logfix=NAMED, max_epochs=3, reload_dataloaders_every_n_epochs=1).fit(model, data(1))
    assert [lab.values(f"acc/{name}") for name in "abc"] == [[0] * 3, [1] * 2, [2]]
    assert list(found(lab)) == [("renamed-monitor", "acc/b")]
    assert "names of the validation dataloaders changed" in found(lab)["renamed-monitor", "acc/b"].message


def test_resume_and_verify(lab, capsys):
    model = lab.module(validation_step=logs("acc"))
    lab.trainer(lab.checkpoint(monitor="acc/ood"), logfix=NAMED).fit(model, data(1), two())
    trainer = lab.trainer(lab.checkpoint(monitor="acc/ood"), logfix={"verify": True, **NAMED}, max_epochs=2)
    trainer.fit(model, data(1), two(), ckpt_path=lab.folder / "1.ckpt")
    assert [(point.epoch, point.value) for point in lab.logfix.history["acc/ood"]] == [(0, 7), (1, 7)]
    printed = "".join(capsys.readouterr())
    assert "acc/ood" in printed and "dataloader_idx" not in printed and "unchecked" not in printed


@pytest.mark.slow
def test_real_loggers_store_named_loaders_dict_entries_and_nested_keys(lab, monkeypatch):
    pytest.importorskip("mlflow")
    wandb = pytest.importorskip("wandb")

    class Inner(L.LightningModule):
        def forward(self, x):
            self.log("inner", 10 * x.mean())

    def step(self, batch, i, dataloader_idx):
        self.net(batch)
        self.log("losses", {"a": batch.mean(), "b": 3 * batch.mean()})

    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(lab.folder))
    table, mlflow = lab.loggers.CSVLogger(lab.folder), lab.loggers.MLFlowLogger(tracking_uri=f"file:{lab.folder}/ml")
    loggers = [lab.tensorboard(), table, mlflow, lab.loggers.WandbLogger(save_dir=str(lab.folder), offline=True)]
    try:
        model = lab.module(validation_step=step, net=torch.nn.Sequential(Inner()))
        lab.trainer(logfix=NAMED, logger=loggers).fit(model, data(1), two())
    finally:
        wandb.finish()
        wandb.teardown()
    items = [item for record in wandb_records(next(lab.folder.rglob("*.wandb"))) for item in record.history.item]
    for tag, right in {"losses/a/id": 2, "losses/b/ood": 21, "inner/ood": 70}.items():
        assert [value for _, value in lab.tensorboard_points(tag)] == [right]
        assert [row[tag] for row in csv_rows(table) if tag in row] == [right]
        assert [point.value for point in mlflow.experiment.get_metric_history(mlflow.run_id, tag)] == [right]
        assert [json.loads(item.value_json) for item in items if (item.key or item.nested_key[0]) == tag] == [right]
