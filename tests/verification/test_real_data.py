"""Streams, ready-made batches, dropped samples, graphs, and values that outlast an evaluation."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from pytest import approx
from subjects import NUMBERS, batch_average, evaluating, mean, mean_and_rmse, numbers, only, rms
from support import found
from torch.utils.data import DataLoader, IterableDataset
from torchmetrics import MaxMetric, MeanMetric

from lightning_logfix import verify

BOTH = {"mean": "stable", "error": "unstable"}


class Stream(IterableDataset):
    def __init__(self, values):
        self.values = values

    def __iter__(self):
        return iter(self.values() if callable(self.values) else self.values)


def as_dict(batch):
    return {"x": batch, "ids": [f"id {n}" for n in batch], "array": batch.numpy(), "grid": torch.ones(7), "task": "a"}


@pytest.mark.parametrize(
    "loader",
    [
        DataLoader(Stream(torch.tensor(NUMBERS)), 4, collate_fn=lambda rows: as_dict(torch.stack(rows))),
        DataLoader(Stream([as_dict(batch) for batch in numbers()]), None, collate_fn=lambda batch: batch),
        DataLoader([as_dict(batch) for batch in numbers()], None, collate_fn=lambda batch: batch),
        Stream([as_dict(batch) for batch in numbers()]),
    ],
    ids=["samples", "a stream of batches", "a dataset of batches", "no DataLoader"],
)
def test_iterable_datasets_and_ready_made_batches_are_checked(lab, loader):
    def step(self, batch):
        assert batch["ids"] == [f"id {n}" for n in batch["x"]] and np.array_equal(batch["array"], batch["x"])
        assert (len(batch["grid"]), batch["task"]) == (7, "a")
        mean_and_rmse(self, batch["x"])

    lab.trainer(logfix={"verify": True}).fit(evaluating(lab, step), numbers(11), loader)
    assert (only(lab.logfix).logged, only(lab.logfix).correct) == approx((batch_average(rms, NUMBERS, 4), rms(NUMBERS)))


def test_an_endless_stream_gives_a_subset(lab):
    loader = DataLoader(Stream(lambda: map(torch.tensor, itertools.cycle(NUMBERS))), 4)
    result = verify(evaluating(lab, mean_and_rmse), loader, samples=50)
    assert result.verdicts == BOTH and only(result).correct is None and "a subset of 48 samples" in str(result)


def test_batches_that_are_split_along_time_are_no_finding(lab):
    def step(self, batch):
        self.log("loss", self.head(self.rnn(batch)[0]).square().mean())

    torch.manual_seed(0)
    module = evaluating(lab, step, rnn=torch.nn.GRU(2, 3), head=torch.nn.Linear(3, 1))
    result = verify(module, DataLoader(list(torch.randn(5, 6, 4, 2)), None))
    assert result.findings == [] and "cannot be split" in result.reasons["loss"]


def time_major(count):
    return torch.randn(7, count, 4), torch.randn(count)


def images(count):
    return [torch.randn(3, 6, 6) for _ in range(count)], torch.randn(count)


def graphs(count):
    nodes = {"x": torch.randn(3 * count), "graph": torch.arange(count).repeat_interleave(3)}
    return {**nodes, "ptr": torch.arange(count + 1) * 3}, torch.randn(count)


def packed(count):
    return (torch.randn(2 * count), torch.full((count,), 2)), torch.randn(count)


@pytest.mark.parametrize("counts", [[5, 5, 5, 2], [3, 3, 3], [5]], ids=str)
@pytest.mark.parametrize(
    ("make", "predict"),
    [
        (time_major, lambda x: x.mean((0, 2))),
        (images, lambda x: torch.stack([image.mean() for image in x])),
        (graphs, lambda x: torch.zeros(len(x["ptr"]) - 1).index_add(0, x["graph"], x["x"])),
        (packed, lambda x: x[0][x[1].cumsum(0) - 1]),
    ],
    ids=["time-major", "images", "graphs", "packed"],
)
def test_ready_made_batches_that_hold_their_samples_in_another_way_are_no_finding(lab, make, predict, counts):
    def validation_step(self, batch, batch_idx):
        self.log("mse", (predict(batch[0]) - batch[1]).square().mean(), batch_size=len(batch[1]))

    torch.manual_seed(0)
    result = verify(lab.module(validation_step=validation_step), DataLoader([make(count) for count in counts], None))
    assert result.findings == [] and result.verdicts == {"mse": "unchecked"}


@pytest.mark.parametrize(
    ("batch", "scores"),
    [
        (lambda: torch.randn(6, 8, 2), lambda x: x[-1].square().mean(1)),
        (lambda: [torch.randn(4, 5, 5) for _ in range(8)], lambda x: torch.stack([image.max() for image in x])),
    ],
    ids=["time-major", "images"],
)
def test_ready_made_batches_without_labels_are_no_finding(lab, batch, scores):
    torch.manual_seed(0)
    module = evaluating(lab, lambda self, x: self.log("v", scores(x).mean(), batch_size=8))
    result = verify(module, DataLoader([batch() for _ in range(4)], None))
    assert result.findings == [] and "may not be the samples'" in result.reasons["v"]


@pytest.mark.parametrize("size", [1, 3])
def test_small_ready_made_batches_of_sequences_are_checked_at_any_depth(lab, size):
    def validation_step(self, batch, batch_idx):
        x, y = batch["a"]["b"]["c"]
        self.log("rmse", (x - y).square().mean().sqrt(), batch_size=len(x))

    errors = torch.arange(9.0 * 4).view(9, 2, 2)
    batches = [{"a": {"b": {"c": (part, torch.zeros_like(part))}}} for part in errors.split(size)]
    result = verify(lab.module(validation_step=validation_step), DataLoader(batches, None))
    assert only(result).correct == approx(rms(range(36)))


def test_an_attribute_that_raises_for_unknown_names(lab):
    class Config:
        __slots__ = ()

        def __getattr__(self, name):
            raise KeyError(name)

    module = evaluating(lab, mean_and_rmse, helper=SimpleNamespace(config=Config()))
    assert verify(module, numbers()).verdicts == BOTH


def test_samples_that_the_dataloader_drops(lab):
    module = evaluating(lab, lambda self, batch: self.log("mean", batch.mean()))
    result = verify(module, numbers(3, [3, 3, 3, 12], drop_last=True))
    finding = only(result)
    assert (finding.rule, finding.logged, finding.correct) == ("dropped-samples", 3, 5.25)
    assert result.verdicts == {"mean": "unstable"}
    assert verify(module, numbers(2, [3, 3, 3, 12], drop_last=True)).findings == []


def test_a_run_that_only_tests_or_is_limited(lab, capsys):
    module = lab.module(test_step=lambda self, batch, i: mean_and_rmse(self, batch))
    lab.trainer(logfix={"verify": True, "mode": "audit"}, limit_test_batches=3).test(module, numbers(), verbose=False)
    finding = only(lab.logfix)
    assert (finding.logged, finding.correct) == approx((batch_average(rms, NUMBERS[:12], 4), rms(NUMBERS[:12])))
    assert "LogFix verify: test, all 12 samples" in capsys.readouterr().out


@pytest.mark.parametrize("divide", [lambda m, total: total / 3, lambda m, total: total.item() / m.batch_size])
def test_a_step_that_divides_by_its_own_copy_of_the_batch_size(lab, divide):
    module = evaluating(lab, lambda self, batch: self.log("mean", divide(self, batch.sum())), batch_size=3)
    result = verify(module, numbers(3, NUMBERS))
    assert only(result).correct == approx(mean(NUMBERS)) and result.keys == {}
    assert verify(module, numbers(3, NUMBERS[:21])).verdicts == {"mean": "stable"}


class Graphs:
    """As a batch of PyTorch Geometric: Lightning counts its nodes."""

    def __init__(self, rows):
        self.y, self.x = torch.tensor(rows), torch.zeros(sum(map(int, rows)))

    @property
    def num_graphs(self):
        return len(self.y)


def test_a_loss_per_graph_that_is_weighted_by_nodes(lab):
    def validation_step(self, batch, batch_idx):
        self.log("v", batch.y.mean(), batch_size=len(batch.x))

    module = lab.module(validation_step=validation_step)
    finding = only(verify(module, DataLoader(NUMBERS, 4, collate_fn=Graphs)))
    assert "batch_size=batch.num_graphs" in finding.fix and finding.correct == approx(mean(NUMBERS))


class RoundsByShape(torch.nn.Linear):
    """As TF32 kernels do, of which the batch's shape picks one."""

    def forward(self, inputs):
        return super().forward(inputs) * (1 + 4e-4 * (len(inputs) % 5 - 2))


