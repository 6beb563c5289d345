import math
import time

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from pytest import approx
from sklearn.metrics import roc_auc_score
from subjects import NUMBERS, batch_average, evaluating, mean, mean_and_rmse, numbers, only, rms, scored
from support import L
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MaxMetric, MeanMetric
from torchmetrics.classification import BinaryAUROC, MulticlassAccuracy
from torchmetrics.functional.classification import binary_auroc

from lightning_logfix import verify


def test_an_rmse_with_a_plain_name_is_measured_and_its_override_works(lab):
    module = evaluating(lab, mean_and_rmse)
    result = verify(module, numbers())
    assert result.verdicts == {"mean": "stable", "error": "unstable"}
    finding = only(result)
    assert (finding.rule, finding.key, finding.location.file) == (
        "batch-dependent-value",
        "error",
        mean.__code__.co_filename,
    )
    assert (finding.logged, finding.correct) == approx((batch_average(rms, NUMBERS, 4), rms(NUMBERS)))
    assert result.keys == {"error": {"reduce_fx": "rms"}}
    lab.trainer(logfix={"keys": result.keys}).validate(module, numbers(), verbose=False)
    assert lab.values("error") == approx([rms(NUMBERS)])


def test_the_table_has_every_key_and_then_the_findings(lab):
    lines = str(verify(evaluating(lab, mean_and_rmse), numbers())).splitlines()
    assert lines[0] == "LogFix verify: validation, all 22 samples"
    assert lines[2].split() == ["mean", "stable", *[f"{mean(NUMBERS):.5g}"] * 2]
    assert lines[3].split()[:4] == ["error", "unstable", f"{batch_average(rms, NUMBERS, 4):.5g}", f"{rms(NUMBERS):.5g}"]
    assert lines[5].startswith("warning[batch-dependent-value]")


def test_each_reduction_is_offered_where_it_works_in_the_same_few_runs(lab):
    seen = []

    def step(self, batch):
        seen.append(len(batch))
        self.log_dict({"count": float(len(batch)), "top": batch.max(), "low[0]": batch.min()})
        self.log("ppl", (batch / 10).mean().exp())
        self.log("summed means", batch.mean(), reduce_fx="sum")
        self.log_dict({f"copy{i}": batch.square().mean().sqrt() for i in range(50)})

    result = verify(evaluating(lab, step), numbers())
    wanted = {"count": "sum", "top": "max", "low[[]0]": "min", "ppl": "geomean", "summed means": "mean"}
    wanted |= {f"copy{i}": "rms" for i in range(50)}
    assert result.keys == {name: {"reduce_fx": reduction} for name, reduction in wanted.items()}
    assert sum(seen) <= 10 * len(NUMBERS)
    lab.trainer(logfix={"keys": result.keys}).validate(evaluating(lab, step), numbers(), verbose=False)
    assert lab.values("low[0]") == [min(NUMBERS)] and lab.values("ppl") == approx([math.exp(mean(NUMBERS) / 10)])


def test_an_auroc_gets_its_true_value_and_no_override(lab):
    def step(self, batch):
        self.log("quality", binary_auroc(*batch))
        self.log("perfect", binary_auroc(batch[1].float(), batch[1]))  # its best batch is right, by chance
        self.auroc.update(*batch)
        self.log("object", self.auroc)

    scores, labels = scored().dataset.tensors
    result = verify(evaluating(lab, step, auroc=BinaryAUROC()), scored())
    assert result.verdicts == {"quality": "unstable", "perfect": "unstable", "object": "stable"}
    assert result.findings[0].correct == approx(roc_auc_score(labels, scores))
    assert "over_epoch" in result.findings[0].fix and result.keys == {}


def test_a_contrastive_loss_is_reported_as_depending_on_its_batch(lab):
    def step(self, batch):
        self.log("loss", F.cross_entropy(batch @ batch.T / 4, torch.arange(len(batch))))

    points = torch.randn(40, 4, generator=torch.Generator().manual_seed(0))
    result = verify(evaluating(lab, step), DataLoader(points, batch_size=8))
    assert "truly depends on its batch" in only(result).message and result.keys == {}
    assert only(result).fix.startswith("LogFix(ignore=['batch-dependent-value:loss'])")


def test_a_loss_per_token_needs_the_token_count(lab):
    lengths = torch.tensor([1, 5, 2, 6, 3, 1, 6, 2, 4])
    labels = (torch.arange(54).view(9, 6) % 7).masked_fill(torch.arange(6) >= lengths[:, None], -100)

    def validation_step(self, batch, batch_idx):
        kept = batch["labels"][batch["labels"] >= 0].float()
        self.log("cost", kept.mean())
        self.log("weighted", kept.mean(), batch_size=len(kept))

    result = verify(lab.module(validation_step=validation_step), DataLoader([{"labels": r} for r in labels], 2))
    assert result.verdicts == {"cost": "unstable", "weighted": "stable"} and result.keys == {}
    assert only(result).correct == approx(mean(labels[labels >= 0].tolist()))
    assert "batch_size=(batch['labels'] != -100).sum()" in only(result).fix


