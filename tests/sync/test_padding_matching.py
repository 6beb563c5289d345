"""What a step keeps in several places still matches when a rank leaves the repeat out."""

import itertools
from collections import deque

import numpy as np
import torch
import torch.distributed.nn
from test_padding import TWO_AND_THREE, evaluate, mean, squares
from torch.distributed import all_gather_object
from torchmetrics import CatMetric, MeanMetric, Metric
from torchmetrics.utilities.data import dim_zero_cat

from lightning_logfix._known_faults.lab import data


class Samples(Metric):
    def __init__(self):
        super().__init__()
        self.add_state("kept", [], dist_reduce_fx="cat")

    def update(self, batch):
        self.kept.append(batch)

    def compute(self, times=1):
        return dim_zero_cat(self.kept) * times


class Helper:
    def __init__(self):
        self.kept = []


class Meter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.kept = []


def with_a_list():
    layers = torch.nn.Sequential(torch.nn.BatchNorm1d(2), torch.nn.LSTM(2, 2))
    layers[0].kept = []
    return layers


# What a step keeps, and a ratio that is 1 if those outputs match each other.
BESIDE_A_LIST = {
    "a sum in the list": (
        lambda m, batch: m.outputs.append({"sum": batch.sum(), "x": batch}),
        lambda m: sum(entry["sum"] for entry in m.outputs) / torch.cat([entry["x"] for entry in m.outputs]).sum(),
    ),
    "a counter": (
        lambda m, batch: (m.outputs.append(batch), setattr(m, "count", m.count + len(batch))),
        lambda m: len(torch.cat(m.outputs)) / m.count,
    ),
    "a counter in a list": (
        lambda m, batch: (m.outputs.append(batch), m.counts.__setitem__(0, m.counts[0] + len(batch))),
        lambda m: len(torch.cat(m.outputs)) / m.counts[0],
    ),
    "a tensor": (
        lambda m, batch: (m.outputs.append(batch), setattr(m, "joined", torch.cat([m.joined, batch]))),
        lambda m: torch.cat(m.outputs).equal(m.joined),
    ),
    "a helper's list": (
        lambda m, batch: (m.outputs.append(batch), m.helper.kept.append(batch)),
        lambda m: torch.cat(m.outputs).equal(torch.cat(m.helper.kept)),
    ),
    "a Metric of the user's": (
        lambda m, batch: (m.outputs.append(batch), m.own.update(batch)),
        lambda m: m.all_gather(torch.cat(m.outputs)).flatten().equal(m.own.compute(times=2) / 2),
    ),
    "a tensor and a CatMetric": (
        lambda m, batch: (setattr(m, "joined", torch.cat([m.joined, batch])), m.cat.update(batch)),
        lambda m: m.all_gather(m.joined).flatten().equal(m.cat.compute()),
    ),
}


def matching_outputs(lab):
    ratios = {}
    for (name, (keep, ratio)), count in itertools.product(BESIDE_A_LIST.items(), (19, 22)):
        held = {
            "outputs": [],
            "count": 0,
            "counts": [0],
            "joined": torch.zeros(0),
            "helper": Helper(),
            "own": Samples(),
            "cat": CatMetric(),
        }
        hooks = {
            "validation_step": lambda m, batch, i, keep=keep: keep(m, batch) and None,
            "on_validation_epoch_end": lambda m, at=(name, count), ratio=ratio: ratios.update({at: float(ratio(m))}),
        }
        evaluate(lab, lab.module(**held, **hooks), data([n + 1 for n in squares(count)], 4))
    return {at: ratio for at, ratio in ratios.items() if ratio != 1}, len(ratios)


@TWO_AND_THREE
def test_all_that_a_step_keeps_has_the_repeat_or_none_of_it_has(on_ranks, ranks):
    assert on_ranks(matching_outputs, ranks) == [({}, 14)] * ranks


PLACES = {
    "a list of lists": (lambda: [[], []], lambda held: held[1]),
    "a tuple of lists": (lambda: ([], []), lambda held: held[1]),
    "a list of dicts": (lambda: [{"x": []}], lambda held: held[0]["x"]),
    "a list of helpers": (lambda: [Helper()], lambda held: held[0].kept),
    "a deque": (deque, lambda held: held),
    "a list for each class": (lambda: [[] for _ in range(1000)], lambda held: held[999]),
    "a dict for each class": (lambda: {c: {"p": [], "y": []} for c in range(1000)}, lambda held: held[999]["y"]),
    "a submodule": (Meter, lambda held: held.kept),
    "a submodule of torch's": (with_a_list, lambda held: held[0].kept),
    "beside large data": (lambda: {"data": [[0] * 50] * 5000, "own": {"x": []}}, lambda held: held["own"]["x"]),
}


