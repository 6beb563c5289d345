"""Gradients that are logged under a GradScaler of 1024. They are (1, 2) and (2,), so their norm is 3."""

import math

import pytest
import torch
from support import NAMESPACE, L
from user_script import applied, indented, mode, run  # noqa: F401

pytestmark = [
    pytest.mark.usefixtures("mode"),
    pytest.mark.skipif(not hasattr(torch.amp, "GradScaler"), reason="this torch scales gradients only on a GPU"),
]

SCRIPT = """
from {namespace}.utilities import grad_norm

def total(module):
    squares = 0.0
    for p in module.parameters():
        squares += p.grad.norm().item() ** 2
    return squares**0.5

class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.a, self.b = torch.nn.Parameter(torch.ones(2)), torch.nn.Parameter(torch.ones(1))

    def loss(self, batch):
        return batch.sum() * (self.a[0] + 2 * self.a[1] + 2 * self.b[0])

    def training_step(self, batch, i):
        return self.loss(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.0, fused=FUSED)

{module}

class Watch(L.Callback):
{callback}

lab.trainer(Watch(), plugins=PLUGINS, **TRAINER).fit(Model(), data(BATCHES))
"""


def script(module="", callback="pass"):
    return SCRIPT.format(namespace=NAMESPACE, module=indented(module, 1), callback=indented(callback, 1))


def after_backward(*lines):
    return script("def on_after_backward(self):\n" + indented("\n".join(lines), 1))


def elsewhere(module):
    return torch.cat([p.grad for p in module.parameters()]).norm()


def go(lab, source, fused=False, scaler=True, batches=(1, 1), folder=".", **trainer):
    kind = getattr(L.plugins, "MixedPrecision", None) or L.plugins.MixedPrecisionPlugin
    plugins = [kind("16-mixed", "cpu", torch.amp.GradScaler("cpu", 1024, enabled=scaler))] if scaler is not None else []
    run(lab, source, folder, FUSED=fused, PLUGINS=plugins, TRAINER=trainer, BATCHES=batches, elsewhere=elsewhere)
    return lab.logfix.findings


MANUAL = """
automatic_optimization = False

def training_step(self, batch, i):
    self.optimizers().zero_grad()
    self.manual_backward(self.loss(batch))
    {}
    {}
"""
STEP, LOG = "self.optimizers().step()", "self.log('n', total(self))"
BEFORE_STEP = script(f"def on_before_optimizer_step(self, optimizer):\n    {LOG}")
WRONG = {
    "helper": (after_backward(LOG), "n", 3, 1),
    "imported helper": (after_backward("self.log('n', value=elsewhere(self), prog_bar=True)"), "n", 3, 1),
    "one layer": (after_backward("g = self.a.grad", "self.log('grad', g.abs().mean())"), "grad", 1.5, 1),
    "squared": (after_backward("self.log('n', sum(p.grad.pow(2).sum() for p in self.parameters()))"), "n", 9, 2),
    "grad_norm": (after_backward("self.log_dict(grad_norm(self, 2))"), "grad_2.0_norm_total", 3, 1),
    "manual": (script(MANUAL.format(LOG, STEP)), "n", 3, 1),
    "callback": (script(callback="def on_after_backward(self, t, m):\n    self.log('n', total(m))"), "n", 3, 1),
    "through the module": (script(callback="def on_after_backward(self, t, m):\n    m.log('n', total(m))"), "n", 3, 1),
    "fused": (BEFORE_STEP, "n", 3, 1),
}


@pytest.mark.parametrize("case", WRONG)
def test_it_is_measured_and_the_fix_mends_it(lab, case):
    source, key, right, power = WRONG[case]
    (finding,) = go(lab, source, fused=case == "fused")
    assert (finding.rule, finding.key, finding.certain) == ("scaled-gradient", key, True)
    assert (finding.logged, finding.correct) == pytest.approx((right * 1024**power, right))
    assert lab.values(key) == pytest.approx([right * 1024**power] * 2)
    assert bool(finding.edits) == (case != "grad_norm")
    if not finding.edits:
        return
    assert not go(lab, applied(source, finding), fused=case == "fused")
    assert lab.values(key) == pytest.approx([right] * 2)


