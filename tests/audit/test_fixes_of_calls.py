"""A fix keeps the call's value and arguments, and changes no other key, whatever the shape of the call."""

import math
import textwrap

import pytest
from applying import Script, is_comment, mend, right_in_the_end

from lightning_logfix._audit.rules.values import BatchAveragedMetric

BOTH_MODES = pytest.mark.parametrize("mode", ["fix", "audit"])
LIBRARY = "site-packages/library"
# A perplexity of exp(2) over 6 tokens, then exp(5) over 2.
EXACT, MEAN = math.exp((6 * 2 + 2 * 5) / 8), (6 * math.exp(2) + 2 * math.exp(5)) / 8


@pytest.fixture(autouse=True)
def geomean_is_the_fix(monkeypatch):
    """Only a measurement prints a reduction as code. These tests are about how it is written into each call."""
    monkeypatch.setattr(
        BatchAveragedMetric, "_fix", lambda rule, key, _: rule.advice.with_arguments(key, reduce_fx="geomean")
    )


def perplexity(calls, rest=""):
    return f"""
import logging, math
logger = logging.getLogger("script")
class Model(Module):
    def validation_step(self, batch, batch_idx):
        ppl, n, stage = batch[0].exp(), [6, 2][batch_idx], "val"
{textwrap.indent(textwrap.dedent(calls), " " * 8)}
{textwrap.indent(textwrap.dedent(rest), " " * 4)}
Trainer().validate(Model(), data([2, 5]), verbose=False)
"""


SHAPES = {
    "plain": 'self.log("val_ppl", ppl, batch_size=n)\nself.log("other", ppl, batch_size=n)',
    "several lines": 'self.log(\n"val_ppl",\n ppl,\n batch_size=n,\n)\nself.log("other", ppl, batch_size=n)',
    "by position": """
        for_all = True
        self.log("val_ppl", ppl, False, None, False, True, "mean", False, False, None, for_all, n)
        self.log("other", ppl, batch_size=n)""",
    "by keyword": 'self.log(value=ppl, name="val_ppl", batch_size=n); self.log("other", ppl, batch_size=n)',
    "**kwargs": """
        options = {"batch_size": n, "reduce_fx": "mean"}
        self.log("val_ppl", ppl, **options)
        self.log("other", ppl, **options)""",
    "*args": 'for pair in [("val_ppl", ppl), ("other", ppl)]: self.log(*pair, batch_size=n)',
    "dict literal": 'self.log_dict({"other": ppl, "val_ppl": ppl}, True, batch_size=n)',
    "dict literal with **": 'self.log_dict({**{"other": ppl}, f"{stage}_ppl": ppl}, batch_size=n)',
    "dict variable": 'values = {"other": ppl, "val_ppl": ppl}\nself.log_dict(values, batch_size=n)',
    "f-string": 'self.log(f"{stage}_ppl", ppl, batch_size=n)\nself.log("other", ppl, batch_size=n)',
    "loop": 'for name in ("other", "val_ppl"):\n    self.log(name, ppl, batch_size=n)',
    "other logs": """
        logger.log(10, "x"); self.log("val_ppl", torch.log(ppl.exp().clamp(max=1)) * math.log(2, 2) + ppl.log().exp(), batch_size=n)
        self.log("other", ppl, batch_size=n)""",  # noqa: E501
    "in an expression": 'n and self.log_dict({"val_ppl": ppl, "other": ppl}, batch_size=n)',
    "two branches": """
        if batch_idx:
            self.log("val_ppl", ppl, batch_size=n)
        else:
            self.log("val_ppl", ppl, batch_size=6)
        self.log("other", ppl, batch_size=n)""",
}


@pytest.mark.parametrize("shape", SHAPES)
def test_an_argument_is_added_to_one_key_and_the_rest_is_kept(lab, shape):
    before, after = mend(lab, perplexity(SHAPES[shape]))
    assert before.values("val_ppl") == pytest.approx([MEAN])
    assert after.values("val_ppl") + after.values("other") == pytest.approx([EXACT, MEAN])
    overridden = ("*args", "dict variable", "loop", "in an expression", "two branches")
    assert before.findings[0].fix.startswith("LogFix(keys=") == (shape in overridden)


@pytest.mark.parametrize("shape", ["plain", "loop"])
def test_a_fix_that_stock_cannot_run_says_so(lab, shape):
    before, after = mend(lab, perplexity(SHAPES[shape]), "audit")
    assert "fix mode" in before.findings[0].fix
    assert after.values("val_ppl") == pytest.approx([EXACT])


@pytest.mark.parametrize("path", [LIBRARY, None])
def test_an_override_mends_a_call_that_cannot_be_edited(lab, path):
    _, after = mend(lab, perplexity('self.log("ppl[all]", ppl, batch_size=n)'), path=path)
    assert after.values("ppl[all]") == pytest.approx([EXACT])


def test_an_override_of_log_that_takes_no_such_argument_is_respected(lab):
    own = "def log(self, name, value, n): super().log(name, value, batch_size=n)"
    _, after = mend(lab, perplexity('self.log("ppl", ppl, n)', own))
    assert after.values("ppl") == pytest.approx([EXACT])


def test_an_override_that_would_undo_the_edit_is_replaced(lab):
    source = perplexity(SHAPES["plain"]).replace("Trainer()", "Trainer(logfix={'keys': {'*': {'reduce_fx': 'mean'}}})")
    assert mend(lab, source)[1].values("val_ppl") == pytest.approx([EXACT])


