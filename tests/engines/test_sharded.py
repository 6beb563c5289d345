"""FSDP, tensor parallelism and DeepSpeed on real processes, beside stock."""

import os
import signal
import warnings
from functools import partial

import pytest
import torch
from engines.strategies import ENGINES, engine_or_skip
from pytest import approx
from support import EPOCH_ONLY, StatefulBatches, logs, needs_exact_loader_state
from torchmetrics import MeanMetric, SumMetric

from lightning_logfix import LogFixWarning
from lightning_logfix._known_faults.lab import data

ALL = pytest.mark.parametrize("name", ENGINES)
SAMPLES = [float(n * n) for n in range(1, 17)]
VALIDATION = [10.0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 33]  # two replicas repeat the 10


def module_for(lab, engine, training_step, **hooks):
    def step(self, batch, i):
        training_step(self, batch, i)
        return self.net(batch[:, None] / 256).square().mean()

    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(1, 4), torch.nn.Linear(4, 2))
    hooks |= {"configure_model": engine.shard} if engine.shard else {}
    module = lab.module(
        training_step=step, net=net, configure_optimizers=lambda self: torch.optim.Adam(self.parameters()), **hooks
    )
    del module.weight  # FSDP2 and DeepSpeed want each parameter to be used
    return module


def trainer_for(lab, engine, mode, *callbacks, **arguments):
    options = arguments.pop("logfix", {})
    arguments = {"strategy": engine.strategy(), "use_distributed_sampler": True, **arguments}
    return lab.trainer(*callbacks, logfix=mode != "stock" and {"mode": mode, **options}, **arguments)


def findings(lab):
    return sorted((finding.rule, finding.key) for finding in lab.logfix.findings)


