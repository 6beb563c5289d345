"""A kill gives no notice, so the rows must be on disk within about a second."""

import time
from pathlib import Path

import pytest
from support import callback, csv_rows

from lightning_logfix._known_faults.lab import data


@pytest.fixture
def clock(monkeypatch):
    now = [1000.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    return now


def rows_on_disk(lab, clock, seconds, loop="train", **arguments):
    """What a kill at the start of each of 13 batches would leave, if a batch takes that long."""
    logger, counts = lab.loggers.CSVLogger(lab.folder), []

    def count(*_):
        counts.append(len(csv_rows(logger)) if (Path(logger.log_dir) / "metrics.csv").exists() else 0)

    def step(self, batch, i):
        clock[0] += seconds
        self.log("t", float(i), on_step=True, on_epoch=False)

    trainer = lab.trainer(callback(**{f"on_{loop}_batch_start": count}), logger=logger, **arguments)
    if loop == "train":
        trainer.fit(lab.module(training_step=step), data(13))
    else:
        trainer.validate(lab.module(validation_step=step), data(13), verbose=False)
    return counts


@pytest.mark.parametrize("loop", ["train", "validation"])
def test_a_kill_loses_at_most_the_last_second(lab, clock, loop):
    counts = rows_on_disk(lab, clock, 0.5, loop)
    assert [done - count <= 2 for done, count in enumerate(counts)] == [True] * 13


def test_a_row_does_not_wait_for_the_next_write(lab, clock):
    counts = rows_on_disk(lab, clock, 0.125, log_every_n_steps=4)
    assert counts[12] >= 1  # written at 0.5 s
    assert rows_on_disk(lab, clock, 0.5, log_every_n_steps=7)[9] == 1


def test_quick_steps_do_not_each_cost_a_save(lab, clock):
    assert len(set(rows_on_disk(lab, clock, 0.125))) == 2  # one save in 1.5 s


def test_a_checkpoint_has_the_rows_before_it_on_disk(lab, clock):
    logger, counts = lab.loggers.CSVLogger(lab.folder), []
    counter = callback(on_train_batch_start=lambda *args: args[-1] == 3 and counts.append(len(csv_rows(logger))))
    trainer = lab.trainer(counter, lab.checkpoint(every_n_train_steps=3), logger=logger)
    trainer.fit(lab.module(training_step=lambda self, batch, i: self.log("t", float(i))), data(5))
    assert counts == [3]
