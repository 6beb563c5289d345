"""Means over tokens that are weighted by sequences."""

import pytest
import torch
import torch.nn.functional as F
from edited_programs import hints, mended, model_of, program, run
from torch.utils.data import DataLoader

LOGITS = 3 * torch.randn(4, 5, 7, generator=torch.Generator().manual_seed(0))
LABELS = torch.tensor([[1, 2, 3, 4, 5], [6, 5, 4, 3, 0], [2, 0, 0, 0, 0], [3, 1, 0, 0, 0]])
MASK = LABELS != 0
LOSSES = F.cross_entropy(LOGITS.transpose(1, 2), LABELS, reduction="none")
TRUE = LOSSES[MASK].mean().item()
UNPACK = "logits, y, mask = batch['logits'], batch['y'], batch['mask']\n"
EACH = "each = F.cross_entropy(logits.transpose(1, 2), y, reduction='none')\n"
LOG = "\nself.log('v', loss, on_step=False, on_epoch=True)"
LIBRARY = """
class Library(nn.Module):
    def __call__(self, logits, labels, **_):
        return SimpleNamespace(loss=F.cross_entropy(logits.transpose(1, 2), labels))
"""
OVER_TOKENS = {
    "ignore_index": ("", "loss = F.cross_entropy(logits.view(-1, 7), y.view(-1), ignore_index=0)" + LOG),
    "a setting": ("self.pad = 0", "loss = F.cross_entropy(logits.transpose(1, 2), y, ignore_index=self.pad)" + LOG),
    "the default": ("", "loss = F.cross_entropy(logits.flatten(0, 1), batch['labels'].flatten()).item()" + LOG),
    "a layer in a helper": (
        "self.criterion = nn.CrossEntropyLoss(ignore_index=0)",
        "loss = self.loss_of(batch)" + LOG,
        "",
        "def loss_of(self, b):\n    return self.criterion(b['logits'].transpose(1, 2), b['y'])",
    ),
    "labels that are masked in the step": (
        "",
        "labels = y.clone()\nlabels[mask == 0] = -100\nloss = F.cross_entropy(logits.transpose(1, 2), labels)" + LOG,
    ),
    "a mask's sum": ("", EACH + "loss = (each * mask).sum() / mask.sum().clamp(min=1)" + LOG),
    "a selection": ("", EACH + "loss = each[y != 0].mean()" + LOG),
    "selected targets": ("", "loss = F.cross_entropy(logits[mask], y[mask])" + LOG),
    "a MeanMetric": (
        "self.mean = MeanMetric()",
        "self.mean(F.cross_entropy(logits.transpose(1, 2), y, ignore_index=0))\nloss = self.mean" + LOG,
    ),
}
RIGHT = {
    "a batch_size": "self.log('v', F.cross_entropy(logits.transpose(1, 2), y, ignore_index=0), batch_size=mask.sum())",
    "a mean per sequence": EACH + "loss = ((each * mask).sum(1) / mask.sum(1)).mean()" + LOG,
    "a sum per sequence": EACH + "loss = (each * mask).sum() / len(y)" + LOG,
    "a label per sequence": "loss = F.cross_entropy(logits[:, 0], y[:, 0])" + LOG,
    "soft labels": "loss = F.cross_entropy(logits[:, 0], batch['soft'])" + LOG,
    "padding that counts": "loss = F.cross_entropy(logits.transpose(1, 2), y)" + LOG,
    "a maximum": "self.log('v', F.cross_entropy(logits.transpose(1, 2), y, ignore_index=0), reduce_fx='max')",
}


def batches():
    columns = {"logits": LOGITS, "y": LABELS, "mask": MASK, "labels": LABELS.masked_fill(~MASK, -100)}
    columns["soft"] = LOGITS[:, 1].softmax(1)
    return DataLoader([{name: column[i] for name, column in columns.items()} for i in range(4)], 2)


@pytest.mark.parametrize(("mode", "stage"), [("fix", "training"), ("audit", "validation")])
@pytest.mark.parametrize("name", OVER_TOKENS)
def test_any_spelling_gets_the_hint(lab, name, mode, stage):
    init, step, *rest = OVER_TOKENS[name]
    _, findings = run(lab, program(init, UNPACK + step, *rest, stage=stage), batches(), mode, stage)
    assert hints(findings) == [("unweighted-mean-metric" if init.endswith("Metric()") else "unweighted-tokens", "v")]