def fits(name, lab):
    def training_step(self, batch, i):
        self.log("t", batch.mean(), on_epoch=True, sync_dist=True, prog_bar=True)
        self.log("n", float(len(batch)), on_epoch=True, sync_dist=True, reduce_fx="sum")
        self.total.update(batch)
        self.log("total", self.total, **EPOCH_ONLY)

    def validation_step(self, batch, i):
        self.net(batch[:, None])
        self.mean(batch.mean())
        self.count.update(len(batch))
        self.outputs.append(batch)
        self.log_dict({"v": batch.mean(), "m": self.mean}, sync_dist=True)

    def end(self):
        self.log("count", self.count.compute())
        self.count.reset()
        self.gathered = self.all_gather(torch.cat(self.outputs)).tolist()
        self.outputs.clear()

    engine, seen = ENGINES[name], {}
    for mode in ("stock", "audit", "fix"):
        metrics = {"total": SumMetric(), "mean": MeanMetric(), "count": SumMetric(), "outputs": []}
        hooks = {"validation_step": validation_step, "on_validation_epoch_end": end}
        module = module_for(lab, engine, training_step, **hooks, **metrics)
        monitor = lab.callbacks.ModelCheckpoint(lab.folder / mode, monitor="v")
        trainer = trainer_for(
            lab, engine, mode, monitor, max_epochs=2, num_sanity_val_steps=1, enable_progress_bar=True
        )
        trainer.fit(module, in_order(lab, engine, SAMPLES, 8 // engine.replicas), data(VALIDATION, 4))
        values = {
            tag: lab.values(tag) for tag in ("t_step", "t_epoch", "n_step", "n_epoch", "total", "v", "m", "count")
        }
        seen[mode] = values, module.gathered, lab.logfix and findings(lab), monitor.best_model_score.item()
    return seen


def in_order(lab, engine, samples, batch_size):
    """Lightning would shuffle the training samples."""
    sampler = torch.utils.data.DistributedSampler(samples, engine.replicas, replica(lab, engine), shuffle=False)
    return data(samples, batch_size, sampler=sampler)


def replica(lab, engine):
    return lab.rank * engine.replicas // engine.ranks


@ALL
def test_step_and_epoch_values_with_padding_in_both_modes(on_ranks, name):
    engine = engine_or_skip(name)
    by_rank = on_ranks(partial(fits, name), engine.ranks)
    stock, audit, fix = by_rank[0].values()
    assert fix[0] == {
        "t_step": [sum(SAMPLES[:8]) / 8, sum(SAMPLES[8:]) / 8] * 2,
        "t_epoch": [sum(SAMPLES) / 16] * 2,
        "n_step": [8] * 4,
        "n_epoch": [16] * 2,
        "total": [sum(SAMPLES)] * 2,
        "v": approx([8] * 2),
        "m": approx([8] * 2),
        "count": [11] * 2,
    }
    assert [seen["fix"][3] for seen in by_rank] == approx([8] * engine.ranks)
    assert fix[1] == stock[1] and fix[2] == []
    assert (audit[0], audit[1], audit[3]) == (stock[0], stock[1], stock[3])
    assert (("padded-samples", "v") in audit[2]) == (engine.replicas > 1)
    assert (("wrong-rank-mean", "n") in audit[2]) == (engine.replicas < engine.ranks)


def resumes(name, lab):
    def training_step(self, batch, i):
        self.log("t", batch.mean(), **EPOCH_ONLY)
        self.log("n", float(len(batch)), sync_dist=True, reduce_fx="sum", **EPOCH_ONLY)
        self.total.update(batch)
        self.log("total", self.total, **EPOCH_ONLY)

    def requeue(self, outputs, batch, i):
        if i == 1:
            signal.raise_signal(signal.SIGUSR1)

    def fit(*callbacks, path=None):
        trainer = trainer_for(lab, engine, "fix", *callbacks, logfix={"x_axis": "samples", "epoch_axis": "step"})
        signal.signal(signal.SIGUSR1, lambda *_: trainer.save_checkpoint("requeue.ckpt"))
        module = module_for(lab, engine, training_step, total=SumMetric(), on_train_batch_end=requeue)
        own = SAMPLES[replica(lab, engine) :: engine.replicas]
        trainer.fit(module, StatefulBatches(own, 4 // engine.replicas), ckpt_path=path)
        return [lab.points(tag) for tag in ("t", "n", "total")]

    engine = ENGINES[name]
    warnings.simplefilter("error", LogFixWarning)
    whole = fit(lab.checkpoint(every_n_train_steps=2))
    return whole, fit(path=os.fspath(lab.folder / "2.ckpt")), fit(path="requeue.ckpt")


@ALL
@needs_exact_loader_state
def test_a_resume_in_mid_epoch_and_a_requeue_are_exact(on_ranks, name):
    right = [[(16, sum(SAMPLES) / 16)], [(16, 16)], [(16, sum(SAMPLES))]]
    assert on_ranks(partial(resumes, name), engine_or_skip(name).ranks)[0] == (right, right, right)


def shared_batches(lab):
    def training_step(self, batch, i):
        self.log("own", float(len(batch)), reduce_fx="sum", **EPOCH_ONLY)
        self.log("seen", len(batch), reduce_fx="cumsum", sync_dist=True)
        self.log("all ranks", 1.0, reduce_fx="sum", sync_dist=True, sync_dist_group=torch.distributed.group.WORLD)
        self.log("most", float(lab.rank), reduce_fx="max", sync_dist=True)
        if lab.rank == 1:  # as the last stage of a pipeline does
            self.log("late", float(len(batch)), reduce_fx="sum", sync_dist=True, **EPOCH_ONLY)
        self.log("lead", float(len(batch) * lab.rank), reduce_fx="sum", sync_dist=True, on_epoch=True)
        self.log("n", float(len(batch)), reduce_fx="sum", sync_dist=True)
        self.parts.update(batch[lab.rank])
        self.log("parts", self.parts, **EPOCH_ONLY)

    def read(self, *_):
        self.read.append([self.trainer.callback_metrics[name].item() for name in ("seen", "lead", "n")])

    engine = ENGINES["tensor-parallel"]
    module = module_for(lab, engine, training_step, parts=SumMetric(), read=[], on_train_batch_end=read)
    trainer_for(lab, engine, "fix", logfix={"x_axis": "samples"}).fit(module, in_order(lab, engine, range(8), 2))
    values = {tag: lab.values(tag) for tag in ("own", "all ranks", "most", "late", "parts", "lead_step", "lead_epoch")}
    return values, lab.points("seen"), module.read, findings(lab)


def test_ranks_that_share_their_batches_are_one_replica(on_ranks):
    engine_or_skip("tensor-parallel")
    values = {"own": [8], "all ranks": [2] * 4, "most": [1] * 4, "late": [8], "parts": [sum(range(8))]}
    values |= {"lead_step": [2] * 4, "lead_epoch": [8]}
    seen = [2, 4, 6, 8]
    read = [[n, 2 * (n > 2), 2] for n in seen]  # a new key is this rank's own until the first step ends
    assert on_ranks(shared_batches)[0] == (values, [(n, n) for n in seen], read, [])


def unsynced_on_a_mesh(lab):
    def training_step(self, batch, i):
        self.log("own", float(len(batch)), reduce_fx="sum", **EPOCH_ONLY)
        self.log("nan", torch.tensor(float("nan") if i == 0 else 1.0), **EPOCH_ONLY)

    engine, seen = ENGINES["2x2"], []
    for mode in ("audit", "fix"):
        trainer_for(lab, engine, mode).fit(module_for(lab, engine, training_step), data(12, 2))
        by_key = {finding.key: finding for finding in lab.logfix.findings}
        seen.append((by_key["own"].rule, by_key["own"].logged, by_key["own"].correct, by_key["nan"].message))
    return seen


def test_findings_go_by_the_data_parallel_ranks(on_ranks):
    for *of_sum, message in on_ranks(unsynced_on_a_mesh, engine_or_skip("2x2").ranks)[0]:
        assert of_sum == ["unsynced-sum", 6, 12] and "2 times" in message


def changes_mesh(lab):
    def training_step(self, batch, i):
        self.log("t", batch.mean(), **EPOCH_ONLY)
        self.log("n", float(len(batch)), sync_dist=True, reduce_fx="sum", **EPOCH_ONLY)
        self.total.update(batch)
        self.log("total", self.total, **EPOCH_ONLY)

    def fit(name, *callbacks, path=None):
        engine = ENGINES[name]
        trainer = trainer_for(lab, engine, "fix", *callbacks, logfix={"x_axis": "samples", "epoch_axis": "step"})
        loader = StatefulBatches(SAMPLES[replica(lab, engine) :: engine.replicas], 4 // engine.replicas)
        trainer.fit(module_for(lab, engine, training_step, total=SumMetric()), loader, ckpt_path=path)
        return [lab.points(tag) for tag in ("t", "n", "total")]

    seen = []
    for first, second in (("tensor-parallel", "fsdp2"), ("fsdp2", "tensor-parallel")):
        fit(first, lab.checkpoint(every_n_train_steps=2, dirpath=first))
        seen.append(fit(second, path=f"{first}/2.ckpt"))
    return seen


@needs_exact_loader_state
def test_a_resume_on_another_mesh_is_exact(on_ranks):
    engine_or_skip("fsdp2")
    assert on_ranks(changes_mesh)[0] == [[[(16, sum(SAMPLES) / 16)], [(16, 16)], [(16, sum(SAMPLES))]]] * 2


def dtensors(lab):
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    def training_step(self, batch, i):
        mesh = self.device_mesh["tensor_parallel"]
        self.log("replicated", DTensor.from_local(batch.mean(), mesh, [Replicate()]), on_epoch=True)
        self.log("partial", DTensor.from_local(batch[lab.rank], mesh, [Partial()]), on_epoch=True)
        self.log("sharded", DTensor.from_local(batch[lab.rank, None], mesh, [Shard(0)]).mean(), on_epoch=True)

    engine, seen = ENGINES["tensor-parallel"], {}
    for mode in ("stock", "audit", "fix"):
        trainer = trainer_for(lab, engine, mode, use_distributed_sampler=False)
        trainer.fit(module_for(lab, engine, training_step), data([1, 3, 5, 11], 2))
        seen[mode] = [lab.values(f"{n}_step") + lab.values(f"{n}_epoch") for n in ("replicated", "partial", "sharded")]
    return seen


def test_a_dtensor_is_logged_as_its_whole_value(on_ranks):
    engine_or_skip("tensor-parallel")
    seen = on_ranks(dtensors)[0]
    assert seen == {mode: [[2, 8, 5], [4, 16, 10], [2, 8, 5]] for mode in ("stock", "audit", "fix")}


def leftover_batches(lab):
    def fit(mode, values, validation=None, logfix=(), **arguments):
        hooks = {} if validation is None else {"validation_step": lambda *_: None}
        module = module_for(lab, engine, logs(on_epoch=True, sync_dist=True), **hooks)
        arguments |= {"accumulate_grad_batches": 2, "use_distributed_sampler": False, "logfix": dict(logfix)}
        trainer_for(lab, engine, mode, **arguments).fit(module, data(values), validation)
        return lab.points("t_step"), lab.values("t_epoch")

    engine, values = ENGINES["zero2"], [1, 3, 5, 7, 84]
    stock = [fit(mode, values, max_epochs=2) for mode in ("stock", "audit")]
    fixed = [
        fit("fix", values, validation, {"step_values": step_values}, max_epochs=2)
        for step_values, validation in (("latest", None), ("latest", data(1)), ("mean", None), ("all", data(1)))
    ]
    return stock, fixed, [fit("fix", count, log_every_n_steps=1000)[0] for count in (5, 301)]


def test_deepspeed_takes_no_step_for_leftover_batches_but_they_count_in_the_epoch(on_ranks):
    engine_or_skip("zero2")
    stock, fixed, last_writes = on_ranks(leftover_batches)[0]
    assert stock == [(list(enumerate([3, 7] * 2)), [20, 20])] * 2
    assert fixed == [(list(enumerate([2, 6] * 2)), [20, 20])] * 4
    assert last_writes == [[(1, 2.5)], [(149, 298.5)]]
