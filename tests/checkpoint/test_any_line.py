"""A checkpoint or a Ctrl-C at any line of a fit.

A seeded sample of lines runs by default. LOGFIX_TEST_LINES=all takes each line once, and a number takes that many for
each test. LOGFIX_TEST_SEED picks other lines, and other passages through them. With `-s` each test prints its counts.
"""

import gc
import inspect
import math
import os
import random
import signal
import warnings
from collections import Counter, defaultdict
from contextlib import suppress
from itertools import count, zip_longest
from statistics import fmean
from types import SimpleNamespace

import pytest
import torch
from checkpoint.injection import Injector
from support import EPOCH_ONLY, RELEASE, callback
from torchmetrics import MeanMetric, SumMetric

from lightning_logfix import LogFixWarning
from lightning_logfix._known_faults.lab import data
from lightning_logfix._lightning.callbacks import timed_bar
from lightning_logfix._torchmetrics import state as metric_state

LINES = os.environ.get("LOGFIX_TEST_LINES", "16")
SEED = os.environ.get("LOGFIX_TEST_SEED", "0")
EPOCHS, BATCHES, WRITE_EVERY = 2, 5, 2
SUMMED = {"reduce_fx": "sum", **EPOCH_ONLY}

pytestmark = [pytest.mark.slow, *([pytest.mark.timeout(0)] if "LOGFIX_TEST_LINES" in os.environ else [])]


@pytest.fixture(autouse=True)
def bar_draws_every_other_batch(monkeypatch):
    """By the real clock, the slow fit that lists the lines would run some that the others skip."""
    ticks = count(step=0.6 * timed_bar.SECONDS_BETWEEN_DRAWS)
    monkeypatch.setattr(timed_bar, "time", SimpleNamespace(monotonic=lambda: next(ticks)))


@pytest.fixture(autouse=True)
def finalizers_run_before_the_next_test():
    yield
    gc.collect()


def value(epoch, batch):
    """A sum tells how often each batch is in it."""
    return 4.0**batch * (1 + 4 * epoch)


def epoch_values(epoch):
    total = sum(value(epoch, batch) for batch in range(BATCHES))
    sums = dict.fromkeys(("number", "by_hand", "late_number", "late_metric"), total)
    means = dict.fromkeys(("loss_epoch", "metric", "late_epoch"), total / BATCHES)
    return {**sums, **means, "val": (value(epoch, 0) + value(epoch, 1)) / 2, "val_metric": 5 * value(epoch, 0)}


def micro_batches(accumulate):
    """The values of each step."""
    epochs = [[value(epoch, batch) for batch in range(BATCHES)] for epoch in range(EPOCHS)]
    return [values[i : i + accumulate] for values in epochs for i in range(0, BATCHES, accumulate)]


def training_step(self, batch, i):
    number = value(self.current_epoch, i)
    self.trained.append((self.current_epoch, i))
    self.log("loss", torch.tensor(number), on_step=True, on_epoch=True, prog_bar=True)
    self.mean.update(number)
    self.log("number", number, **SUMMED)
    self.log("metric", self.mean, **EPOCH_ONLY)
    self.own.update(number)


def on_train_batch_end(self, outputs, batch, i):
    number = value(self.current_epoch, i)
    self.log("late", torch.tensor(number), on_step=True, on_epoch=True)
    self.late.update(number)
    self.log("late_number", number, **SUMMED)
    self.log("late_metric", self.late, **EPOCH_ONLY)


def on_train_epoch_end(self):
    self.ended.append(self.current_epoch)
    self.log("by_hand", self.own.compute())
    self.own.reset()


def validation_step(self, batch, i):
    self.log("val", value(self.current_epoch, i), prog_bar=True)
    self.checked.update(value(self.current_epoch, i))
    self.log("val_metric", self.checked)


def stretches(injector):
    """Each batch of the first epoch, its validation, and its end up to the next epoch's first batch."""

    def on_train_batch_start(self, trainer, module, batch, i):
        if trainer.current_epoch or i:
            injector.enter(None if trainer.current_epoch else f"batch {i}")

    def in_first_epoch(stretch):
        return lambda self, trainer, module: injector.enter(None if trainer.current_epoch else stretch)

    return callback(
        on_train_start=in_first_epoch("batch 0"),
        on_train_batch_start=on_train_batch_start,
        on_validation_start=in_first_epoch("validation"),
        on_validation_end=in_first_epoch("end"),
    )


