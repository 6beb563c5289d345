"""Checkpoint state: what it restores, and what happens when it is missing or damaged."""

import math
import os
import signal
import subprocess
import sys

import pytest
import torch
import torchmetrics
from support import (
    EPOCH_ONLY,
    NAMESPACE,
    RELEASE,
    ROOT,
    StatefulBatches,
    callback,
    fit,
    found,
    logs,
    needs_torchmetrics_1,
)
from torchmetrics import CatMetric, MeanMetric, MetricCollection, PearsonCorrCoef, SumMetric
from torchmetrics.classification import MulticlassAccuracy

from lightning_logfix import LogFix, LogFixError, LogFixWarning
from lightning_logfix._known_faults.cases.ranks_resume_monitors import counted_collectives
from lightning_logfix._known_faults.lab import data

VERSION_1 = ROOT / "tests" / "fixtures" / "state_v1.pt"
WHOLE = {"t": 2.5, "n": 10, "mean": 2.5, "sum": 10, "by_hand": 10, "after": 10}


def model(lab, crash_at=None, scale=1):
    """Logs the batch's number, from 1, in each way that has state."""

    def step(self, batch, i):
        value = torch.tensor((i + 1.0) * scale)
        self.both.update(value)
        self.own.update(value)
        self.log("t", value, **EPOCH_ONLY)
        self.log("n", value, reduce_fx="sum", **EPOCH_ONLY)
        self.log_dict(self.both, **EPOCH_ONLY)
        if i == crash_at:
            raise OSError

    def epoch_end(self):
        self.log("by_hand", self.own.compute().sum())
        self.own.reset()

    return lab.module(
        training_step=step,
        on_train_batch_end=lambda self, out, batch, i: self.log(
            "after", (i + 1) * scale, reduce_fx="sum", **EPOCH_ONLY
        ),
        on_train_epoch_end=epoch_end,
        both=MetricCollection({"mean": MeanMetric(), "sum": SumMetric()}),
        own=CatMetric(),
    )


def epoch_rows(lab):
    return [{name: value for name, value in row.items() if name != "epoch"} for _, row in lab.rows]


def cut(lab, step=2, **arguments):
    lab.trainer(lab.checkpoint(every_n_train_steps=1), **arguments).fit(model(lab), data(4))
    return lab.folder / f"{step}.ckpt"


@pytest.mark.parametrize("step", [1, 2, 3])
def test_mid_epoch_resume_gives_the_whole_epoch(lab, step):
    path = cut(lab, step)
    assert "LogFix" in torch.load(path, weights_only=True)["callbacks"]
    lab.trainer(max_epochs=2).fit(model(lab), data(4), ckpt_path=path)
    assert epoch_rows(lab) == [WHOLE] * 2
    assert [x for x, _ in lab.rows] == [3, 7]
    assert not lab.logfix.findings


def test_first_batch_counts_once_where_a_validation_comes_before_its_second_run(lab):
    """As happens before 2.5."""
    fit(lab, logs(**EPOCH_ONLY), [3, 3, 3], lab.checkpoint(every_n_train_steps=1), validation=[5])
    module = lab.module(training_step=lambda s, b, i: s.log("t", 3.0 + 3 * i, **EPOCH_ONLY), validation_step=logs("v"))
    lab.trainer().fit(module, data(3), data([5]), ckpt_path="1.ckpt")
    assert lab.values("t") == [(3 + 6 + 9) / 3]


def test_checkpoint_from_a_logger_that_is_writing_the_epochs_last_step(lab):
    """The batches are over, but a resume runs the epoch's end hooks, which need the Metrics."""
    trainer, module = lab.trainer(log_every_n_steps=9), model(lab)
    type(module).on_train_batch_start = lambda self, batch, i: self.log("index", float(i))
    trainer.logger.log_metrics = lambda metrics, step: "index" in metrics and trainer.save_checkpoint("late.ckpt")
    trainer.fit(module, data(4))
    resumed = lab.trainer()
    resumed.fit(model(lab), data(4), ckpt_path="late.ckpt")
    assert lab.values("by_hand") == [{4: 10, 5: 15}[resumed.global_step]]  # Lightning may add a fifth batch


