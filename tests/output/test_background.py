"""`writes="background"`."""

import contextlib
import math
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch
from real_loggers import everywhere, real_loggers
from support import NAMESPACE, StatefulBatches, callback, csv_rows, fit, found, interruptible, logs

from lightning_logfix import LogFixWarning
from lightning_logfix._known_faults.cases.one_process import HostReads
from lightning_logfix._known_faults.lab import data
from lightning_logfix._output import background
from lightning_logfix._output.background import MAX_QUEUED

BACKGROUND = {"writes": "background"}


def slowed(lab, before):
    """A logger that fills `lab.rows`, and first calls `before(step)`."""
    logger = lab.recorder()
    rows, stock = lab.rows, logger.log_metrics
    logger.log_metrics = lambda metrics, step: (before(step), stock(metrics, step))
    return logger, rows


def everything(self, batch, i):
    self.log("t", batch.mean(), on_epoch=True, prog_bar=True, sync_dist=True)
    self.log("tokens", batch.sum().long(), reduce_fx="cumsum", sync_dist=True)
    if i % 5 == 1:
        self.log("rare", float(i))


def _whole_run(lab, options):
    logger, rows = slowed(lab, lambda step: time.sleep(0.002))
    module = {"validation_step": logs("v", on_step=True), "on_train_end": lambda self: self.log("final", 1.0)}
    callbacks = lab.callbacks.LearningRateMonitor(), lab.checkpoint(every_n_train_steps=4)
    arguments = {"max_epochs": 2, "accumulate_grad_batches": 2, "log_every_n_steps": 2, "val_check_interval": 7}
    fit(
        lab,
        everything,
        range(1, 22),
        *callbacks,
        validation=2,
        module=module,
        logger=logger,
        logfix=options,
        **arguments,
    )
    return (
        rows,
        lab.logfix.history,
        {(change.key, change.reason) for change in lab.logfix.changes},
        found(lab).keys() - {},
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"step_values": "all"},
        {"step_values": "mean"},
        {"x_axis": "tokens"},
        {"x_axis": "samples"},
        {"nonfinite": "raise"},
    ],
)
def test_the_rows_and_their_order_are_those_of_inline_writes(lab, options):
    inline = _whole_run(lab, options)
    assert [row["tokens"] for _, row in inline[0] if "tokens" in row][-1] == 2 * sum(range(1, 22))
    assert _whole_run(lab, options | BACKGROUND) == inline


def _both_ways(lab):
    return [_whole_run(lab, {"x_axis": "tokens", **options}) for options in ({}, BACKGROUND)]


def test_on_ranks(on_ranks):
    inline, background = on_ranks(_both_ways)[0]
    assert [row["tokens"] for _, row in background[0] if "tokens" in row][-1] == 4 * sum(range(1, 22))
    assert background == inline


def test_in_every_logger(lab):
    with real_loggers(lab) as loggers:
        fit(lab, logs(on_epoch=True), [1, 2, 6], logger=loggers.all, logfix=BACKGROUND)
    assert loggers.points("t_step") == everywhere([(0, 1), (1, 2), (2, 6)])
    assert loggers.points("t_epoch") == everywhere([(0, 3)], csv=[(2, 3)])


def test_steps_go_on_without_a_host_read_until_the_queue_is_full(lab):
    reads, marks, threads, may_write = HostReads(), [], set(), threading.Event()

    def before(step):
        threads.add(threading.current_thread())
        assert may_write.wait(20)

    def step(self, batch, i):
        marks.append((reads.count, len(rows)))
        everything(self, batch, i)
        if i == MAX_QUEUED - 1:
            threading.Timer(0.2, may_write.set).start()

    logger, rows = slowed(lab, before)
    with reads:
        fit(lab, step, 3 * MAX_QUEUED, logger=logger, logfix={**BACKGROUND, "x_axis": "tokens"})
    assert marks[MAX_QUEUED - 1] == (marks[3][0], 0)
    assert marks[-1][0] == marks[3][0]
    assert all(written >= i - MAX_QUEUED for i, (_, written) in enumerate(marks))
    (thread,) = threads
    assert thread is not threading.current_thread() and not thread.is_alive()


