"""Audit mode against stock, the rules about ranks, and the LOGFIX variable."""

import math
import subprocess
import sys

import pytest
import torch
from support import EPOCH_ONLY, fit, found, logs
from torchmetrics import MeanMetric

from lightning_logfix import LogFix
from lightning_logfix._known_faults import runner
from lightning_logfix._known_faults.case import CASES
from lightning_logfix._known_faults.lab import data

AUDIT = {"mode": "audit"}


def test_every_number_write_and_checkpoint_is_stocks(lab):
    def step(self, batch, i):
        loss = (self.weight - torch.rand(())) ** 2
        self.mean(loss)
        self.log_dict({"t": loss, "m": self.mean, "n": 2**24 + i}, on_epoch=True, prog_bar=True)
        return loss

    def run(logfix):
        torch.manual_seed(0)
        checkpoint = lab.checkpoint(monitor="v", every_n_train_steps=1, dirpath=str(lab.folder / str(bool(logfix))))
        module = {"mean": MeanMetric(), "validation_step": lambda self, *_: self.log("v", self.weight, on_step=True)}
        arguments = {"max_epochs": 2, "accumulate_grad_batches": 2, "val_check_interval": 2, "logfix": logfix}
        trainer = fit(lab, step, 6, checkpoint, validation=2, module=module, num_sanity_val_steps=1, **arguments)
        return lab.rows, trainer.callback_metrics, trainer.progress_bar_metrics, list(checkpoint.best_k_models.values())

    assert run(False) == run(AUDIT)


def test_rounding_noise_is_no_finding(lab):
    values = (torch.randn(500, generator=torch.Generator().manual_seed(0)) * 1e6).tolist()

    def step(self, batch, i):
        self.log("mean", batch.mean(), on_epoch=True)
        self.log("cancels", (-1) ** i * 1000.1, on_epoch=True)
        self.log("sum", batch.abs().sum(), reduce_fx="sum", on_epoch=True)

    fit(lab, step, values, logfix=AUDIT, log_every_n_steps=50)
    assert not lab.logfix.findings


class Audited:
    """One of the regression cases, with LogFix in audit mode."""

    def __init__(self, name):
        self.name = name

    def __call__(self, lab):
        trainer = lab.trainer
        lab.trainer = lambda *callbacks, logfix=None, **arguments: trainer(*callbacks, logfix=AUDIT, **arguments)
        runner.CASES[self.name].program(lab)
        findings = [finding for finding in lab.logfix.findings if finding.key != "metric"]
        return {finding.rule: (finding.logged, finding.correct) for finding in reversed(findings)}


@pytest.mark.parametrize(
    ("name", "rule", "logged", "correct"),
    [
        ("B1", "last-micro-batch", 4, 2.5),
        ("B2", "repeated-step-value", 5, 1),
        ("B3", "lost-precision", 2**24, 2**24 + 1),
        ("B4", "lost-precision", 14001, 14001),
        ("B5", "dropped-values", 3, 4),
        ("B6", "empty-batch-value", math.nan, 2),
        ("C1", "wrong-rank-mean", 7 / 6, 1),
        ("C2", "mixed-keys", 5.25, 10),
        ("C4", "rank-local-value", 1, 5),
        ("C5", "padded-samples", 2.5, None),
        ("C7", "wrong-rank-mean", 1, math.nan),
        ("C12", "stale-checkpoint-score", 2, 0),
        ("C13", "stale-training-value", 0, 20 / 3),
    ],
)
def test_stocks_faults_are_reported_with_both_numbers(on_ranks, name, rule, logged, correct):
    findings = on_ranks(Audited(name), CASES[name].ranks)[0]
    assert (findings.pop("nonfinite-value", None) is not None) == (name == "C7")
    assert findings == {rule: pytest.approx((logged, correct), nan_ok=True)}


def test_partial_epoch_has_stocks_number_only(on_ranks):
    logged, correct = on_ranks(Audited("C8"), 1)[0]["partial-epoch"]
    assert (logged in (3, 3.5), correct) == (True, None)  # audit mode saves no sums


def best_epoch(lab):
    lab.trainer = lambda *callbacks, build=lab.trainer, **arguments: build(*callbacks, logfix=AUDIT, **arguments)
    CASES["C4"].program(lab)
    return lab.logfix.findings[0].message