def taken_back(lab):
    def step(self, batch, i):
        self.pick(self.held).extend(batch.tolist())
        self.sums[0] += batch.sum().item()
        self.sums[1] += batch.sum()
        self.sums[2] += batch.sum().item()
        self.hparams.matrix[0, 0] += batch.sum()
        batch.view(2)  # the short batch fails here, and stock's runs in its place

    seen = {}
    for (name, (make, pick)), logfix in itertools.product(PLACES.items(), (False, True)):
        module = lab.module(validation_step=step, held=make(), sums=[0.0, torch.zeros(()), np.zeros(())])
        module.views = module.sums[1].expand(3), np.broadcast_to(module.sums[2], 3)  # neither can be written to
        module.pick, module.hparams.matrix = pick, torch.zeros(100, 100)
        evaluate(lab, module, data(squares(7), 2), logfix)
        seen.setdefault(name, []).append(
            (list(pick(module.held)), [*map(float, module.sums), module.hparams.matrix[0, 0].item()])
        )
    return seen


def test_a_batch_that_runs_again_leaves_nothing_in_nested_lists(on_ranks):
    padded = [*squares(7), squares(7)[0]]
    for rank, seen in enumerate(on_ranks(taken_back, 2)):
        own = padded[rank::2]
        assert seen == {name: [(own, [sum(own)] * 4)] * 2 for name in PLACES}


def flushed(lab):
    written = []

    def step(self, batch, i):
        if i == 1:
            written.extend(self.waiting)
            self.waiting.clear()
        self.waiting.extend(batch.tolist())
        batch.view(2)

    modules = [lab.module(validation_step=step, waiting=waiting) for waiting in ([], deque())]
    for module in modules:
        evaluate(lab, module, data(squares(7), 2))
        written.extend(module.waiting)
    return written


def test_what_a_failed_batch_has_written_out_is_not_written_again(on_ranks):
    padded = [*squares(7), squares(7)[0]]
    assert on_ranks(flushed, 2) == [padded[::2] * 2, padded[1::2] * 2]


def beside_the_outputs(lab):
    def step(self, batch, i):
        self.outputs.append(batch)
        self.latest[0] = batch

    def end(self):
        self.gathered = [None, None]
        all_gather_object(self.gathered, torch.cat(self.outputs).tolist())

    def ragged(self, batch, i):
        self.outputs.append(torch.nested.nested_tensor([batch[: n + 1] for n in range(len(batch))]))
        self.log("v", batch.mean())

    nested = [torch.nested.nested_tensor([torch.ones(1), torch.ones(2)])]
    module = lab.module(validation_step=step, on_validation_epoch_end=end, outputs=[], latest=[None], nested=nested)
    evaluate(lab, module, data(squares(23), 4))
    return module.gathered, evaluate(lab, lab.module(validation_step=ragged, outputs=[]), data(squares(23), 4))


def test_the_latest_batch_and_nested_tensors_are_no_obstacle(on_ranks):
    padded = [*squares(23), squares(23)[0]]
    assert on_ranks(beside_the_outputs, 2) == [([padded[::2], padded[1::2]], {"v": mean(23)})] * 2


def shared_with_one_sample(lab):
    def step(self, batch, i, dataloader_idx):
        self.mean.update(batch)
        self.log("v", self.mean)

    def end(self):
        self.log("computed", self.mean.compute())

    by_loader = evaluate(
        lab, lab.module(validation_step=step, mean=MeanMetric()), [data([1, 2, 3, 6], 2), data([1000])]
    )
    hooks = {"validation_step": lambda m, batch, i: m.mean.update(batch), "on_validation_epoch_end": end}
    computed = evaluate(lab, lab.module(**hooks, mean=MeanMetric()), data([10, 0, 0, 0, 0], 4))
    return by_loader, computed, [(change.key, change.reason) for change in lab.logfix.changes]


def test_a_rank_with_only_the_repeat_adds_nothing_and_a_computed_result_is_listed(on_ranks):
    by_loader, computed, changes = on_ranks(shared_with_one_sample)[0]
    assert (by_loader, computed) == ({"v/dataloader_idx_0": 3, "v/dataloader_idx_1": 1000}, {"computed": 2})
    assert ("computed", "padded samples count once") in changes
