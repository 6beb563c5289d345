"""Times real fits, with the contenders in turn."""

import gc
import statistics
import time
from typing import NamedTuple

import lightning as L
import torch
from lightning.pytorch.loggers.logger import DummyLogger

from lightning_logfix import LogFix


class Table(NamedTuple):
    title: str
    rows: list[dict]

    def __str__(self):
        columns = list(self.rows[0])
        cells = [[_shown(row[column]) for column in columns] for row in self.rows]
        lines = [f"| {' | '.join(line)} |" for line in (columns, ["---"] * len(columns), *cells)]
        return "\n".join([f"{self.title}\n", *lines])


def _shown(cell):
    if not isinstance(cell, float):
        return str(cell)
    return f"{cell:,.0f}" if abs(cell) >= 100 else f"{cell:.3g}"


class Step(L.LightningModule):
    """A trivial step that calls `work(self, batch)`."""

    def __init__(self, work=None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.work = work

    def training_step(self, batch, batch_idx):
        if self.work is not None:
            self.work(self, batch)
        return self.weight * batch[0]

    def validation_step(self, batch, batch_idx):
        if self.work is not None:
            self.work(self, batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.0)


def trainer(device, logfix, others=(), **arguments):
    """With a logger that drops its rows, so that writes are paid for and no disk is. `logfix` may be its options."""
    defaults = {"accelerator": device, "devices": 1, "logger": DummyLogger(), "max_epochs": 2}
    quiet = {"enable_progress_bar": False, "enable_checkpointing": False, "enable_model_summary": False}
    ours = [LogFix(**({} if logfix is True else logfix))] if logfix else []
    return L.Trainer(callbacks=[*others, *ours], **{**defaults, **quiet, **arguments})


def seconds_per_step(module, device, logfix, steps, batch=None, clock=None, validation=False, **arguments):
    """The time of a whole second epoch or validation, over its steps. That includes all deferred work and the writes.

    On a CPU it is the process's CPU time, with all its threads. Waiting for a device only shows on the wall clock.
    """
    clock = clock or (time.process_time if device == "cpu" else time.perf_counter)
    marks = []

    def mark():
        if device != "cpu":
            getattr(torch, device).synchronize()
        marks.append(clock())

    class Batches:
        def __len__(self):
            return steps

        def __iter__(self):
            return iter([torch.ones(8, device=device) if batch is None else batch] * steps)

    inner = getattr(module, "_orig_mod", module)
    gc.collect()
    gc.freeze()  # or a full collection of torch's own objects lands in someone's time
    if validation:  # the sanity check warms up
        inner.on_validation_start = inner.on_validation_end = mark
        inner.training_step = lambda batch, batch_idx: None
        trainer(device, logfix, max_epochs=1, limit_train_batches=1, **arguments).fit(module, Batches(), Batches())
    else:  # the first epoch warms up, and is cut short
        inner.on_train_epoch_start = inner.on_train_end = mark
        inner.on_train_batch_start = lambda batch, index: -1 if index == 3 and len(marks) == 1 else None
        trainer(device, logfix, limit_val_batches=0, **arguments).fit(module, Batches())
    return (marks[-1] - marks[-2]) / steps


def in_turn(contenders, rounds):
    """Each contender's results, one per round. The order rotates, so that drift hits all alike."""
    results = {name: [] for name in contenders}
    names = list(contenders)
    for shift in range(rounds):
        for name in names[shift % len(names) :] + names[: shift % len(names)]:
            results[name].append(contenders[name]())
    return results


def summary(samples, unit):
    """The median, and the middle half of the samples."""
    low, median, high = statistics.quantiles(samples, method="inclusive") if len(samples) > 1 else samples * 3
    return {f"median {unit}": median, "lower quartile": low, "upper quartile": high}


def compared(title, samples, unit, against):
    """One row per contender, with the ratio of its median to that of each of `against`."""
    medians = {name: statistics.median(values) for name, values in samples.items()}
    rows = [
        {"": name, **summary(values, unit), **{f"/ {base}": medians[name] / medians[base] for base in against}}
        for name, values in samples.items()
    ]
    return Table(title, rows)