class Search:
    """One configuration's runs. `counts` has the verdicts, and `wrong` says what was wrong."""

    def __init__(self, lab, accumulate):
        self.lab, self.accumulate = lab, accumulate
        self.counts, self.wrong, self._resumed = Counter(), [], {}
        self.undisturbed = self.fit(Injector([]))
        assert not self.wrong_points(self.undisturbed)
        assert {(epoch, tag) for epoch in range(EPOCHS) for tag in epoch_values(0)} == epoch_points(self.undisturbed)

    def fit(self, injector, *callbacks, ckpt_path=None):
        lab = self.lab
        hooks = (training_step, on_train_batch_end, on_train_epoch_end, validation_step)
        metrics = {"mean": MeanMetric(), "own": SumMetric(), "late": SumMetric(), "checked": SumMetric()}
        self.trainer = lab.trainer(
            stretches(injector),
            *callbacks,
            *([] if ckpt_path else [lab.callbacks.TQDMProgressBar()]),
            max_epochs=EPOCHS,
            accumulate_grad_batches=self.accumulate,
            log_every_n_steps=WRITE_EVERY,
            inference_mode=False,
        )
        module = lab.module(**{hook.__name__: hook for hook in hooks}, **metrics, trained=[], ended=[])
        with torch.enable_grad(), injector.watching():  # an interrupt can skip the end of a `no_grad` block
            self.trainer.fit(module, data(BATCHES), data(2), ckpt_path=ckpt_path)
        return lab.rows

    def lines(self, way):
        """Three in four of a sample are LogFix's own."""
        injector, generator = Injector(also=__name__), random.Random(f"{SEED} {way} {self.accumulate}")
        self.fit(injector)
        passages = defaultdict(list)
        for line in injector.seen:
            passages[line.module, line.number].append(line)
        lines = [generator.choice(same) for same in passages.values()]
        generator.shuffle(lines)
        if LINES == "all":
            return lines
        own = [line for line in lines if line.module.startswith("lightning_logfix")][: int(LINES) * 3 // 4]
        return own + [line for line in lines if not line.module.startswith("lightning_logfix")][: int(LINES) - len(own)]

    def wrong_points(self, rows, cut_step=None):
        """A step that was cut may have only the micro-batches from one side of the cut."""
        steps, found = micro_batches(self.accumulate), []
        for x, row in rows:
            for tag in row.keys() - {"epoch"}:
                if tag.endswith("_step"):
                    values = steps[x] if x < len(steps) else []
                    right = [fmean(values or [math.nan]), *(values if x == cut_step else [])]
                else:
                    right = [epoch_values(row["epoch"])[tag]]
                if not any(math.isclose(row[tag], number, rel_tol=1e-6) for number in right):
                    found.append(f"{tag} is {row[tag]} at {x}, not {right}")
        points = Counter((tag, x if tag.endswith("_step") else row["epoch"]) for x, row in rows for tag in row)
        # Before 2.5 a resume can run a validation a second time.
        once = {tag for tag, _ in points if tag != "epoch" and not (RELEASE < (2, 5) and tag.startswith("val"))}
        return found + [f"{tag} twice at {at}" for (tag, at), times in points.items() if times > 1 and tag in once]

    def resume(self, path):
        """What is wrong, and the epoch values that are withheld."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            rows = self.fit(Injector([]), ckpt_path=path)
        warned = any(w.category is LogFixWarning and "no value" in str(w.message) for w in caught)
        module, history = self.trainer.lightning_module, self.lab.logfix.history
        kept = [(p.step, {"epoch": p.epoch, tag: p.value}) for tag in epoch_values(0) for p in history.get(tag, [])]
        # What Lightning does not run has no value, as in stock: a validation that was due, an epoch's end that had
        # begun, and the whole of an epoch that was saved before its first batch.
        epochs = {0, *(epoch for epoch, _ in module.trained)}
        rows, kept = ([(x, row) for x, row in found if row.get("epoch", 0) in epochs] for found in (rows, kept))
        owed = {(epoch, tag) for epoch in epochs for tag in epoch_values(0)} - {(0, "val"), (0, "val_metric")}
        missing = owed - epoch_points(kept) - ({(0, "by_hand")} if 0 not in module.ended else set())
        cut_step = next((i // self.accumulate for epoch, i in module.trained if epoch == 0), None)
        wrong = self.wrong_points(rows, cut_step) or [f"in the history, {point}" for point in self.wrong_points(kept)]
        if missing and (not warned or any(epoch for epoch, _ in missing)):
            wrong.append(f"no value and no warning for {sorted(missing)}")
        return [f"resumed: {point}" for point in wrong], missing

    def judge(self, line, path, wrong):
        content = repr(torch.load(path, weights_only=True))
        if content not in self._resumed:  # most neighbouring lines give the same file
            self._resumed[content] = self.resume(path)
        wrong, missing = wrong + self._resumed[content][0], self._resumed[content][1]
        self.counts["wrong" if wrong else "withheld" if missing else "exact"] += 1
        if wrong:
            self.wrong.append(f"{line}: {'; '.join(wrong)}")

    def conclude(self, way, lines):
        print(f"\n{way}, accumulation {self.accumulate}: {dict(self.counts)} of {len(lines)} lines")
        if self.wrong:
            pytest.fail("\n".join(sorted(self.wrong)), pytrace=False)
        assert self.counts.total() >= 0.75 * len(lines)  # a few lines run only when a clock or a cache says so
        assert self.counts["exact"] > 0.25 * len(lines)  # withholding everything would pass otherwise


def epoch_points(rows):
    return {(row["epoch"], tag) for _, row in rows for tag in row if tag in epoch_values(0)}


def one_of_each_stretch(lines):
    by_stretch = defaultdict(list)
    for line in lines:
        by_stretch[line.stretch].append(line)
    return [list(filter(None, group)) for group in zip_longest(*by_stretch.values())]


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("way", ["handler", "tracer"])
def test_checkpoint_at_any_line_leaves_the_run_alone_and_resumes(lab, way, accumulate):
    search, saving = Search(lab, accumulate), []

    def save(*_):
        search.trainer.save_checkpoint(f"{saving[-1].stretch}.ckpt")

    def act(line):
        saving.append(line)
        signal.raise_signal(signal.SIGUSR2) if way == "handler" else save()

    before, lines = signal.signal(signal.SIGUSR2, save), search.lines(way)
    try:
        for group in one_of_each_stretch(lines):
            injector = Injector(group, act)
            if search.fit(injector) != search.undisturbed:  # find the line that did it
                guilty = [line for line in group if search.fit(Injector([line], act)) != search.undisturbed]
            else:
                guilty = None
            for line in injector.reached:
                changed = guilty is not None and (line in guilty or not guilty)
                search.judge(line, f"{line.stretch}.ckpt", ["the run that went on has other rows"] * changed)
    finally:
        signal.signal(signal.SIGUSR2, before)
    search.conclude(way, lines)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_ctrl_c_at_any_line_writes_no_wrong_row_and_resumes(lab, accumulate):
    def interrupt(line):
        raise KeyboardInterrupt

    search = Search(lab, accumulate)
    lines = search.lines("ctrl-c")
    for line in lines:
        injector = Injector([line], interrupt)
        with suppress(SystemExit):  # from 2.4 on
            search.fit(injector, lab.callbacks.OnExceptionCheckpoint(lab.folder, "last"))
        assert search.trainer.interrupted == bool(injector.reached), line
        if search.trainer.interrupted:
            trained = search.trainer.lightning_module.trained
            cut_step = trained[-1][1] // accumulate if trained else None
            search.judge(line, "last.ckpt", search.wrong_points(lab.rows, cut_step))
            os.remove("last.ckpt")
    search.conclude("ctrl-c", lines)


def test_checkpoint_at_each_line_that_puts_a_metric_back(lab):
    search, (source, first) = Search(lab, 2), inspect.getsourcelines(metric_state.preserved)
    injector = Injector(also=__name__)
    search.fit(injector)
    own = [line for line in injector.seen if line.module == metric_state.__name__ and line.passage == 1]
    lines = [line for line in own if first <= line.number < first + len(source)]
    for line in lines:
        rows = search.fit(Injector([line], lambda _: search.trainer.save_checkpoint("any.ckpt")))
        assert rows == search.undisturbed and "LogFix" in torch.load("any.ckpt", weights_only=True)["callbacks"]
    assert len(lines) > 4
