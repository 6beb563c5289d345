import collections
import copy
import random
import signal
import threading
import warnings

import numpy as np
import pytest
import torch
from subjects import evaluating, mean_and_rmse, numbers
from support import L, interruptible
from torchmetrics import CatMetric, MeanMetric

from lightning_logfix import verify


class Meter:
    __slots__ = ("count", "values")

    def __init__(self):
        self.count, self.values = 0, [1]


def restless(lab, fail_with=None):
    """Its step changes all that it can reach."""

    def step(self, batch):
        self.weight.data.add_(1)
        self.norm.train()(batch[:, None].repeat(2, 1))
        self.meter.update(batch)
        self.kept.update(batch)
        self.outputs["a"].append(batch)
        self.counts["batches"] += 1
        self.own.count += 1
        self.own.values.append(2)
        self.array += 1
        self.total += 1
        self.new = self.chance.random() + random.random() + np.random.rand() + torch.rand(())
        if fail_with is not None:
            raise fail_with
        mean_and_rmse(self, batch)

    module = evaluating(
        lab,
        step,
        norm=torch.nn.BatchNorm1d(1),
        frozen=torch.nn.Dropout().eval(),
        meter=MeanMetric(),
        kept=CatMetric(),
        outputs=collections.defaultdict(list),
        counts=collections.Counter(batches=2),
        own=Meter(),
        array=np.zeros(2),
        total=torch.zeros(()),
        chance=random.Random(1),
        lock=threading.Lock(),  # no deep copy of it can be made
    )
    module.meter.update(torch.tensor([3.0]))
    module.kept.update(torch.tensor([4.0]))
    module.weight.grad = torch.tensor(7.0)
    return module


def state_of(module):
    return copy.deepcopy(
        [
            {name: tensor.tolist() for name, tensor in module.state_dict().items()},
            (float(module.weight.grad), module.weight.data_ptr(), sorted(vars(module)), id(module.outputs)),
            (
                [getattr(module.meter, name).item() for name in module.meter._defaults],
                [part.tolist() for part in module.kept.value],
            ),
            (
                module.outputs,
                module.counts,
                module.own.count,
                module.own.values,
                list(module.array),
                float(module.total),
            ),
            (module.training, module.norm.training, module.frozen.training, module._trainer is None),
            (module.chance.getstate(), random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]),
            (torch.get_rng_state().tolist(), torch.is_grad_enabled(), id(signal.getsignal(signal.SIGINT))),
        ]
    )


def test_the_module_and_the_process_are_as_they_were(lab, tmp_path):
    module, chance = restless(lab), torch.Generator()
    before, drawn = state_of(module), chance.get_state()
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        assert verify(module, numbers(shuffle=True, generator=chance)).verdicts["mean"] == "stable"
    assert state_of(module) == before and torch.equal(chance.get_state(), drawn)
    assert not warned and not list(tmp_path.iterdir())


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_also_after_an_error_or_ctrl_c(lab, error):
    module = restless(lab, error)
    before, log = state_of(module), L.LightningModule.log
    with interruptible(), pytest.raises(error):
        verify(module, numbers())
    assert state_of(module) == before and L.LightningModule.log is log


def test_hooks_get_a_discarding_logger_a_temporary_folder_and_the_fits_position(lab, tmp_path):
    seen = []

    def end(self):
        self.logger.experiment.add_image("image", None)
        self.logger.log_metrics({"direct": 1}, 0)
        for folder in (self.trainer.default_root_dir, self.trainer.log_dir):
            with open(f"{folder}/picture.txt", "w"):
                pass
        seen.append((self.current_epoch, self.global_step, self.trainer.optimizers[0].param_groups[0]["lr"]))
        self.trainer.optimizers[0].param_groups[0]["lr"] = 0.0

    module, trainer = evaluating(lab, mean_and_rmse, on_validation_epoch_end=end), lab.trainer(max_epochs=2)
    trainer.fit(module, numbers(11))
    rows, files = list(lab.rows), set(tmp_path.rglob("*"))
    verify(module, numbers())
    assert seen[0] == (2, 4, 1.0) and seen.count((2, 4, 0.0)) == 1  # the second of two evaluations in a row
    assert trainer.optimizers[0].param_groups[0]["lr"] == 1.0
    assert module.trainer is trainer and lab.rows == rows and set(tmp_path.rglob("*")) == files
    assert dict(trainer.callback_metrics) == {} and lab.logfix.findings == []


def test_layers_that_setup_builds_are_built_once_and_taken_away(lab):
    def setup(self, stage):
        self.layer = torch.nn.Linear(1, 1)

    module = evaluating(lab, lambda self, batch: self.log("out", self.layer(batch[:, None]).mean()), setup=setup)
    assert verify(module, numbers()).verdicts == {"out": "stable"} and not hasattr(module, "layer")


def test_it_works_after_a_validation_in_inference_mode_and_a_fit_works_after_it(lab):
    def step(self, batch):
        self.meter.update(batch)
        self.log("meter", self.meter)

    module = evaluating(lab, step, meter=MeanMetric())
    assert verify(module, numbers()).verdicts == {"meter": "stable"}
    lab.trainer().fit(module, numbers(), numbers(2, [1, 2, 6]))
    assert lab.values("meter") == [3]
    lab.trainer().validate(module, numbers(), verbose=False)
    assert verify(module, numbers()).verdicts == {"meter": "stable"}


def test_the_variable_and_the_modules_own_logfix_stay_out(lab, monkeypatch, tmp_path):
    from lightning_logfix import LogFix

    monkeypatch.setenv("LOGFIX", "audit")
    own = LogFix(strict=True, verify=True)
    module = evaluating(lab, mean_and_rmse, configure_callbacks=lambda self: [own, lab.checkpoint()])
    assert verify(module, numbers()).verdicts == {"mean": "stable", "error": "unstable"}
    assert own.history == {} and not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_compiled_module_is_not_compiled_again(lab):
    graphs = []
    module = torch.compile(evaluating(lab, mean_and_rmse), backend=lambda graph, _: graphs.append(graph) or graph)
    lab.trainer().validate(module, numbers(11), verbose=False)
    assert verify(module, numbers()).verdicts == {"mean": "stable", "error": "unstable"}
    assert len(graphs) == 1


def test_a_datamodule_that_remembers_its_setup_can_be_set_up_afterwards(lab):
    class Data(L.LightningDataModule):
        def __init__(self):
            super().__init__()
            self.done, self.seen = set(), {"batches": [], "count": torch.zeros(())}

        def setup(self, stage):
            if stage not in self.done:
                self.done.add(stage)
                self.loader = numbers()

        def val_dataloader(self):
            return self.loader

        def on_after_batch_transfer(self, batch, dataloader_idx):
            self.seen["batches"].append(len(batch))
            self.seen["count"] += 1
            return batch

    module, datamodule = evaluating(lab, mean_and_rmse), Data()
    verify(module, datamodule=datamodule)
    assert (datamodule.done, datamodule.seen) == (set(), {"batches": [], "count": 0})
    lab.trainer().validate(module, datamodule=datamodule, verbose=False)
    assert datamodule.seen["count"] == 6
