"""Compute groups that merge Metrics which differ."""

import pytest
import torch
from edited_programs import hints, model_of, program, run
from torch.utils.data import DataLoader

BATCHES = [torch.tensor([0.9, 0.85]), torch.tensor([0.5, 0.6, 0.4])]
PAIR = "self.all = MetricCollection(\n    {'easy': BinaryAccuracy(0.3), 'hard': BinaryAccuracy(0.8)}\n)"
UPDATE = "self.all.update(batch, torch.ones(len(batch), dtype=torch.long))\n"
COMPUTE = "self.log_dict(self.all.compute())\nself.all.reset()"
OWN = """
class Own(BinaryAccuracy):
    def update(self, preds, target):
        super().update((preds > self.threshold).long(), target)
"""
WRONG = {
    "computed": (PAIR, UPDATE, COMPUTE),
    "objects": (PAIR, UPDATE + "self.log_dict(self.all, on_step=False, on_epoch=True)"),
    "floats": (PAIR, UPDATE, "for name, value in self.all.compute().items():\n    self.log(name, value.item())"),
    "a clone": (
        "self.other = MetricCollection([BinaryRecall()])\n"
        + PAIR.replace("self.all", "base")
        + "\nself.all = base.clone()",
        UPDATE,
        COMPUTE,
    ),
}
RIGHT = {
    "accuracy with recall": (
        "self.all = MetricCollection({'easy': BinaryAccuracy(), 'hard': BinaryRecall()})",
        UPDATE,
        COMPUTE,
    ),
    "thresholds that all samples pass": (PAIR.replace("0.8", "0.35"), UPDATE, COMPUTE),
    "thresholds that the first batch tells apart": (PAIR.replace("0.8", "0.87"), UPDATE, COMPUTE),
    "a collection that is called": (PAIR, UPDATE.replace(".update", ""), COMPUTE),
    "a Metric that is not logged": (PAIR, UPDATE, "self.log('easy', self.all.compute()['easy'])"),
}


@pytest.mark.parametrize(("mode", "stage"), [("fix", "training"), ("audit", "validation")])
@pytest.mark.parametrize("name", WRONG)
def test_the_fix_gives_each_metric_its_own_result(lab, name, mode, stage):
    source = program(*WRONG[name], stage=stage)
    values, [finding] = run(lab, source, DataLoader(BATCHES, None), mode, stage)
    assert values == {"easy": 1, "hard": 1}
    assert (finding.rule, finding.key) == ("merged-compute-group", "hard")
    assert (finding.logged, finding.correct) == pytest.approx((1, 0.4))
    assert finding.certain and "compute_groups=False" in finding.fix
    right = {"easy": 1, "hard": pytest.approx(0.4)}
    assert run(
        lab, source.replace("(0.8)}", "(0.8)}, compute_groups=False"), DataLoader(BATCHES, None), mode, stage
    ) == (right, [])


@pytest.mark.parametrize("name", RIGHT)
def test_near_misses(lab, name):
    values, findings = run(lab, program(*RIGHT[name]), DataLoader(BATCHES, None), "fix")
    assert "easy" in values
    assert findings == []


def test_a_class_of_the_users_is_not_updated_again(lab):
    source = program(PAIR.replace("BinaryAccuracy", "self.Own"), UPDATE, COMPUTE, OWN)
    assert hints(run(lab, source, DataLoader(BATCHES, None), "fix")[1]) == [("merged-compute-group", "hard")]


@pytest.mark.parametrize("mode", ["fix", "audit"])
def test_groups_that_the_sanity_check_has_formed(lab, mode):
    model = model_of(program(*WRONG["computed"]), lab.folder)
    update = model.all["easy"].update
    lab.trainer(logfix={"mode": mode}, num_sanity_val_steps=1).fit(model, DataLoader([0]), DataLoader(BATCHES, None))
    assert [(f.key, f.logged, f.correct) for f in lab.logfix.findings] == [("hard", 1, pytest.approx(0.4))]
    assert model.all["easy"].update is update


@pytest.mark.parametrize("mode", ["fix", "audit"])
def test_nothing_stays_on_a_metric_after_an_exception(lab, mode):
    model = model_of(program(PAIR, UPDATE + "1 / (1 - batch_idx)", COMPUTE), lab.folder)
    update = model.all["easy"].update
    with pytest.raises(ZeroDivisionError):
        lab.trainer(logfix={"mode": mode}).validate(model, DataLoader(BATCHES, None))
    assert model.all["easy"].update is update


@pytest.mark.slow
def test_a_step_that_is_compiled_gets_no_shadow(lab):
    model = model_of(program(*WRONG["computed"]), lab.folder)
    model.validation_step = torch.compile(model.validation_step, backend="eager")
    lab.trainer().validate(model, DataLoader(BATCHES, None))
    assert hints(lab.logfix.findings) == [("merged-compute-group", "hard")]


def test_dataloaders_that_share_a_collection(lab):
    loaders = [DataLoader(BATCHES[:1], None), DataLoader(BATCHES[1:], None)]
    _, [finding] = run(lab, program(*WRONG["computed"]), loaders, "fix")
    assert (finding.logged, finding.correct) == pytest.approx((1, 0.4))