def test_rounding_that_differs_by_the_batchs_shape_is_measured(lab):
    torch.manual_seed(0)
    module = evaluating(
        lab, lambda m, batch: mean_and_rmse(m, m.layer(batch[:, None]).abs()), layer=RoundsByShape(1, 1, False)
    )
    assert verify(module, numbers()).verdicts == BOTH
    plain = evaluating(lab, lambda self, batch: self.log("mean", batch.mean() * (1 + 4e-4 * (len(batch) % 5 - 2))))
    assert verify(plain, numbers()).verdicts == {"mean": "stable"}


def never_reset(lab, **hooks):
    def step(self, batch):
        self.meter.update(batch * self.weight)
        self.kept.append(batch * self.weight)

    def end(self):
        self.scores.append(self.meter.compute())
        self.best.update(-self.meter.compute())
        self.log_dict({"meter": self.meter.compute(), "list": torch.cat(self.kept).mean(), "best": self.best.compute()})
        self.log_dict({"best of a list": min(self.scores), "evaluations": float(len(self.scores))})

    held = {"meter": MeanMetric(), "best": MaxMetric(), "kept": [], "scores": []}
    return evaluating(lab, step, on_validation_epoch_end=end, **held, **hooks)


@pytest.mark.parametrize("mode", ["fix", "audit"])
def test_a_metric_that_is_never_reset_and_a_list_that_is_never_cleared(lab, mode):
    lab.trainer(logfix={"verify": True, "mode": mode}, max_epochs=2).fit(never_reset(lab), numbers(22), numbers())
    for slot in (("metric-never-reset", "meter"), ("carried-over-value", "list")):
        assert (found(lab)[slot].logged, found(lab)[slot].correct) == approx((-1.5 * mean(NUMBERS), -2 * mean(NUMBERS)))


