"""Trains one classifier on scikit-learn's digits twice, with stock logging and with LogFix, and compares the logs.

The data is the UCI "Optical Recognition of Handwritten Digits" set by E. Alpaydin and C. Kaynak.
"""

import argparse
import logging
import tempfile
import warnings

import lightning as L
import numpy as np
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from sklearn.datasets import load_digits
from sklearn.metrics import accuracy_score, log_loss
from sklearn.model_selection import train_test_split
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_logfix import LogFix, LogFixProgressBar

ACCUMULATE = 8


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))

    def training_step(self, batch, batch_idx):
        images, labels = batch
        logits = self.layers(images)
        loss = nn.functional.cross_entropy(logits, labels)
        self.log("train_loss", loss, on_epoch=True, prog_bar=True)
        return {"loss": loss, "logits": logits.detach()}

    def validation_step(self, batch, batch_idx):
        images, labels = batch
        logits = self.layers(images)
        self.log("val_loss", nn.functional.cross_entropy(logits, labels), prog_bar=True)
        self.log("val_acc", (logits.argmax(1) == labels).float().mean(), prog_bar=True)
        return {"logits": logits}

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.02)


class Independent(L.Callback):
    """Works the values out from the raw predictions with scikit-learn."""

    def __init__(self):
        self.training, self.validation, self.values = [], [], {"train_loss_step": []}

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.training.append((batch[1], outputs["logits"]))
        if (batch_idx + 1) % ACCUMULATE == 0:
            self.values["train_loss_step"].append(scores(self.training[-ACCUMULATE:])[0])

    def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.validation.append((batch[1], outputs["logits"]))

    def on_train_epoch_end(self, trainer, module):
        results = (scores(self.training)[0], *scores(self.validation))
        for name, value in zip(("train_loss_epoch", "val_loss", "val_acc"), results, strict=True):
            self.values.setdefault(name, []).append(value)
        self.training, self.validation = [], []


def scores(batches):
    labels, logits = (torch.cat(part).cpu() for part in zip(*batches, strict=True))
    return log_loss(labels, logits.double().softmax(1), labels=range(10)), accuracy_score(labels, logits.argmax(1))


def train(name, callbacks, folder, epochs, compiled):
    """The run's curves as read back from its event files, and the independent values."""
    L.seed_everything(0)
    images, labels = load_digits(return_X_y=True)
    parts = train_test_split(np.float32(images / 16), labels, train_size=1408, random_state=0)
    train_images, val_images, train_labels, val_labels = map(torch.tensor, parts)
    logger, independent = TensorBoardLogger(folder, name), Independent()
    trainer = L.Trainer(
        callbacks=[*callbacks, independent, ModelCheckpoint(monitor="val_loss"), EarlyStopping("val_loss")],
        logger=logger,
        max_epochs=epochs,
        accumulate_grad_batches=ACCUMULATE,
        log_every_n_steps=1,
        num_sanity_val_steps=0,
        devices=1,
        enable_model_summary=False,
        enable_progress_bar=bool(callbacks),
    )
    trainer.fit(
        torch.compile(Classifier(), fullgraph=True) if compiled else Classifier(),
        DataLoader(TensorDataset(train_images, train_labels), batch_size=16, shuffle=True),
        DataLoader(TensorDataset(val_images, val_labels), batch_size=64),
    )
    events = EventAccumulator(logger.log_dir).Reload()
    return {tag: [(e.step, e.value) for e in events.Scalars(tag)] for tag in independent.values}, independent.values


def draw(stock, fixed, independent, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.4), layout="constrained")
    steps, epochs = figure.subplots(1, 2, width_ratios=[2, 1])
    steps.plot(*zip(*stock["train_loss_step"], strict=True), color="#d55e00", lw=1, label="stock: the last micro-batch")
    steps.plot(*zip(*fixed["train_loss_step"], strict=True), color="#0072b2", lw=2, label="LogFix: the whole step")
    steps.plot(independent["train_loss_step"], "k.", ms=3, label="scikit-learn, from the predictions")
    steps.set(title="train_loss_step", xlabel="step", yscale="log")
    steps.legend(frameon=False)
    epochs.plot(*zip(*fixed["val_loss"], strict=True), "o-", color="#0072b2", ms=4, label="LogFix: x is the epoch")
    epochs.plot(*zip(*stock["val_loss"], strict=True), "o-", color="#d55e00", ms=4, label="stock: x is the step")
    epochs.set(title="val_loss", xlabel="x in TensorBoard")
    epochs.legend(frameon=False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compile", action="store_true", help="compile the LogFix run; stock cannot log under it")
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--logs", help="keep the event files and checkpoints in this folder")
    parser.add_argument("--plot", help="draw the curves into this image file")
    arguments = parser.parse_args()
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="lightning\\.")
    with tempfile.TemporaryDirectory() as temporary:
        folder = arguments.logs or temporary
        stock, _ = train("stock", [], folder, arguments.epochs, compiled=False)
        fixed, independent = train(
            "logfix", [LogFix(), LogFixProgressBar()], folder, arguments.epochs, arguments.compile
        )
    print(f"\n{'last point of':18}{'stock':>10}{'LogFix':>10}{'sklearn':>10}{'stock x':>10}{'LogFix x':>10}")
    for tag, values in independent.items():
        (stock_x, stock_value), (x, value) = stock[tag][-1], fixed[tag][-1]
        print(f"{tag:18}{stock_value:10.4f}{value:10.4f}{values[-1]:10.4f}{stock_x:10}{x:10}")
    if arguments.plot:
        draw(stock, fixed, independent, arguments.plot)


if __name__ == "__main__":
    main()
