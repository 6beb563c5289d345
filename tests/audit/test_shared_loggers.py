"""Several Trainers with one logger object."""

import gc
import weakref

import pytest
from support import EPOCH_ONLY, csv_rows, fit, logs
from user_script import mode, run  # noqa: F401

from lightning_logfix._known_faults.lab import data

pytestmark = pytest.mark.usefixtures("mode")

SCRIPT = """
logger, trainers, findings = CSVLogger(lab.folder, name="folds"), [], []
for fold in range(3):
    trainers.append(lab.trainer(logger=logger))
    trainers[-1].fit(lab.module(training_step=lambda self, batch, i: self.log("loss", float(fold))), data(3))
    findings.append(lab.logfix.findings)
"""


def test_folds_on_one_curve_and_the_fix(lab):
    result = run(lab, SCRIPT)
    assert [row["step"] for row in csv_rows(result["logger"])] == [0, 1, 2] * 3
    assert [[f.rule for f in found] for found in result["findings"]] == [[], ["shared-logger"], ["shared-logger"]]
    result = run(lab, SCRIPT.replace("logger=logger", "logger=CSVLogger(lab.folder, name='folds')"))
    curves = [[(row["step"], row["loss"]) for row in csv_rows(trainer.logger)] for trainer in result["trainers"]]
    assert (curves, result["findings"]) == ([[(x, fold) for x in range(3)] for fold in range(3)], [[]] * 3)


def test_epoch_values_of_folds_of_other_lengths_are_one_finding(lab):
    logger = lab.tensorboard()
    for batches in (2, 3):
        fit(lab, logs(**EPOCH_ONLY), batches, validation=1, logger=logger, num_sanity_val_steps=1)
    (finding,) = lab.logfix.findings
    assert (finding.rule, "TensorBoardLogger" in finding.message) == ("shared-logger", True)


@pytest.mark.parametrize("apart", ["names", "prefix", "version", "x", "own attribute", "unwritten", "logger"])
def test_folds_that_are_kept_apart(lab, apart):
    logger = lab.recorder() if apart == "own attribute" else lab.loggers.CSVLogger(lab.folder)
    for fold in range(2):

        def step(self, batch, i, fold=fold):
            self.log(f"loss{fold * (apart == 'names')}", 1.0, logger=apart != "unwritten")
            self.log("epoch", 0.0)
            if apart == "x":
                self.log("step", 10.0 - 2 * fold + i)

        changes = {"prefix": {"_prefix": f"f{fold}"}, "version": {"_version": fold}, "own attribute": {"fold": fold}}
        vars(logger).update(changes.get(apart, {}))
        fit(lab, step, 2, logger=lab.loggers.CSVLogger(lab.folder) if apart == "logger" else logger)
        assert not lab.logfix.findings


def test_one_experiment_in_several_parts(lab):
    logger, model = lab.recorder(), lab.module(training_step=logs(), validation_step=logs("v"), test_step=logs("v"))
    lab.trainer(logger=logger).validate(model, data(1), verbose=False)
    trainer = lab.trainer(lab.checkpoint(), logger=logger)
    for epochs in (1, 2):
        trainer.fit_loop.max_epochs = epochs
        trainer.fit(model, data(2), data(1))
    assert not lab.logfix.findings
    lab.trainer(logger=logger, max_epochs=3).fit(model, data(2), data(1), ckpt_path="2.ckpt")
    assert not lab.logfix.findings
    lab.trainer(logger=logger).test(model, data(1), verbose=False)
    assert not lab.logfix.findings
    lab.trainer(logger=logger).fit(model, data(2))
    assert [(finding.rule, finding.fix[0]) for finding in lab.logfix.findings] == [("shared-logger", "#")]


def test_neither_the_trainer_nor_the_logger_is_kept_alive(lab):
    trainer = fit(lab, logs(), 1)
    references = weakref.ref(trainer), weakref.ref(trainer.logger)
    del trainer
    lab.logfix = None
    gc.collect()
    assert [reference() for reference in references] == [None, None]
