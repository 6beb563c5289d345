"""A fix keeps the call's value and arguments, and changes no other key, whatever the shape of the call."""

import math
import textwrap

import pytest
from applying import Script, is_comment, mend

from lightning_logfix._audit.rules.batch_scores import BatchAveragedMetric

BOTH_MODES = pytest.mark.parametrize("mode", ["fix", "audit"])
LIBRARY = "site-packages/library"
# A perplexity of exp(2) over 6 tokens, then exp(5) over 2.
EXACT, MEAN = math.exp((6 * 2 + 2 * 5) / 8), (6 * math.exp(2) + 2 * math.exp(5)) / 8


@pytest.fixture(autouse=True)
def geomean_is_the_fix(monkeypatch):
    """Only a measurement prints a reduction as code. These tests are about how it is written into each call."""

    def finding(rule, key, message):
        return rule.finding(key, message, rule.fixes.with_arguments(key, reduce_fx="geomean"))

    monkeypatch.setattr(BatchAveragedMetric, "hint", finding)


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
    assert after.script.mode == ("fix" if shape in ("dict variable", "loop") else "audit")  # for `keys=`
    assert (after.values("loss_epoch"), after.values("other")) == ([7], [10, 10, 1])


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


MASKED = {
    "another name": "def validation_step(self, x, i):\n    self.log('v', x[x > 0].mean())",
    "dict": """
        def validation_step(self, batch, i):
            self.log_dict({"v": batch[batch > 0].mean(), "w": batch.mean()})""",
    "handed on": """
        def validation_step(self, batch, i):
            self.shared("v", batch)
        def shared(self, name, rows):
            self.log(name, rows[rows > 0].mean())""",
    "batch end": """
        def validation_step(self, x, i): pass
        def on_validation_batch_end(self, outputs, x, i):
            self.log("v", x[x > 0].mean())""",
}
WITHOUT_THE_BATCH = {
    "rebound": "def validation_step(self, batch, i):\n    batch = batch[batch > 0].mean()\n    self.log('v', batch)",
    "not handed on": """
        def validation_step(self, x, i):
            self.note(x[x > 0].mean())
        def note(self, batch):
            self.log("v", batch)""",
    "with a mean of the rows": """
        def validation_step(self, batch, i):
            values = {"v": batch[batch > 0].mean(), "w": batch.mean()}
            self.log_dict(values)""",
}


def masked(hooks):
    """The numbers that count are 2, 2, 2, 14, 1, 1 and 1."""
    return f"""
class Model(Module):
{textwrap.indent(textwrap.dedent(hooks), "    ")}
rows = torch.tensor([[2.0, 2, 2], [14, 0, 0], [1, 1, 1]])
Trainer(logfix={{"verify": True}}).validate(Model(), torch.utils.data.DataLoader(rows, 2), verbose=False)
"""


@pytest.mark.parametrize("hooks", MASKED)
def test_a_batch_size_is_read_from_the_batch_by_the_name_that_it_has(lab, hooks):
    before, after = mend(lab, masked(MASKED[hooks]))
    assert before.values("v") + after.values("v") == pytest.approx([(5 * 2 + 1 * 1) / 3, 23 / 7])
    assert after.values("w") == before.values("w")


@pytest.mark.parametrize(
    ("hooks", "path"), [*((name, "script") for name in WITHOUT_THE_BATCH), ("dict", LIBRARY), ("dict", None)]
)
def test_a_batch_size_that_fails_its_trial_or_cannot_be_tried_is_a_sentence(lab, hooks, path):
    (finding,) = Script(masked((MASKED | WITHOUT_THE_BATCH)[hooks]), path=path)(lab).findings
    assert is_comment(finding.fix) and "batch_size=(batch != 0).sum()" in finding.fix
    assert ("No `keys=` override can mend it" in finding.fix) == (path == LIBRARY)
