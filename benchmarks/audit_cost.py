"""Audit mode's time over stock's, in fits that log many distinct names."""

import gc
import statistics
import time
from functools import partial
from typing import NamedTuple

import torch
from harness import Step, Table, in_turn, trainer

NAMES = 1000


class Program(NamedTuple):
    hook: str
    steps: int
    how: str = "loop"  # or "dict", or "once" for names that are each logged in one step only


PROGRAMS = {
    "all in each of 3 training steps": Program("training_step", 3),
    "all in each of 12 training steps": Program("training_step", 12),
    "the same with `log_dict`": Program("training_step", 12, "dict"),
    "each in one of 100 training steps": Program("training_step", 100, "once"),
    "all in each of 3 validation steps": Program("validation_step", 3),
    "all in each of 12 validation steps": Program("validation_step", 12),
    "each in one of 100 validation steps": Program("validation_step", 100, "once"),
    "all in `on_train_epoch_end`": Program("on_train_epoch_end", 10),
    "all in `on_validation_epoch_end`, with `log_dict`": Program("on_validation_epoch_end", 10, "dict"),
}


class ManyNames(Step):
    def __init__(self, program, device):
        super().__init__()
        self.program = program
        self.names = [f"layer{i}/norm" for i in range(NAMES)]
        self.values = torch.rand(program.steps, NAMES, device=device)

    def log_names(self, hook, step=0):
        if hook != self.program.hook:
            return
        entries = list(zip(self.names, self.values[step], strict=True))
        if self.program.how == "dict":
            self.log_dict(dict(entries), on_epoch=True)
            return
        for name, value in entries[step :: self.program.steps] if self.program.how == "once" else entries:
            self.log(name, value, on_epoch=True)

    def training_step(self, batch, batch_idx):
        self.log_names("training_step", batch_idx)
        return self.weight * batch[0]

    def validation_step(self, batch, batch_idx):
        self.log_names("validation_step", batch_idx)

    def on_train_epoch_end(self):
        self.log_names("on_train_epoch_end")

    def on_validation_epoch_end(self):
        self.log_names("on_validation_epoch_end")


def seconds(program, device, logfix):
    """Of a whole fit of one epoch, so the first call of each name and the audit's report are in."""
    batches = torch.utils.data.DataLoader([torch.ones(8, device=device)] * program.steps, batch_size=None)
    module, fitter = ManyNames(program, device), trainer(device, logfix, max_epochs=1, num_sanity_val_steps=0)
    gc.collect()
    gc.freeze()  # or a full collection of torch's own objects lands in someone's time
    start = time.process_time()
    fitter.fit(module, batches, batches if "validation" in program.hook else None)
    return time.process_time() - start


def many_names(settings):
    contenders, rows = {"stock": False, "audit": {"mode": "audit"}, "fix": True}, []
    for logfix in contenders.values():  # imports and caches
        seconds(Program("training_step", 1), settings.device, logfix)
    for name, program in PROGRAMS.items():
        turns = {label: partial(seconds, program, settings.device, logfix) for label, logfix in contenders.items()}
        samples = in_turn(turns, max(settings.rounds // 3, 1))
        row = {"the names are logged": name, "stock, ms": 1e3 * statistics.median(samples["stock"])}
        for label in ("audit", "fix"):
            ratios = [ours / stock for ours, stock in zip(samples[label], samples["stock"], strict=True)]
            row[f"{label} / stock"] = statistics.median(ratios)
        rows.append(row)
    return [Table(f"A whole fit of one epoch with {NAMES:,} distinct names", rows)]
