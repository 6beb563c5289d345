"""Training keys with an epoch value, or under accumulation."""

import pytest
import torch
import torch.nn.functional as F
from pytest import approx
from subjects import NUMBERS, numbers, only, rms
from support import EPOCH_ONLY
from torch.utils.data import DataLoader, Dataset
from torchmetrics.functional import r2_score

from lightning_logfix import verify

TARGETS = torch.tensor([[1, 2, 3], [4, -100, -100], [6, 8, -100], [9, -100, -100]] * 3)


def masked_mean(rows):
    return rows[rows != -100].float().mean()


@pytest.mark.parametrize("mode", ["fix", "audit"])
@pytest.mark.parametrize(("accumulate", "arguments"), [(1, EPOCH_ONLY), (2, {})], ids=["epoch", "accumulation"])
def test_a_mean_over_masked_targets_from_a_helper(lab, mode, accumulate, arguments):
    def training_step(self, batch, batch_idx):
        self.log("t", masked_mean(batch), **arguments)

    module = lab.module(training_step=training_step)
    trainer = lab.trainer(logfix={"verify": True, "mode": mode}, accumulate_grad_batches=accumulate)
    trainer.fit(module, DataLoader(TARGETS, 2))
    (finding,) = [finding for finding in lab.logfix.findings if finding.rule != "last-micro-batch"]
    assert "(batch != -100).sum()" in finding.fix and module.weight.item() == approx(-6 / accumulate)
    assert (finding.logged, finding.correct) == (approx((61 / 12, 33 / 7)) if accumulate == 1 else (None, None))


class Augmented(Dataset):
    def __len__(self):
        return 24

    def __getitem__(self, index):
        return torch.full((4,), float(index)) + torch.randn(4)


@pytest.mark.parametrize("automatic", [True, False])
def test_dropout_batch_norm_and_augmentation_hide_no_mistake_and_are_none(lab, automatic):
    def step(self, batch, i):
        outputs = F.dropout(self.net(batch), 0.3, self.training)
        loss = outputs.square().mean()
        self.log_dict({"loss": loss, "error": loss.sqrt(), "training": float(self.training)}, **EPOCH_ONLY)
        if not automatic:
            self.manual_backward(loss)
            self.optimizers().step()
            self.optimizers(use_pl_optimizer=False).step()
            self.lr_schedulers().step()
        return loss

    def optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.001, momentum=0.9)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)]

    def state():
        return [value.tolist() for value in module.state_dict().values()], trainer.optimizers[0].param_groups[0]["lr"]

    net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout(), torch.nn.Linear(4, 1))
    module = lab.module(training_step=step, configure_optimizers=optimizers, net=net, automatic_optimization=automatic)
    loader, trainer = DataLoader(Augmented(), 5, shuffle=True), lab.trainer()
    trainer.fit(module, loader)
    before, result = state(), verify(module, loader, stage="train")
    assert result.verdicts == {"loss": "stable", "error": "unstable", "training": "stable"}
    assert result.keys == {"error": {"reduce_fx": "rms"}} and state() == before


def test_what_training_is_meant_to_take_from_its_batch_is_no_finding(lab):
    def step(self, batch, i):
        self.seen += len(batch)
        standardized = (batch - batch.mean()) / (batch.std() + 1)
        self.log("own statistics", self.layer(standardized[:, None]).square().mean(), **EPOCH_ONLY)
        self.log("contrastive", F.cross_entropy(batch[:, None] * batch / 99, torch.arange(len(batch))), **EPOCH_ONLY)
        self.log("seen", float(self.seen), **EPOCH_ONLY)
        self.log_dict({"size": float(len(batch)), "largest": batch.max(), "lr": 0.1})

    module = lab.module(training_step=step, layer=torch.nn.Linear(1, 2), seen=0)
    lab.trainer(logfix={"verify": True, "strict": True}, accumulate_grad_batches=2).fit(module, numbers())
    verdicts = verify(module, numbers(), stage="train").verdicts
    assert verdicts == {
        **dict.fromkeys(("own statistics", "contrastive", "seen", "size", "largest"), "unchecked"),
        "lr": "stable",
    }


def test_a_score_of_each_batch_is_found_whatever_its_name(lab):
    def step(self, batch, i):
        self.log("quality", r2_score(batch + batch % 3, batch), **EPOCH_ONLY)
        self.log("step only", batch.max())

    result = verify(lab.module(training_step=step), numbers(), stage="train")
    whole = torch.tensor(NUMBERS)
    assert result.verdicts == {"quality": "unstable"}
    assert only(result).correct == approx(1 - rms((whole % 3).tolist()) ** 2 / whole.var(unbiased=False).item())


def test_a_warm_up_that_counts_the_steps_is_no_finding(lab):
    def step(self, batch, i):
        self.steps += 1
        beta = min(1, self.steps / 100)
        self.log_dict({"beta": beta, "loss": batch.mean() + beta * batch.square().mean(), "i": i}, **EPOCH_ONLY)
        self.log("batches", 1.0, reduce_fx="sum", **EPOCH_ONLY)

    trainer = lab.trainer(logfix={"strict": True}, max_epochs=2)
    trainer.fit(lab.module(training_step=step, steps=0), numbers())
    assert lab.logfix.findings == [] and lab.values("batches") == [6, 6]


@pytest.mark.parametrize("length", [{"max_epochs": 3}, {"max_epochs": None, "max_steps": 8}], ids=["epochs", "steps"])
def test_a_longer_fit_is_checked_on_one_epoch_and_its_hooks_see_its_length(lab, length):
    def step(self, batch, i):
        seen.add((self.trainer.max_epochs, self.trainer.max_steps))
        assert len(steps) < 200
        steps.append(i)
        self.log("error", batch.square().mean().sqrt(), **EPOCH_ONLY)

    seen, steps = set(), []
    lab.trainer(logfix={"verify": True}, **length).fit(lab.module(training_step=step), numbers())
    (finding,) = lab.logfix.findings
    assert "rms" in finding.fix and len(seen) == 1


def test_a_score_of_each_batch_is_found_behind_batch_norm(lab):
    def step(self, batch, i):
        self.log("quality", r2_score(self.norm(batch[:, None])[:, 0] + batch % 3, batch), **EPOCH_ONLY)

    module = lab.module(training_step=step, norm=torch.nn.BatchNorm1d(1))
    assert verify(module, numbers(), stage="train").verdicts == {"quality": "unstable"}
