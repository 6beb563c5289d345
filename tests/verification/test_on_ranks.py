import multiprocessing
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from pytest import approx
from subjects import NUMBERS, evaluating, mean, mean_and_rmse, numbers, only
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import BinaryAUROC
from torchmetrics.functional.classification import binary_auroc

from lightning_logfix import verify
from lightning_logfix._verify.checks import ranks

pytestmark = pytest.mark.slow


def test_a_ranks_share_is_found_and_its_override_is_run(lab):
    def step(self, batch):
        self.kept.append(batch)
        self.log("count", float(len(batch)), reduce_fx="sum")
        mean_and_rmse(self, batch)

    def end(self):
        kept, self.kept = torch.cat(self.kept), []
        self.log("share", kept.mean())
        self.log("top", kept.max(), sync_dist=True)
        self.log("gathered", self.all_gather(kept).mean())

    environment = dict(os.environ)
    result = verify(evaluating(lab, step, on_validation_epoch_end=end, kept=[]), numbers(), ranks=2)
    assert [tag for tag, verdict in result.verdicts.items() if verdict == "stable"] == ["mean", "gathered"]
    found = {finding.key: (finding.rule, finding.logged, finding.correct) for finding in result.findings}
    assert found["count"] == ("unsynced-sum", 11, 22) and len(result.findings) == 4
    assert found["share"] == ("rank-local-value", approx(mean(NUMBERS[::2])), approx(mean(NUMBERS)))
    assert found["top"][1:] == (mean([max(NUMBERS[::2]), max(NUMBERS[1::2])]), max(NUMBERS))
    synced = {"sync_dist": True}
    assert result.keys == {
        "count": synced,
        "error": {"reduce_fx": "rms"},
        "share": synced,
        "top": {**synced, "reduce_fx": "max"},
    }
    assert "without LogFix it needs sync_dist=True" in str(result).splitlines()[3]
    assert not dist.is_initialized() and dict(os.environ) == environment and not multiprocessing.active_children()


def test_a_mean_of_the_ranks_scores_is_found(lab):
    def step(self, batch):
        self.kept.append(batch)
        self.auroc.update(*batch)
        self.log("object", self.auroc)

    def end(self):
        self.log("own", binary_auroc(*map(torch.cat, zip(*self.kept, strict=True))), sync_dist=True)
        self.kept.clear()

    dataset = TensorDataset(torch.tensor([0.1, 0.4, 0.7, 0.2, 0.5, 0.8]), torch.tensor([0, 0, 0, 1, 1, 1]))
    module = evaluating(lab, step, on_validation_epoch_end=end, kept=[], auroc=BinaryAUROC())
    result = verify(module, DataLoader(dataset, batch_size=2), ranks=3)
    assert result.verdicts == {"object": "stable", "own": "unstable"} and result.keys == {}
    assert (only(result).logged, only(result).correct) == approx((1, 2 / 3))


def test_padding_is_one_finding_where_fix_mode_cannot_leave_it_out(lab):
    def step(self, batch):
        self.log_dict({"mean": batch.mean(), "twice": 2 * batch.mean()})

    def gathering(self, batch):
        step(self, self.all_gather(batch).flatten())

    result = verify(evaluating(lab, step), numbers(2, [10, 0, 0, 0, 0, 0, 0]), ranks=2)
    assert result.verdicts == {"mean": "stable", "twice": "stable"} and result.findings == []
    assert "Without LogFix, 1 repeated sample(s) count twice" in str(result)
    result = verify(evaluating(lab, gathering), numbers(2, [10, 0, 0, 0, 0, 0, 0]), ranks=2)
    assert result.verdicts == {"mean": "unstable", "twice": "unstable"}
    assert (only(result).rule, only(result).logged, only(result).correct) == ("padded-samples", 2.5, approx(10 / 7))
    result = verify(evaluating(lab, step), numbers(2, range(1001)), samples=7, ranks=2)
    assert result.findings == [] and "padded with 1 repeated" in str(result)


@pytest.mark.parametrize("collective", ["barrier", "all_gather"])
def test_a_hang_is_a_finding(lab, monkeypatch, collective):
    monkeypatch.setattr(ranks, "PATIENCE", 2)

    def end(self):
        if self.trainer.is_global_zero:
            self.trainer.strategy.barrier() if collective == "barrier" else self.all_gather(torch.ones(()))

    result = verify(
        evaluating(lab, lambda self, b: self.log("mean", b.mean()), on_validation_epoch_end=end), numbers(), ranks=2
    )
    assert only(result).rule == "rank-hang" and result.verdicts == {"mean": "unchecked"}
    assert collective != "barrier" or only(result).location.line == end.__code__.co_firstlineno + 2
    assert not multiprocessing.active_children()


def test_a_value_that_is_made_from_the_world_size_is_no_finding(lab):
    def step(self, batch):
        self.log_dict({"mean": batch.mean(), "lr": 0.1 * self.trainer.world_size})

    end = lambda self: self.log("who", float(self.global_rank))  # noqa: E731
    result = verify(evaluating(lab, step, on_validation_epoch_end=end), numbers(), ranks=2)
    assert result.verdicts == {"mean": "stable", "lr": "unchecked", "who": "unchecked"} and result.findings == []


def test_a_thread_pool_is_no_hang(lab):
    def step(self, batch):
        self.log("mean", self.pool.submit(batch.mean).result())

    with ThreadPoolExecutor(1) as pool:
        result = verify(evaluating(lab, step, pool=pool), numbers(), ranks=2)
    assert (result.verdicts, result.findings) == ({"mean": "stable"}, [])


def test_a_thread_that_a_fork_lacks_leaves_the_keys_unchecked(lab, monkeypatch):
    def step(self, batch):
        if os.getpid() != parent:
            threading.Event().wait()
        self.log("mean", batch.mean())

    parent = os.getpid()
    monkeypatch.setattr(ranks, "PATIENCE", 0.5)
    result = verify(evaluating(lab, step), numbers(), ranks=2)
    assert result.findings == [] and "forked process" in result.reasons["mean"]
