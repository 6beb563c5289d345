"""Keys in a checkpoint's `filename`."""

import shutil

import pytest
from support import callback, fit, logs
from user_script import applied, mode, run  # noqa: F401

pytestmark = pytest.mark.usefixtures("mode")

SCRIPT = """
class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch, i):
        self.log("train_loss", 4.0)
        return self.weight * 1

    def validation_step(self, batch, i):
        self.log_dict({{"val_acc": 0.75, "val/loss": 0.5, "val/error": 0.25, "zero": 0.0}})

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)

saver = ModelCheckpoint("saved", {arguments})
lab.trainer(saver, num_sanity_val_steps=1).fit(Model(), data(2), data(1))
"""


def files(lab, source):
    shutil.rmtree(lab.folder / "saved", ignore_errors=True)
    run(lab, source)
    return sorted(str(path.relative_to(lab.folder / "saved")) for path in (lab.folder / "saved").rglob("*.ckpt"))


@pytest.mark.parametrize(
    ("arguments", "key", "logged", "wrong", "right"),
    [
        ("filename='{epoch}-{accuracy:.3f}'", "accuracy", 0, "epoch=0-accuracy=0.000", "epoch=0-val_acc=0.750"),
        ("filename='{epoch}-{bleu:.1f}', save_weights_only=True", "bleu", 0, "epoch=0-bleu=0.0", "epoch=0"),
        ("filename='{bleu}'", "bleu", 0, "bleu=0", "epoch=0-step=2"),
        ("filename='e{epoch}-b{bleu}', auto_insert_metric_name=False", "bleu", 0, "e0-b0", "e0"),
        ("filename='{val_loss:.1f}'", "val_loss", 0, "val_loss=0.0", "val_loss=0.5"),
        ("filename='{step}-{val_acc:.1f}', every_n_train_steps=2", "val_acc", 0, "step=2-val_acc=0.0", "step=2"),
        (
            "filename='{epoch}-{val/loss:.1f}-{val/error}', monitor='val/loss'",
            "val/loss",
            None,
            "epoch=0-val/loss=0.5-val/error=0.25",
            "epoch=0-val_loss=0.5-val_error=0.25",
        ),
    ],
)
def test_the_name_is_reported_and_the_fix_mends_it(lab, arguments, key, logged, wrong, right):
    source = SCRIPT.format(arguments=arguments)
    assert files(lab, source) == [f"{wrong}.ckpt"]
    (finding,) = lab.logfix.findings
    assert (finding.rule, finding.key, finding.logged) == ("misnamed-checkpoint", key, logged)
    assert f"'{wrong}.ckpt'" in finding.message
    assert (files(lab, applied(source, finding)), lab.logfix.findings) == ([f"{right}.ckpt"], [])


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ("filename='{epoch}-{step}-{zero:.1f}'", "epoch=0-step=2-zero=0.0"),
        ("filename='loss={val/loss}', auto_insert_metric_name=False", "loss=0.5"),
        ("filename='best/{epoch}/{val_acc}'", "best/epoch=0/val_acc=0.75"),
        ("filename='{bleu}-{val/loss}', save_top_k=0, save_last=True, every_n_train_steps=1", "last"),
    ],
)
def test_names_that_are_as_meant(lab, arguments, name):
    assert (files(lab, SCRIPT.format(arguments=arguments)), lab.logfix.findings) == ([f"{name}.ckpt"], [])


def test_keys_that_come_from_elsewhere(lab):
    class Adds(lab.callbacks.ModelCheckpoint):
        def _monitor_candidates(self, trainer):
            return {**super()._monitor_candidates(trainer), "fold": 0}

    by_hand = callback(on_train_epoch_end=lambda _, trainer, module: trainer.callback_metrics.update(own=0))
    late = {"on_train_epoch_end": lambda self: self.log("late", 0.0)}
    fit(lab, logs(), 1, by_hand, Adds(lab.folder, "{fold}"), lab.checkpoint(filename="{own}-{late}"), module=late)
    assert (sorted(path.stem for path in lab.folder.glob("*.ckpt")), lab.logfix.findings) == (["0-0.0", "fold=0"], [])


def test_a_training_value_that_stock_has_too_late_is_one_finding(lab, mode):  # noqa: F811
    saver = lab.checkpoint(filename="{t_epoch}", save_on_train_epoch_end=False)
    fit(lab, logs(on_epoch=True), [2], saver, validation=1)
    assert [finding.rule for finding in lab.logfix.findings] == ["stale-training-value"] * (mode == "audit")
