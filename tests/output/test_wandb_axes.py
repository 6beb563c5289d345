"""The axes that a real, offline W&B run ends up with."""

import pytest
from support import callback, fit, logs
from wandb_files import wandb_records

from lightning_logfix._regression.lab import data

wandb = pytest.importorskip("wandb")
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
            patch.setenv(name, str(tmp_path_factory.mktemp("wandb")))
        yield
        wandb.teardown()


@pytest.fixture
def make_logger(lab, service):
    yield lambda **arguments: lab.loggers.WandbLogger(save_dir=str(lab.folder), offline=True, **arguments)
    wandb.finish()
    wandb.tensorboard.unpatch()  # `sync_tensorboard` patches it for the whole process


def axes(lab):
    """Ends the run. Each name or pattern has the last axis that was set for it."""
    wandb.finish()
    defined = [record.metric for record in wandb_records(next(lab.folder.rglob("*.wandb")))]
    return {metric.name or metric.glob_name: metric.step_metric for metric in defined if metric.step_metric}


def validation_step(self, batch, i):
    self.log_dict(dict.fromkeys(("own", "val/own", "in_setup", "summarised", "plain"), batch.mean()))


def log_step_key_after_the_first_epoch(self):
    if self.current_epoch:
        self.log("step", 100.0)


def test_axes_that_the_user_sets_in_hooks_stay_in_all_runs(lab, make_logger):
    def define(self, trainer, module):
        run = trainer.logger.experiment
        run.define_metric("own", step_metric="tokens")
        run.define_metric("val/*", step_metric="tokens")
        run.define_metric("summarised", summary="min")

    def setup(self, stage):
        if stage == "fit":
            self.logger.experiment.define_metric("in_setup", step_metric="tokens")

    logger, module = make_logger(), {"validation_step": validation_step, "setup": setup}
    trainer = fit(lab, logs(), 2, callback(on_fit_start=define), validation=1, module=module, logger=logger)
    trainer.validate(lab.module(**module), data(1), verbose=False)
    assert "_metric_callback" not in vars(logger.experiment)
    found = axes(lab)
    assert (found["own"], found["in_setup"], found.get("val/own", found["val/*"])) == ("tokens",) * 3
    assert found["plain"] == found["summarised"] == "epoch"


def test_the_step_axis_leaves_alone_what_was_set_before_the_run(lab, make_logger):
    logger = make_logger()
    logger.experiment.define_metric("v", step_metric="tokens")
    fit(lab, logs(), 2, validation=1, logger=logger, logfix={"epoch_axis": "step"})
    assert axes(lab)["v"] == "tokens"


@pytest.mark.parametrize(("synced", "axis"), [(False, "trainer/global_step"), (True, "global_step")])
def test_a_key_that_leaves_the_epoch_axis_gets_the_loggers_step_axis(lab, make_logger, synced, axis):
    module = {"on_validation_epoch_end": log_step_key_after_the_first_epoch}
    fit(lab, logs(), 2, validation=1, module=module, max_epochs=2, logger=make_logger(sync_tensorboard=synced))
    assert axes(lab)["v"] == axis


def test_a_later_fit_that_validates_in_mid_epoch_takes_its_key_off_the_epoch_axis(lab, make_logger):
    logger = make_logger()
    fit(lab, logs(), 4, validation=1, logger=logger)
    fit(lab, logs(), 4, validation=1, logger=logger, val_check_interval=2)
    assert axes(lab)["v"] == "trainer/global_step"
