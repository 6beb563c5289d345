"""Means of batch means: in a MeanMetric, in a list and in a running sum."""

import pytest
import torch
from edited_programs import hints, model_of, program, run
from torch.utils.data import DataLoader, TensorDataset

from lightning_logfix._known_faults.lab import data

SAMPLES = [2, 2, 2, 14]  # at batch size 3 the batch means are 2 and 14
MEAN = "self.mean = MeanMetric()"
LOG = "\nself.log('v', self.mean, on_step=False, on_epoch=True)"
COMPUTE = "self.log('v', self.mean.compute())\nself.mean.reset()"
LIST, APPEND = "self.outs = []", "loss = batch.mean()\nself.outs.append(loss)"
STACK = "self.log('v', torch.stack(self.outs).mean())\nself.outs.clear()"
METER = """
class Meter:
    total, count = 0.0, 0

    def update(self, value, n=1):
        self.total += value * n
        self.count += n
"""
HYDRA = """
def model_step(self, batch):
    x = batch.view(-1, 1)
    return self.criterion(x, torch.zeros_like(x)), x
"""
IN_METRIC = {
    "called": (MEAN, "loss = batch.mean()\nself.mean(loss)" + LOG),
    "from a helper": (
        MEAN + "\nself.criterion = nn.L1Loss()",
        "a, _ = self.model_step(batch)\nself.mean(a)" + LOG,
        "",
        HYDRA,
    ),
    "item": (MEAN, "self.mean.update(\n    (batch.sum() / len(batch)).item()\n)" + LOG),
    "computed": (MEAN, "self.mean.update(batch.mean())", COMPUTE),
    "computed item": (MEAN, "self.mean.update(batch.mean())", COMPUTE.replace("compute()", "compute().item()")),
    "computed, and logged after its reset": (
        MEAN,
        "self.mean.update(batch.mean())",
        "v = self.mean.compute()\nself.mean.reset()\nself.log('v', v)",
    ),
    "with a best so far": (
        MEAN + "\nself.best = MinMetric()",
        "self.mean(batch.mean())" + LOG,
        "self.best(self.mean.compute())\nself.log('best', self.best.compute())",
    ),
    "in a collection": (
        "self.all = MetricCollection({'v': MeanMetric(), 'top': MaxMetric()})",
        "self.all.update(batch.mean())",
        "self.log_dict(self.all.compute())\nself.all.reset()",
    ),
    "by its stage's name": (
        "self.val_mean = MeanMetric()",
        "self.shared(batch, 'val')",
        "",
        "def shared(self, x, stage):\n    mean = getattr(self, f'{stage}_mean')\n    mean(x.mean())"
        "\n    self.log('v', mean, on_step=False, on_epoch=True)",
    ),
}
IN_LIST = {
    "tensors": (LIST, APPEND, STACK),
    "floats": (LIST, "self.outs.append(batch.mean().item())", "self.log('v', sum(self.outs) / len(self.outs))"),
    "dicts": (
        LIST,
        "self.outs.append({'loss': batch.mean(), 'x': batch})",
        "self.log('v', torch.stack([out['loss'] for out in self.outs]).mean())",
    ),
    "a dict of lists": (
        "self.outs = defaultdict(list)",
        "for name, value in {'v': batch.mean()}.items():\n    self.outs[name].append(value.item())",
        "for name, values in self.outs.items():\n    self.log(name, np.mean(values))",
    ),
    "added lists": (LIST, "loss = batch.mean()\nself.outs += [loss]", STACK),
    "in percent": (LIST, "self.outs.append(batch.mean() / 100)", STACK.replace("torch", "100 * torch")),
    "a sum": (
        "self.total, self.count = 0, 0",
        "loss = batch.mean()\nself.total += loss.item()\nself.count += 1",
        "self.log('v', self.total / self.count)",
    ),
    "a buffer": (
        "self.register_buffer('total', torch.zeros(()))",
        "loss = batch.mean()\nself.total += loss",
        "self.log('v', self.total / 2)",
    ),
    "a meter": (
        "self.meter = self.Meter()",
        "loss = batch.mean()\nself.meter.update(loss.item())",
        "self.log('v', self.meter.total / self.meter.count)",
        METER,
    ),
}
RIGHT = {
    "weights": (MEAN, "self.mean(batch.mean(), len(batch))" + LOG),
    "weights that add up to the number of batches": (MEAN, "self.mean(batch.mean(), weight=len(batch) / 2)" + LOG),
    "a value per sample": (MEAN, "self.mean(batch)" + LOG),
    "a mean per sample": (MEAN, "self.mean(batch.view(-1, 1).mean(1))" + LOG),
    "an update per sample": (MEAN, "for x in batch:\n    self.mean(x.mean())" + LOG),
    "a learning rate": (MEAN, "self.mean(0.1 / (batch_idx + 1))" + LOG),
    "a time": (MEAN, "start = time.perf_counter()\nbatch.sum()\nself.mean(time.perf_counter() - start)" + LOG),
    "a norm": (MEAN, "self.mean(batch.norm())" + LOG),
    "a gradient": (
        MEAN,
        "with torch.inference_mode(False), torch.enable_grad():\n    y = (self.zero * batch.clone()).mean()\n"
        "    self.mean(torch.autograd.grad(y, self.zero)[0].abs().mean())" + LOG,
    ),
    "a batch's size": (MEAN, "self.mean(len(batch))" + LOG),
    "a batch's sum": (MEAN, "self.mean(F.l1_loss(batch, 0 * batch, reduction='sum'))" + LOG),
    "a mean over classes": (MEAN, "self.mean((batch.view(-1, 1).sum(0) / (1 + batch).sum(0)).mean())" + LOG),
    "a ratio of sums": (MEAN, "self.mean(batch.sum() / (batch + self.zero).sqrt().sum())" + LOG),
    "rounding": (MEAN, "self.mean(1 + 1e-6 * batch.mean())" + LOG),
    "the call's result": (MEAN, "self.log('v', self.mean(batch.mean()))"),
    "an unknown function": (MEAN, "self.mean(torch.prod(batch))" + LOG),
    "a weighted list": (
        LIST,
        "self.outs.append((batch.mean(), len(batch)))",
        "self.log('v', sum(loss * n for loss, n in self.outs) / sum(n for _, n in self.outs))",
    ),
    "a list of samples": (LIST, "self.outs.append(batch)", "self.log('v', torch.cat(self.outs).mean())"),
    "a list's maximum": (LIST, APPEND, "self.log('v', max(self.outs))"),
    "a weighted meter": (
        "self.meter = self.Meter()",
        "self.meter.update(batch.mean().item(), len(batch))",
        "self.log('v', self.meter.total / self.meter.count)",
        METER,
    ),
}
both_modes = pytest.mark.parametrize("mode", ["fix", "audit"])


