"""Lightning's own callbacks and tools, and Optuna's, beside LogFix."""

from importlib import import_module

import pytest
import torch
from support import EPOCH_ONLY, NAMESPACE, RELEASE, fit, logs

from lightning_logfix._known_faults.lab import data


def test_monitors_that_write_to_loggers_directly(lab):
    monitors = [lab.callbacks.LearningRateMonitor(), lab.callbacks.DeviceStatsMonitor(cpu_stats=True)]
    schedule = {
        "configure_optimizers": lambda s: (
            [o := torch.optim.SGD(s.parameters(), lr=1)],
            [torch.optim.lr_scheduler.StepLR(o, 1, 0.5)],
        )
    }
    fit(lab, logs(), 4, *monitors, module=schedule, max_epochs=2, log_every_n_steps=2)
    assert lab.values("lr-SGD") == [1, 0.5]
    assert [x for x, row in lab.rows if any("on_train_batch_end/cpu_percent" in tag for tag in row)] == [1, 3, 5, 7]
    assert lab.points("t") == [(1, 1), (3, 3), (5, 1), (7, 3)]


@pytest.mark.skipif(RELEASE < (2, 2), reason="ThroughputMonitor came with 2.2")
def test_throughput_monitor(lab):
    fit(lab, logs(), 4, lab.callbacks.ThroughputMonitor(batch_size_fn=len), log_every_n_steps=2)
    assert (lab.values("train/samples"), lab.values("t")) == ([2, 4], [1, 3])


def test_accumulation_scheduler(lab):
    fit(lab, logs(), 4, lab.callbacks.GradientAccumulationScheduler({0: 4, 1: 2}), max_epochs=2)
    assert lab.points("t") == [(0, 1.5), (1, 0.5), (2, 2.5)]


def test_weight_averaging_with_its_extra_batch_norm_epoch(lab):
    def run(logfix):
        swa = lab.callbacks.StochasticWeightAveraging(0.1, swa_epoch_start=2)
        trainer = fit(
            lab, logs(on_epoch=True), [1, 3], swa, module={"norm": torch.nn.BatchNorm1d(1)}, max_epochs=3, logfix=logfix
        )
        return trainer.lightning_module.weight.item(), lab.values("t_epoch")

    assert run(True) == run(False)
    assert lab.values("t_epoch") == [2] * 4


def test_plateau_scheduler_and_early_stopping_get_the_reduced_value(lab):
    def optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=1)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, factor=0.5)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "v"}}

    module = {"configure_optimizers": optimizers, "validation_step": lambda s, b, i: s.log("v", b.mean(), batch_size=i)}
    stopper = lab.callbacks.EarlyStopping("v", patience=2)
    trainer = fit(lab, logs(), 1, stopper, validation=[float("nan"), 4], module=module, max_epochs=9)
    assert (stopper.best_score, trainer.current_epoch, trainer.optimizers[0].param_groups[0]["lr"]) == (4, 3, 0.25)


@pytest.mark.parametrize("tool", ["lr_find", "scale_batch_size", "callback"])
def test_tuner_leaves_no_trace(lab, tool):
    def step(self, batch, i):
        if self.trainer.max_steps < 0:
            seen.setdefault(self.current_epoch, []).extend(batch.tolist())
        self.log("t", batch.mean(), on_epoch=True)
        self.log("f1", float("nan") if self.trainer.max_steps > 0 else 0.0)

    def loader(self):
        return data(8, self.batch_size)

    seen = {}
    model = lab.module(training_step=step, train_dataloader=loader, batch_size=2, lr=1.0)
    finder = [lab.callbacks.LearningRateFinder(num_training_steps=5, update_attr=False)] if tool == "callback" else []
    trainer = lab.trainer(*finder, logger=lab.tensorboard(), max_epochs=2)
    if not finder:
        arguments = {"num_training": 5} if tool == "lr_find" else {"max_trials": 2}
        getattr(import_module(f"{NAMESPACE}.tuner").Tuner(trainer), tool)(model, **arguments)
    seen.clear()
    trainer.fit(model)
    means = [(epoch, sum(values) / len(values)) for epoch, values in seen.items()]  # 2.3 skips a batch after the finder
    assert lab.tensorboard_points("t_epoch", hidden_too=True) == means
    assert lab.tensorboard_points("t_step", hidden_too=True)[0][0] == 0
    assert (len(lab.logfix.history["t"]), lab.logfix.findings) == (2, [])


@pytest.mark.skipif(NAMESPACE != "lightning.pytorch", reason="Optuna's callback serves one namespace")
def test_optuna_prunes_on_logfixs_value(lab):
    optuna = pytest.importorskip("optuna")
    PyTorchLightningPruningCallback = pytest.importorskip("optuna_integration").PyTorchLightningPruningCallback

    def objective(trial):
        module = {"validation_step": lambda s, b, i: s.log("v", b.mean() + s.current_epoch, batch_size=i)}
        pruning = PyTorchLightningPruningCallback(trial, "v")
        fit(lab, logs(**EPOCH_ONLY), 1, pruning, validation=[float("nan"), 1], module=module, max_epochs=9)

    study = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(upper=2.5))
    study.optimize(objective, n_trials=1)
    assert (study.trials[0].state.name, study.trials[0].intermediate_values) == ("PRUNED", {0: 1, 1: 2, 2: 3})
    assert lab.values("v") == [1, 2, 3]
