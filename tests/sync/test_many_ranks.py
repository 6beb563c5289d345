"""Rank 0 of a large job. A strategy stands in for the other ranks."""

import math
from importlib import import_module

import pytest
import torch
from support import NAMESPACE, callback, fit
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_logfix._lightning.distributed import collectives


def simulated(size, behind=slice(0)):
    """Rank r logs r more than rank 0, from r + 1 times the samples. Those `behind` last logged a step earlier."""

    class Simulated(import_module(f"{NAMESPACE}.strategies").SingleDeviceStrategy):
        def all_gather(self, tensor, group=None, sync_grads=False):
            gathered = tensor.expand(size, *tensor.shape).clone()
            if tensor.is_floating_point():  # step values; messages are bytes
                ranks = torch.arange(size).unsqueeze(1)
                gathered[:, 0] += ranks
                gathered[:, 1] *= ranks + 1
                gathered[behind, 2] -= 1
            return gathered

    strategy = Simulated("cpu")
    strategy.world_size = size
    return strategy


def step(self, batch, i):
    for reduction in ("mean", "sum", "min", "max", "rms", "last"):
        self.log(reduction, batch.mean(), reduce_fx=reduction, prog_bar=True, sync_dist=True)


def right(value, ranks):
    values, weights = [value + rank for rank in ranks], [rank + 1 for rank in ranks]
    mean, square = (sum(v**n * w for v, w in zip(values, weights, strict=True)) / sum(weights) for n in (1, 2))
    results = {"mean": mean, "sum": sum(values), "min": min(values), "max": max(values), "last": values[-1]}
    return pytest.approx({**results, "rms": math.sqrt(square)})


def read_at_the_third_step(lab, strategy, read):
    seen = []
    reader = callback(on_train_batch_end=lambda _, trainer, *rest: rest[-1] == 2 and seen.append(read(trainer)))
    fit(lab, step, [1, 2, 7, 3], reader, strategy=strategy, log_every_n_steps=50)
    return seen[0]


@pytest.mark.parametrize(
    ("size", "behind", "counted"),
    [
        (8, slice(0), range(8)),
        (1024, slice(0), range(1024)),
        (1024, slice(1, None, 2), range(0, 1024, 2)),
        (1024, slice(1, None), [0]),
        (1024, slice(1023), [1023]),
    ],
)
def test_the_bar_and_monitors_get_the_value_of_the_ranks_that_logged_at_that_step(lab, size, behind, counted):
    def read(trainer):
        return dict(trainer.progress_bar_metrics), {name: v.item() for name, v in trainer.callback_metrics.items()}

    assert read_at_the_third_step(lab, simulated(size, behind), read) == (right(7, counted), right(7, counted))


class Operations(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += 1
        return func(*args, **(kwargs or {}))


def test_a_draw_runs_as_many_operations_and_reads_as_many_numbers_on_1024_ranks_as_on_8(lab, monkeypatch):
    numbers, tolist = [], torch.Tensor.tolist
    monkeypatch.setattr(torch.Tensor, "tolist", lambda tensor: (numbers.append(tensor.numel()), tolist(tensor))[1])

    def read(trainer):
        numbers.clear()
        with Operations() as operations:
            assert len(trainer.progress_bar_metrics) == 6
        return operations.count, sum(numbers)

    few, many = (read_at_the_third_step(lab, simulated(size), read) for size in (8, 1024))
    assert few == many
    assert min(few) > 0


def gathers_into_one_tensor(lab):
    collectives._GATHER_INTO_ONE += ("gloo",)
    torch.distributed.all_gather = None  # the other way

    def logging(self, batch, i):
        self.log_dict({"a": batch.mean(), "b": -batch.mean()}, on_epoch=True, sync_dist=True, batch_size=lab.rank + 1)

    trainer = fit(lab, logging, [[3, 6], [6, 12]][lab.rank])
    return [lab.values(tag) for tag in ("a_step", "b_step", "a_epoch")], trainer.callback_metrics["b_step"].item()


@pytest.mark.skipif(not hasattr(torch.distributed, "all_gather_single"), reason="gloo may not fill one tensor")
def test_the_gather_that_nccl_gets_keeps_ranks_and_keys_apart(on_ranks):
    assert on_ranks(gathers_into_one_tensor)[0] == ([[5, 10], [-5, -10], [7.5]], -10)