def test_means_of_batch_means_are_unstable_even_where_the_users_batches_are_equal(lab):
    def step(self, batch):
        self.means.append(batch.mean())
        self.samples.append(batch)
        self.meter(batch.mean())
        self.log("meter", self.meter)

    def end(self):
        self.log_dict({"list": torch.stack(self.means).mean(), "cat": torch.cat(self.samples).mean()})
        self.means, self.samples = [], []

    module = evaluating(lab, step, on_validation_epoch_end=end, means=[], samples=[], meter=MeanMetric())
    result = verify(module, numbers(3, [2, 2, 2, 14]))
    assert result.verdicts == {"meter": "unstable", "list": "unstable", "cat": "stable"}
    assert [(finding.logged, finding.correct) for finding in result.findings] == [(8, 5), (8, 5)]
    assert verify(module, numbers(11)).verdicts == result.verdicts


def test_what_moves_by_chance_is_no_finding(lab):
    def step(self, batch):
        self.log("torch", (batch + torch.randn_like(batch)).mean())
        self.log("numpy", float(batch.mean()) + np.random.rand())
        self.log("coin", (torch.rand(len(batch)) < 0.5).float().mean())
        self.log("clock", time.perf_counter_ns() % 10**6)
        self.log("seeded", (batch * torch.rand(len(batch), generator=torch.Generator().manual_seed(0))).mean())
        self.log("own", (batch * torch.rand(len(batch), generator=self.chance)).mean())
        self.log("mean", batch.mean())

    result = verify(evaluating(lab, step, chance=torch.Generator()), numbers())
    assert result.verdicts == {
        **dict.fromkeys(("torch", "numpy", "coin", "clock", "seeded", "own"), "random"),
        "mean": "stable",
    }
    assert result.findings == []


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_rounding_is_no_finding(lab, dtype):
    values = torch.randn(200, 8, generator=torch.Generator().manual_seed(0))

    def step(self, batch):
        self.log("mean", batch.to(dtype).abs().mean())
        self.log("cancels", (batch - values.mean()).to(dtype).mean())
        self.log("noise", (batch.sum() - batch.flip(0).sum()) / 1000)
        self.log("far", batch.to(dtype).max())

    result = verify(evaluating(lab, step), DataLoader(values, batch_size=7))
    assert result.verdicts == {"mean": "stable", "cancels": "stable", "noise": "stable", "far": "unstable"}


def test_autocast_inside_the_step_counts_as_half_precision(lab):
    def step(self, batch):
        with torch.autocast("cpu", torch.bfloat16):
            self.log("mean", self.layer(batch[:, None]).abs().mean().float())

    assert verify(evaluating(lab, step, layer=torch.nn.Linear(1, 3)), numbers()).verdicts == {"mean": "stable"}


@pytest.mark.parametrize("scale", [1, 1e-9])
def test_a_small_error_is_found_at_any_scale(lab, scale):
    values = [scale * (10 + i / 20) for i in range(22)]
    assert 1e-4 < 1 - batch_average(rms, values, 4) / rms(values) < 1e-3
    assert verify(evaluating(lab, mean_and_rmse), numbers(4, values)).keys == {"error": {"reduce_fx": "rms"}}


def test_a_subset_covers_the_whole_set_and_says_so(lab):
    seen = set()

    def step(self, batch):
        seen.update(batch.tolist())
        mean_and_rmse(self, batch)

    result = verify(evaluating(lab, step), numbers(10, range(1001)), samples=40)
    assert "a subset: 40 of 1,001 samples" in only(result).message and "subset of 40 of 1,001" in str(result)
    assert (only(result).logged, only(result).correct) == (None, None) and "one batch" in str(result).splitlines()[1]
    assert min(seen) < 25 and max(seen) > 975 and {value % 2 for value in seen} == {0, 1}


def test_each_dataloader_has_its_own_verdicts(lab):
    result = verify(evaluating(lab, mean_and_rmse), {"a": numbers(), "flat": numbers(3, [2] * 7)})
    assert [tag for tag, verdict in result.verdicts.items() if verdict != "stable"] == ["error/dataloader_idx_0"]
    assert len(result.verdicts) == 4 and result.keys == {"error": {"reduce_fx": "rms"}}


def test_an_override_that_would_spoil_another_dataloader_is_not_offered(lab):
    def validation_step(self, batch, batch_idx, dataloader_idx):
        self.log("score", batch.mean() if dataloader_idx else batch.max())

    result = verify(lab.module(validation_step=validation_step), [numbers(), numbers()])
    assert list(result.verdicts.values()) == ["unstable", "stable"] and result.keys == {}