def test_says_when_the_best_epoch_would_differ(on_ranks):
    assert "stock picks 0, the right values 1" in on_ranks(best_epoch)[0]


def rank_mistakes(lab):
    def step(self, batch, i):
        self.log("share", 1 + lab.rank, reduce_fx="sum", **EPOCH_ONLY)
        self.log("total", 1, reduce_fx="sum", sync_dist=True, **EPOCH_ONLY)
        self.log("mine", 1, reduce_fx="sum", rank_zero_only=True, **EPOCH_ONLY)
        self.log("nan", math.nan if lab.rank else 0.0)

    def epoch_end(self):
        self.log_dict({"local": float(lab.rank), "same": 1.0, "unwatched": float(lab.rank)})

    stoppers = [lab.callbacks.EarlyStopping(name) for name in ("local", "same", "mine")]
    with pytest.raises(RuntimeError, match="strict=True"):
        fit(lab, step, 2, *stoppers, module={"on_train_epoch_end": epoch_end}, logfix={"strict": True})
    return {slot: (finding.logged, finding.correct) for slot, finding in found(lab).items()}


def test_findings_are_merged_and_strict_raises_on_all_ranks(on_ranks):
    expected = {
        ("unsynced-sum", "share"): (2, 6),
        ("rank-zero-monitor", "mine"): (None, None),
        ("rank-local-value", "local"): (0, None),
        ("rank-local-value", "unwatched"): (0, None),
        ("nonfinite-value", "nan"): (None, None),
    }
    assert on_ranks(rank_mistakes) == [expected] * 2


def even_split(lab):
    trainer = lab.trainer(use_distributed_sampler=True, logfix=AUDIT)
    trainer.validate(lab.module(validation_step=logs("v", sync_dist=True)), data(8, 2), verbose=False)
    return lab.logfix.findings


def test_a_correct_distributed_run_is_clean(on_ranks):
    assert on_ranks(even_split) == [[], []]


@pytest.mark.parametrize(
    ("variable", "explicit", "written"), [("fix", None, 1.5), (" Audit", None, 2), ("audit", True, 1.5)]
)
def test_variable_adds_logfix_and_an_explicit_one_wins(lab, monkeypatch, variable, explicit, written):
    monkeypatch.setenv("LOGFIX", variable)
    trainer = fit(lab, logs(), [1, 2], lab.checkpoint(), accumulate_grad_batches=2, logfix=bool(explicit))
    assert lab.values("t") == [written]
    assert sum(isinstance(callback, LogFix) for callback in trainer.callbacks) == 1
    assert [name for name in torch.load("1.ckpt", weights_only=True)["callbacks"] if "LogFix" in name] == ["LogFix"]


def test_mistyped_variable_is_an_error(lab, monkeypatch):
    monkeypatch.setenv("LOGFIX", "adit")
    with pytest.raises(ValueError, match=r"LOGFIX='adit'.*Did you mean 'audit'"):
        lab.trainer()


def test_unset_factory_imports_next_to_nothing():
    program = (
        "import sys; from importlib.metadata import entry_points\n"
        "for group in ('lightning.pytorch', 'pytorch_lightning'):\n"
        "    assert entry_points(group=group + '.callbacks_factory')['logfix'].load()() == []\n"
        "print(sorted(name for name in sys.modules if name.startswith(('torch', 'lightning'))"
        " and sys.modules[name].__spec__))"
    )
    output = subprocess.check_output([sys.executable, "-c", program], text=True, timeout=60)
    assert output.strip() == "['lightning_logfix', 'lightning_logfix._factory', 'lightning_logfix._old_pickles']"


def test_programs_close_to_stocks_faults_are_clean(lab):
    def step(self, batch, i):
        self.log("constant", torch.tensor(2.0))  # the last micro-batch is the mean
        self.log("count", 2**24 - 3 + i, on_epoch=True, reduce_fx="max")
        self.log("empty", 5.0, batch_size=i, **EPOCH_ONLY)

    def run(path):
        checkpoint = lab.checkpoint(monitor="v")
        trainer = lab.trainer(checkpoint, accumulate_grad_batches=2, max_epochs=2 if path else 1, logfix=AUDIT)
        trainer.fit(lab.module(training_step=step, validation_step=logs("v")), data(4), data(2), ckpt_path=path)
        return lab.logfix.findings

    assert run(None) == run("2.ckpt") == []
