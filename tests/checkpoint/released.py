"""The programs that wrote the files in tests/fixtures/v1, v2 and v3, which are never written again.

For a new format version, run `python tests/checkpoint/released.py tests/fixtures/v4` at the commit that releases it.
File names after the folder choose among the files.
"""

import math
import pickle
import shutil
import sys
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torchmetrics import CatMetric, MeanMetric, MeanSquaredError

from lightning_logfix._known_faults import isolate
from lightning_logfix._known_faults.lab import data

EPOCHS, BATCHES = 3, 6
EPOCH_ONLY = {"on_step": False, "on_epoch": True}


class Cut(NamedTuple):
    epoch: int
    batches: int  # of that epoch, before the checkpoint
    accumulate: int = 1
    ranks: int = 1
    mode: str = "fix"


CUTS = {
    "mid_epoch": Cut(1, 4),
    "mid_accumulation": Cut(1, 5, accumulate=2),
    "epoch_end": Cut(0, BATCHES),
    "crash": Cut(1, 4),
    "two_ranks": Cut(1, 4, ranks=2),
    "audit": Cut(1, 4, mode="audit"),
}


def value(epoch, batch, rank=0):
    return 100.0 * rank + 10 * epoch + batch + 1


def pathless(hook):
    """The files record where each key is logged, and must not name the machine that wrote them."""
    hook.__code__ = hook.__code__.replace(co_filename=Path(__file__).name)
    return hook


def model(lab, crash_at=None):
    @pathless
    def training_step(self, batch, i):
        number = torch.tensor(value(self.current_epoch, i, lab.rank))
        self.mean.update(number)
        self.seen.update(number)
        self.log("loss", number, on_step=True, on_epoch=True, batch_size=i + 1, sync_dist=True)
        self.log("total", int(number), reduce_fx="sum", sync_dist=True, **EPOCH_ONLY)
        self.log("least", number, reduce_fx="min", **EPOCH_ONLY)
        self.log("spiky", math.nan if i in (0, 3) else 1.0, **EPOCH_ONLY)
        self.log("mean", self.mean, **EPOCH_ONLY)
        if (self.current_epoch, i) == crash_at:
            raise OSError

    @pathless
    def on_train_epoch_end(self):
        self.log("by_hand", self.seen.compute().sum())
        self.seen.reset()

    @pathless
    def validation_step(self, batch, i):
        self.log("val", value(self.current_epoch, i), on_step=True, on_epoch=True)

    hooks = {hook.__name__: hook for hook in (training_step, on_train_epoch_end, validation_step)}
    return lab.module(**hooks, mean=MeanMetric(), seen=CatMetric())


def fit(lab, name, *callbacks, mode="fix", crash_at=None, ckpt_path=None):
    """With no `mode`, on stock."""
    trainer = lab.trainer(
        *callbacks,
        logfix={"mode": mode, "step_values": "all", "epoch_axis": "epoch"} if mode else False,
        max_epochs=EPOCHS,
        log_every_n_steps=4,
        accumulate_grad_batches=CUTS[name].accumulate,
    )
    trainer.fit(model(lab, crash_at), data(BATCHES), data(2), ckpt_path=ckpt_path)


def write_checkpoint(name, lab):
    """Returns the file's name in the working directory."""
    cut, crash_at, file = CUTS[name], None, f"{name}.ckpt"
    if name == "crash":
        saver, crash_at = lab.callbacks.OnExceptionCheckpoint(".", name), (cut.epoch, cut.batches)
    elif name == "mid_accumulation":  # ModelCheckpoint saves whole steps only

        def save(self, trainer, module, outputs, batch, i):
            if (module.current_epoch, i + 1) == (cut.epoch, cut.batches):
                trainer.save_checkpoint(file)

        saver = type("Saver", (lab.lightning.Callback,), {"on_train_batch_end": save})()
    else:
        steps = cut.epoch * BATCHES + cut.batches
        saver = lab.checkpoint(every_n_train_steps=None if name == "epoch_end" else steps)
        saver.dirpath = "."  # it is saved too, and the constructor makes it absolute
        file = f"{steps}.ckpt"
    with suppress(OSError if crash_at else ()):
        fit(lab, name, saver, mode=cut.mode, crash_at=crash_at)
    return file


