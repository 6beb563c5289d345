"""Right code that moves like a mistake, and mistakes that look like others."""

import random
from collections import deque

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from pytest import approx
from subjects import NUMBERS, evaluating, mean, mean_and_rmse, numbers, only, rms
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset
from torchmetrics import MeanMetric, MinMetric
from torchmetrics.functional import f1_score, r2_score

from lightning_logfix import verify


class Noisy(Dataset):
    def __init__(self):
        self.chance = np.random.default_rng(0)

    def __len__(self):
        return 30

    def __getitem__(self, index):
        return index + self.chance.normal()


def test_generators_of_the_module_and_of_the_data_are_random_and_stay_where_they_were(lab):
    def step(self, batch):
        for name, draw in (("new", self.new.random), ("old", self.old.rand), ("python", self.python.random)):
            self.log(name, float(batch.mean()) * draw())

    generators = {"new": np.random.default_rng(1), "old": np.random.RandomState(1), "python": random.Random(1)}
    module = evaluating(lab, step, **generators)
    assert verify(module, numbers()).verdicts == dict.fromkeys(generators, "random")
    assert module.new.random() == np.random.default_rng(1).random()
    inner = Noisy()
    result = verify(evaluating(lab, mean_and_rmse), DataLoader(Subset(inner, range(20)), batch_size=3))
    assert result.verdicts == {"mean": "random", "error": "random"}
    assert inner.chance.random() == np.random.default_rng(0).random()


@pytest.mark.parametrize(("shuffle", "verdict"), [(False, "stable"), (True, "unstable")])
def test_outputs_may_meet_the_data_sets_labels_unless_the_loader_shuffles(lab, shuffle, verdict):
    def end(self):
        self.log("error", (torch.cat(self.kept) - torch.tensor(NUMBERS)).abs().mean())

    module = evaluating(lab, lambda self, batch: self.kept.append(batch + 1), on_validation_epoch_end=end, kept=[])
    result = verify(module, DataLoader(torch.tensor(NUMBERS), batch_size=4, shuffle=shuffle))
    assert result.verdicts == {"error": verdict} and len(result.findings) == shuffle


def test_a_step_that_reads_the_loaders_batch_size_gets_that_of_the_run(lab):
    def step(self, batch):
        self.log("mean", batch.sum() / self.trainer.val_dataloaders.batch_size)

    result = verify(evaluating(lab, step), numbers(3, [2, 2, 2, 12]))
    assert (only(result).logged, only(result).correct) == approx(((2 * 3 + 4) / 4, 4.5)) and result.keys == {}


def test_half_precision_does_not_hide_an_error_that_a_reduction_closes(lab):
    values = [10 + i / 4 for i in range(40)]

    def step(self, batch):
        self.layer(batch[:, None].bfloat16())
        mean_and_rmse(self, batch)

    result = verify(evaluating(lab, step, layer=torch.nn.Linear(1, 1).bfloat16()), numbers(4, values))
    assert result.verdicts == {"mean": "stable", "error": "unstable"}
    assert only(result).correct == approx(rms(values)) and only(result).logged > 0.98 * rms(values)


def test_outputs_that_are_never_cleared_are_a_finding(lab):
    def step(self, batch):
        self.kept.append(batch)
        self.sums["total"] += float(batch.sum())
        self.log("mean", batch.mean())

    def end(self):
        self.log_dict({"list": torch.cat(self.kept).mean(), "sum": self.sums["total"]})

    old = [torch.tensor([1000.0])]
    module = evaluating(lab, step, on_validation_epoch_end=end, kept=old, sums={"total": 5.0})
    result = verify(module, numbers())
    assert result.verdicts == {"mean": "stable", "list": "unstable", "sum": "unstable"}
    assert [finding.correct for finding in result.findings] == approx([mean(NUMBERS), sum(NUMBERS)])
    assert "`self.kept`, `self.sums['total']`" in result.findings[0].fix
    assert module.kept is old and len(old) == 1 and module.sums == {"total": 5.0}


