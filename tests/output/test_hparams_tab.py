"""What TensorBoard's HParams tab shows, asked of its own backend."""

import pytest
import torch
from support import L, callback
from tensorboard import context
from tensorboard.backend.event_processing import data_provider, plugin_event_multiplexer
from tensorboard.plugins import base_plugin
from tensorboard.plugins.hparams import api_pb2, backend_context, list_session_groups

from lightning_logfix._known_faults.lab import data


class Model(L.LightningModule):
    """Logs one of `scores` in each epoch's validation, under each of `names`."""

    def __init__(self, scores=(0.5, 0.25, 0.75), names=("val_loss",), lr=0.125, saves=True):
        super().__init__()
        self.save_hyperparameters("lr", logger=saves)
        self.scores, self.names, self.weight = scores, names, torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch, i):
        return self.weight * 1

    def validation_step(self, batch, i):
        self.log_dict(dict.fromkeys(self.names, self.scores[min(self.current_epoch, len(self.scores) - 1)]))

    def test_step(self, batch, i):
        self.log("score", 7.0)

    def predict_step(self, batch, i):
        return batch

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)


def board(lab, **arguments):
    return lab.loggers.TensorBoardLogger(lab.folder, name="tensorboard", version=0, **arguments)


def best(lab, **arguments):
    return lab.checkpoint(**{"monitor": "val_loss", **arguments})


def run(lab, *callbacks, model=None, logger=None, resume=None, **arguments):
    trainer = lab.trainer(*callbacks, logger=logger or board(lab), **{"max_epochs": 3, **arguments})
    trainer.fit(model or Model(), data(2), data(1), ckpt_path=resume and lab.folder / f"{resume}.ckpt")
    return trainer


def served(lab):
    runs = plugin_event_multiplexer.EventMultiplexer(tensor_size_guidance={"scalars": 1000})
    runs.AddRunsFromDirectory(str(lab.folder / "tensorboard")).Reload()
    return data_provider.MultiplexerDataProvider(runs, str(lab.folder))


def tab(lab):
    """Each row's hyperparameters and metrics, as one dict."""
    backend = backend_context.Context(base_plugin.TBContext(data_provider=served(lab)))
    request = api_pb2.ListSessionGroupsRequest(slice_size=10, allowed_statuses=api_pb2.Status.values())
    groups = list_session_groups.Handler(context.RequestContext(), backend, "", request).run().session_groups
    return [
        {**{n: v.number_value for n, v in g.hparams.items()}, **{m.name.tag: m.value for m in g.metric_values}}
        for g in groups
    ]


def written(lab, tag="hp_metric"):
    return [value for _, value in lab.tensorboard_points(tag, hidden_too=True)]


@pytest.mark.parametrize(("mode", "values"), [("min", [0.5, 0.25]), ("max", [0.5, 0.75])])
@pytest.mark.parametrize("prefix", ["", "p"])
def test_the_tab_shows_the_best_monitored_value(lab, mode, values, prefix):
    run(lab, best(lab, mode=mode, save_top_k=1), logger=board(lab, prefix=prefix))
    assert tab(lab) == [{"lr": 0.125, "hp_metric": values[-1]}]
    assert (written(lab), written(lab, "p-hp_metric")) == (values, [])


def test_early_stopping_serves_if_no_checkpoint_has_a_score(lab):
    run(lab, best(lab, monitor="step", mode="max"), lab.callbacks.EarlyStopping("val_loss"))
    assert tab(lab) == [{"lr": 0.125, "hp_metric": 0.25}]


@pytest.mark.parametrize("prefix", ["", "p"])
def test_the_users_own_hp_metric_is_all_that_the_tag_holds(lab, prefix):
    model = Model((0.5, 0.25), ("val_loss", "hp_metric"))
    trainer = run(lab, best(lab, mode="max"), model=model, logger=board(lab, prefix=prefix), max_epochs=2)
    trainer.test(model, data(1), verbose=False)
    assert written(lab) == [0.5, 0.25]
    assert tab(lab) == [{"lr": 0.125, "hp_metric": 0.25}]