def test_checkpoint_from_a_crash_in_the_step(lab):
    with pytest.raises(OSError):
        lab.trainer(lab.callbacks.OnExceptionCheckpoint(lab.folder, "crash")).fit(model(lab, crash_at=2), data(4))
    lab.trainer().fit(model(lab), data(4), ckpt_path=lab.folder / "crash.ckpt")
    assert (epoch_rows(lab), lab.rows[0][0]) == ([WHOLE], 3)


def test_checkpoint_saved_after_max_steps_stopped_the_epoch(lab):
    trainer = lab.trainer(max_steps=2)
    trainer.fit(lab.module(training_step=lambda s, b, i: s.log("t", i + 1, **EPOCH_ONLY)), data(4))
    trainer.save_checkpoint("stopped.ckpt")
    seen = []

    def step(self, batch, i):
        seen.append(i + 1)
        self.log("t", i + 1, **EPOCH_ONLY)

    lab.trainer(max_steps=4, max_epochs=-1).fit(lab.module(training_step=step), data(4), ckpt_path="stopped.ckpt")
    assert lab.values("t") == [{3: 2.5, 1: 1.5}[seen[0]]]  # Lightning goes on with the epoch, or starts another


@pytest.mark.skipif(RELEASE < (2, 2), reason="Lightning restores dataloaders from 2.2 on")
def test_stateful_loader_resumes_without_a_warning(lab, recwarn):
    module = {"training_step": logs(**EPOCH_ONLY)}
    lab.trainer(lab.checkpoint(every_n_train_steps=2)).fit(lab.module(**module), StatefulBatches([1, 2, 4, 8, 15]))
    lab.trainer().fit(lab.module(**module), StatefulBatches([1, 2, 4, 8, 15]), ckpt_path="2.ckpt")
    assert lab.values("t") == [6]
    assert not [warning for warning in recwarn if warning.category is LogFixWarning]


def test_loader_without_state_warns_once(lab):
    path = cut(lab)
    with pytest.warns(LogFixWarning) as caught:
        lab.trainer(max_epochs=2).fit(model(lab), data(4), ckpt_path=path)
    assert ["starts over" in str(warning.message) for warning in caught].count(True) == 1


def test_nonfinite_values_before_the_checkpoint_are_remembered(lab):
    module = {"training_step": lambda self, batch, i: self.log("t", 1.0 if i % 3 else math.nan, **EPOCH_ONLY)}
    lab.trainer(lab.checkpoint(every_n_train_steps=2), log_every_n_steps=9).fit(lab.module(**module), data(4))
    lab.trainer().fit(lab.module(**module), data(4), ckpt_path="2.ckpt")
    assert "2 times, first in epoch 0, batch 0" in lab.logfix.findings[0].message


def test_a_counter_in_the_modules_own_state_survives_a_resume_at_the_last_batch(lab):
    def counting():
        made = lab.module(
            training_step=lambda self, *_: (self.n.update(1), self.log("n", self.n.compute())), n=SumMetric()
        )
        made.n.persistent(True)
        return made

    lab.trainer(lab.checkpoint(every_n_train_steps=2)).fit(counting(), data(2))
    lab.trainer(max_epochs=2).fit(counting(), data(2), ckpt_path="2.ckpt")
    assert lab.values("n")[-1] == 4


@needs_torchmetrics_1
def test_a_running_window_resumes(lab):
    def windowed():
        def step(self, batch, i):
            self.window.update([1.0, 2.0, 30.0][i])
            self.log("w", self.window, **EPOCH_ONLY)

        return lab.module(training_step=step, window=torchmetrics.RunningMean(3))

    lab.trainer(lab.checkpoint(every_n_train_steps=2)).fit(windowed(), data(3))
    lab.trainer().fit(windowed(), data(3), ckpt_path="2.ckpt")
    assert lab.values("w") == [11]


def test_a_metric_of_another_shape_is_withheld(lab):
    def classifier(classes):
        def step(self, batch, i):
            self.acc.update(batch.long(), batch.long())
            self.log("acc", self.acc, **EPOCH_ONLY)

        return lab.module(training_step=step, acc=MulticlassAccuracy(classes, average="weighted"))

    lab.trainer(lab.checkpoint(every_n_train_steps=2)).fit(classifier(3), data(3))
    with pytest.warns(LogFixWarning, match=r"no value of the Metric `self\.acc`"):
        lab.trainer(max_epochs=2).fit(classifier(5), data(3), ckpt_path="2.ckpt")
    assert lab.values("acc") == [1]