def test_a_best_so_far_follows_its_key_and_is_no_second_finding(lab):
    def end(self):
        self.best.update(self.trainer.callback_metrics["error"])
        self.log("best", self.best.compute())

    result = verify(evaluating(lab, mean_and_rmse, on_validation_epoch_end=end, best=MinMetric()), numbers())
    assert result.verdicts == {"mean": "stable", "error": "unstable", "best": "unstable"}
    assert only(result).key == "error"


def test_a_score_near_its_best_batch_gets_no_maximum(lab):
    for seed in range(6):
        chance = torch.Generator().manual_seed(seed)
        targets = torch.randn(48, generator=chance)
        loader = DataLoader(TensorDataset(targets + 0.02 * torch.randn(48, generator=chance), targets), batch_size=4)
        assert verify(evaluating(lab, lambda self, batch: self.log("fit", r2_score(*batch))), loader).keys == {}


def test_the_sample_count_is_not_advised_for_a_loss_with_class_weights(lab):
    chance, weights = torch.Generator().manual_seed(0), torch.tensor([1.0, 9.0])
    scores, labels = torch.randn(30, 2, generator=chance), torch.randint(2, (30,), generator=chance)

    def step(self, batch):
        loss = F.cross_entropy(*batch, weight=weights)
        self.meter.update(loss)
        self.kept.append(loss)
        self.log_dict({"loss": loss, "meter_loss": self.meter})
        self.log("sized_loss", loss, batch_size=len(batch[1]))

    def end(self):
        self.log("list_loss", torch.stack(self.kept).mean())
        self.kept.clear()

    module = evaluating(lab, step, on_validation_epoch_end=end, meter=MeanMetric(), kept=[])
    findings = verify(module, DataLoader(TensorDataset(scores, labels), batch_size=8)).findings
    assert [f.correct for f in findings] == approx([float(F.cross_entropy(scores, labels, weights))] * 4)
    assert not any("weight=len" in f.fix or f.fix.count("batch_size=len") > (f.key == "sized_loss") for f in findings)


def test_where_padding_may_count_no_value_is_called_correct(lab):
    rows = [torch.full((1 + i % 5,), float(i)) for i in range(12)]
    loader = DataLoader(rows, batch_size=3, collate_fn=lambda batch: pad_sequence(batch, batch_first=True))
    module = evaluating(lab, lambda self, batch: self.log("score", batch.mean(1).square().mean()))
    finding = only(verify(module, loader))
    assert finding.correct is None and "padding" not in finding.message + finding.fix


def test_a_hook_may_call_verify(lab):
    results = []
    module = evaluating(lab, mean_and_rmse, on_validation_end=lambda self: results.append(verify(self, numbers())))
    lab.trainer().validate(module, numbers(), verbose=False)
    assert results[-1].verdicts == {"mean": "stable", "error": "unstable"} and results[0].verdicts == {}
    assert lab.values("mean") == approx([mean(NUMBERS)])


class Cached(Dataset):
    def __init__(self, path):
        self.path, self.file, self.cache, self.is_loaded = path, None, {}, np.zeros(150, bool)

    def __len__(self):
        return 150

    def __getitem__(self, index):
        self.file = self.file or self.path.open()
        if not self.is_loaded[index]:
            self.cache[index], self.is_loaded[index] = float(index), True
        return self.cache[index]


def test_a_data_set_keeps_its_cache_but_not_its_open_file(lab):
    (path := lab.folder / "samples").touch()
    result = verify(evaluating(lab, mean_and_rmse), DataLoader(dataset := Cached(path), batch_size=16))
    assert result.verdicts == {"mean": "stable", "error": "unstable"}
    assert dataset.file is None and dataset[7] == 7


@pytest.mark.parametrize("sums", [np.array([90.0, 1]), torch.tensor([90, 1]), deque([90.0])], ids=type)
def test_leftovers_of_other_kinds(lab, sums):
    def step(self, batch):
        if isinstance(self.sums, deque):
            self.sums.extend(batch.tolist())
        else:
            self.sums[1] += len(batch)

    end = lambda self: self.log("total", float(sum(self.sums)))  # noqa: E731
    result = verify(evaluating(lab, step, on_validation_epoch_end=end, sums=sums), numbers())
    assert "earlier evaluations" in result.reasons["total"]


