"""The fixes that `verify` prints, applied as printed."""

import math
import textwrap

import pytest
from applying import Script, mend
from pytest import approx

FIT = """
from torch.utils.data import DataLoader
from torchmetrics.functional.classification import binary_accuracy, binary_precision

class Model(Module):
    def validation_step(self, rows, batch_idx):
        {step}

Trainer(logfix={{"verify": True}}).fit(Model(), data(2), DataLoader(torch.tensor({rows}), batch_size=2))
"""
PADDED = [[1, 2, 3], [4, -100, -100], [6, 8, -100]]


@pytest.mark.parametrize("mode", ["fix", "audit"])
@pytest.mark.parametrize(
    ("step", "rows", "right"),
    [
        ("self.log('x', rows.square().mean().sqrt(), prog_bar=True)", [1.0, 1.0, 5.0], 3),
        ("self.log_dict({'x': rows.sum(), 'other': rows.mean()})", [1.0, 1.0, 5.0], 7),
        ("self.log('x', rows[rows >= 0].float().mean())", PADDED, 4),
        ("self.log('x', rows[rows >= 0].float().mean().exp())", PADDED, math.exp(4)),
        ("self.log('x', binary_precision(rows[:, 0], rows[:, 1]))", [[1, 1], [0, 1], [1, 0], [1, 0], [1, 1]], 0.5),
    ],
)
def test_a_value_that_depends_on_the_batching(lab, mode, step, rows, right):
    before, after = mend(lab, FIT.format(step=step, rows=rows), mode)
    assert before.findings[0].correct == approx(right) and after.values("x") == approx([right])


def test_a_value_that_is_meant_to_depend_on_its_batch(lab):
    before, after = mend(lab, FIT.format(step="self.log('x', rows.logsumexp(0))", rows=[1.0, 1.5, 2.0]))
    assert before.rules == ["batch-dependent-value"] and after.values("x") == before.values("x")


def test_a_call_in_an_installed_library(lab):
    source = FIT.format(step="self.log('x', rows.square().mean().sqrt())", rows=[1.0, 1.0, 5.0])
    assert mend(lab, source, path="site-packages/library")[1].values("x") == approx([3])


@pytest.mark.slow
def test_a_value_that_depends_on_the_ranks(lab):
    source = """
    from lightning_logfix import verify

    class Model(Module):
        def on_validation_epoch_start(self):
            self.errors = []

        def validation_step(self, batch, batch_idx):
            self.errors += batch.tolist()

        def on_validation_epoch_end(self):
            self.log("top", max(self.errors), sync_dist=True)

    Trainer()
    result = verify(Model(), data([2, 3, 4, 9], 2), ranks=2)
    """
    before = Script(textwrap.dedent(source))(lab)
    assert [(f.rule, f.logged, f.correct) for f in before.result.findings] == [("rank-dependent-value", 6.5, 9)]
    after = before.script.fixed(before.result.findings)[0](lab)
    assert (after.result.verdicts, after.result.findings) == ({"top": "stable"}, [])
