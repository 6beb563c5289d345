"""A hook starts another run, with the same Trainer or the same LogFix object."""

import json
import math
from itertools import product

import pytest
from support import EPOCH_ONLY, L, found, logs

from lightning_logfix._known_faults.lab import data

HOOKS = ["on_fit_start", "on_train_start", "on_validation_end", "on_train_epoch_end", "on_train_end", "on_fit_end"]
INNER_HOOKS = ["on_train_epoch_start", "on_train_batch_end"]  # stock fails there unless the Trainer is another
# On the module, because a nested run makes its Trainer forget the dataloaders that `fit` was given.
LOADERS = {"train_dataloader": lambda self: data([10, 20, 60]), "val_dataloader": lambda self: data([1, 3])}


def step(self, batch, i):
    self.log("t", batch.mean())
    self.log("mean", batch.mean(), **EPOCH_ONLY)
    self.log("bad", math.nan if self.current_epoch == i == 0 else 1.0, **EPOCH_ONLY)


def fit_around(lab, hook, nested, logfix, **hooks):
    """Two epochs of one step. `nested(trainer, module)` runs in the hook's first call; returns its results."""
    results = []

    def once(self, *_):
        if not results:
            results.append(None)
            trainer, name = self.trainer, self._current_fx_name
            state = dict(vars(trainer.state))
            results[0] = nested(trainer, self)
            vars(trainer.state).update(state)
            self.trainer, self._current_fx_name = trainer, name

    hooks = {"training_step": step, "validation_step": logs("v"), "test_step": logs("tested"), **hooks, hook: once}
    trainer = lab.trainer(accumulate_grad_batches=3, max_epochs=2, logfix=logfix)
    trainer.fit(lab.module(**hooks, **LOADERS))
    return results[0]


def in_same_trainer(trainer, module):
    return trainer.test(module, data([4, 8]), verbose=False)


def other_trainer(trainer, **arguments):
    quiet = {"enable_progress_bar": False, "enable_checkpointing": False, "enable_model_summary": False}
    return L.Trainer(accelerator="cpu", logger=False, callbacks=list(trainer.callbacks), **quiet, **arguments)


def in_other_trainer(trainer, module):
    return other_trainer(trainer).test(module, data([4, 8]), verbose=False)


@pytest.mark.parametrize("mode", ["fix", "audit"])
@pytest.mark.parametrize(
    ("hook", "nested"), [*product(HOOKS, [in_same_trainer]), *product(HOOKS + INNER_HOOKS, [in_other_trainer])]
)
def test_the_fit_goes_on_with_its_values_history_and_findings(lab, hook, nested, mode):
    stock_log = L.LightningModule.log
    assert fit_around(lab, hook, nested, {"mode": mode}) == [{"tested": 6}]
    assert (lab.values("t"), lab.values("v")) == ([30, 30] if mode == "fix" else [60, 60], [2, 2])
    assert lab.values("mean") == [point.value for point in lab.logfix.history["mean"]] == [30, 30]
    assert set(found(lab)) - {("last-micro-batch", "t")} == {("nonfinite-value", "bad")}
    assert L.LightningModule.log is stock_log


@pytest.mark.parametrize("hook", HOOKS)
def test_stock_keeps_the_last_micro_batch_around_a_nested_test(lab, hook):
    assert fit_around(lab, hook, in_same_trainer, False) == [{"tested": 6}]
    assert (lab.values("t"), lab.values("mean"), lab.values("v")) == ([60, 60], [30, 30], [2, 2])


@pytest.mark.parametrize("nested", [in_same_trainer, in_other_trainer])
def test_findings_of_both_runs_are_kept_and_saved(lab, nested):
    fit_around(lab, "on_train_epoch_end", nested, True, test_step=lambda self, *_: self.log("tested", math.inf))
    assert set(found(lab)) == {("nonfinite-value", "bad"), ("nonfinite-value", "tested")}
    saved = json.loads((lab.folder / "logfix-report.json").read_text())
    assert {finding["key"] for finding in saved["findings"]} == {"bad", "tested"}


@pytest.mark.parametrize("mode", ["fix", "audit"])
def test_a_nested_fit_of_a_probe_leaves_the_history_alone(lab, mode):
    def fit_probe(trainer, module):
        probe = other_trainer(trainer, max_epochs=1)
        probe.fit(lab.module(training_step=logs("mean", **EPOCH_ONLY)), data([4, 8]))
        return float(probe.callback_metrics["mean"])

    assert fit_around(lab, "on_train_epoch_end", fit_probe, {"mode": mode}) == 6
    assert [point.value for point in lab.logfix.history["mean"]] == lab.values("mean") == [30, 30]


@pytest.mark.parametrize("logfix", [False, True, {"mode": "audit"}], ids=["stock", "fix", "audit"])
@pytest.mark.parametrize("kind", ["validate", "predict", "failing test"])
def test_other_kinds_of_nested_run(lab, kind, logfix):
    def nested(trainer, module):
        if kind == "failing test":
            with pytest.raises(ZeroDivisionError):
                other_trainer(trainer).test(module, data(1))
        elif kind == "predict":
            trainer.predict(module, data(1))
        else:
            other_trainer(trainer).validate(module, data([7]), verbose=False)

    hooks = {"test_step": lambda *_: 1 / 0, "predict_step": lambda *_: 0}
    fit_around(lab, "on_train_epoch_end", nested, logfix, **hooks)
    assert lab.values("t") == ([30, 30] if logfix is True else [60, 60])
    assert (lab.values("mean"), lab.values("v")) == ([30, 30], [2, 2])


@pytest.mark.parametrize("logfix", [False, True, {"mode": "audit"}], ids=["stock", "fix", "audit"])
def test_a_monitor_finds_its_key_after_a_nested_test(lab, logfix):
    def test_now(self):
        state = dict(vars(self.trainer.state))
        in_same_trainer(self.trainer, self)
        vars(self.trainer.state).update(state)
        self._current_fx_name = "on_train_epoch_end"
        self.log("late", 5.0)

    stopping = [lab.callbacks.EarlyStopping("mean"), lab.callbacks.EarlyStopping("late")]
    hooks = {"training_step": logs("mean", **EPOCH_ONLY), "test_step": logs("tested"), "on_train_epoch_end": test_now}
    lab.trainer(*stopping, max_epochs=2, logfix=logfix).fit(lab.module(**hooks, **LOADERS))
    assert [float(monitor.best_score) for monitor in stopping] == [30, 5]
