"""A test row has the epoch and step of the weights that were tested."""

import pytest
from real_loggers import everywhere, real_loggers
from support import StatefulBatches, csv_rows, logs

from lightning_logfix._known_faults.lab import data


def model(lab, **hooks):
    """Epoch 2 is the best. `w` is the number of steps that the weights have taken."""
    return lab.module(
        training_step=logs(),
        validation_step=lambda self, *_: self.log("v", (self.weight + 12).abs()),
        test_step=lambda self, *_: self.log("w", -self.weight),
        **hooks,
    )


def fitted(lab, saves=None, **arguments):
    best = lab.callbacks.ModelCheckpoint(str(lab.folder), "best", monitor="v", **(saves or {}))
    trainer = lab.trainer(best, max_epochs=5, **arguments)
    trainer.fit(model(lab), data(8, 2), data(1))
    return trainer


def last_row(lab):
    x, row = lab.rows[-1]
    return row["epoch"], x, row["w"]


def test_the_best_checkpoint_in_every_logger(lab):
    with real_loggers(lab) as loggers:
        fitted(lab, logger=loggers.all).test(ckpt_path="best", dataloaders=data(1), verbose=False)
    assert loggers.points("w") == everywhere([(12, 12)])
    assert csv_rows(loggers.csv)[-1] == {"epoch": 2, "step": 12, "w": 12}
    last = {name: points[-1] for name, points in loggers.points("epoch").items()}
    assert last == {"tensorboard": (19, 4), "mlflow": (19, 4), "csv": (12, 2), "wandb": (12, 2)}
    assert len(lab.tensorboard_points("epoch")) == 20
    assert lab.logfix.history["w"] == [(2, 12, 12)]


@pytest.mark.parametrize("logfix", [True, False])
@pytest.mark.parametrize("saves", [{}, {"save_on_train_epoch_end": False}, {"save_weights_only": True}])
def test_a_new_trainer(lab, saves, logfix):
    fitted(lab, saves, logfix=logfix)
    lab.trainer().test(model(lab), data(1), ckpt_path="best.ckpt", verbose=False)
    assert last_row(lab) == (2, 12, 12)


def test_the_last_weights_and_then_others(lab):
    trainer = fitted(lab)
    trainer.save_checkpoint("after.ckpt")
    for path, row in [(None, (4, 20, 20)), ("best", (2, 12, 12)), (None, (2, 12, 12)), ("after.ckpt", (4, 20, 20))]:
        trainer.test(trainer.lightning_module, data(1), ckpt_path=path, verbose=False)
        assert last_row(lab) == row


def test_tensorboard_hides_no_earlier_test(lab):
    trainer = fitted(lab, logger=lab.tensorboard())
    for path in (None, "best"):
        trainer.test(trainer.lightning_module, data(1), ckpt_path=path, verbose=False)
    assert lab.tensorboard_points("w") == [(20, 20), (21, 12)]


@pytest.mark.parametrize("logfix", [False, True, {"epoch_axis": "epoch"}, {"x_axis": "samples"}])
@pytest.mark.parametrize("new_trainers", [False, True])
def test_mlflow_shows_the_latest_test(lab, logfix, new_trainers):
    pytest.importorskip("mlflow")
    logger = lab.loggers.MLFlowLogger(tracking_uri=f"file:{lab.folder}/mlruns", prefix="a@")
    trainer, shown = fitted(lab, logger=logger, logfix=logfix), []
    trainer.save_checkpoint("end.ckpt")
    for path in ("end.ckpt", "best.ckpt", "end.ckpt", "best.ckpt", None):
        tester = lab.trainer(logger=logger, logfix=logfix) if new_trainers else trainer
        tester.test(model(lab), data(1), ckpt_path=path, verbose=False)
        shown.append(logger.experiment.get_run(logger.run_id).data.metrics["a-w"])
    assert shown == [20, 12, 20, 12, 0]


def test_only_mlflow_and_tensorboard_move_a_test_of_older_weights(lab):
    with real_loggers(lab) as loggers:
        trainer = fitted(lab, logger=loggers.all)
        for path in (None, "best"):
            trainer.test(trainer.lightning_module, data(1), ckpt_path=path, verbose=False)
    assert loggers.xs("w") == everywhere([20, 12], tensorboard=[20, 21], mlflow=[20, 21])


@pytest.mark.parametrize("logfix", [False, True])
@pytest.mark.parametrize("interval", [1.0, 2])
def test_mlflow_shows_a_validation_of_the_best_checkpoint(lab, logfix, interval):
    pytest.importorskip("mlflow")
    logger = lab.loggers.MLFlowLogger(tracking_uri=f"file:{lab.folder}/mlruns")
    trainer = fitted(lab, logger=logger, logfix=logfix, val_check_interval=interval)
    trainer.validate(trainer.lightning_module, data(1), ckpt_path="best", verbose=False)
    assert logger.experiment.get_run(logger.run_id).data.metrics["v"] == 0


def test_on_the_samples_axis(lab):
    trainer = fitted(lab, logfix={"x_axis": "samples"})
    trainer.test(trainer.lightning_module, data(1), verbose=False)
    assert last_row(lab) == (4, 40, 20)
    lab.trainer(logfix={"x_axis": "samples"}).test(model(lab), data(1), ckpt_path="best.ckpt", verbose=False)
    assert last_row(lab) == (2, 24, 12)


@pytest.mark.filterwarnings("ignore:Resuming after")
def test_checkpoints_from_the_middle_of_a_resumed_epoch(lab):
    def run(**resume):
        trainer = lab.trainer(lab.checkpoint(every_n_train_steps=2), max_epochs=2)
        trainer.fit(model(lab), StatefulBatches(6), **resume)
        return trainer

    run()
    for step in (10, 12):
        (lab.folder / f"{step}.ckpt").unlink()
    trainer = run(ckpt_path="8.ckpt")
    for path, epoch in [(None, 1), ("2.ckpt", 0), ("6.ckpt", 0), ("8.ckpt", 1), ("10.ckpt", 1), ("12.ckpt", 1)]:
        trainer.test(trainer.lightning_module, data(1), ckpt_path=path, verbose=False)
        assert last_row(lab)[0] == epoch, path


@pytest.mark.slow
def test_after_a_fit_in_forked_workers(lab):
    trainer = lab.trainer(max_epochs=3, strategy="ddp_fork", devices=2, logger=False, logfix={"x_axis": "samples"})
    trainer.fit(module := model(lab), data(8, 2))
    trainer.test(module, data(2), verbose=False)
    assert lab.logfix.history["w"] == [(2, 6, 6)]


def test_weights_that_were_never_trained_and_audit_mode(lab):
    lab.trainer().test(model(lab), data(1), verbose=False)
    assert last_row(lab) == (0, 0, 0)
    fitted(lab, logfix={"mode": "audit"}).test(ckpt_path="best", dataloaders=data(1), verbose=False)
    assert last_row(lab) == (5, 20, 12)
