"""The distributed engines, set up to run on the CPU with gloo."""

import argparse
import os
from datetime import timedelta
from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple

import pytest
import torch
from support import NAMESPACE

strategies = import_module(f"{NAMESPACE}.strategies")


class Engine(NamedTuple):
    """`replicas` is the number of data-parallel ranks."""

    ranks: int
    replicas: int
    strategy: object  # a function that makes it
    shard: object = None  # the module's `configure_model`


def fsdp1():
    class OnCpu(strategies.FSDPStrategy):
        def _setup_model(self, model):
            from torch.distributed.fsdp import FullyShardedDataParallel

            return FullyShardedDataParallel(model, device_id=self.root_device, **self.kwargs)

    return OnCpu(state_dict_type="sharded")  # "full" aborts on the CPU, in stock too


def on_mesh(data, tensor, **arguments):
    return lambda: strategies.ModelParallelStrategy(data, tensor, **arguments)


def shard(module):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    data, tensor = module.device_mesh["data_parallel"], module.device_mesh["tensor_parallel"]
    if tensor.size() > 1:
        parallelize_module(module.net, tensor, {"0": ColwiseParallel(), "1": RowwiseParallel()})
    if data.size() > 1:
        fully_shard(module.net, mesh=data)


def zero(stage):
    def make():
        os.environ["DS_ACCELERATOR"] = "cpu"
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # which it would compile

        class OnCpu(strategies.DeepSpeedStrategy):
            def setup_environment(self):
                strategies.DDPStrategy.setup_environment(self)

            def setup_distributed(self):
                self.set_world_ranks()
                self._init_deepspeed_distributed()

            def _setup_model_and_optimizer(self, model, optimizer, lr_scheduler=None):
                parts = {"model": model, "optimizer": optimizer, "lr_scheduler": lr_scheduler}
                return deepspeed.initialize(argparse.Namespace(), config=self.config, **parts)[:2]

        options = {"process_group_backend": "gloo", "logging_batch_size_per_gpu": 1, "timeout": timedelta(seconds=40)}
        sizes = {"allgather_bucket_size": 1000, "reduce_bucket_size": 1000, "sub_group_size": 1000}
        return OnCpu(stage=stage, overlap_comm=False, **options, **sizes)

    return make


ENGINES = {
    "fsdp2": Engine(2, 2, on_mesh(2, 1), shard),
    "tensor-parallel": Engine(2, 1, on_mesh(1, 2), shard),
    "2x2": Engine(4, 2, on_mesh(2, 2), shard),
    "fsdp1": Engine(2, 2, fsdp1),
    "zero2": Engine(2, 2, zero(2)),
    "zero3": Engine(2, 2, zero(3)),
}


def engine_or_skip(name):
    if torch.__version__ < "2.6" or not hasattr(strategies, "ModelParallelStrategy"):
        pytest.skip("the engines run on the CPU from torch 2.6 and Lightning 2.3 on")
    if name.startswith("zero") and find_spec("deepspeed") is None:
        pytest.skip("deepspeed is not installed; `./run nox -s engines` does that")
    return ENGINES[name]
