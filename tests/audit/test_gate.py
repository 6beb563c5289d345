"""`strict` measures, and passes once its own fixes are applied. Each line gets one fix, and that one is whole."""

import math
import textwrap
from dataclasses import replace

import pytest
import torch
from applying import Script, is_comment, mend
from support import EPOCH_ONLY, fit, logs

from lightning_logfix import LogFixError, LogFixWarning
from lightning_logfix._known_faults.lab import data

BOTH_MODES = pytest.mark.parametrize("mode", ["fix", "audit"])


def fit_with_a_batch_maximum(lab, **options):
    """Only `verify` can tell that it is wrong."""
    module = lab.module(validation_step=lambda self, batch, i: self.log("top", batch.max()))
    lab.trainer(logfix=options or False).fit(module, data(1), data([1, 2, 3], 2))


@pytest.mark.parametrize(
    ("options", "variable", "table", "fails"),
    [
        ({"strict": True}, "", "", True),
        ({"strict": True, "verify": False}, "", "", False),
        ({}, "strict", "", True),
        ({}, "strict,verify=false", "", False),
        ({}, "audit", "strict = true", True),
        ({}, "strict", "verify = false", False),
        ({"mode": "fix"}, "strict", "", True),
        ({"verify": False}, "strict", "", False),
        ({"strict": True}, "verify=false", "", False),
        ({"verify": True}, "strict,verify=false", "", True),
    ],
)
def test_strict_verifies_unless_told_not_to(lab, monkeypatch, options, variable, table, fails):
    monkeypatch.setenv("LOGFIX", variable)
    (lab.folder / "pyproject.toml").write_text(f"[tool.logfix]\n{table}")
    try:
        fit_with_a_batch_maximum(lab, **options)
    except LogFixError as error:
        assert fails and "batch-dependent-value" in str(error)
    else:
        assert not fails


def gated(lab, source, mode, path="script"):
    """The findings that fail the gate, and the run with their fixes, which stays in its mode."""
    script = Script(textwrap.dedent(source), mode, path, {"LogFix": {"strict": True}})
    with pytest.raises(LogFixError):
        script(lab)
    findings = lab.logfix.findings
    fixed, waiting = script.fixed(findings)
    assert not waiting
    return findings, replace(fixed, settings={"LogFix": fixed.settings["LogFix"] | {"mode": mode}})(lab)


SCORE = """
class Model(Module):
    def validation_step(self, batch, batch_idx):
        {}
rows = torch.tensor([[1.0, 3, 2], [7, 0, 0], [2, 2, 0], [0.5, 0, 0], [4, 1, 6]])
Trainer().fit(Model(), data(1), torch.utils.data.DataLoader(rows, 2))
"""


@BOTH_MODES
@pytest.mark.parametrize("path", ["script", "site-packages/library"])
def test_the_gate_passes_with_a_reduction_that_stock_lacks(lab, mode, path):
    _, after = gated(lab, SCORE.format("self.log('val_rmse', batch[:, 0].square().mean().sqrt())"), mode, path)
    stocks = (2 * 25**0.5 + 2 * 2.125**0.5 + 4) / 5
    assert after.values("val_rmse") == pytest.approx([(70.25 / 5) ** 0.5 if mode == "fix" else stocks])


PERPLEXITY = SCORE.format("self.log('val_ppl', (batch[0].sum() / batch[1].sum()).exp())").replace(
    "(rows, 2)", "(torch.utils.data.TensorDataset(rows, rows > 0), 2)"
)


def test_a_perplexity_gets_its_reduction_and_its_weights_or_no_code(lab):
    hints = Script(PERPLEXITY)(lab).findings
    assert hints and all(is_comment(hint.fix) and not hint.certain for hint in hints)
    [_], after = gated(lab, PERPLEXITY, "fix")
    assert after.values("val_ppl") == pytest.approx([math.exp(28.5 / 10)])