def test_without_a_monitor_the_row_has_no_value(lab):
    run(lab)
    assert tab(lab) == [{"lr": 0.125}]


@pytest.mark.parametrize(("saves", "default"), [(False, True), (True, False)])
def test_no_tag_where_stock_has_none(lab, saves, default):
    run(lab, best(lab), model=Model(saves=saves), logger=board(lab, default_hp_metric=default))
    assert (tab(lab), written(lab)) == ([], [])


def test_the_users_own_metrics_stay(lab):
    own = callback(on_train_start=lambda _, trainer, __: trainer.logger.log_hyperparams({"lr": 1}, {"hp_metric": -1}))
    run(lab, own, best(lab))
    assert written(lab) == [-1]


@pytest.mark.parametrize(("metrics", "shown"), [(None, 0.25), ({"hp_metric": 3}, 3)])
def test_hyperparameters_that_were_logged_ahead_of_the_fit(lab, metrics, shown):
    logger = board(lab)
    logger.log_hyperparams({"lr": 1}, metrics)
    run(lab, best(lab), model=Model(saves=False), logger=logger)
    assert tab(lab) == [{"lr": 1, "hp_metric": shown}]
    assert lab.tensorboard_points("hp_metric") == [(0, shown)]


@pytest.mark.parametrize("same", [True, False])
def test_evaluations_leave_the_value(lab, same):
    trainer = run(lab, best(lab))
    for stage in ("validate", "test", "predict"):
        getattr(trainer if same else lab.trainer(best(lab), logger=board(lab)), stage)(Model(), data(1))
    assert written(lab) == [0.5, 0.25]
    assert not {"log_metrics", "log_hyperparams"} & vars(trainer.logger).keys()


def test_the_value_is_on_disk_when_a_kill_or_an_exception_comes(lab):
    def fail(self, trainer, module):
        if trainer.current_epoch == 2:
            raise ValueError(tab(lab))

    with pytest.raises(ValueError, match=r"'hp_metric': 0\.25"):
        run(lab, best(lab), callback(on_train_epoch_start=fail))
    assert written(lab) == [0.5, 0.25]


@pytest.mark.parametrize(("resume", "shown"), [(4, 0.25), (2, 0.5)])
def test_a_resume_goes_on_from_the_best_of_its_checkpoint(lab, resume, shown):
    run(lab, best(lab))
    run(lab, best(lab), model=Model((1.0,)), resume=resume)
    assert tab(lab) == [{"lr": 0.125, "hp_metric": shown}]
    assert -1 not in written(lab)
    old, new = [0.5, 0.25, 0.75], [1] * (3 - resume // 2)
    assert written(lab, "val_loss") == old + new  # nothing is destroyed
    assert lab.tensorboard_points("val_loss") == list(enumerate(old[: resume // 2] + new))


def test_a_resume_from_stock_replaces_its_placeholder(lab):
    run(lab, best(lab), max_epochs=2, logfix=False)
    run(lab, best(lab), resume=4)
    assert lab.tensorboard_points("hp_metric") == [(0, 0.25)]


@pytest.mark.parametrize("logfix", [True, False])
def test_a_resume_does_not_write_into_the_users_curve(lab, logfix):
    model = Model(names=("val_loss", "hp_metric"))
    run(lab, best(lab), model=model, max_epochs=2, logfix=logfix)
    run(lab, best(lab), model=model, resume=4)
    assert written(lab) == [-1] * (not logfix) + [0.5, 0.25, 0.75]


def test_audit_mode_keeps_the_placeholder(lab):
    run(lab, best(lab), logfix={"mode": "audit"})
    assert written(lab) == [-1]


def monitored(lab):
    run(lab, best(lab))


def test_on_two_ranks_the_tab_has_one_value(lab, on_ranks):
    on_ranks(monitored, folder=lab.folder)
    assert written(lab) == [0.5, 0.25]
