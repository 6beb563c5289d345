"""Devices without float64 or `index_copy_`, by a stand-in. None of this runs on MPS or XLA."""

import pytest
import torch
from support import EPOCH_ONLY, fit
from torch.utils._python_dispatch import TorchDispatchMode
from torchmetrics import SumMetric

from lightning_logfix._known_faults.lab import data
from lightning_logfix._reduce.device_transfers import Device


class LikeMps(TorchDispatchMode):
    """Refuses, with MPS's types of error, to run `index_copy_` or to make a float64 tensor."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if "index_copy" in str(operation):
            raise NotImplementedError(f"{operation} is missing")
        result = operation(*args, **(kwargs or {}))
        if getattr(result, "dtype", None) == torch.float64:
            raise TypeError(f"{operation} made a float64 tensor")
        return result


def test_the_stand_in_refuses_both():
    with LikeMps():
        with pytest.raises(TypeError):
            torch.tensor([1.0], dtype=torch.float64)
        with pytest.raises(NotImplementedError):
            torch.zeros(2).index_copy_(0, torch.tensor([0]), torch.ones(1))


@pytest.mark.parametrize("mode", ["fix", "audit"])
def test_a_fit_with_each_form_of_value(lab, mode):
    def step(self, batch, i):
        self.log("t", batch.mean(), on_epoch=True, prog_bar=True)
        self.log("weighted", batch.mean(), batch_size=batch.sum(), **EPOCH_ONLY)
        self.log_dict({"largest": batch.max(), "number": float(i)}, reduce_fx="max", **EPOCH_ONLY)
        self.total.update(batch)
        self.log("total", self.total, **EPOCH_ONLY)
        assert self.trainer.callback_metrics["t"].dtype == torch.float32

    arguments = {"validation": [1, 3], "accumulate_grad_batches": 2, "logfix": {"mode": mode}}
    with LikeMps():
        fit(lab, step, [1, 3, 5, 7], lab.checkpoint(every_n_train_steps=1), module={"total": SumMetric()}, **arguments)
    expected = {"t_epoch": [4], "weighted": [84 / 16], "largest": [7], "number": [3], "total": [16], "v": [2]}
    assert {name: lab.values(name) for name in expected} == expected
    assert lab.values("t_step") == ([2, 6] if mode == "fix" else [3, 7])


def test_a_float64_value_is_narrowed_before_it_moves(lab):
    wide = [torch.tensor(number, dtype=torch.float64) for number in (1, 4)]
    with LikeMps():
        trainer = fit(lab, lambda self, batch, i: self.log("t", wide[i], on_epoch=True), 2)
    assert (lab.values("t_step"), lab.values("t_epoch")) == ([1, 4], [2.5])
    assert trainer.callback_metrics["t"].dtype == torch.float32


def test_a_float32_sum_keeps_what_each_addition_rounds_away(lab):
    model = lab.module(validation_step=lambda self, batch, i: self.log("n", batch.sum(), reduce_fx="sum"))
    with LikeMps():
        lab.trainer().validate(model, data([2**24, 1, 1, 1]), verbose=False)
    assert lab.values("n") == [2**24 + 3]


def test_a_resume_in_mid_epoch_from_a_device_with_float64(lab):
    def step(self, batch, i):
        self.log("t", torch.tensor(float(i)), **EPOCH_ONLY)
        self.log("wide", wide)

    wide = torch.tensor(1, dtype=torch.float64)
    fit(lab, step, 4, lab.checkpoint(every_n_train_steps=2))
    load = torch.load

    def load_on_the_host(*args, **kwargs):
        with torch.utils._python_dispatch._disable_current_modes():
            return load(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch, LikeMps():
        patch.setattr(torch, "load", load_on_the_host)
        lab.trainer().fit(lab.module(training_step=step), data(4), ckpt_path="2.ckpt")
    assert lab.values("t") == [1.5]


def test_xla_gets_float32_without_being_asked():
    assert (Device(torch.device("xla")).dtype, Device(torch.device("cpu")).dtype) == (torch.float32, torch.float64)