def test_it_is_drained_for_a_checkpoint_and_at_an_epochs_end(lab):
    logger, rows = slowed(lab, lambda step: time.sleep(0.02))
    seen = []
    look = callback(
        on_save_checkpoint=lambda *_: seen.append(len(rows)), on_train_epoch_end=lambda *_: seen.append(len(rows))
    )
    fit(lab, logs(), 7, look, lab.checkpoint(every_n_train_steps=5), logger=logger, logfix=BACKGROUND)
    assert seen == [4, 7]


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_nothing_is_lost_to_an_exception(lab, error):
    def step(self, batch, i):
        self.log("t", batch.mean())
        if i == 5:
            raise error

    logger, rows = slowed(lab, lambda step: time.sleep(0.02))
    with interruptible() if error is KeyboardInterrupt else pytest.raises(error):
        fit(lab, step, 9, logger=logger, logfix=BACKGROUND)
    assert [row["t"] for _, row in rows] == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize("failing", [2, 39])
def test_a_loggers_error_ends_the_run_and_costs_only_its_own_write(lab, failing):
    def before(step):
        if step == failing:
            raise OSError("disk full")

    logger, rows = slowed(lab, before)
    with pytest.raises(OSError, match="disk full"):
        fit(lab, logs(), 40, logger=logger, logfix=BACKGROUND)
    xs = [x for x, _ in rows]
    assert xs == [x for x in range(max(xs[-1], failing) + 1) if x != failing]
    assert xs[-1] <= failing + MAX_QUEUED + 1


def test_a_nan_and_a_bad_axis_are_still_found(lab):
    def step(self, batch, i):
        self.log("t", batch.mean())
        self.log("tokens", torch.tensor(i if i < 400 else 0))

    values = [math.nan if i == 7 else 1 for i in range(600)]
    fit(lab, step, values, log_every_n_steps=10, logfix={**BACKGROUND, "x_axis": "tokens"})
    assert "batch 7" in found(lab)["nonfinite-value", "t"].message
    assert "fell from 399 to 0" in found(lab)["unusable-x-axis", "tokens"].message


@pytest.mark.filterwarnings("ignore:Resuming after")
def test_a_rewound_csv_file_has_each_row_once(lab):
    class Slow(lab.loggers.CSVLogger):
        def log_metrics(self, metrics, step=None):
            time.sleep(0.01)
            super().log_metrics(metrics, step)

    for path in (None, "4.ckpt"):
        logger = Slow(lab.folder, version=0)
        trainer = lab.trainer(lab.checkpoint(every_n_train_steps=4), logger=logger, logfix=BACKGROUND)
        trainer.fit(lab.module(training_step=logs()), StatefulBatches(10), ckpt_path=path)
        assert [row["step"] for row in csv_rows(logger)] == list(range(10))


@pytest.mark.filterwarnings("ignore:Resuming after")
def test_a_late_row_belongs_to_its_own_batch_in_a_resumed_csv_file(lab):
    def resumed(name, options):
        def step(self, batch, i):
            assert path or (self.current_epoch, i) != (1, 3)
            self.log("t", float(self.global_step))

        for path in (None, f"{name}/on_exception.ckpt"):
            slow, _ = slowed(lab, lambda step: time.sleep(0.02))
            logger, saver = lab.loggers.CSVLogger(name, version=0), lab.callbacks.OnExceptionCheckpoint(name)
            trainer = lab.trainer(saver, logger=[slow, logger], logfix=options, max_epochs=2, accumulate_grad_batches=2)
            with contextlib.suppress(AssertionError):
                trainer.fit(lab.module(training_step=step), data(6), ckpt_path=path)
        return [row["step"] for row in csv_rows(logger)]

    assert resumed("background", BACKGROUND) == resumed("inline", {}) == list(range(6))