@pytest.mark.parametrize("call", ["self.log_dict(stats)", "for k, v in stats.items():\n    self.log(k, v)"])
def test_a_call_with_other_keys_gets_one_finding_and_no_edit(lab, call):
    source = after_backward(
        "stats = {'lr': 0.5}",
        "for name, p in self.named_parameters():",
        "    stats[f'g/{name}'] = p.grad.sum()",
        "    stats[f'w/{name}'] = p.sum()",
        call,
    )
    (finding,) = go(lab, source)
    assert (finding.key[:2], finding.edits, "get_scale()" in finding.fix) == ("g/", (), True)


@pytest.mark.parametrize(
    ("value", "batches"),
    [("total(self)", [math.inf, 1]), ("elsewhere(self)", [math.inf, 1])],
)
def test_gradients_that_have_overflowed_give_a_hint(lab, value, batches):
    findings = go(lab, after_backward(f"self.log('grad', {value})"), batches=batches, logfix={"nonfinite": "skip"})
    (finding,) = [finding for finding in findings if finding.rule != "nonfinite-value"]
    assert (finding.certain, finding.logged, finding.correct) == (False, None, None)


def test_values_that_the_scale_does_not_reach(lab):
    source = after_backward(
        "scale, s = self.trainer.scaler.get_scale(), 1024",
        "self.log('grad_scale', scale)",
        "self.log('grad_budget', 3000.0)",
        "self.log('grad_clip', self.a.norm())",
        "self.log('grad_norm', total(self) / scale)",
        "self.log('grad_norm_by_hand', total(self) / s)",
        "self.log('grad_quartile', self.a.grad.quantile(0.25) / scale)",
        "self.log('grad_ratio', self.a.grad.norm() / self.b.grad.norm())",
        "self.log('grad_zeros', (self.a.grad == 0).float().mean())",
        "self.log('grad_finite', torch.isfinite(self.a.grad).float().sum())",
        "self.log('grad_cosine', torch.cosine_similarity(self.a.grad, self.a, dim=0))",
        "self.log('grad_count', float(len([p.grad for p in self.parameters()])))",
        "self.log('grad_size', float(self.a.grad.numel()))",
    )
    assert not go(lab, source)
    assert lab.values("grad_norm") == pytest.approx([3, 3])


UNSCALES = f"def on_before_optimizer_step(self, optimizer):\n    self.trainer.scaler.unscale_(optimizer)\n    {LOG}"
BATCH_END = "def on_train_batch_end(self, *_):\n    self.log('n', {})"
RIGHT = {
    "no scaler": (after_backward(LOG), {"scaler": None}),
    "a scaler that is off": (after_backward(LOG), {"scaler": False}),
    "before the step": (BEFORE_STEP, {}),
    "unscaled by hand": (script(UNSCALES), {"fused": True}),
    "manual, after the step": (script(MANUAL.format(STEP, LOG)), {}),
    "at the batch's end": (script(BATCH_END.format("elsewhere(self)")), {}),
    "the last micro-batch": (
        script(BATCH_END.format("total(self)")),
        {"accumulate_grad_batches": 2, "logfix": {"ignore": ["last-micro-batch"]}},
    ),
}


@pytest.mark.parametrize("case", RIGHT)
def test_unscaled_gradients(lab, case):
    source, arguments = RIGHT[case]
    assert not go(lab, source, **arguments)
    assert lab.values("n")[-1] == pytest.approx(3)


def test_a_gradient_penalty_is_not_scaled(lab):
    penalty = "torch.autograd.grad(self.loss(batch), self.a, create_graph=True)[0].norm()"
    assert not go(lab, script(MANUAL.format(f"self.log('grad_penalty', {penalty}.item())", STEP)))
    assert lab.values("grad_penalty") == pytest.approx([5**0.5] * 2)


def test_a_library_is_not_to_be_edited(lab):
    (finding,) = go(lab, after_backward(LOG), folder="site-packages")
    assert finding.fix.startswith("# No `keys=` override")


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["fix"], indirect=True)  # stock's `log` does not compile
def test_a_compiled_manual_step_compiles_no_more_often(lab):
    def count(ignore):
        torch._dynamo.reset()
        torch._dynamo.utils.counters.clear()
        source = script(MANUAL.format(STEP, "pass") + f"\ndef on_after_backward(self):\n    {LOG}")
        source = source.replace("fit(Model()", "fit(torch.compile(Model(), backend='eager')")
        findings = go(lab, source, batches=[1] * 5, logfix={"ignore": ignore})
        return torch._dynamo.utils.counters["stats"]["unique_graphs"], [finding.correct for finding in findings]

    assert count([]) == (count(["scaled-gradient"])[0], [pytest.approx(3)])
