"""The axes that a real, offline W&B run ends up with."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
from support import NAMESPACE, RELEASE, callback, fit, logs
from wandb_files import wandb_records

from lightning_logfix._known_faults.lab import data
from lightning_logfix._lightning.loggers import wandb_keep_user_axes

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
    wandb_keep_user_axes.listen()  # as when LogFix is imported after W&B, which pytest's order of imports may not give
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
    found = axes(lab)
    assert (found["own"], found["in_setup"], found.get("val/own", found["val/*"])) == ("tokens",) * 3
    assert found["plain"] == found["summarised"] == "epoch"


def falls_and_rises(self, batch, i):
    self.log_dict(dict.fromkeys(("v", "plain"), [3.0, 1.0, 2.0][self.current_epoch % 3]))


def run_with(lab, logger, define, when, **arguments):
    """Three epochs. `define` is called with the W&B run, at one of four times."""

    def at(time):
        return lambda *_, **__: time == when and define(logger.experiment)

    at("before the Trainer")()
    trainer = lab.trainer(callback(setup=at("setup"), on_fit_start=at("fit")), logger=logger, max_epochs=3, **arguments)
    at("before fit")()
    trainer.fit(lab.module(validation_step=falls_and_rises), data(2), data(1))


TIMES = ["before the Trainer", "before fit", "setup", "fit"]


@pytest.mark.parametrize("when", TIMES)
@pytest.mark.parametrize("name", ["*", "v"])
def test_the_users_summary_stays(lab, make_logger, name, when):
    logger = make_logger()
    run_with(lab, logger, lambda run: run.define_metric(name, summary="min"), when)
    assert dict(logger.experiment.summary["v"]) == {"min": 1}
    assert axes(lab)["v"] == "epoch"


@pytest.mark.parametrize("when", TIMES)
@pytest.mark.parametrize("name", ["v*", "v"])
def test_the_users_axis_stays(lab, make_logger, name, when):
    run_with(lab, make_logger(), lambda run: run.define_metric(name, step_metric="tokens"), when)
    found = axes(lab)
    assert found.get("v", found[name]) == "tokens"
    assert found["plain"] == "epoch"


STEPS = {
    "wandb": "import wandb",
    "logfix": "from lightning_logfix import LogFix",
    "init": "import wandb; wandb.init(mode='offline')",
    "logger": "logger = lab.loggers.WandbLogger(offline=True, save_dir=os.getcwd())",
    "define": "logger.experiment.define_metric('v', step_metric='tokens', summary='max')",
    "trainer": "trainer = lab.trainer(logger=logger)",
}


@pytest.mark.parametrize(
    ("order", "plain"),
    [
        ("wandb logfix logger define trainer", "epoch"),
        ("logfix logger trainer define", "epoch"),
        ("init logfix logger define trainer", "epoch"),
        ("init logger define logfix trainer", None),
    ],
)
def test_in_a_new_process_the_users_definition_stays_heard_or_not(lab, service, order, plain):
    lines = [
        f"import os; from lightning_logfix._known_faults.lab import Lab, data; lab = Lab({NAMESPACE!r}, '.')",
        *map(STEPS.get, order.split()),
        "model = lab.module(validation_step=lambda self, *_: self.log_dict({'v': 1, 'plain': 1}))",
        "trainer.fit(model, data(1), data(1))",
        "assert dict(logger.experiment.summary['v']) == {'max': 1}",
        "logger.experiment.finish()",
    ]
    assert subprocess.run([sys.executable, "-c", "\n".join(lines)], timeout=120).returncode == 0
    found = axes(lab)
    assert (found["v"], found.get("plain")) == ("tokens", plain)


@pytest.mark.skipif(RELEASE < (2, 1), reason="the logger itself refuses a stand-in for its run")
def test_a_disabled_run_and_a_stand_in_take_the_rows(lab, make_logger):
    rows = []
    stand_in = SimpleNamespace(log=rows.append, summary={}, id="0", name="0")
    loggers = [lab.loggers.WandbLogger(mode="disabled"), make_logger(experiment=stand_in)]
    fit(lab, logs(), 2, validation=[5], logger=loggers)
    assert [row["v"] for row in rows if "v" in row] == [5]


def test_an_axis_that_is_set_between_two_fits_stays(lab, make_logger):
    logger = make_logger()
    fit(lab, logs(), 4, validation=1, logger=logger)
    wandb.define_metric("v", step_metric="tokens")
    fit(lab, logs(), 4, validation=1, logger=logger)
    fit(lab, logs(), 4, validation=1, logger=logger, val_check_interval=2)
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