def summary(findings):
    return [(f.rule, f.key, pytest.approx(f.logged), f.correct and pytest.approx(f.correct)) for f in findings]


@pytest.mark.parametrize(("mode", "stage"), [("fix", "training"), ("audit", "validation")])
@pytest.mark.parametrize("name", IN_METRIC)
def test_a_mean_metric_is_weighed_in_fix_mode_and_measured_in_audit_mode(lab, name, mode, stage):
    values, findings = run(lab, program(*IN_METRIC[name], stage=stage), data(SAMPLES, 3), mode, stage)
    if mode == "fix" and name != "computed item":
        assert (values["v"], findings) == (pytest.approx(5), [])
    else:
        assert (values["v"], summary(findings)) == (pytest.approx(8), [("unweighted-mean-metric", "v", 8, 5)])


@pytest.mark.parametrize(("mode", "stage"), [("fix", "training"), ("audit", "validation")])
@pytest.mark.parametrize("name", IN_LIST)
def test_a_plain_mean_of_a_list_or_a_sum_gets_a_hint(lab, name, mode, stage):
    values, findings = run(lab, program(*IN_LIST[name], stage=stage), data(SAMPLES, 3), mode, stage)
    assert (values["v"], hints(findings)) == (pytest.approx(8), [("mean-of-batch-means", "v")])


@pytest.mark.parametrize("name", ["tensors", "added lists", "in percent"])
def test_verify_turns_the_hint_into_a_finding(lab, name):
    _, findings = run(lab, program(*IN_LIST[name]), data(SAMPLES, 3), "fix", verify=True)
    assert [(f.rule, f.certain, f.logged) for f in findings] == [("mean-of-batch-means", True, pytest.approx(8))]
    assert findings[0].correct == pytest.approx(5)


@pytest.mark.parametrize("name", RIGHT)
def test_near_misses(lab, name):
    values, findings = run(lab, program(*RIGHT[name]), data(SAMPLES, 3), "fix")
    assert "v" in values
    assert findings == []


@pytest.mark.parametrize("parts", [IN_METRIC["called"], IN_LIST["tensors"]])
@pytest.mark.parametrize("loader", [data(SAMPLES, 2), list(data(SAMPLES, 2)), data([*SAMPLES, 9], 2, drop_last=True)])
def test_equal_batches(lab, parts, loader):
    values, findings = run(
        lab,
        program(*parts, stage="training"),
        DataLoader(loader, None) if isinstance(loader, list) else loader,
        "fix",
        "training",
    )
    assert (values["v"], findings) == (5, [])


