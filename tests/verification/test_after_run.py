import json

import pytest
import torch
import torch.distributed as dist
from pytest import approx
from subjects import NUMBERS, batch_average, evaluating, mean_and_rmse, numbers, rms
from support import L, found
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric

from lightning_logfix import LogFixError


def guessed(self, batch):
    self.log("f1", batch.mean())  # only named so
    self.log("rmse", batch.square().mean().sqrt())
    self.log("error", batch.square().mean().sqrt())


def fit(lab, module, validation=None, **options):
    trainer = lab.trainer(logfix={"verify": True, **options}, max_epochs=2)
    trainer.fit(module, numbers(11), validation or numbers())
    return trainer


@pytest.mark.parametrize("mode", ["fix", "audit"])
def test_a_guess_is_withdrawn_or_gets_its_true_value(lab, mode, tmp_path, capsys):
    fit(lab, evaluating(lab, guessed), mode=mode)
    assert list(found(lab)) == [("batch-averaged-metric", "rmse"), ("batch-dependent-value", "error")]
    for finding in lab.logfix.findings:
        assert (finding.logged, finding.correct) == approx((batch_average(rms, NUMBERS, 4), rms(NUMBERS)))
        assert "likely" not in finding.message and "reduce_fx='rms'" in finding.fix
        assert ("fix mode" in finding.fix) == (mode == "audit")
    report = json.loads((tmp_path / "logfix-report.json").read_text())
    assert [finding["key"] for finding in report["findings"]] == ["rmse", "error"]
    assert "Withdrawn: the batch-averaged-metric hint for 'f1'" in capsys.readouterr().out


def test_a_subset_withdraws_a_guess_but_gives_no_correct_value(lab):
    fit(lab, evaluating(lab, guessed), numbers(100, range(600)))
    finding = found(lab)["batch-averaged-metric", "rmse"]
    assert ("batch-averaged-metric", "f1") not in found(lab) and "subset: 500 of 600" in finding.message
    assert (finding.logged, finding.correct) == (approx(batch_average(rms, range(600), 100)), None)


def test_it_follows_keys_ignore_and_strict(lab):
    fit(
        lab,
        evaluating(lab, guessed),
        strict=True,
        keys={"error": {"reduce_fx": "rms"}},
        ignore=["batch-averaged-metric"],
    )
    assert lab.logfix.findings == []
    with pytest.raises(LogFixError, match="batch-dependent-value"):
        fit(lab, evaluating(lab, mean_and_rmse), strict=True)


def test_the_fit_and_what_follows_it_are_the_same_without_it(lab):
    def run(verify):
        torch.manual_seed(0)
        calls = []

        def step(self, batch):
            self.noises.append(torch.rand(()).item())
            mean_and_rmse(self, batch)

        module = evaluating(lab, step, noises=[], setup=lambda self, stage: calls.append(stage))
        checkpoint = L.callbacks.ModelCheckpoint(lab.folder / str(verify), monitor="error")
        bar = L.callbacks.TQDMProgressBar()
        trainer = lab.trainer(checkpoint, bar, logfix={"verify": verify}, max_epochs=2, num_sanity_val_steps=2)
        trainer.fit(module, numbers(11), numbers())
        state = dict(trainer.callback_metrics), trainer.state.status, module.trainer is trainer, module.training
        trainer.validate(module, numbers(), verbose=False)
        return (
            state,
            calls,
            module.noises,
            module.weight.item(),
            lab.rows,
            lab.logfix.history,
            checkpoint.best_model_score,
        )

    assert run(True) == run(False)


def test_what_cannot_be_checked_never_fails_a_fit(lab, capsys):
    def only_in_a_fit(self, batch):
        assert self.trainer.state.fn == "fit"
        mean_and_rmse(self, batch)

    fit(lab, evaluating(lab, only_in_a_fit), strict=True)
    fit(
        lab,
        evaluating(lab, lambda self, batch: self.log_dict(dict.fromkeys("ab", 1.0), batch_size=1)),
        DataLoader([object()] * 3, None),
        strict=True,
    )
    lab.trainer(logfix={"verify": True, "strict": True}).fit(lab.module(), numbers())
    out = capsys.readouterr().out
    assert out.count("unchecked") == 4 and "AssertionError" in out and "ready-made" in out and "no epoch value" in out


def after_two_ranks(lab):
    def step(self, batch):
        self.meter.update(batch)
        self.log("meter", self.meter)
        guessed(self, batch)

    def with_collective(self, batch):
        dist.all_reduce(torch.zeros(()), group=groups[0])
        mean_and_rmse(self, batch)

    results, groups = [], [dist.new_group([0, 1])]
    for mode, module in (("fix", step), ("audit", step), ("fix", with_collective)):
        trainer = lab.trainer(logfix={"verify": True, "mode": mode}, use_distributed_sampler=True)
        trainer.fit(evaluating(lab, module, meter=MeanMetric()), numbers(11), numbers())
        results.append({f.key: f.correct for f in lab.logfix.findings if f.rule.startswith("batch")})
    return results


def test_after_several_ranks_it_covers_all_samples_and_starts_no_collective(on_ranks):
    right = approx({"rmse": rms(NUMBERS), "error": rms(NUMBERS)})
    assert on_ranks(after_two_ranks) == [[right, right, {}]] * 2


def test_half_precision_that_may_hide_an_error_withdraws_nothing(lab):
    def step(self, batch):
        self.log("f1", (batch.pow(3).mean() ** (1 / 3)).bfloat16())

    fit(lab, evaluating(lab, step), numbers(4, [10 + i / 8 for i in range(40)]))
    assert "likely" in found(lab)["batch-averaged-metric", "f1"].message


def test_a_finding_for_a_random_key_does_not_send_the_user_to_verify(lab):
    module = evaluating(lab, lambda self, batch: self.log("rmse", (batch + torch.rand(len(batch))).norm()))
    lab.trainer(logfix={"verify": True}).validate(module, numbers())
    (finding,) = lab.logfix.findings
    assert not finding.certain and finding.message.endswith("could not measure it: it moves from run to run.")
