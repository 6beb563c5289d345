"""A fault in a rule, the report, the history or audit mode never ends a run. But an unchecked run fails `strict`."""

import math
import warnings

import pytest
import torch
from support import EPOCH_ONLY, callback, fit, found, logs
from torch.utils.data import DataLoader

from lightning_logfix import LogFixError, LogFixWarning
from lightning_logfix._audit.rules import RULES

BOTH = ("fix", "audit")
CHECKS = {
    "_audit.rules.key_collision.KeyCollision.start": BOTH,
    "_audit.rules.key_collision.KeyCollision.finding": BOTH,
    "_audit.observe.metric_updates_and_keys.MetricHistory.start": BOTH,
    "_lightning.trainer.view.TrainerView.all_metrics": BOTH,
    "_lightning.trainer.monitors_and_checkpoints.has_ranked": BOTH,
    "_lightning.run.fix_mode.find_paddings": ("fix",),
    "_lightning.run.audit_mode.find_paddings": ("audit",),
    "_audit.stock_comparison.StockComparison.start": ("audit",),
    "_audit.stock_comparison.StockComparison._compare": ("audit",),
    "_engine.audit_mode.ObservedTraining.start_batch": ("audit",),
    "_engine.audit_mode.ObservedTraining.end_module_hooks": ("audit",),
    "_engine.audit_mode.ObservedEvaluation.end_epoch_hooks": ("audit",),
    "_reduce.totals.Totals.fold": ("audit",),
    "_sync.exchange.Exchange.send": ("audit",),
}
OTHER_EXTRAS = {
    "_audit.report.output.Report.announce": BOTH,
    "_audit.report.output.Report.save": BOTH,
    "_audit.report.output.Report.print": BOTH,
    "_audit.report.output._write_atomically": BOTH,
    "_lightning.loggers.sinks.LoggerSink.show_report": BOTH,
    "_types.epoch_history.plain": BOTH,
}


def cases(places):
    return pytest.mark.parametrize(("place", "mode"), [(place, m) for place, modes in places.items() for m in modes])


@pytest.fixture
def crash(monkeypatch, faults):
    """Makes one of LogFix's functions raise, with its warnings turned into errors. Returns the list of its calls."""

    def install(place):
        calls = []

        def broken(*_, **__):
            calls.append(place)
            raise ZeroDivisionError("planted")

        monkeypatch.setattr(f"lightning_logfix.{place}", broken)
        return calls

    with warnings.catch_warnings():
        warnings.simplefilter("error", LogFixWarning)
        yield install
    faults.clear()


def fit_with_a_collision(lab, **options):
    def step(self, batch, i):
        self.log("t", batch.mean())
        self.log("v", batch.mean(), **EPOCH_ONLY)

    saving = lab.checkpoint(monitor="t", every_n_train_steps=2)
    fit(lab, step, [1, 3], saving, validation=[10, 30], max_epochs=2, logfix=options)


def assert_the_run_is_whole(lab):
    assert (lab.values("t"), lab.values("v")) == ([1, 3] * 2, [20, 2] * 2)
    assert sorted(path.name for path in lab.folder.glob("*.ckpt")) == ["2.ckpt", "4.ckpt"]


@cases(CHECKS | OTHER_EXTRAS)
def test_the_run_ends_well_and_the_fault_is_told(lab, crash, capsys, place, mode):
    calls = crash(place)
    fit_with_a_collision(lab, mode=mode)
    assert_the_run_is_whole(lab)
    assert calls
    assert "planted" in capsys.readouterr().err


@cases(CHECKS)
def test_a_crashed_check_fails_strict_when_the_run_is_over(lab, crash, place, mode):
    crash(place)
    with pytest.raises(LogFixError, match="not fully checked"):
        fit_with_a_collision(lab, mode=mode, strict=True)
    assert_the_run_is_whole(lab)


@pytest.mark.parametrize("place", ["_audit.report.output.Report.save", "_types.epoch_history.plain"])
def test_a_fault_outside_the_checks_passes_strict(lab, crash, place):
    calls = crash(place)
    fit_with_a_collision(lab, strict=True, ignore=["key-collision", "last-batch-monitor"])
    assert calls


def test_an_ignored_rule_that_crashes_passes_strict(lab, crash):
    crash("_audit.rules.key_collision.KeyCollision.start")
    fit_with_a_collision(lab, strict=True, ignore=["key-collision", "last-batch-monitor"])
    assert_the_run_is_whole(lab)


@pytest.mark.parametrize("mode", BOTH)
def test_the_other_rules_go_on(lab, monkeypatch, faults, mode):
    for name in RULES.keys() - {"nonfinite-value"}:
        monkeypatch.setattr(RULES[name], "start", lambda self: 1 / 0)
    fit(lab, logs(), [math.nan], logfix={"mode": mode})
    assert set(found(lab)) == {("nonfinite-value", "t")}
    faults.clear()


@pytest.mark.parametrize("mode", BOTH)
@pytest.mark.parametrize(
    "spoil",
    [
        lambda history: history.update(t=None),
        lambda history: history.update(t=[point.value for point in history["t"]]),
        lambda history: history.update(note="text"),
    ],
    ids=["none", "bare-numbers", "own-entry"],
)
def test_a_history_that_the_user_has_changed_costs_no_checkpoint(lab, faults, spoil, mode):
    def before_last_epoch(self, trainer, module):
        if trainer.current_epoch == 1:
            spoil(lab.logfix.history)

    extras = lab.checkpoint(), callback(on_train_epoch_start=before_last_epoch)
    fit(lab, logs(**EPOCH_ONLY), [1, 3], *extras, max_epochs=2, logfix={"mode": mode})
    resumed = lab.trainer(max_epochs=3, logfix={"mode": mode})
    resumed.fit(lab.module(training_step=logs(**EPOCH_ONLY)), DataLoader([5.0]), ckpt_path="4.ckpt")
    assert lab.values("t") == [5]
    faults.clear()


@pytest.mark.parametrize("mode", BOTH)
def test_a_batch_whose_attributes_raise_key_error_is_checked(lab, mode):
    class Batch(dict):
        __getattr__ = dict.__getitem__

    model = lab.module(
        training_step=lambda self, batch, i: self.log("t", batch.x.mean(), **EPOCH_ONLY),
        transfer_batch_to_device=lambda self, batch, *_: batch,
        on_after_batch_transfer=lambda self, batch, _: Batch(x=batch),
    )
    lab.trainer(logfix={"mode": mode, "strict": True}).fit(model, DataLoader(torch.tensor([1.0, 2, 6]), batch_size=2))
    assert lab.values("t") == [3]
