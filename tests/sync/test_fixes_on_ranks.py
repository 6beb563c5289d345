"""The fixes of the rules about several ranks, applied as they are printed."""

import sys
import textwrap

import pytest
from support import ROOT

sys.path.append(str(ROOT / "tests" / "audit"))

from applying import Script, follow, mend

STEP = "def validation_step(self, batch, i):\n    "
END = STEP + "self.last = batch\ndef on_validation_epoch_end(self):\n    "
BOTH = ("fix", "audit")
# The rule, its modes, the module, each rank's samples in batches of 2, and the right value.
EXAMPLES = [
    ("unsynced-sum", BOTH, STEP + "self.log('v', batch.sum(), reduce_fx='sum')", [[1, 2], [10, 20]], 33),
    ("rank-local-value", BOTH, END + "self.log('v', self.last.mean())", [[1, 3], [10, 30]], 11),
    ("rank-local-value", ["audit"], STEP + "self.log('v', batch.mean())", [[1, 3], [10, 30]], 11),
    ("rank-local-value", ["audit"], STEP + "self.log('v', batch.mean())", [[1, 3], [11]], 5),
    ("wrong-rank-mean", ["audit"], STEP + "self.log('v', batch.mean(), sync_dist=True)", [[1, 3], [11]], 5),
    (
        "mixed-keys",
        ["audit"],
        STEP + "self.log_dict(dict([('v', 10.0), ('w', 0.5)][:: 1 - 2 * lab.rank]), sync_dist=True)",
        [[1], [1]],
        10,
    ),
]


def script(methods, run):
    return f"class Model(Module):\n{textwrap.indent(methods, '    ')}\n{run}"


def examples(lab):
    seen = []
    for _, modes, methods, samples, _ in EXAMPLES:
        for mode in modes:
            run = f"Trainer().validate(Model(), data({samples[lab.rank]}, 2), verbose=False)"
            if "epoch_end" in methods:  # only the user knows whether it is a mean
                before, after = follow(lab, script(methods, run), ".mean()", ".mean(), sync_dist=True", mode)
            else:
                before, after = mend(lab, script(methods, run), mode)
            seen.append((before.rules, after.values("v")))
    return seen


def test_values_over_ranks(on_ranks):
    assert on_ranks(examples)[0] == [
        ([rule], [pytest.approx(right)]) for rule, modes, *_, right in EXAMPLES for _ in modes
    ]


def monitor_and_padding(lab):
    on_rank_zero = END + "if self.trainer.is_global_zero:\n        self.log('v', 7.0, rank_zero_only=True)"
    monitored = "Trainer(callbacks=[EarlyStopping('v', strict=False)]).fit(Model(), data(1), data(1))"
    padded = "Trainer(use_distributed_sampler=True).validate(Model(), data([9, 1, 2], 2), verbose=False)"
    scripts = [(script(STEP + "self.log('v', batch.mean(), sync_dist=True)", padded), "audit")]
    seen = [mend(lab, *entry) for entry in scripts]
    # Without its fix, this one would hang at the early stopping. Its finding comes at the call.
    for mode in BOTH:
        before = Script(script(on_rank_zero.replace("self.trainer.is_global_zero", "True"), monitored), mode)(lab)
        seen.append((before, Script(script(on_rank_zero, monitored), mode).fixed(before.findings)[0](lab)))
    return [(before.rules, after.rules, after.values("v")) for before, after in seen]


def test_padding_and_monitors(on_ranks):
    assert on_ranks(monitor_and_padding)[0] == [
        (["padded-samples"], [], [4]),
        *[(["rank-zero-monitor"], [], [7])] * 2,
    ]


WRAPPED = script(
    STEP + "self.log('v', batch.mean(), sync_dist=True)",
    """samples = torch.tensor([9.0, 1, 2])
trainer = Trainer()
sampler = torch.utils.data.DistributedSampler(samples, trainer.world_size, lab.rank, shuffle=False)
trainer.validate(Model(), map(torch.clone, torch.utils.data.DataLoader(samples, sampler=sampler)), verbose=False)""",
)


def test_padding_that_cannot_be_dropped_is_avoided_on_one_device(on_ranks, lab):
    before = on_ranks(Script(WRAPPED))[0]
    fixed = before.script.fixed(before.findings)[0]
    after = fixed(lab)
    assert (before.rules, fixed.settings) == (["padded-samples"], {"Trainer": {"devices": 1}})
    assert (after.findings, after.values("v")) == ([], [4])
