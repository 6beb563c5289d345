"""`self.log` in the hooks that end a run, which stock refuses."""

import pytest
import torch
from real_loggers import everywhere, real_loggers
from support import EPOCH_ONLY, Misconfiguration, callback, csv_rows, fit, logs
from torchmetrics import SumMetric

from lightning_logfix._known_faults.lab import data

FINAL = {"on_train_end": lambda self: self.log("final", 7.0)}


def test_one_row_at_the_last_step_in_every_logger(lab):
    other = callback(on_train_end=lambda self, *_: self.log("other", 8.0))
    with real_loggers(lab) as loggers:
        trainer = fit(lab, logs(**EPOCH_ONLY), 3, other, module=FINAL, max_epochs=2, logger=loggers.all)
    assert loggers.points("final") == everywhere([(5, 7)])
    assert csv_rows(loggers.csv)[2:] == [{"epoch": 1, "step": 5, "final": 7, "other": 8}]
    assert (trainer.callback_metrics["final"], lab.logfix.history["final"]) == (7, [(1, 5, 7)])
    assert "logged in `on_train_end`, which stock refuses" in [change.reason for change in lab.logfix.changes]
    assert not lab.logfix.findings


def test_on_fit_end_sees_it_and_may_log_too(lab):
    def on_fit_end(self):
        self.log("twice", 2 * self.trainer.callback_metrics["final"])

    fit(lab, logs(), 3, module={**FINAL, "on_fit_end": on_fit_end}, logfix={"x_axis": "samples"})
    assert (lab.points("final"), lab.points("twice")) == ([(3, 7)], [(3, 14)])


@pytest.mark.parametrize(("run", "name"), [("test", "test"), ("validate", "validation")])
def test_the_end_of_an_evaluation(lab, run, name):
    model = lab.module(**{f"{name}_step": logs("v"), f"on_{name}_end": FINAL["on_train_end"]})
    trainer = lab.trainer()
    for _ in range(2):
        assert getattr(trainer, run)(model, data([1]), verbose=False) == [{"v": 1}]
    assert (lab.values("v"), lab.values("final"), trainer.callback_metrics["final"]) == ([1, 1], [7, 7], 7)


def test_a_validation_inside_a_fit_is_no_end_of_a_run(lab):
    with pytest.raises(Misconfiguration, match=r"'final'.*on_validation_end"):
        fit(lab, logs(), 1, validation=1, module={"on_validation_end": FINAL["on_train_end"]})


def test_there_is_no_step_value_there(lab):
    with pytest.raises(Misconfiguration, match=r"'final'.*on_train_end.*on_step"):
        fit(lab, logs(), 1, module={"on_train_end": lambda self: self.log("final", 1.0, on_step=True)})


def test_audit_mode_leaves_it_refused(lab):
    with pytest.raises(Misconfiguration, match="on_train_end"):
        fit(lab, logs(), 1, module=FINAL, logfix={"mode": "audit"})


def test_a_compiled_module(lab):
    lab.trainer().fit(torch.compile(lab.module(training_step=logs(), **FINAL), backend="eager"), data(2))
    assert lab.points("final") == [(1, 7)]


def _on_ranks(lab):
    def on_train_end(self):
        self.log("mean", float(lab.rank), sync_dist=True)
        self.total.update(lab.rank + 1)
        self.log("total", self.total)
        if lab.rank == 0:
            self.log("alone", 5.0, rank_zero_only=True)

    fit(lab, logs(), 1, module={"on_train_end": on_train_end, "total": SumMetric()})
    return lab.rows[-1]


def test_on_ranks(on_ranks):
    assert on_ranks(_on_ranks)[0] == (0, {"mean": 0.5, "total": 3, "alone": 5, "epoch": 0})


@pytest.mark.filterwarnings("ignore:.*resum", "ignore:Resuming")
def test_a_finished_job_that_is_started_again_writes_it_at_the_same_x(lab):
    for path in (None, "4.ckpt"):
        trainer = lab.trainer(lab.checkpoint(every_n_train_steps=4))
        trainer.fit(lab.module(validation_step=logs("v"), **FINAL), data(4), data(1), ckpt_path=path)
        assert lab.points("final") == [(3, 7)]