def test_history_and_last_values_come_back(lab):
    fit(lab, logs(), 2, lab.checkpoint(), validation=[5], max_epochs=2)
    seen = []
    reader = callback(on_train_start=lambda self, trainer, _: seen.append(dict(trainer.callback_metrics)))
    lab.trainer(reader, max_epochs=3).fit(lab.module(validation_step=logs("v")), data(2), data([7]), ckpt_path="4.ckpt")
    assert seen == [{"t": 1, "v": 5}]
    assert lab.logfix.history["v"] == [(0, 1, 5), (1, 3, 5), (2, 5, 7)]


def test_evaluating_a_checkpoint_ignores_its_sums(lab):
    path = cut(lab)
    trainer = lab.trainer()
    tested = model(lab)
    type(tested).test_step = logs()
    assert trainer.test(tested, data([9]), ckpt_path=path, verbose=False) == [{"t": 9}]
    assert trainer.callback_metrics == {"t": 9}


def test_changed_reduction_withholds_the_value_and_spares_its_monitor(lab):
    path = cut(lab)
    with pytest.warns(LogFixWarning, match=r"no value of 'n'.*'sum' to 'mean'"):
        trainer = lab.trainer(
            lab.callbacks.EarlyStopping("n"), max_epochs=2, logfix={"keys": {"n": {"reduce_fx": "mean"}}}
        )
        trainer.fit(model(lab), data(4), ckpt_path=path)
    assert (lab.values("n"), lab.values("t")) == ([2.5], [2.5, 2.5])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: state.update(version=99), "version 99.*Upgrade"),
        (lambda state: state.pop("progress"), "damaged"),
        (lambda state: state.pop("version"), "damaged"),
        (lambda state: state["progress"]["sums"][0]["totals"].popitem(), "damaged"),
    ],
)
def test_unknown_or_damaged_state_is_refused(lab, damage, message):
    checkpoint = torch.load(cut(lab), weights_only=True)
    damage(checkpoint["callbacks"]["LogFix"])
    torch.save(checkpoint, "damaged.ckpt")
    with pytest.raises(LogFixError, match=message):
        lab.trainer().fit(model(lab), data(4), ckpt_path="damaged.ckpt")


@needs_torchmetrics_1  # for the names of the states in the file
def test_version_1_state_opens_whole(lab):
    """The fixture is LogFix's entry in a checkpoint of `model`, from epoch 1 after its second batch."""
    checkpoint = torch.load(cut(lab, 6, max_epochs=2, logfix=False), weights_only=True)
    checkpoint["callbacks"]["LogFix"] = torch.load(VERSION_1, weights_only=True)
    torch.save(checkpoint, "old.ckpt")
    lab.trainer(max_epochs=2).fit(model(lab), data(4), ckpt_path="old.ckpt")
    assert epoch_rows(lab) == [WHOLE]
    assert lab.logfix.history["t"] == [(0, 3, 2.5), (1, 7, 2.5)]


@pytest.mark.slow
def test_checkpoint_resumes_where_logfix_is_not_installed(lab):
    fit(lab, logs(**EPOCH_ONLY), 2, lab.checkpoint())
    program = f"""
import sys, torch, {NAMESPACE} as L
class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
    def training_step(self, batch, i): return self.weight * 1
    def configure_optimizers(self): return torch.optim.SGD(self.parameters(), lr=1)
trainer = L.Trainer(max_epochs=2, logger=False, accelerator="cpu")
sys.modules["lightning_logfix"] = None
trainer.fit(Model(), torch.utils.data.DataLoader([0, 0]), ckpt_path="2.ckpt")
assert trainer.global_step == 4
"""
    assert subprocess.run([sys.executable, "-c", program], timeout=120).returncode == 0


def test_run_begun_without_logfix_keeps_the_step_axis(lab):
    module = {"training_step": logs(**EPOCH_ONLY), "validation_step": logs("v", on_step=True)}
    for epochs, logfix, path in ((2, False, None), (3, True, "8.ckpt"), (4, True, "12.ckpt")):
        trainer = lab.trainer(lab.checkpoint(), max_epochs=epochs, logfix=logfix, logger=lab.tensorboard())
        trainer.fit(lab.module(**module), data(4), data(2), ckpt_path=path)
    assert [x for x, _ in lab.tensorboard_points("t")] == [3, 7, 11, 15]
    assert [x for x, _ in lab.tensorboard_points("v_step")] == list(range(8))


