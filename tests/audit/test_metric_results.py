"""The audit finds a logged value in a Metric's result of any form, and knows when the step has changed it."""

import pytest
from applying import Script
from support import needs_torchmetrics_1
from test_exact_mistakes import BOTH_MODES, errors, script

ROOT_OF_SQUARES = """
class Root(Metric):
    full_state_update = False
    def __init__(self):
        super().__init__()
        self.add_state("squares", torch.tensor(0.0), "sum")
        self.add_state("count", torch.tensor(0.0), "sum")
    def update(self, x):
        self.squares, self.count = self.squares + x.square().sum(), self.count + x.numel()
    def compute(self):
        COMPUTED.append(None)
        root = (self.squares / self.count).sqrt()
        return {}
COMPUTED = []
"""
RESULTS = pytest.mark.parametrize(
    ("result", "pick"),
    [
        ("root", ""),
        ("root + 1, root", "[1]"),
        ("dict(a=root + 1, b=dict(c=root))", "['b']['c']"),
        ("torch.stack([root + 1, root])", "[1]"),
    ],
    ids=["a number", "a tuple", "a dict in a dict", "a vector"],
)


def roots(result, step, end, epochs=1):
    """The batches have the numbers 1 and 7, times the epoch's number."""
    step = f"x = torch.tensor([1.0 + 6 * i]) * (self.current_epoch + 1)\n{step}"
    fit = f"Trainer(max_epochs={epochs}).fit(Model(), data(2), DataLoader(torch.zeros(4), 2))"
    source = script("self.m = Root()", fit, validation_step=step, on_validation_epoch_end=end)
    return source.replace("class Model", ROOT_OF_SQUARES.format(result) + "class Model")


def numbers(lab, source, mode):
    return [(f.rule, f.certain, f.logged, f.correct) for f in Script(source, mode)(lab).findings]


@RESULTS
@BOTH_MODES
def test_any_part_of_a_result_shows_a_missing_reset(lab, mode, result, pick):
    source = roots(result, "self.m.update(x)", f"v = self.m.compute(){pick}\nself.log('v', v)", epochs=2)
    assert numbers(lab, source, mode) == [("metric-never-reset", True, pytest.approx(62.5**0.5), pytest.approx(10))]
    in_percent = source.replace("self.log(", "v *= 100; self.log(")  # the right result is not the right value
    assert numbers(lab, in_percent, mode) == [("metric-never-reset", True, pytest.approx(100 * 62.5**0.5), None)]


@RESULTS
def test_audit_mode_reports_each_batch_result_that_fix_mode_corrects(lab, result, pick):
    source = roots(result, f"v = self.m(x){pick}\nself.log('v', v)", "self.m.reset()")
    assert Script(source, "fix")(lab).values("v") == pytest.approx([5])
    assert numbers(lab, source, "audit") == [("batch-averaged-metric", True, pytest.approx(4), pytest.approx(5))]


@BOTH_MODES
def test_a_mean_that_is_turned_into_percent_in_place_is_right(lab, mode):
    step = "acc = self.m(torch.tensor([1, i]), torch.tensor([1, 1]))\nacc *= 100\nself.log('acc', acc)"
    source = script("self.m = BinaryAccuracy()", "Trainer().validate(Model(), data(2))", validation_step=step)
    outcome = Script(source, mode)(lab)
    assert (outcome.values("acc"), outcome.findings) == ([75], [])


@BOTH_MODES
@needs_torchmetrics_1
def test_a_change_in_place_is_seen_after_scores_of_zero_and_in_a_used_metric(lab, mode):
    step = "v = self.m(torch.tensor([[float(i > 2), 0.0]]), torch.zeros(1, 2))\nv *= 100\nself.log('v', v[0])"
    init = "self.m = MeanSquaredError(num_outputs=2)\nself.m.update(torch.ones(1, 2), torch.ones(1, 2))"
    source = script(init, "Trainer().validate(Model(), DataLoader(torch.zeros(10), 2))", validation_step=step)
    outcome = Script(source, mode)(lab)
    assert (outcome.values("v"), outcome.findings) == ([40], [])


def test_a_change_in_place_after_the_call_does_not_hide_the_batch_results(lab):
    source = roots("root", "v = self.m(x)\nself.log('v', v)\nv *= 100", "self.m.reset()")
    assert numbers(lab, source, "audit") == [("batch-averaged-metric", True, pytest.approx(4), pytest.approx(5))]


def test_a_score_from_sums_in_half_precision_is_reported_and_corrected(lab):
    source = roots("root[None] @ self.one", "self.log('v', self.m(x.bfloat16()))", "self.m.reset()")
    source = source.replace("Root()", "Root().set_dtype(torch.bfloat16); self.m.one = torch.ones(1).bfloat16()")
    assert numbers(lab, source, "audit") == [("batch-averaged-metric", True, pytest.approx(4), None)]
    assert Script(source, "fix")(lab).values("v") == pytest.approx([5])


def test_a_change_in_place_at_the_epochs_end_does_not_hide_the_batch_results(lab):
    source = roots("root", "self.log('v', self.m(x))", "self.m.compute().mul_(100)\nself.m.reset()")
    source = source.replace("max_epochs=1", "max_epochs=1, num_sanity_val_steps=2")
    assert numbers(lab, source, "audit") == [("batch-averaged-metric", True, pytest.approx(4), pytest.approx(5))]


@BOTH_MODES
def test_a_metric_with_sums_in_half_precision_does_not_spoil_a_right_mean(lab, mode):
    step = "self.log('v', self.m(torch.full((2,), 3.0 * (i % 2)).bfloat16(), torch.zeros(2).bfloat16()))"
    init = "self.m = MeanSquaredError().set_dtype(torch.bfloat16)"
    source = script(init, "Trainer().validate(Model(), DataLoader(torch.zeros(800), 2))", validation_step=step)
    outcome = Script(source, mode)(lab)
    assert (outcome.values("v"), outcome.findings) == ([4.5], [])


@needs_torchmetrics_1
def test_a_classwise_wrapper_that_is_never_reset(lab):
    source = errors("self.log_dict(self.m.compute())").replace(
        "= MeanSquaredError(num_outputs=2)", "= ClasswiseWrapper(MeanSquaredError(num_outputs=2))"
    )
    assert [(rule, correct) for rule, _, _, correct in numbers(lab, source, "fix")] == [
        ("metric-never-reset", 4),
        ("metric-never-reset", 36),
    ]


def test_the_entries_of_a_result_are_measured_together(lab):
    def computes(keys):
        step = f"v = self.m(x)\nfor at in range({keys}): self.log(f'v{{at}}', v[at])"
        source = roots("root + torch.arange(50)", step, "self.m.reset()\nself.log('computes', float(len(COMPUTED)))")
        return Script(source, "audit")(lab).values("computes")

    assert computes(50) == computes(1)
