"""Lightning's own bars, which fix mode draws on a timer."""

import contextlib
import functools
import re
import time
from importlib import import_module
from unittest import mock

import pytest
from rich.progress import Progress
from support import NAMESPACE, RELEASE, callback, fit, logs
from tqdm import tqdm as Tqdm

from lightning_logfix._known_faults.cases.one_process import HostReads
from lightning_logfix._known_faults.lab import data

OURS = import_module("lightning_logfix" + ".pytorch_lightning" * (NAMESPACE == "pytorch_lightning"))
KINDS = pytest.mark.parametrize("kind", ["TQDMProgressBar", "RichProgressBar"])


@pytest.fixture
def clock(monkeypatch):
    now = [time.monotonic()]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    return now


def make(lab, kind, base=None, **arguments):
    wide = {"console_kwargs": {"width": 200}} if kind == "RichProgressBar" else {}
    return (base or getattr(lab.callbacks, kind))(**wide, **arguments)


def batches_with_a_read(lab, clock, seconds, *callbacks, **arguments):
    reads, marks = HostReads(), []

    def step(self, batch, i):
        marks.append(reads.count)
        clock[0] += seconds
        self.log("t", batch.mean(), prog_bar=True)

    with reads:
        fit(lab, step, 25, *callbacks, logger=False, log_every_n_steps=50, **arguments)
    return [i for i in range(4, 24) if marks[i + 1] > marks[i]]


@KINDS
@pytest.mark.parametrize(("seconds", "batches"), [(0, []), (0.021, [5, 10, 15, 20]), (1, list(range(4, 24)))])
def test_it_reads_the_device_ten_times_a_second_at_most(lab, clock, kind, seconds, batches):
    assert batches_with_a_read(lab, clock, seconds, make(lab, kind)) == batches


@KINDS
def test_it_draws_no_more_often_than_its_refresh_rate(lab, clock, kind):
    by_second = kind == "RichProgressBar" and RELEASE >= (2, 6)
    batches = batches_with_a_read(lab, clock, 0.21, make(lab, kind, refresh_rate=1 if by_second else 5))
    assert batches == ([5, 10, 15, 20] if by_second else [4, 9, 14, 19])


@KINDS
@pytest.mark.parametrize("change", ["subclass", "method", "class", "audit"])
def test_any_other_bar_and_audit_mode_draw_each_batch(lab, clock, monkeypatch, kind, change):
    bar = make(lab, kind, type("Own", (getattr(lab.callbacks, kind),), {}) if change == "subclass" else None)
    if change == "method":
        bar.get_metrics = bar.get_metrics
    if change == "class":
        hook = type(bar).on_train_batch_end
        monkeypatch.setattr(type(bar), "on_train_batch_end", functools.wraps(hook)(lambda *given: hook(*given)))
    options = {"mode": "audit" if change == "audit" else "fix"}
    assert batches_with_a_read(lab, clock, 0, bar, logfix=options) == list(range(4, 24))


@KINDS
def test_other_code_still_sees_each_batchs_value(lab, clock, kind):
    seen = []
    look = callback(on_train_batch_end=lambda _, trainer, *rest: seen.append(trainer.progress_bar_metrics["t"]))
    fit(lab, logs(prog_bar=True), 6, make(lab, kind), look)
    assert seen == [0, 1, 2, 3, 4, 5]


@KINDS
@pytest.mark.parametrize(("end", "done"), [("epoch", 9), ("stop", 7), ("error", 6), ("no length", 9)])
def test_its_last_line_has_the_last_batch(lab, clock, capsys, kind, end, done):
    def step(self, batch, i):
        assert not (end == "error" and i == 6)
        self.log("t", batch.mean() + 1, prog_bar=True)
        self.trainer.should_stop = end == "stop" and i == 6

    batches = (batch for batch in data(9)) if end == "no length" else data(9)
    with contextlib.suppress(AssertionError):
        lab.trainer(make(lab, kind)).fit(lab.module(training_step=step), batches)
    line = [line for line in re.split(r"[\r\n]", capsys.readouterr().out) if line.startswith("Epoch 0")][-1]
    assert re.search(rf"\b{done}(/|it)", line) and re.search(rf"\bt(=|: ){done}\b", line)


