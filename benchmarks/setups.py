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

from lightning_logfix import over_epoch


class Setup(NamedTuple):
    module: object  # makes the module, given who logs: None, "stock" or "LogFix"
    bar: type | None = None
    tensorboard_every: int = 0
    stock_steps: int = 200
    validation: bool = False
    accumulation: int = 1


class Scores(Step):
    """Does `compute(self)` whether it logs or not, and then `logs(self, its result, who logs)`."""

    def __init__(self, compute, logs, logger):
        def work(module, batch):
            result = compute(module)
            if logger:
                logs(module, result, logger)

        super().__init__(work)
        self.mean, self.accuracy = MeanMetric(), MulticlassAccuracy(10, average="micro")
        self.register_buffer("scores", torch.rand(8, 10))
        self.register_buffer("labels", torch.arange(8))


def update_both(module):
    return module.mean(module.scores[0, 0]), module.accuracy(module.scores, module.labels)


def log_objects(module, *_):
    module.log("loss", module.mean, on_step=True, on_epoch=True, prog_bar=True)
    module.log("acc", module.accuracy, on_step=True, on_epoch=True, prog_bar=True)


def hits(scores, labels):
    return (scores.argmax(1) == labels).float().mean()


def log_score(module, _, logger):
    """Stock can only log each batch's score."""
    arguments = module.scores, module.labels
    module.log("acc", hits(*arguments) if logger == "stock" else over_epoch(hits, *arguments), prog_bar=True)


def setups(device):
    def logging(entries, **arguments):
        return lambda logger: Step(log(entries, **arguments) if logger else None)

    def scores(compute, logs):
        return Setup(partial(Scores, compute, logs), TQDMProgressBar, 50, validation=True)

    five, hundred, size = values(5, device), values(100, device), torch.tensor(8, device=device)
    numpy_values = {name: np.float32(value.item()) for name, value in hundred.items()}
    on_bar, epoch_on_bar = logging(five, prog_bar=True), logging(five, prog_bar=True, on_step=False)
    return {
        "training: 5 `prog_bar` keys, Lightning's tqdm bar, TensorBoard": Setup(on_bar, TQDMProgressBar, 50),
        "the same with its Rich bar": Setup(on_bar, RichProgressBar, 50),
        "the same with tqdm and `accumulate_grad_batches=4`": Setup(on_bar, TQDMProgressBar, 50, accumulation=4),
        "a `MeanMetric` and an `Accuracy` logged as objects, tqdm, TensorBoard": Setup(
            partial(Scores, update_both, log_objects), TQDMProgressBar, 50
        ),
        "50 keys to TensorBoard at every step": Setup(logging(values(50, device)), None, 1, 30),
        "100 keys, no bar, rows dropped": Setup(logging(hundred), stock_steps=50),
        "the same with a tensor `batch_size`": Setup(logging(hundred, batch_size=size), stock_steps=50),
        "the same with NumPy values": Setup(logging(numpy_values), stock_steps=50),
        "validation: 5 `prog_bar` keys, tqdm, TensorBoard": Setup(epoch_on_bar, TQDMProgressBar, 50, validation=True),
        "the same with the Rich bar": Setup(epoch_on_bar, RichProgressBar, 50, validation=True),
        "the same with tqdm and `on_step=True`": Setup(on_bar, TQDMProgressBar, 50, validation=True),
        "the same with the Rich bar and `on_step=True`": Setup(on_bar, RichProgressBar, 50, validation=True),
        "validation, tqdm, TensorBoard: an `Accuracy`'s batch values": scores(
            lambda m: m.accuracy(m.scores, m.labels), lambda m, value, _: m.log("acc", value, prog_bar=True)
        ),
        "the same with a `MeanMetric` object": scores(
            lambda m: m.mean(m.scores[0, 0]), lambda m, *_: m.log("loss", m.mean, prog_bar=True)
        ),
        "the same with `over_epoch`, against stock's score of each batch": scores(lambda m: None, log_score),
    }


def loop_of(setup):
    return {"validation": setup.validation, "accumulate_grad_batches": setup.accumulation}


def seconds(setup, device, logfix, steps):
    """The bar draws into memory."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        arguments = {"default_root_dir": folder, **loop_of(setup)}
        if setup.bar:
            arguments |= {"others": [setup.bar()], "enable_progress_bar": True}
        if setup.tensorboard_every:
            arguments |= {"logger": TensorBoardLogger(folder), "log_every_n_steps": setup.tensorboard_every}
        return seconds_per_step(
            setup.module("LogFix" if logfix is True else "stock"), device, logfix, steps, **arguments
        )


def added(setup, device, logfix):
    """Between two bare fits, because the machine's speed drifts."""
    steps = 1000 if logfix is True else setup.stock_steps
    bare = partial(seconds_per_step, device=device, logfix=False, steps=300, logger=False, **loop_of(setup))
    before, whole, after = bare(setup.module(None)), seconds(setup, device, logfix, steps), bare(setup.module(None))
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