def test_the_best_of_a_key_without_an_override_is_no_second_finding(lab):
    def step(self, batch):
        self.meter(batch.mean())
        self.log("loss", self.meter)

    def end(self):
        self.best(self.meter.compute())
        self.log("loss_best", self.best.compute())
        self.log("batches", float(self.trainer.num_val_batches[0]))

    result = verify(evaluating(lab, step, on_validation_epoch_end=end, meter=MeanMetric(), best=MinMetric()), numbers())
    assert result.verdicts == {"loss": "unstable", "loss_best": "unstable", "batches": "unchecked"}
    assert only(result).key == "loss"


def test_half_precision_lets_no_reduction_pass_for_an_f1(lab):
    def step(self, batch):
        self.layer(batch[0][:, None].bfloat16())
        self.log("score", f1_score(*batch, "multiclass", num_classes=3, average="macro"))

    for seed in range(6):
        chance = torch.Generator().manual_seed(seed)
        labels = torch.randint(3, (200,), generator=chance)
        guesses = labels.where(torch.rand(200, generator=chance) < 0.7, (labels + 1) % 3)
        module = evaluating(lab, step, layer=torch.nn.Linear(1, 1).bfloat16())
        assert verify(module, DataLoader(TensorDataset(guesses, labels), batch_size=16)).keys == {}


def test_a_fix_names_the_batch_whatever_the_module_is_called(lab):
    class Module(type(lab.module())):
        def validation_step(this, rows, i, dataloader_idx=0):
            this.log("kept", rows[rows != 0].mean())

    result = verify(Module(), numbers(3, [1, 0, 0, 5, 7, 9, 0, 2, 30]))
    assert "batch_size=(rows != 0).sum()" in only(result).fix


def test_a_score_of_each_image_or_query_is_no_finding(lab):
    module = evaluating(lab, lambda self, batch: self.log("psnr", -batch.square().mean().log10(), batch_size=1))
    for arguments in ({"batch_size": 1}, {"batch_sampler": [[0, 1, 2], [3, 4], [5, 6, 7, 8]]}):
        result = verify(module, DataLoader(torch.tensor(NUMBERS), **arguments))
        assert (result.verdicts, result.findings) == ({"psnr": "unchecked"}, [])


def uneven_rows(collate):
    return DataLoader([torch.arange(1.0, 2 + i // 2) ** 2 for i in range(11)], batch_size=3, collate_fn=collate)


def padded(rows):
    lengths = torch.tensor([len(row) for row in rows])
    return {"x": torch.ones(len(rows), 20), "y": pad_sequence(rows, batch_first=True), "lengths": lengths}


def test_a_score_may_count_the_padding_of_targets_that_no_layer_sees(lab):
    def step(self, batch):
        self.log("error", (self.layer(batch["x"]) - batch["y"]).abs().mean())

    finding = only(verify(evaluating(lab, step, layer=torch.nn.Linear(20, 1)), uneven_rows(padded)))
    assert finding.correct is None


def test_rows_that_are_joined_end_to_end_have_no_padding(lab):
    def step(self, batch):
        self.log("loss", batch["first"].mean() + batch["all"].mean())

    loader = uneven_rows(lambda rows: {"first": torch.stack([row[0] for row in rows]), "all": torch.cat(rows)})
    finding = only(verify(evaluating(lab, step), loader))
    assert finding.correct == approx(1 + torch.cat(loader.dataset).mean().item())


def test_lengths_are_the_batch_size_rather_than_targets_that_happen_not_to_be_0(lab):
    module = evaluating(lab, lambda self, batch: self.log("loss", batch["y"].sum() / batch["lengths"].sum()))
    assert "batch['lengths'].sum()" in only(verify(module, uneven_rows(padded))).fix


def test_a_layer_behind_sampled_noise_does_not_pass_for_one_that_mixes_samples(lab):
    def step(self, batch):
        self.log("sampled", self.decoder(batch[:, None] + torch.randn(len(batch), 1)).mean())
        self.log("median", batch.median())

    result = verify(evaluating(lab, step, decoder=torch.nn.Linear(1, 2)), numbers())
    assert result.verdicts == {"sampled": "random", "median": "unstable"}
    assert "layer" not in only(result).message and only(result).correct == torch.tensor(NUMBERS).median()
