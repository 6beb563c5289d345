"""Cases about curves and files that say something else than what happened, and calls that are refused or dropped."""

import csv
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.nn import Sequential

from lightning_logfix._known_faults.case import case
from lightning_logfix._known_faults.lab import Lab, data

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule


@case("L1", right=[0, 1])
def rate_once_a_step(lab: Lab) -> object:
    """The x of `LearningRateMonitor("step")` over 6 batches with `accumulate_grad_batches=3`"""
    lab.trainer(lab.callbacks.LearningRateMonitor("step"), accumulate_grad_batches=3).fit(lab.module(), data(6))
    return [x for x, _ in lab.points("lr-SGD")]


@case("L2", right=[0, 1, 2, 3], needs="tensorboard")
def rate_by_epoch(lab: Lab) -> object:
    """The x of `LearningRateMonitor("epoch")` in TensorBoard, over 4 epochs of 5 steps"""
    trainer = lab.trainer(lab.callbacks.LearningRateMonitor("epoch"), logger=lab.tensorboard(), max_epochs=4)
    trainer.fit(lab.module(), data(5))
    return [x for x, _ in lab.tensorboard_points("lr-SGD")]


@case("L3", right=[0, 1, 2, 3, 4])
def csv_after_resume(lab: Lab) -> object:
    """The epochs in `metrics.csv` after 3, and a new logger's resume to 5"""
    model = lab.module(training_step=lambda self, batch, i: self.log("t", 1.0))
    for epochs, path in ((3, None), (5, lab.folder / "3.ckpt")):
        logger = lab.loggers.CSVLogger(lab.folder, version=0)
        lab.trainer(lab.checkpoint(), logger=logger, max_epochs=epochs).fit(model, data(1), ckpt_path=path)
    with open(f"{logger.log_dir}/metrics.csv") as file:
        return sorted({int(row["epoch"]) for row in csv.DictReader(file)})


def _fit_with_hparams(lab: Lab, name: str, *callbacks: object) -> Any:
    def validation_step(self: "LightningModule", batch: Tensor, i: int) -> None:
        self.log(name, 0.5 / (self.current_epoch + 1))

    model = lab.module(validation_step=validation_step, test_step=lambda *_: None)
    model.save_hyperparameters({"lr": 0.1})
    trainer = lab.trainer(*callbacks, logger=lab.loggers.TensorBoardLogger(lab.folder, "tensorboard", 0), max_epochs=2)
    trainer.fit(model, data(2), data(1))
    return trainer


@case("L4", right=[0.25], needs="tensorboard")
def best_in_hparams(lab: Lab) -> object:
    """TensorBoard's `hp_metric` when a checkpoint monitors 0.5 and 0.25"""
    _fit_with_hparams(lab, "val_loss", lab.checkpoint(monitor="val_loss"))
    return [value for _, value in lab.tensorboard_points("hp_metric")]


@case("L5", right=[0.5, 0.25], needs="tensorboard")
def own_hp_metric(lab: Lab) -> object:
    """`hp_metric` logged as 0.5 and 0.25, after a `test()`"""
    trainer = _fit_with_hparams(lab, "hp_metric")
    trainer.test(trainer.lightning_module, data(1), verbose=False)
    return [value for _, value in lab.tensorboard_points("hp_metric", hidden_too=True)]


def _test_row(lab: Lab, ckpt_path: str | None) -> list[float]:
    model = lab.module(
        validation_step=lambda self, batch, i: self.log("v", float(self.current_epoch != 2)),
        test_step=lambda self, batch, i: self.log("score", 1.0),
    )
    trainer = lab.trainer(lab.checkpoint(monitor="v"), max_epochs=5)
    trainer.fit(model, data(4), data(1))
    trainer.test(model, data(1), ckpt_path=ckpt_path, verbose=False)
    x, row = lab.rows[-1]
    return [row["epoch"], x]


@case("L6", right=[2, 12])
def row_of_the_best(lab: Lab) -> object:
    """The epoch and step of `test(ckpt_path="best")`, where the best of 5 epochs of 4 steps is epoch 2"""
    return _test_row(lab, "best")


@case("L7", right=[4, 20])
def row_of_the_last(lab: Lab) -> object:
    """The epoch and step of `test(model)` after 5 epochs of 4 steps"""
    return _test_row(lab, None)


@case("L10", right=[5, 15])
def dict_value(lab: Lab) -> object:
    """Epoch values of `self.log("losses", {"a": x, "b": 3 * x})` for x = 4, 6"""

    def step(self: Any, batch: Tensor, i: int) -> None:
        self.log("losses", {"a": batch.mean(), "b": 3 * batch.mean()}, on_step=False, on_epoch=True)

    lab.trainer().fit(lab.module(training_step=step), data([4, 6]))
    return lab.values("losses/a") + lab.values("losses/b")


@case("L11", right=[7])
def at_the_end(lab: Lab) -> object:
    """A 7 that is logged in `on_train_end`"""
    lab.trainer().fit(lab.module(on_train_end=lambda self: self.log("final", 7.0)), data(2))
    return lab.values("final")


@case("L12", right=[4, 6])
def nested_module(lab: Lab) -> object:
    """Step values that a LightningModule logs inside an `nn.Sequential`"""
    inner = lab.module(forward=lambda self, x: self.log("inner", x.mean()))
    model = lab.module(training_step=lambda self, batch, i: self.net(batch), net=Sequential(inner))
    lab.trainer().fit(model, data([4, 6]))
    return lab.values("inner")
