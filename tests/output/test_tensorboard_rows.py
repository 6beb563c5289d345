"""A row goes to TensorBoard as one event, and is stored as stock stores it."""

import functools
import math

import pytest
from support import fit
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from torch.utils.tensorboard import SummaryWriter

VALUES = {"plain": 0.1, "with space/é (%)": -3.0, "large": 2.0**40, "infinite": math.inf}


def step(self, batch, i):
    self.log_dict({name: value * (i + 1) for name, value in VALUES.items()})


def stored(logger):
    events = EventAccumulator(logger.log_dir).Reload()
    return {tag: [(e.step, e.value) for e in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


@pytest.mark.parametrize("prefix", ["", "p"])
def test_the_curves_are_stocks(lab, prefix):
    stock, ours = (lab.loggers.TensorBoardLogger(lab.folder, n, prefix=prefix, default_hp_metric=False) for n in "ab")
    fit(lab, step, 3, logger=stock, logfix=False)
    fit(lab, step, 3, logger=ours, logfix={"ignore": ["nonfinite-value"]})
    assert stored(ours) == stored(stock)
    (path,) = (lab.folder / "b").rglob("events.*")
    assert [len(event.summary.value) for event in LegacyEventFileLoader(str(path)).Load()] == [0, 5, 5, 5]


@pytest.mark.parametrize("where", ["subclass", "instance", "class", "writer"])
def test_an_override_sees_every_row(lab, monkeypatch, where):
    calls, base = [], lab.loggers.TensorBoardLogger

    def noting(method):
        @functools.wraps(method)
        def wrapper(*args, **kwargs):
            calls.append(1)
            return method(*args, **kwargs)

        return wrapper

    logger = (type("Own", (base,), {"log_metrics": noting(base.log_metrics)}) if where == "subclass" else base)(
        lab.folder, default_hp_metric=False
    )
    places = {
        "instance": (logger, "log_metrics"),
        "class": (base, "log_metrics"),
        "writer": (SummaryWriter, "add_scalar"),
    }
    if where in places:
        monkeypatch.setattr(*places[where], noting(getattr(*places[where])))
    fit(lab, lambda self, *_: self.log("t", 1.0), 3, logger=logger)
    assert (len(calls), stored(logger)["t"]) == (6 if where == "writer" else 3, [(0, 1), (1, 1), (2, 1)])


def test_the_loggers_method_keeps_its_name_during_a_run(lab):
    names = []
    logger = lab.loggers.TensorBoardLogger(lab.folder)
    fit(lab, lambda *_: names.append(logger.log_metrics.__name__), 1, logger=logger)
    assert names == ["log_metrics"]


def with_a_writer_on_each_rank(lab):
    writer = SummaryWriter(lab.folder / f"rank{lab.rank}")
    logger = type("Own", (lab.loggers.TensorBoardLogger,), {"experiment": writer})(lab.folder)
    fit(lab, lambda self, *_: self.log("t", 1.0), 2, logger=logger)
    writer.close()
    return "t" in EventAccumulator(str(writer.log_dir)).Reload().Tags()["scalars"]


def test_only_rank_zero_writes(on_ranks):
    assert on_ranks(with_a_writer_on_each_rank) == [True, False]
