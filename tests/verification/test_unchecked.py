import weakref

import pytest
import torch
from subjects import NUMBERS, evaluating, mean_and_rmse, numbers, only
from torch.utils.data import DataLoader

from lightning_logfix import verify
from lightning_logfix._verify.trials import memory, prepare_and_restore

BOTH = {"mean": "unchecked", "error": "unchecked"}


class OwnBatches(DataLoader):
    def __iter__(self):
        return iter(list(super().__iter__())[::2])


@pytest.mark.parametrize(
    ("loader", "reason"),
    [
        (lambda: iter(numbers()), "ready-made"),
        (lambda: numbers(1, [3]), "fewer than two"),
        (lambda: OwnBatches(torch.tensor(NUMBERS), batch_size=4), "its own way"),
    ],
)
def test_what_cannot_be_rebatched_is_unchecked(lab, loader, reason):
    result = verify(evaluating(lab, mean_and_rmse), loader())
    assert (result.verdicts, result.findings, result.keys) == (BOTH, [], {})
    assert reason in result.reasons["error"] and reason in str(result)


def test_the_other_dataloader_is_still_checked(lab):
    module = evaluating(lab, mean_and_rmse, on_validation_epoch_end=lambda self: self.log("both", 1.0))
    result = verify(module, [iter(numbers()), numbers()])
    assert list(result.verdicts.values()) == ["unchecked", "unchecked", "stable", "unstable", "unchecked"]


@pytest.mark.parametrize("samples", [512, 10, 4])
def test_a_fixed_batch_shape_is_unchecked(lab, samples):
    module = evaluating(lab, lambda self, batch: mean_and_rmse(self, batch.view(4)))
    result = verify(module, numbers(4, NUMBERS[:20]), samples=samples)
    assert result.verdicts == BOTH and "shape '[4]' is invalid" in result.reasons["mean"]


def test_a_step_that_takes_the_only_sample_is_unchecked(lab):
    def step(self, batch):
        self.log("first", batch[0])
        self.log("mean", batch.mean())

    result = verify(evaluating(lab, step), numbers(1))
    assert (result.verdicts, result.findings) == ({"first": "unchecked", "mean": "stable"}, [])


def test_keys_without_a_comparable_value_are_unchecked(lab):
    def validation_step(self, batch, batch_idx):
        self.log("step only", batch.mean(), on_step=True, on_epoch=False)
        self.log("nan", batch.mean() * torch.nan)
        if batch_idx == 3:
            self.log("rare", 1.0)

    verdicts = verify(lab.module(validation_step=validation_step), numbers()).verdicts
    assert verdicts == dict.fromkeys(("step only", "nan", "rare"), "unchecked")


def test_the_modules_own_error_is_raised(lab):
    with pytest.raises(ZeroDivisionError):
        verify(evaluating(lab, lambda self, batch: 1 / 0), numbers())


def test_the_one_batch_stays_within_the_memory_budget(lab, monkeypatch):
    monkeypatch.setattr(memory, "BUDGET", 200 * 2**20)
    sizes = []

    def step(self, batch):
        sizes.append(len(batch))
        assert len(batch) < 100, "this would take 400 MiB"
        assert torch.ones(len(batch), 2**20).sum() > 0
        mean_and_rmse(self, batch)

    result = verify(evaluating(lab, step), numbers(2, range(400)))
    assert 8 <= max(sizes) <= 50 and "would not fit in memory" in str(result)
    assert f"a subset: {max(sizes)} of 400" in only(result).message


def test_a_device_that_runs_out_gets_fewer_samples(lab):
    def step(self, batch):
        if len(batch) > 40:
            raise torch.cuda.OutOfMemoryError("CUDA out of memory.")
        mean_and_rmse(self, batch)

    result = verify(evaluating(lab, step), numbers(4, range(400)))
    assert result.verdicts == {"mean": "stable", "error": "unstable"} and "subset of 32 of 400" in str(result)


def test_a_containers_limit_counts(tmp_path, monkeypatch):
    for folder, limit, used in (
        (tmp_path, "memory.max", "anon"),
        (tmp_path / "memory", "memory.limit_in_bytes", "total_rss"),
    ):
        folder.mkdir(exist_ok=True)
        (folder / limit).write_text("5000\n")
        (folder / "memory.stat").write_text(f"file 900\n{used} 1000\n")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    assert memory.available() == 4000


def test_progress_shows_only_when_it_takes_long(lab, monkeypatch, capfd):
    monkeypatch.setattr(prepare_and_restore, "QUIET_SECONDS", 600)
    verify(evaluating(lab, mean_and_rmse), numbers())
    assert capfd.readouterr() == ("", "")
    monkeypatch.setattr(prepare_and_restore, "QUIET_SECONDS", 0)
    verify(evaluating(lab, mean_and_rmse), numbers())
    assert "LogFix verify" in capfd.readouterr().err


def test_one_long_sample_that_pads_all_others_counts_in_the_budget(lab, monkeypatch):
    monkeypatch.setattr(memory, "BUDGET", 200 * 2**20)
    rows, padded = [torch.ones(256 if i == 333 else 1) for i in range(400)], []

    def step(self, batch):
        padded.append(batch.numel())
        self.log("mean", torch.ones(min(batch.numel(), 100 * 256), 2**12).mean())

    collate = lambda batch: torch.nn.utils.rnn.pad_sequence(batch, batch_first=True)  # noqa: E731
    result = verify(evaluating(lab, step), DataLoader(rows, batch_size=2, collate_fn=collate))
    assert max(padded) <= 50 * 256 and "would not fit in memory" in str(result)


def test_a_failed_batch_frees_its_memory_before_the_next(lab):
    held = weakref.WeakSet()

    def step(self, batch):
        activations = torch.nn.Parameter(batch.clone())
        held.add(activations)
        if sum(map(len, held)) > 100:
            raise torch.cuda.OutOfMemoryError("CUDA out of memory.")
        mean_and_rmse(self, batch)

    result = verify(evaluating(lab, step), numbers(4, range(400)))
    assert result.verdicts == {"mean": "stable", "error": "unstable"} and "subset of 64 of 400" in str(result)