@pytest.mark.parametrize("name", [name for name in OVER_TOKENS if name != "a MeanMetric"])
def test_the_fix_of_verify_gives_the_mean_of_the_tokens(lab, name):
    init, step, *rest = OVER_TOKENS[name]
    source = program(init, UNPACK + step, *rest)
    _, [finding] = run(lab, source, batches(), "fix", verify=True)
    by_sequences = (LOSSES[:2][MASK[:2]].mean() + LOSSES[2:][MASK[2:]].mean()).item() / 2
    assert (finding.rule, finding.certain) == ("unweighted-tokens", True)
    assert (finding.logged, finding.correct) == pytest.approx((by_sequences, TRUE))
    assert run(lab, mended(source, [finding]), batches(), "fix") == ({"v": pytest.approx(TRUE)}, [])


def test_the_loss_of_a_model_whose_inside_is_unknown(lab):
    source = program("self.model = self.Library()", "loss = self.model(**batch).loss" + LOG, more=LIBRARY)
    _, [finding] = run(lab, source, batches(), "fix", verify=True)
    assert run(lab, mended(source, [finding]), batches(), "fix") == ({"v": pytest.approx(TRUE)}, [])


def test_shifted_targets_of_unequal_width(lab):
    step = "x, y = batch\nloss = F.cross_entropy(x[:, :-1].transpose(1, 2), y[:, 1:])" + LOG
    loader = DataLoader([(LOGITS[:2], LABELS[:2]), (LOGITS[2:, :2], LABELS[2:, :2])], None)
    assert hints(run(lab, program(step=step), loader, "fix")[1]) == [("unweighted-tokens", "v")]


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_value_has_no_hint_or_verify_withdraws_it(lab, name):
    source = program(step=UNPACK + RIGHT[name])
    assert bool(hints(run(lab, source, batches(), "fix")[1])) == (name not in ("a batch_size", "a maximum"))
    values, findings = run(lab, source, batches(), "fix", verify=name != "a maximum")
    assert "v" in values and findings == []


CLASSIFIERS = {
    "labels": lambda row: {"input_ids": row, "mask": row != 0, "labels": 1},
    "another name": lambda row: {"text": row, "sentiment": 1},
    "label last": lambda row: (row, 1),
    "label first": lambda row: (1, row, row.count_nonzero()),
    "a rating": lambda row: (row, torch.tensor([0.5])),
    "several labels": lambda row: (row.float() / 7 + 0.1, row != 0),
    "two ids": lambda row: (row[[0, 2]], torch.tensor([0.5])),
}


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_a_classifier_gets_no_hint(lab, name):
    loader = DataLoader([CLASSIFIERS[name](row) for row in LABELS], 2)
    assert run(lab, program(step="loss = torch.tensor(1.0 + batch_idx)" + LOG), loader, "fix") == ({"v": 1.5}, [])


@pytest.mark.parametrize("more", [lambda i: (), lambda i: (i,), lambda i: (LABELS[i].count_nonzero(),)])
def test_a_language_model_gets_it_beside_ids_or_lengths(lab, more):
    loader = DataLoader([(LABELS[i], LABELS[i], *more(i)) for i in range(4)], 2)
    _, findings = run(lab, program(step="loss = torch.tensor(1.0 + batch_idx)" + LOG), loader, "fix")
    assert hints(findings) == [("unweighted-tokens", "v")]


def test_a_measured_mistake_is_named_by_its_cause_and_not_by_a_hint(lab):
    step = UNPACK + EACH + "self.log('first', logits.mean())\nself.log('v', each[mask].mean())\n"
    _, findings = run(lab, program(step=step + "self.log('top_loss', each.max())"), batches(), "fix", verify=True)
    assert {f.key: f.rule for f in findings} == {"v": "unweighted-tokens", "top_loss": "batch-dependent-value"}


@pytest.mark.slow
def test_a_compiled_step_stays_one_graph(lab):
    graphs = []
    step = UNPACK + OVER_TOKENS["ignore_index"][1]
    model = model_of(program(step=step), lab.folder)
    compiled = torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    lab.trainer().validate(compiled, batches())
    assert (len(graphs), hints(lab.logfix.findings)) == (1, [("unweighted-tokens", "v")])