@BOTH_MODES
def test_a_mean_of_the_samples_own_scores_gets_no_code_and_passes(lab, mode):
    source = SCORE.format("self.log('val_rmse', batch.square().mean(1).sqrt().mean())")
    [guess] = Script(source, mode)(lab).findings
    assert is_comment(guess.fix)
    assert Script(source, mode, settings={"LogFix": {"strict": True}})(lab).findings == []


@pytest.mark.parametrize(
    ("reduce_fx", "stocks"), [("rms", 3), ("GeoMean", 3), ("last", 3), ("cumsum", 12), (torch.cumsum, 12)]
)
def test_audit_mode_goes_on_where_stock_refuses_a_reduction(lab, reduce_fx, stocks):
    def step(self, batch, i):
        self.log_dict({"t": batch.mean()}, on_epoch=True, reduce_fx=reduce_fx)

    with pytest.raises(Exception, match="are supported"):
        fit(lab, step, 1, logfix=False)
    with pytest.warns(LogFixWarning, match="Stock has no reduce_fx"):
        fit(lab, step, [1, 7, 1, 3], accumulate_grad_batches=2, logfix={"mode": "audit"})
    assert lab.values("t_epoch") == [stocks] and lab.logfix.findings == []


@pytest.mark.parametrize(
    ("values", "options"),
    [([10, 10, 1], {"keys": {"t": {"on_epoch": True}}}), ([1, math.nan, 3], {"nonfinite": "skip"})],
)
def test_audit_mode_judges_by_its_options_and_changes_nothing(lab, values, options):
    def run(logfix):
        stoppers = [lab.callbacks.EarlyStopping("t")] * ("keys" in options)
        fit(lab, logs(**({} if stoppers else EPOCH_ONLY)), values, *stoppers, logfix=logfix)
        return repr(lab.rows), len(lab.logfix.findings) if logfix else None

    rows, _ = run(False)
    assert (run({"mode": "audit"}), run({"mode": "audit", **options})) == ((rows, 1), (rows, 0))


def test_audit_mode_does_not_raise_for_a_nan(lab):
    fit(lab, logs(), [math.nan], logfix={"mode": "audit", "nonfinite": "raise"})
    assert [finding.rule for finding in lab.logfix.findings] == ["nonfinite-value"]


def padded(lab):
    found = []
    for options in ({}, {"drop_padding": True}):
        trainer = lab.trainer(use_distributed_sampler=True, logfix={"mode": "audit", **options})
        [values] = trainer.validate(lab.module(validation_step=logs("v", sync_dist=True)), data([12, 0, 0, 0, 0]))
        found.append((values["v"], [finding.fix.partition(" ")[0] for finding in lab.logfix.findings]))
    return found


def test_drop_padding_settles_the_finding_in_audit_mode(on_ranks):
    assert on_ranks(padded)[0] == [(4, ["LogFix(drop_padding=True)"]), (4, [])]


TWO_MISTAKES = """
class Model(Module):
    def training_step(self, batch, batch_idx):
        {}
        return self.weight * 1
    def validation_step(self, batch, batch_idx):
        {}
Trainer(callbacks=[EarlyStopping("a"), EarlyStopping("b", strict=False)]).fit(Model(), data([10, 10, 1]){})
"""


def test_two_keys_of_one_call_get_one_fix(lab):
    source = TWO_MISTAKES.format("self.log_dict({'a': batch[0], 'b': 2 * batch[0], 'c': batch[0]})", "pass", "")
    before = Script(source)(lab)
    assert len(before.findings) == 2 and len({finding.fix for finding in before.findings}) == 1
    after = before.script.fixed(before.findings[1:])[0](lab)
    assert (after.findings, after.values("a_epoch"), after.values("b_epoch")) == ([], [7], [14])
    assert (after.values("c"), after.values("c_epoch")) == ([10, 10, 1], [])


