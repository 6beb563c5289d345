"""A classifier in the style of lightning-hydra-template, with stock logging and with `LogFix()`, beside scikit-learn.

Each stage has a `MeanMetric` for the loss and an `Accuracy`, and a `MaxMetric` keeps the best accuracy. No batch size
or number of ranks divides the 199 samples of the validation and test sets.

The data is the UCI "Optical Recognition of Handwritten Digits" set by E. Alpaydin and C. Kaynak.
"""

import argparse
import logging
import subprocess
import sys
import tempfile
import warnings

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from sklearn.datasets import load_digits
from sklearn.metrics import accuracy_score, log_loss
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split
from torchmetrics import Accuracy, MaxMetric, MeanMetric

from lightning_logfix import LogFix


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
        self.train_loss, self.val_loss, self.test_loss = MeanMetric(), MeanMetric(), MeanMetric()
        self.train_acc, self.val_acc, self.test_acc = (Accuracy("multiclass", num_classes=10) for _ in range(3))
        self.val_acc_best = MaxMetric()

    def shared_step(self, batch, stage, mean_loss, accuracy):
        images, labels = batch
        logits = self.net(images)
        loss = nn.functional.cross_entropy(logits, labels)
        mean_loss(loss)
        accuracy(logits.argmax(1), labels)
        self.log(f"{stage}/loss", mean_loss, on_step=False, on_epoch=True, prog_bar=True)
        self.log(f"{stage}/acc", accuracy, on_step=False, on_epoch=True, prog_bar=True)
        return loss

    def training_step(self, batch, batch_idx):
        return self.shared_step(batch, "train", self.train_loss, self.train_acc)

    def validation_step(self, batch, batch_idx):
        self.shared_step(batch, "val", self.val_loss, self.val_acc)

    def test_step(self, batch, batch_idx):
        self.shared_step(batch, "test", self.test_loss, self.test_acc)

    def on_validation_epoch_end(self):
        self.val_acc_best(self.val_acc.compute())
        self.log("val/acc_best", self.val_acc_best.compute(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


class Independent(L.Callback):
    """Scores the whole data set with scikit-learn."""

    def __init__(self, validation, test):
        self.parts, self.values = {"val": validation, "test": test}, {}

    def score(self, module, stage):
        images, labels = self.parts[stage][:]
        logits = module.net(images)
        self.values[f"{stage}/loss"] = log_loss(labels, logits.double().softmax(1), labels=range(10))
        self.values[f"{stage}/acc"] = accuracy_score(labels, logits.argmax(1))

    def on_validation_epoch_end(self, trainer, module):
        if not trainer.sanity_checking:
            self.score(module, "val")
            self.values["val/acc_best"] = max(self.values["val/acc"], self.values.get("val/acc_best", 0))

    def on_test_epoch_end(self, trainer, module):
        self.score(module, "test")


def train(callbacks, ranks, folder):
    """The values that were logged last, the independent ones, and whether this is rank 0."""
    L.seed_everything(0)
    images, labels = load_digits(return_X_y=True)
    digits = TensorDataset(torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels))
    training, validation, test = random_split(digits, [1399, 199, 199])
    model, independent = Classifier(), Independent(validation, test)
    trainer = L.Trainer(
        callbacks=[*callbacks, independent, ModelCheckpoint(monitor="val/acc", mode="max")],
        logger=CSVLogger(folder),
        max_epochs=4,
        accelerator="cpu",
        devices=ranks,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    trainer.fit(model, DataLoader(training, batch_size=32, shuffle=True), DataLoader(validation, batch_size=32))
    logged = {key: value.item() for key, value in trainer.callback_metrics.items()}
    logged |= trainer.test(model, DataLoader(test, batch_size=32), verbose=False)[0]
    return logged, independent.values, trainer.is_global_zero


def compare(ranks):
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="lightning\\.")
    with tempfile.TemporaryDirectory() as folder:
        stock, _, _ = train([], ranks, folder)
        fixed, independent, is_first_rank = train([LogFix()], ranks, folder)
    if is_first_rank:
        print(f"\n{f'ranks: {ranks}':14}{'stock':>10}{'LogFix':>10}{'sklearn':>10}")
        for key, value in independent.items():
            print(f"{key:14}{stock[key]:10.5f}{fixed[key]:10.5f}{value:10.5f}")
        print(flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 3])
    counts = parser.parse_args().ranks
    for ranks in counts:
        if ranks == 1 or len(counts) == 1:
            compare(ranks)
        else:  # DDP starts its processes only once in a script
            subprocess.run([sys.executable, __file__, "--ranks", str(ranks)], check=True)