def fit_by_tokens(lab, *callbacks, ckpt_path=None):
    """Batch i of each epoch has i + 1 tokens."""

    @pathless
    def training_step(self, batch, i):
        self.log("tokens", torch.tensor(i + 1), reduce_fx="cumsum")
        self.log("loss", value(self.current_epoch, i))

    logger = lab.loggers.CSVLogger(".", name="", version="by_tokens")
    trainer = lab.trainer(*callbacks, logfix={"x_axis": "tokens"}, logger=logger, max_epochs=EPOCHS)
    trainer.fit(lab.module(training_step=training_step), data(BATCHES), ckpt_path=ckpt_path)
    return logger


def write_csv_folder(lab):
    """A whole run's CSV folder, with a checkpoint from its tenth step. Not in version 1."""
    saver = lab.checkpoint(every_n_train_steps=10)
    saver.dirpath = "by_tokens"
    fit_by_tokens(lab, saver)
    return "by_tokens"


def write_report(lab):
    """Its findings have two numbers, none, and one that is not finite."""

    @pathless
    def training_step(self, batch, i):
        self.log("loss", batch.mean())
        self.log("spiky", math.nan if i == 1 else 1.0, **EPOCH_ONLY)
        self.log("rmse", self.rmse(batch, batch * 0), **EPOCH_ONLY)
        self.broken.update(batch / 0, batch)
        self.log("broken", self.broken, **EPOCH_ONLY)

    module = lab.module(training_step=training_step, rmse=MeanSquaredError(squared=False), broken=MeanSquaredError())
    lab.trainer(lab.callbacks.EarlyStopping("loss"), logger=False).fit(module, data([1, 7]))
    return "logfix-report.json"


def write_objects(lab):
    """The callback, its history and its findings, from a fit that stopped after four batches of its second epoch."""
    trainer = lab.trainer(logfix={"epoch_axis": "epoch"}, max_epochs=EPOCHS, max_steps=BATCHES + 4)
    trainer.fit(model(lab), data(BATCHES), data(2))
    objects = {"callback": lab.logfix, "history": lab.logfix.history, "findings": lab.logfix.findings}
    Path("objects.pickle").write_bytes(pickle.dumps({**objects, "changes": lab.logfix.changes}))
    return "objects.pickle"


def write_stopped(lab):
    """A checkpoint from the end of a fit that `max_steps` has stopped after four batches of its second epoch."""
    saver = lab.checkpoint(every_n_epochs=2, save_on_train_epoch_end=True)
    saver.dirpath = "."
    options = {"step_values": "all", "epoch_axis": "epoch"}
    lab.trainer(saver, logfix=options, max_epochs=EPOCHS, max_steps=BATCHES + 4).fit(model(lab), data(BATCHES), data(2))
    return f"{BATCHES + 4}.ckpt"


def main(target, *files):
    target.mkdir(parents=True, exist_ok=True)
    programs = {f"{name}.ckpt": (partial(write_checkpoint, name), cut.ranks) for name, cut in CUTS.items()}
    programs["logfix-report.json"] = write_report, 1
    programs["by_tokens"] = write_csv_folder, 1
    programs["stopped.ckpt"] = write_stopped, 1
    programs["objects.pickle"] = write_objects, 1
    for file in files or programs:
        program, ranks = programs[file]
        with tempfile.TemporaryDirectory() as folder:
            results = isolate.run(isolate.Job(program, "lightning.pytorch", Path(folder), ranks=ranks))
            assert not any(isinstance(result, isolate.Failure) for result in results), results
            written = Path(folder) / results[0]
            (shutil.copytree if written.is_dir() else shutil.copyfile)(written, target / file)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
