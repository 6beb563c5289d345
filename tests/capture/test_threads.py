"""Other threads log, or read the Trainer's dicts, while the loop runs."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import EPOCH_ONLY, callback, fit, logs
from torchmetrics import MeanMetric


@pytest.fixture
def pool():
    """Threads that take turns as often as Python lets them."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    with ThreadPoolExecutor(4) as threads:
        yield threads
    sys.setswitchinterval(interval)


@pytest.mark.parametrize("logfix", [False, True, {"mode": "audit"}], ids=["stock", "fix", "audit"])
def test_each_thread_logs_its_own_keys(lab, pool, logfix):
    together = threading.Barrier(4)

    def step(self, batch, i):
        def work(n):
            if i:  # stock needs its keys to exist before threads share them
                together.wait()
            for _ in range(25):  # more calls than the buffer starts with
                self.log(f"sum{n}", batch.mean() + n, reduce_fx="sum", **EPOCH_ONLY)
            self.log_dict({f"tensor{n}": batch.mean() + n, f"number{n}": float(i + n)})

        list((pool.map if i or logfix is True else map)(work, range(4)))

    fit(lab, step, 6, logfix=logfix)
    for n in range(4):
        assert lab.values(f"sum{n}") == [25 * (15 + 6 * n)]
        assert lab.values(f"tensor{n}") == lab.values(f"number{n}") == list(range(n, n + 6))
    assert not logfix or lab.logfix.findings == []


def fit_all_kinds(lab, *callbacks):
    def step(self, batch, i):
        self.log("t", batch.mean(), on_epoch=True, prog_bar=True)
        self.mean.update(batch)
        self.log("metric", self.mean, **EPOCH_ONLY)

    module = {
        "mean": MeanMetric(),
        "validation_step": lambda self, batch, i: self.log("v", batch.mean(), on_step=True),
        "on_train_epoch_start": lambda self: self.log("start", 7.0, reduce_fx="sum"),
        "on_train_epoch_end": lambda self: self.log("end", 8.0, reduce_fx="sum"),
        "on_validation_epoch_end": lambda self: self.log("v_end", 9.0, reduce_fx="sum"),
    }
    arguments = {"validation": [1, 3], "module": module, "max_epochs": 2, "accumulate_grad_batches": 2}
    trainer = fit(lab, step, [1, 3, 5, 11], *callbacks, **arguments)
    last = {"t_step": 8, "t_epoch": 5, "metric": 5, "v_epoch": 2, "start": 7, "end": 8, "v_end": 9}
    expected = {name: [value] * 2 for name, value in last.items()} | {"t_step": [2, 8] * 2, "v_step": [1, 3] * 2}
    assert {name: lab.values(name) for name in expected} == expected
    assert {name: float(trainer.callback_metrics[name]) for name in last} == last


def test_a_thread_that_reads_all_the_time_changes_nothing(lab, pool):
    done, readers = threading.Event(), []

    def read(trainer):
        seen = set()
        while not done.wait(1e-5):
            seen.add(float(trainer.callback_metrics.get("t_step", 1)))
            trainer.progress_bar_metrics.get("t_step")
        return seen

    try:
        fit_all_kinds(lab, callback(on_train_start=lambda _, trainer, __: readers.append(pool.submit(read, trainer))))
    finally:
        done.set()
    assert readers[0].result() <= {1, 2, 5, 8}


@pytest.mark.parametrize("name", ["callback_metrics", "logged_metrics", "progress_bar_metrics"])
def test_a_read_that_outlasts_the_run_gets_the_last_values(lab, name):
    begun = []  # as by a thread that has looked the property up, and is then switched out
    start = callback(on_train_start=lambda _, trainer, __: begun.append(getattr(type(trainer._logger_connector), name)))
    trainer = fit(lab, logs(prog_bar=True), [1, 3], start)
    assert begun[0].fget(trainer._logger_connector) == {"t": 3}


@pytest.mark.parametrize("every", [1, 7, 31])
def test_a_read_between_any_two_lines_changes_nothing(lab, every):
    """Reads at the lines where another thread could: those that run without the lock."""
    lines = 0

    def start(_, trainer, module):
        lock = lab.logfix._runs[-1].capture.lock

        def trace(frame, event, argument):
            nonlocal lines
            if not frame.f_globals.get("__name__", "").startswith("lightning_logfix.") or lock._is_owned():
                return None if event == "call" else trace
            lines += 1
            if lines % every == 0:
                trainer.progress_bar_metrics.get("t_step")
            return trace

        sys.settrace(trace)

    before = sys.gettrace()
    try:
        fit_all_kinds(lab, callback(on_train_start=start))
    finally:
        sys.settrace(before)
    assert lines > 1000


class SlowLock:
    """Keeps other threads waiting in front of a lock until `let_in` is set."""

    def __init__(self, lock):
        self.lock, self.waiting, self.let_in = lock, threading.Event(), threading.Event()
        self.owner = threading.current_thread()

    def acquire(self):
        if threading.current_thread() is not self.owner:
            self.waiting.set()
            assert self.let_in.wait(60)
        self.lock.acquire()

    def release(self, *_):
        self.lock.release()

    __enter__, __exit__ = acquire, release


def test_a_read_that_starts_in_training_and_gets_its_turn_in_validation(lab, pool):
    def start_reading(self, batch, i):
        capture = lab.logfix._runs[-1].capture
        self.lock = capture.lock = SlowLock(capture.lock)
        self.reading = pool.submit(lambda: self.trainer.callback_metrics)
        assert self.lock.waiting.wait(60)

    def validation_step(self, batch, i):
        self.log("v", batch.mean())
        self.lock.let_in.set()
        self.reading.result()

    fit(lab, start_reading, 1, validation=[1, 3], module={"validation_step": validation_step})
    assert lab.values("v") == [2]