def test_a_datamodule_is_set_up_once_and_keeps_its_hooks(lab):
    calls = []

    class Data(L.LightningDataModule):
        def setup(self, stage):
            calls.append(stage)
            self.values, self.scale = torch.tensor(NUMBERS), 2

        def test_dataloader(self):
            return DataLoader(self.values, batch_size=5, collate_fn=lambda rows: torch.stack(rows) + 1)

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch * self.trainer.datamodule.scale

        def teardown(self, stage):
            calls.append("teardown")

    module, datamodule = lab.module(test_step=lambda self, batch, i: mean_and_rmse(self, batch)), Data()
    result = verify(module, datamodule=datamodule, stage="test")
    assert only(result).correct == approx(rms([2 * (value + 1) for value in NUMBERS]))
    assert calls == ["test", "teardown"] and datamodule.trainer is None


def test_old_data_in_a_metric_is_left_out_but_a_best_so_far_stays(lab):
    def step(self, batch):
        self.meter.update(batch)

    def end(self):
        self.best.update(self.meter.compute())
        self.log("best", self.best.compute())
        self.log("meter", self.meter)

    module = evaluating(lab, step, on_validation_epoch_end=end, meter=MeanMetric(), best=MaxMetric())
    module.meter.update(torch.tensor([1000.0]))
    module.best.update(torch.tensor(99.0))
    rows = [line.split() for line in str(verify(module, numbers())).splitlines()[2:]]
    assert sorted(rows) == [["best", "stable", "99", "99"], ["meter", "stable", *[f"{mean(NUMBERS):.5g}"] * 2]]


def test_a_mistake_that_is_the_same_in_any_batches_comes_from_the_audit(lab):
    def end(self):
        self.log("acc", self.acc)
        self.acc.reset()

    step = lambda self, batch: self.acc.update(batch[1], batch[1])  # noqa: E731
    module = evaluating(lab, step, on_validation_epoch_end=end, acc=MulticlassAccuracy(2))
    finding = only(verify(module, scored()))
    assert (finding.rule, finding.logged, finding.correct) == ("metric-reset-early", 0, 1)


def test_shuffled_and_bucketed_loaders_raise_no_alarm(lab):
    module = evaluating(lab, lambda self, batch: self.log("mean", batch[0].mean()))
    dataset = TensorDataset(torch.tensor(NUMBERS))
    buckets = [list(range(start, start + size)) for start, size in ((0, 3), (3, 9), (12, 2), (14, 8))]
    for arguments in (
        {"shuffle": True, "batch_size": 4},
        {"batch_sampler": buckets},
    ):
        for samples in (512, 12):
            result = verify(module, DataLoader(dataset, **arguments), samples=samples)
            assert result.verdicts == {"mean": "stable"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"stage": "fit"}, "choose 'validate' or 'test'"),
        ({"stage": "test"}, "has no `test_step`"),
        ({"stage": "train", "ranks": 2}, "Use ranks=1"),
        ({"samples": 0}, "2 or more"),
        ({"ranks": 1.5}, "whole number"),
        ({"dataloaders": None}, "there is no data"),
        ({"datamodule": L.LightningDataModule()}, "one of the two"),
    ],
)
def test_bad_arguments_are_named(lab, arguments, message):
    with pytest.raises(ValueError, match=message):
        verify(evaluating(lab, mean_and_rmse), **{"dataloaders": numbers(), **arguments})


@pytest.mark.parametrize(("mode", "verdict", "logged"), [("fix", "stable", 5), ("audit", "unstable", 8)])
def test_what_the_users_own_logfix_mends_is_stable(lab, mode, verdict, logged):
    def step(self, batch):
        self.meter(batch.mean())
        self.log("meter", self.meter)

    module, loader = evaluating(lab, step, meter=MeanMetric()), numbers(3, [2, 2, 2, 14])
    assert lab.trainer(logfix={"mode": mode}).validate(module, loader, verbose=False) == [{"meter": logged}]
    assert verify(module, loader).verdicts == {"meter": verdict}


def test_a_fix_is_printed_only_if_it_was_run_and_gave_the_value_of_one_batch(lab):
    def validation_step(self, batch, batch_idx):
        scores, labels = batch
        self.log("plain", binary_auroc(scores, labels))
        self.log("shifted", binary_auroc(scores - scores.mean(), labels))

    module = lab.module(validation_step=validation_step)
    code, (plain, shifted) = validation_step.__code__, verify(module, scored()).findings
    assert "over_epoch(binary_auroc, scores, labels)" in plain.fix and shifted.fix.startswith("# ")
    assert validation_step.__code__ is code and "over_epoch" not in globals()