def test_a_helper_for_all_keys_is_left_alone(lab):
    source = perplexity(
        'self.note("ppl", ppl, n)',
        """
        def note(self, name, value, n):
            self.log(name, value, batch_size=n)
        def test_step(self, batch, batch_idx):
            self.note("other", batch[0].exp(), [6, 2][batch_idx])""",
    )
    source += "result = Trainer().test(Model(), data([2, 5]), verbose=False)[0]['other']"
    found = Script(source.rpartition("\n")[0])(lab).findings
    assert Script(source).fixed(found)[0](lab).result == pytest.approx(MEAN)


@pytest.mark.parametrize("shape", ["dict literal", "dict variable", "loop", "**kwargs"])
def test_an_argument_that_stock_has_needs_no_fix_mode(lab, shape):
    calls = textwrap.indent(textwrap.dedent(SHAPES[shape]).replace("val_ppl", "loss"), " " * 8)
    source = f"""
class Model(Module):
    def training_step(self, batch, batch_idx):
        ppl, n = batch[0], 1
{calls}
Trainer(callbacks=[EarlyStopping("loss")]).fit(Model(), data([10, 10, 1]))
"""
    _, after = mend(lab, source, "audit")
    assert (after.script.mode, after.values("loss_epoch"), after.values("other")) == ("audit", [7], [10, 10, 1])


def test_a_callbacks_call_stays_on_the_module(lab):
    source = """
    class Watch(L.Callback):
        def on_validation_batch_end(self, trainer, model, outputs, batch, batch_idx):
            model.log("ppl", batch[0].exp(), batch_size=[6, 2][batch_idx], add_dataloader_idx=False)
    class Model(Module):
        def validation_step(self, batch, batch_idx): pass
    Trainer(callbacks=[Watch()]).validate(Model(), data([2, 5]), verbose=False)
    """
    before, after = mend(lab, source)
    assert before.findings[0].fix.startswith("model.log(") and "add_dataloader_idx=False" in before.findings[0].fix
    assert after.values("ppl") == pytest.approx([EXACT])


@pytest.mark.slow
def test_a_compiled_call_is_found_in_a_helper_among_others(lab):
    source = """
    class Model(Module):
        def validation_step(self, batch, batch_idx):
            self.log("other", batch[0].exp(), batch_size=len(batch))  # not "val_ppl"
            self.report(batch, "val")
        def report(self, batch, stage):
            self.log(f"{stage}_size", batch[0], batch_size=len(batch))
            self.log(f"{stage}_ppl", batch[0].exp(), batch_size=len(batch))
    torch._dynamo.reset()
    model = Model()
    model.validation_step = torch.compile(model.validation_step, backend="eager", fullgraph=True)
    Trainer().validate(model, data([2] * 6 + [5] * 2, 6), verbose=False)
    """
    before, after = mend(lab, source)
    assert (before.findings[0].location.line, "LogFix" in before.findings[0].fix) == (8, False)
    assert after.values("val_ppl") + after.values("other") == pytest.approx([EXACT, MEAN])


TIME_MAJOR = {
    "another name": "def validation_step(self, x, i):\n    self.log('v', x.mean())",
    "rebound": "def validation_step(self, batch, i):\n    batch = batch[0]\n    self.log('v', batch.mean())",
    "dict": "def validation_step(self, batch, i):\n    self.log_dict({'v': batch.mean(), 'w': batch.max()})",
    "handed on": """
        def validation_step(self, batch, i):
            self.shared("v", batch)
        def shared(self, name, sequences):
            self.log(name, sequences.mean())""",
    "not handed on": """
        def validation_step(self, x, i):
            self.note(x[0])
        def note(self, batch):
            self.log("v", batch.mean())""",
    "batch end": """
        def validation_step(self, x, i): pass
        def on_validation_batch_end(self, outputs, x, i):
            self.log("v", x.mean())""",
}


def time_major(hooks):
    """Samples 2, 2, 2 and 14, in batches of the shape (5, samples)."""
    return f"""
class Model(Module):
{textwrap.indent(textwrap.dedent(hooks), "    ")}
Trainer().validate(Model(), data([2, 2, 2, 14], 3, collate_fn=lambda s: torch.stack(s).expand(5, -1)), verbose=False)
"""


@BOTH_MODES
@pytest.mark.parametrize("hooks", TIME_MAJOR)
def test_a_batch_size_is_read_from_the_batch_by_the_name_that_it_has(lab, mode, hooks):
    program = time_major(TIME_MAJOR[hooks])
    before, after = Script(program, "audit")(lab), right_in_the_end(lab, program, mode, True)
    assert (before.rules, before.values("v")) == (["batch-size-guess"], [8])
    assert (after.script.mode, after.values("v")) == (mode, [5])


@pytest.mark.parametrize("path", [LIBRARY, None])
def test_where_no_code_can_be_derived_the_fix_is_a_comment(lab, path):
    (finding,) = Script(time_major(TIME_MAJOR["another name"]), "audit", path)(lab).findings
    assert is_comment(finding.fix) and "batch.size(1)" in finding.fix
    assert ("No `keys=` override can mend it" in finding.fix) == (path == LIBRARY)


def test_a_fault_in_writing_the_fix_does_not_cost_the_finding(lab, monkeypatch, faults):
    monkeypatch.setattr("lightning_logfix._audit.advice.with_code", None)
    (finding,) = Script(time_major(TIME_MAJOR["another name"]), "audit")(lab).findings
    assert (finding.correct, is_comment(finding.fix)) == (5, True)
    assert "TypeError" in faults.pop()