@KINDS
@pytest.mark.parametrize("rate", [1, 2])
def test_its_count_is_stocks_at_each_validation(lab, clock, kind, rate):
    def counts(logfix):
        bar, seen = make(lab, kind, refresh_rate=rate), []
        count = "n" if kind == "TQDMProgressBar" else "completed"
        look = callback(on_validation_epoch_start=lambda *_: seen.append(getattr(bar.train_progress_bar, count)))
        fit(lab, logs(prog_bar=True), 15, bar, look, validation=1, val_check_interval=5, max_epochs=2, logfix=logfix)
        return seen

    assert counts(True) == counts(False)
    assert counts(True)[1:3] == [10, 15]


@KINDS
@pytest.mark.parametrize("rate", [3, 20])
def test_its_last_count_under_max_steps_is_stocks(lab, clock, capsys, kind, rate):
    def count(logfix):
        fit(
            lab, logs(prog_bar=True), 13, make(lab, kind, refresh_rate=rate), max_epochs=-1, max_steps=21, logfix=logfix
        )
        return re.findall(r"Epoch 1.*? (\d+/\d+)", capsys.readouterr().out)[-1]

    assert count(True) == count(False)


def test_it_catches_up_before_a_resumed_epochs_validation(lab, clock):
    save = callback(on_train_batch_end=lambda _, trainer, *rest: rest[-1] == 3 and trainer.save_checkpoint("cut.ckpt"))
    fit(lab, logs(prog_bar=True), 13, save)
    bar, seen = make(lab, "TQDMProgressBar", refresh_rate=3), []
    module = lab.module(
        training_step=lambda self, batch, i: self.log("t", float(min(i, 11)), prog_bar=True),
        validation_step=lambda *_: seen.append(bar.train_progress_bar.postfix),
    )
    lab.trainer(bar).fit(module, data(13), data(1), ckpt_path="cut.ckpt")
    assert re.search(r"\bt=11\b", seen[-1])


def test_its_keys_stand_in_the_order_in_which_they_were_first_logged(lab, clock):
    def step(self, batch, i):
        for name, batches in {"a": range(9), "b": range(2, 9), "c": [4]}.items():
            if i in batches:
                self.log(name, 1.0, prog_bar=True)

    assert list(fit(lab, step, 9, make(lab, "TQDMProgressBar")).progress_bar_metrics) == ["a", "b", "c"]


@KINDS
@pytest.mark.skipif(RELEASE < (2, 1), reason="Lightning does not count the batches of `dataloader_iter` yet")
def test_its_last_count_is_stocks_when_a_step_takes_two_batches(lab, clock, capsys, kind):
    def count(logfix):
        class TakesTwo(type(lab.module())):
            def training_step(self, dataloader_iter):
                next(dataloader_iter), next(dataloader_iter)
                return self.weight * 1

        lab.trainer(make(lab, kind), logfix=logfix).fit(TakesTwo(), data(12))
        return re.findall(r"Epoch 0.*? (\d+/\d+)", capsys.readouterr().out)[-1]

    assert count(True) == count(False)


@pytest.mark.parametrize("kind", ["TQDMProgressBar", "RichProgressBar", "LogFixProgressBar"])
@pytest.mark.parametrize("stage", ["validate", "test"])
def test_an_evaluation_draws_on_the_timer_and_ends_at_each_total(lab, clock, kind, stage):
    bar = make(lab, kind, getattr(OURS, kind, None))
    name, counts = {"validate": "val", "test": "test"}[stage], []

    def count():
        if kind != "RichProgressBar":
            return getattr(bar, f"{name}_progress_bar").n
        return bar.progress.tasks[getattr(bar, f"{name}_progress_bar_id")].completed

    def step(self, batch, i, dataloader_idx):
        clock[0] += 0.021
        draws.append(0)

    draws, hooks = [], {"validation_step": step, "test_step": step}
    hooks |= dict.fromkeys(("on_validation_epoch_end", "on_test_epoch_end"), lambda self: counts.append(count()))
    owner, method = (Progress, "update") if kind == "RichProgressBar" else (Tqdm, "display")
    stock = getattr(owner, method)
    with mock.patch.object(owner, method, lambda *args, **given: (draws.append(1), stock(*args, **given))[1]):
        getattr(lab.trainer(bar), stage)(lab.module(**hooks), [data(52), data(53)], verbose=False)
    assert counts == [53] and 105 / 6 < sum(draws) < 105 * 0.6
