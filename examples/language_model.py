"""Trains a tiny character model on a token axis, uncut and then killed and resumed. The curves are equal.

The text is the docstrings of Python's own `statistics` module. It needs Lightning 2.5 or later, and pandas.
"""

import argparse
import inspect
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import lightning as L
import pandas
import psutil
import torch
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from torch import nn

from lightning_logfix import LogFix

PADDING, KILLED_AFTER_STEP = 0, 27


class Lines:
    """Padded batches of eight lines. It has a state, so a resume goes on with the next batch."""

    def __init__(self, lines):
        rows = [torch.tensor(list(line.encode("ascii", "replace"))) for line in lines]
        self.batches = [nn.utils.rnn.pad_sequence(rows[at : at + 8], batch_first=True) for at in range(0, len(rows), 8)]
        self.position = 0

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        self.position %= len(self)
        while self.position < len(self):
            self.position += 1
            yield self.batches[self.position - 1]

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class CharacterModel(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.embedding, self.gru, self.head = (
            nn.Embedding(128, 16),
            nn.GRU(16, 48, batch_first=True),
            nn.Linear(48, 128),
        )

    def loss(self, batch):
        logits, targets = self.head(self.gru(self.embedding(batch[:, :-1]))[0]), batch[:, 1:]
        return nn.functional.cross_entropy(logits.mT, targets, ignore_index=PADDING), (targets != PADDING).sum()

    def training_step(self, batch, batch_idx):
        loss, tokens = self.loss(batch)
        self.log("tokens", tokens, reduce_fx="cumsum", sync_dist=True)
        self.log("perplexity", loss.exp(), reduce_fx="geomean", batch_size=tokens, on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch, batch_idx):
        loss, tokens = self.loss(batch)
        self.log("val_perplexity", loss.exp(), reduce_fx="geomean", batch_size=tokens, sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.02)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.98)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


class Kill(L.Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == KILLED_AFTER_STEP:
            trainer.logger.save()  # so that the file has rows from after the checkpoint
            psutil.Process(os.getpid()).kill()


def text():
    docstrings = (inspect.getdoc(getattr(statistics, name)) or "" for name in sorted(statistics.__all__))
    lines = [line.strip() for docstring in docstrings for line in docstring.splitlines() if len(line.strip()) > 8]
    return lines[:192], lines[192:]


def train(folder, *callbacks, ckpt_path=None):
    L.seed_everything(0)
    checkpoint = ModelCheckpoint(folder, "latest", every_n_train_steps=5, enable_version_counter=False)
    trainer = L.Trainer(
        callbacks=[LogFix(x_axis="tokens"), LearningRateMonitor("step"), checkpoint, *callbacks],
        logger=[CSVLogger(folder, "csv", version=0), TensorBoardLogger(folder, "tensorboard", version=0)],
        max_epochs=4,
        accumulate_grad_batches=2,
        log_every_n_steps=2,
        accelerator="cpu",
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    model, (training, validation) = CharacterModel(), text()
    trainer.fit(model, Lines(training), Lines(validation), ckpt_path=ckpt_path)
    return model, pandas.read_csv(Path(folder, "csv", "version_0", "metrics.csv"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logs", help="keep the logs and checkpoints in this new folder")
    parser.add_argument("--die-in", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="lightning\\.")
    if arguments.die_in:
        train(arguments.die_in, Kill())
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(arguments.logs or temporary)
        model, uncut = train(folder / "uncut")
        subprocess.run([sys.executable, __file__, "--die-in", folder / "cut"], check=False)
        _, resumed = train(folder / "cut", ckpt_path=folder / "cut" / "latest.ckpt")
    pandas.testing.assert_frame_equal(resumed, uncut, check_like=True)
    print(f"\nAll {len(uncut)} rows of the resumed run's metrics.csv equal the uncut run's. `step` counts tokens.\n")
    print(
        resumed.groupby("step").last().dropna(subset="val_perplexity")[["epoch", "perplexity_epoch", "val_perplexity"]]
    )
    everything = nn.utils.rnn.pad_sequence([row for batch in Lines(text()[1]).batches for row in batch], True)
    print(f"\nThe last val_perplexity, from all lines in one batch: {model.loss(everything)[0].exp():.6f}")


if __name__ == "__main__":
    main()