def test_a_training_hook_may_do_the_resetting_and_a_best_so_far_may_last(lab):
    def clear(self):
        self.meter.reset()
        self.kept.clear()

    trainer = lab.trainer(logfix={"verify": True, "strict": True}, max_epochs=2)
    trainer.fit(never_reset(lab, on_train_epoch_start=clear), numbers(22), numbers())
    assert lab.values("list") == approx([-mean(NUMBERS), -2 * mean(NUMBERS)]) and lab.logfix.findings == []


def test_outputs_that_a_single_test_never_clears_are_no_finding(lab):
    def end(self):
        self.log("list", torch.cat(self.kept).mean())

    module = lab.module(test_step=lambda self, batch, i: self.kept.append(batch), on_test_epoch_end=end, kept=[])
    lab.trainer(logfix={"verify": True}).test(module, numbers(), verbose=False)
    assert lab.logfix.findings == []
    lab.trainer(logfix={"verify": True}).test(module, numbers(2, [1, 3, 8]), verbose=False)
    assert (only(lab.logfix).rule, only(lab.logfix).correct) == ("carried-over-value", 4)


def test_a_dataloader_that_zips_others_is_split_like_ready_made_batches(lab):
    class Zipped(DataLoader):
        def __iter__(self):
            return zip(self.dataset, itertools.cycle(self.dataset), strict=True)  # it fails beyond its length

        def __len__(self):
            return len(self.dataset)

    result = verify(evaluating(lab, lambda self, batch: mean_and_rmse(self, batch[1])), Zipped(numbers()))
    assert result.verdicts == {"mean": "stable", "error": "unstable"}
    assert only(result).correct == approx(rms(NUMBERS))