@both_modes
@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        (
            (
                "self.means = nn.ModuleList([MeanMetric(), MeanMetric()])",
                "self.means[dataloader_idx](batch.mean())\nself.log('v', self.means[dataloader_idx])",
            ),
            {"v/dataloader_idx_0": (8, 5), "v/dataloader_idx_1": (7.5, 6)},
        ),
        ((MEAN, "self.mean(batch.mean())", COMPUTE), {"v": (31 / 4, 38 / 7)}),
        (
            (
                "self.outs = [[], []]",
                "self.outs[dataloader_idx].append(batch.mean())",
                "for i, outs in enumerate(self.outs):\n    self.log(f'v{i}', torch.stack(outs).mean())",
            ),
            {"v0": (8, 5), "v1": (7.5, 6)},
        ),
    ],
)
def test_several_dataloaders(lab, mode, parts, expected):
    source, loaders = program(*parts), [data(SAMPLES, 3), data([3, 3, 12], 2)]
    values, findings = run(lab, source, loaders, mode)
    if "MeanMetric" not in parts[0]:
        assert hints(findings) == [("mean-of-batch-means", name) for name in expected]
    elif mode == "audit":
        assert {f.key: pytest.approx((f.logged, f.correct)) for f in findings} == expected
    else:
        assert (values, findings) == (pytest.approx({name: right for name, (_, right) in expected.items()}), [])


def test_many_batches_of_many_sizes(lab):
    samples = torch.rand(1500, generator=torch.Generator().manual_seed(0))
    batches = [part.tolist() for part in samples.argsort().split([1] * 300 + [40] * 30)]
    loader = DataLoader(TensorDataset(samples, samples), batch_sampler=batches)
    source = program(MEAN, "x, y = batch\nself.mean.update(x.mean())" + LOG)
    assert run(lab, source, loader, "fix") == ({"v": pytest.approx(samples.mean().item(), rel=1e-5)}, [])
    _, findings = run(lab, source, loader, "audit")
    assert findings[0].correct == pytest.approx(samples.mean().item(), rel=1e-5)


@both_modes
def test_training_and_validation_in_one_fit(lab, mode):
    source = program(
        MEAN + "\nself.other = MeanMetric()",
        "self.mean(batch.mean())" + LOG,
        more="def validation_step(self, batch, i):\n    self.other(batch.mean())\n    self.log('w', self.other)",
        stage="training",
    )
    arguments = {"num_sanity_val_steps": 2, "val_check_interval": 1, "accumulate_grad_batches": 2, "max_epochs": 2}
    lab.trainer(logfix={"mode": mode}, **arguments).fit(
        model_of(source, lab.folder), data(SAMPLES, 3), data([3, 3, 12], 2)
    )
    found = {f.key: (f.logged, f.correct) for f in lab.logfix.findings}
    if mode == "fix":
        assert (found, lab.values("v"), set(lab.values("w"))) == ({}, [5, 5], {6})
    else:
        assert found == {"v": (8, 5), "w": (7.5, 6)}


@pytest.mark.parametrize("parts", [IN_METRIC["called"], IN_LIST["tensors"]])
def test_the_findings_are_the_same_without_the_source(lab, parts):
    _, with_source = run(lab, program(*parts), data(SAMPLES, 3), "audit")
    exec(program(*parts), names := {})
    lab.trainer(logfix={"mode": "audit"}).validate(names["Model"](), data(SAMPLES, 3))
    assert [finding.message for finding in lab.logfix.findings] == [with_source[0].message]


def _on_two_ranks(lab):
    parts = IN_METRIC["computed"]
    folder = lab.folder = lab.folder / str(lab.rank)
    folder.mkdir()
    end = parts[2] + "\nself.log('w', torch.stack(self.outs).mean(), sync_dist=True)"
    source = program(f"{MEAN}\n{LIST}", f"{parts[1]}\n{APPEND}", end)
    results = []
    for mode in ("fix", "audit"):
        values, findings = run(lab, source, data([SAMPLES, [4, 4, 4, 4]][lab.rank], 3), mode)
        results.append((values, {finding.key: finding.certain for finding in findings}))
    return results


def test_two_ranks(on_ranks):
    fix, audit = ({"v": 4.5, "w": 6}, {"w": False}), ({"v": 6, "w": 6}, {"v": True, "w": False})
    assert on_ranks(_on_two_ranks) == [[fix, audit]] * 2


@pytest.mark.parametrize(("name", "samples"), [("val_acc_epoch", SAMPLES), ("val_f1", [2, 2, 2, 14, 3, 4])])
def test_a_name_with_epoch_and_a_score_over_equal_batches(lab, name, samples):
    _, findings = run(lab, program(LIST, APPEND, STACK.replace("'v'", repr(name))), data(samples, 3), "fix")
    assert hints(findings) == [("mean-of-batch-means", name)]
