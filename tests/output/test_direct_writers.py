"""Lightning's callbacks that write to the loggers themselves."""

import pickle

import pytest
import torch
from real_loggers import everywhere, real_loggers
from support import EPOCH_ONLY, callback, fit, logs

from lightning_logfix._known_faults.lab import data


def halving(interval, lr=1.0):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=lr)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": interval}}

    return {"configure_optimizers": configure_optimizers}


@pytest.mark.parametrize("interval", ["step", None])
def test_a_steps_rate_is_written_once(lab, interval):
    with real_loggers(lab) as loggers:
        monitor = lab.callbacks.LearningRateMonitor(interval)
        fit(lab, logs(), 6, monitor, module=halving("step"), accumulate_grad_batches=3, logger=loggers.all)
    assert loggers.points("lr-SGD") == everywhere([(0, 1), (1, 0.5)])


@pytest.mark.parametrize("interval", ["epoch", None])
def test_an_epochs_rate_is_on_the_axis_of_the_epochs_loss(lab, interval):
    with real_loggers(lab) as loggers:
        monitor = lab.callbacks.LearningRateMonitor(interval)
        fit(lab, logs(**EPOCH_ONLY), 5, monitor, module=halving("epoch"), max_epochs=4, logger=loggers.all)
    assert loggers.xs("lr-SGD") == everywhere([0, 1, 2, 3], csv=[0, 5, 10, 15])
    assert loggers.xs("t") == everywhere([0, 1, 2, 3], csv=[4, 9, 14, 19])
    assert [rate for _, rate in loggers.points("lr-SGD")["tensorboard"]] == [1, 0.5, 0.25, 0.125]


@pytest.mark.parametrize(("options", "xs"), [({}, [0, 1, 2, 3]), ({"x_axis": "samples"}, [1, 2, 3, 4])])
def test_a_rate_that_steps_and_epochs_both_write_stays_on_one_axis(lab, options, xs):
    fit(lab, logs(), 2, lab.callbacks.LearningRateMonitor(), max_epochs=2, logger=lab.tensorboard(), logfix=options)
    assert [x for x, _ in lab.tensorboard_points("lr-SGD", hidden_too=True)] == xs


def test_an_epochs_rate_is_at_the_samples_before_it(lab):
    fit(lab, logs(), 5, lab.callbacks.LearningRateMonitor("epoch"), max_epochs=3, logfix={"x_axis": "samples"})
    assert [x for x, _ in lab.points("lr-SGD")] == [0, 5, 10]


def test_where_stock_is_right_the_rows_are_stocks(lab):
    def rows(logfix):
        monitor = lab.callbacks.LearningRateMonitor("step", log_momentum=True)
        fit(lab, logs(), 4, monitor, module=halving("step"), max_epochs=2, log_every_n_steps=2, logfix=logfix)
        return lab.rows, monitor.lrs

    assert rows(True) == rows(False) == rows({"mode": "audit"})


def test_the_rate_follows_a_users_step_key(lab):
    fit(
        lab,
        lambda self, batch, i: self.log_dict({"step": 100 * i, "t": 1.0}),
        3,
        lab.callbacks.LearningRateMonitor("step"),
    )
    assert lab.points("lr-SGD") == lab.points("t") == [(0, 1), (100, 1), (200, 1)]


def test_a_rate_that_is_a_tensor_is_the_one_that_the_step_used(lab):
    fit(lab, logs(), 2, lab.callbacks.LearningRateMonitor("step"), module=halving("step", torch.tensor(1.0)))
    assert lab.values("lr-SGD") == [1, 0.5]


@pytest.mark.filterwarnings("ignore:Resuming after")
@pytest.mark.parametrize(("interval", "xs"), [("step", [2, 3, 4, 5, 6, 7]), ("epoch", [4])])
def test_a_resume_writes_no_rate_again(lab, interval, xs):
    def run(*callbacks, **resume):
        trainer = lab.trainer(lab.callbacks.LearningRateMonitor(interval), *callbacks, max_epochs=2)
        trainer.fit(lab.module(training_step=logs()), data(4), **resume)

    run(lab.checkpoint(every_n_train_steps=2))
    run(ckpt_path="2.ckpt")
    assert [x for x, _ in lab.points("lr-SGD")] == xs


def test_device_stats_are_beside_the_step_values_of_their_stage(lab):
    model = lab.module(training_step=logs(), validation_step=logs("v", on_step=True))
    arguments = {"accumulate_grad_batches": 2, "max_epochs": 2, "num_sanity_val_steps": 2}
    with real_loggers(lab) as loggers:
        monitor = lab.callbacks.DeviceStatsMonitor()
        lab.trainer(monitor, logfix={"x_axis": "samples"}, logger=loggers.all, **arguments).fit(model, data(4), data(3))
    for hook, tag, xs in [("train", "t", [2, 4, 6, 8]), ("validation", "v_step", list(range(6)))]:
        for end in ("start", "end"):
            assert loggers.xs(f"DeviceStatsMonitor.on_{hook}_batch_{end}/cpu_percent") == everywhere(xs)
        assert loggers.xs(tag) == everywhere(xs)


def test_a_users_own_call_of_a_logger_stays_as_it_is(lab):
    class Monitor(lab.callbacks.LearningRateMonitor):
        def on_train_batch_start(self, trainer, *arguments):
            super().on_train_batch_start(trainer, *arguments)
            trainer.logger.log_metrics({"in_subclass": 1}, step=7)

    own = callback(on_train_batch_end=lambda _, trainer, *rest: trainer.logger.log_metrics({"own": 1}, step=9))
    fit(lab, logs(), 2, Monitor("step"), own, logfix={"x_axis": "samples"})
    assert [[x for x, _ in lab.points(tag)] for tag in ("lr-SGD", "in_subclass", "own")] == [[1, 2], [7, 7], [9, 9]]


def test_nothing_stays_behind(lab):
    monitor, before = lab.callbacks.LearningRateMonitor(), dict(vars(lab.callbacks.LearningRateMonitor))
    fit(lab, logs(), 1, monitor)
    del monitor.log, monitor.log_dict
    assert pickle.loads(pickle.dumps(monitor)).lrs == monitor.lrs
    assert all(vars(lab.callbacks.LearningRateMonitor)[name] is method for name, method in before.items())


def test_a_subclass_sees_a_trainer_and_a_skipped_batch_has_no_rate(lab):
    class Monitor(lab.callbacks.LearningRateMonitor):
        def _extract_stats(self, trainer, interval):
            assert isinstance(trainer, lab.lightning.Trainer)
            return super()._extract_stats(trainer, interval)

    module = {"on_train_batch_start": lambda self, batch, i: -1 if i == 2 else None}
    fit(lab, logs(), 4, Monitor("step"), module=module, logfix={"x_axis": "samples"})
    assert [x for x, _ in lab.points("lr-SGD")] == [1, 2]