def test_stocks_mid_epoch_checkpoint_is_reported_as_partial(lab):
    path = cut(lab, 3, logfix=False)
    lab.trainer().fit(model(lab), data(4), ckpt_path=path)
    assert found(lab)["partial-epoch", "t"].correct is None


def test_state_can_be_moved_by_hand(lab):
    fit(lab, logs(**EPOCH_ONLY), [4])
    other = LogFix()
    other.load_state_dict(lab.logfix.state_dict())
    assert other.state_dict() == lab.logfix.state_dict()
    assert other.history == {"t": [(0, 0, 4)]}


def killed(lab):
    def kill(self, trainer, module, batch, i):
        if i == 2:
            os.kill(os.getpid(), signal.SIGKILL)

    lab.trainer(callback(on_train_batch_start=kill), lab.checkpoint(every_n_train_steps=2)).fit(model(lab), data(4))


def test_killed_process_resumes(lab, on_ranks):
    assert on_ranks(killed, 1, may_fail=True, folder=lab.folder)[0].kind == "crashes"
    lab.trainer().fit(model(lab), data(4), ckpt_path="2.ckpt")
    assert epoch_rows(lab) == [WHOLE]


def first_half(lab):
    lab.trainer(lab.checkpoint(every_n_train_steps=2)).fit(model(lab, scale=1 + 9 * lab.rank), data(4))


def second_half(lab):
    lab.trainer().fit(model(lab, scale=1 + 9 * lab.rank), data(4), ckpt_path="2.ckpt")
    return epoch_rows(lab)[0]


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_world_size_may_change(lab, on_ranks, ranks):
    on_ranks(first_half, 2, folder=lab.folder)
    rows = on_ranks(second_half, ranks, folder=lab.folder)
    seen = [1, 2, 10, 20] + [value * (1 + 9 * rank) for rank in range(ranks) for value in (3, 4)]
    for row in rows:
        assert [row[name] for name in ("t", "mean", "sum")] == pytest.approx([sum(seen) / len(seen)] * 2 + [sum(seen)])
    assert [row["n"] for row in rows] == {1: [40], 2: [10, 100], 3: [10, 100, 133]}[ranks]


def correlation(lab):
    def step(self, batch, i):
        self.r.update(torch.tensor([0.0, 1.0, i]), torch.tensor([0.0, 1.0, lab.rank]))

    module = {"on_train_epoch_end": lambda self: self.log("r", self.r), "r": PearsonCorrCoef()}
    path = "2.ckpt" if lab.ranks == 1 else None
    trainer = lab.trainer(lab.checkpoint(every_n_train_steps=2))
    trainer.fit(lab.module(training_step=step, **module), data(4), ckpt_path=path)
    return lab.values("r")


def test_metric_that_cannot_be_merged_over_ranks_is_withheld(lab, on_ranks):
    assert len(on_ranks(correlation, 2, folder=lab.folder)[0]) == 1
    with pytest.warns(LogFixWarning, match="cannot be merged over ranks"):
        assert correlation(lab) == []


def crash(lab):
    saver = lab.callbacks.OnExceptionCheckpoint(lab.folder, "crash")
    marks = []
    counter = callback(on_train_batch_start=lambda *_: marks.append(len(calls)))
    with counted_collectives() as calls, pytest.raises(OSError):
        lab.trainer(counter, saver).fit(model(lab, crash_at=2), data(4))
    lab.trainer(lab.callbacks.EarlyStopping("t"), max_epochs=2).fit(model(lab), data(4), ckpt_path="crash.ckpt")
    return "allgather" in calls[marks[-1] :], lab.values("t"), lab.values("mean"), lab.values("by_hand")


def test_crash_on_several_ranks_marks_the_sums_incomplete(lab, on_ranks):
    assert on_ranks(crash, folder=lab.folder) == [(False, [2.5], [2.5], [20])] * 2
    assert not torch.load("crash.ckpt", weights_only=True)["callbacks"]["LogFix"]["progress"]["complete"]
