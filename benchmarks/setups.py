"""What logging adds to a step in the set-ups that people run, over the same program with no log call, bar or logger."""

import contextlib
import io
import statistics
import tempfile
import time
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from harness import Step, Table, compared, in_turn, seconds_per_step, summary
from lightning.pytorch.callbacks import RichProgressBar, TQDMProgressBar
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.loggers.logger import DummyLogger
from per_key import log, values
from torchmetrics import MeanMetric
from torchmetrics.classification import MulticlassAccuracy


class Setup(NamedTuple):
    module: object  # makes the module, given whether it logs
    bar: type | None = None
    tensorboard_every: int = 0
    stock_steps: int = 200


class Objects(Step):
    """Updates its Metrics whether it logs them or not."""

    def __init__(self, logs):
        super().__init__()
        self.logs, self.mean, self.accuracy = logs, MeanMetric(), MulticlassAccuracy(10, average="micro")
        self.register_buffer("scores", torch.rand(8, 10))
        self.register_buffer("labels", torch.arange(8))

    def training_step(self, batch, batch_idx):
        self.mean(batch[0])
        self.accuracy(self.scores, self.labels)
        if self.logs:
            self.log("loss", self.mean, on_step=True, on_epoch=True, prog_bar=True)
            self.log("acc", self.accuracy, on_step=True, on_epoch=True, prog_bar=True)
        return self.weight * batch[0]


def setups(device):
    def logging(entries, **arguments):
        return lambda logs: Step(log(entries, **arguments) if logs else None)

    hundred, size = values(100, device), torch.tensor(8, device=device)
    numpy_values = {name: np.float32(value.item()) for name, value in hundred.items()}
    on_bar = logging(values(5, device), prog_bar=True)
    return {
        "5 `prog_bar` keys, Lightning's tqdm bar, TensorBoard every 50 steps": Setup(on_bar, TQDMProgressBar, 50),
        "the same with its Rich bar": Setup(on_bar, RichProgressBar, 50),
        "a `MeanMetric` and an `Accuracy` logged as objects, tqdm, TensorBoard": Setup(Objects, TQDMProgressBar, 50),
        "50 keys to TensorBoard at every step": Setup(logging(values(50, device)), None, 1, 30),
        "100 keys, no bar, rows dropped": Setup(logging(hundred), stock_steps=50),
        "the same with a tensor `batch_size`": Setup(logging(hundred, batch_size=size), stock_steps=50),
        "the same with NumPy values": Setup(logging(numpy_values), stock_steps=50),
    }


def seconds(setup, device, logfix, steps):
    """The bar draws into memory."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        arguments = {"default_root_dir": folder}
        if setup.bar:
            arguments |= {"others": [setup.bar()], "enable_progress_bar": True}
        if setup.tensorboard_every:
            arguments |= {"logger": TensorBoardLogger(folder), "log_every_n_steps": setup.tensorboard_every}
        return seconds_per_step(setup.module(True), device, logfix, steps, **arguments)


def added(setup, device, logfix):
    """Between two bare fits, because the machine's speed drifts."""
    steps = 1000 if logfix is True else setup.stock_steps
    bare = partial(seconds_per_step, device=device, logfix=False, steps=300, logger=False)
    before, whole, after = bare(setup.module(False)), seconds(setup, device, logfix, steps), bare(setup.module(False))
    return 1e6 * (whole - (before + after) / 2), 1e6 * whole


def real_setups(settings):
    rows = []
    for name, setup in setups(settings.device).items():
        contenders = {"stock": False, "LogFix": True, "audit": {"mode": "audit"}}
        turns = {label: partial(added, setup, settings.device, logfix) for label, logfix in contenders.items()}
        samples = in_turn(turns, settings.rounds)
        stock, ours = ([part for part, _ in samples[label]] for label in ("stock", "LogFix"))
        ratios = [audit[1] / plain[1] for audit, plain in zip(samples["audit"], samples["stock"], strict=True)]
        rows.append(
            {
                "set-up": name,
                "stock, µs": statistics.median(stock),
                **summary(ours, "with LogFix, µs"),
                "stock / LogFix": statistics.median(stock) / statistics.median(ours),
                "whole step, audit / stock": statistics.median(ratios),
            }
        )
    return [Table("What logging adds to a step", rows)]


class SlowLogger(DummyLogger):
    def log_metrics(self, metrics, step=None):
        time.sleep(0.03)


def background_writes(settings):
    """By the wall clock, since the step and the logger both wait."""
    logging = log(values(5, settings.device))

    def contender(logs, logfix):
        def work(module, batch):
            time.sleep(0.005)
            if logs:
                logging(module, batch)

        arguments = {"logger": SlowLogger() if logs else False, "log_every_n_steps": 10, "clock": time.perf_counter}
        return lambda: 1e3 * seconds_per_step(Step(work), settings.device, logfix, 300, **arguments)

    contenders = {"no logging": (False, False), "stock": (True, False), "LogFix": (True, True)}
    contenders['LogFix(writes="background")'] = True, {"writes": "background"}
    samples = in_turn({name: contender(*how) for name, how in contenders.items()}, max(settings.rounds // 3, 1))
    return [compared("A 5 ms step with a 30 ms write every 10 steps", samples, "ms", ["no logging"])]