def test_the_users_own_row_survives_a_save_of_the_csv_file(lab):
    logger, saving = lab.loggers.CSVLogger(lab.folder, flush_logs_every_n_steps=1), threading.Event()

    class SlowCell:
        """Is turned into text in the middle of a save."""

        def __str__(self):
            if not saving.is_set():
                saving.set()
                time.sleep(0.3)
            return "1"

    def step(self, batch, i):
        if i == 0:
            logger.experiment.log_metrics({"slow": SlowCell()}, 0)
            self.log("t", 1.0)
        else:
            assert saving.wait(20)
            logger.experiment.log_metrics({"own": 2}, 1)

    fit(lab, step, 2, logger=logger, logfix=BACKGROUND)
    assert [name for row in csv_rows(logger) for name in ("slow", "t", "own") if name in row] == ["slow", "t", "own"]


def test_a_logger_with_a_lock_may_call_itself_while_writes_are_waiting(lab):
    def before(step):
        time.sleep(0.01)
        assert lock.acquire(timeout=5)
        lock.release()

    def step(self, batch, i):
        self.log("t", batch.mean())
        with lock:
            logger.save()

    lock, (logger, rows) = threading.RLock(), slowed(lab, before)
    fit(lab, step, 4, logger=logger, logfix=BACKGROUND)
    assert [x for x, _ in rows] == [0, 1, 2, 3]


def test_a_row_goes_to_the_logger_of_its_own_step(lab):
    (first, early), (second, late) = (slowed(lab, lambda step: time.sleep(0.02)) for _ in range(2))
    swap = callback(on_train_batch_start=lambda _, trainer, *rest: rest[-1] == 4 and setattr(trainer, "logger", second))
    fit(lab, logs(), 6, swap, logger=first, logfix=BACKGROUND)
    assert ([x for x, _ in early], [x for x, _ in late]) == ([0, 1, 2, 3], [4, 5])


def test_ctrl_c_ends_a_run_whose_logger_is_stuck(lab, monkeypatch):
    def step(self, batch, i):
        self.log("t", batch.mean())
        if i == 5:
            raise KeyboardInterrupt

    monkeypatch.setattr(background, "PATIENCE_SECONDS", 0.5)
    unstuck = threading.Event()
    logger, rows = slowed(lab, lambda step: step == 2 and unstuck.wait(60))
    handlers = []
    logger.finalize = lambda status: handlers.append(signal.getsignal(signal.SIGINT))
    with pytest.warns(LogFixWarning, match="last rows are not written"), interruptible():
        fit(lab, step, 9, logger=logger, logfix=BACKGROUND)
    assert ([x for x, _ in rows], handlers) == ([0, 1], [signal.default_int_handler])
    unstuck.set()


IN_A_THREAD = """
import sys, threading
from lightning_logfix._known_faults.lab import Lab
from lightning_logfix._known_faults.lab import data

lab, started = Lab(sys.argv[1], sys.argv[2]), threading.Event()

def step(self, batch, i):
    started.set()
    threading.main_thread().join(20)
    self.log("t", batch.mean())

def work():
    lab.trainer(logfix={"writes": "background"}).fit(lab.module(training_step=step), data(3))
    print("values", lab.values("t"))

threading.Thread(target=work).start()
started.wait(60)
"""


@pytest.mark.slow
def test_a_fit_in_a_thread_may_outlive_the_main_thread(lab):
    command = [sys.executable, "-c", IN_A_THREAD, NAMESPACE, str(lab.folder)]
    assert "values [0.0, 1.0, 2.0]" in subprocess.run(command, capture_output=True, text=True, timeout=120).stdout


def test_a_test_run(lab):
    model = lab.module(test_step=logs("v", on_step=True))
    assert lab.trainer(logfix=BACKGROUND).test(model, data([1, 3]), verbose=False) == [{"v_epoch": 2}]
    assert (lab.values("v_step"), lab.values("v_epoch")) == ([1, 3], [2])