def test_two_rules_at_one_call_get_one_fix(lab):
    source = """
    class Model(Module):
        def training_step(self, batch, batch_idx):
            self.log("loss", batch.square().mean().sqrt(), on_step=False, on_epoch=True)
            return self.weight * 1
        def validation_step(self, batch, batch_idx):
            self.log("loss", batch.mean())
    Trainer(logfix={"verify": True}).fit(Model(), data([1, 1, 5], 2), data([1, 1], 2))
    """
    before = Script(textwrap.dedent(source))(lab)
    assert before.rules == ["batch-dependent-value", "key-collision"]
    after = before.script.fixed(before.findings[:1])[0](lab)
    assert (after.findings, after.values("train_loss"), after.values("loss")) == ([], pytest.approx([3]), [1])


def on_ranks_in_a_library(lab):
    source = """
    class Model(Module):
        def training_step(self, batch, batch_idx):
            self.log("a", batch[0], reduce_fx="sum")
            return self.weight * 1
    Trainer(callbacks=[EarlyStopping("a")]).fit(Model(), data([10, 10, 1]))
    """
    before = Script(textwrap.dedent(source), path="site-packages/library")(lab)
    after = before.script.fixed(before.findings[:1])[0](lab)
    return before.rules, after.findings, after.values("a_epoch")


def test_two_overrides_of_one_name_are_one(on_ranks):
    assert on_ranks(on_ranks_in_a_library)[0] == (["last-batch-monitor", "unsynced-sum"], [], [42])


def test_two_keys_of_a_loop_get_an_override_each(lab):
    step = "for name in 'ab': self.log(name, batch[0] * ord(name) / 97)"
    _, after = mend(lab, TWO_MISTAKES.format(step, "pass", ""), "audit")
    assert after.values("a_epoch") + after.values("b_epoch") == pytest.approx([7, 7 * 98 / 97])


@BOTH_MODES
def test_a_hint_fails_no_gate(lab, mode):
    fit(lab, logs("f1", **EPOCH_ONLY), 2, logfix={"mode": mode, "strict": True, "verify": False})
    assert [(finding.rule, finding.certain) for finding in lab.logfix.findings] == [("batch-averaged-metric", False)]


@pytest.mark.parametrize(
    ("name", "training", "validation"),
    [("train_loss", "train_loss", "val_loss"), ("loss/val", "loss/train", "loss/val"), ("loss", "train_loss", "loss")],
)
def test_of_two_calls_with_one_name_the_wrong_one_is_renamed(lab, name, training, validation):
    call = f"self.log({name!r}, batch[0], on_step=False, on_epoch=True)"
    source = TWO_MISTAKES.format(call, call, ", data([2])").replace('"a"', '"a", strict=False')
    _, after = mend(lab, source)
    assert (after.values(training), after.values(validation)) == ([7], [2])


def test_a_plain_dict_of_metrics_is_copied_in_training(lab):
    source = """
    from torchmetrics import MeanSquaredError
    class Model(Module):
        def __init__(self):
            super().__init__()
            self.metrics = {"rmse": MeanSquaredError(squared=False)}
        def training_step(self, batch, batch_idx):
            for name, metric in self.metrics.items():
                value = metric(batch + 0 * self.weight, 0 * batch)
                self.log(f"train_{name}", value, on_step=False, on_epoch=True)
            return self.weight * 1
    Trainer(max_epochs=2).fit(Model(), data([1, 1, 7, 7], 2))
    """
    _, after = mend(lab, source, "audit")
    assert after.values("train_rmse") == pytest.approx([5, 5])


def test_the_report_says_which_epoch_the_numbers_are_from(lab, capsys):
    def step(self, batch, i):
        if self.current_epoch:
            self.log("late", batch.mean())

    fit(lab, step, [1, 7], max_epochs=3, accumulate_grad_batches=2, logfix={"mode": "audit"})
    assert "logged 7, correct 4 (epoch 1)" in capsys.readouterr().out
