"""Mistakes that a run's objects and values show: each with its fix applied, and its near misses."""

import textwrap

import pytest
from applying import Script, follow, is_comment, mend
from sklearn.metrics import precision_score, r2_score
from support import needs_torchmetrics_1
from torchmetrics import R2Score

BOTH_MODES = pytest.mark.parametrize("mode", ["fix", "audit"])
HEADER = """
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import *
from torchmetrics.classification import BinaryAccuracy, BinaryPrecision
grad_norm = L.utilities.grad_norm
"""


def script(init, fit, **methods):
    """A module with these lines in `__init__` and in each method, and the line that runs it."""
    parts = [HEADER, "class Model(Module):"]
    for name, body in {"__init__": f"super().__init__()\n{init}", **methods}.items():
        parameters = "self, batch, i" if name.endswith("_step") else "self"
        parts.append(f"    def {name}({parameters}):\n{textwrap.indent(body, ' ' * 8)}")
    return "\n".join([*parts, fit, ""])


def errors(end, training=False):
    """The errors are 1 and 3 in the first epoch, and twice that in the second."""
    step = "self.m.update(torch.tensor([[1.0, 3.0]]) * (self.current_epoch + 1), torch.zeros(1, 2))\n"
    bodies = step + "return self.weight * 1", f"self.log('seconds', 3.7 + self.current_epoch)\n{end}"
    hooks = ("training_step", "on_train_epoch_end") if training else ("validation_step", "on_validation_epoch_end")
    fit = "Trainer(max_epochs=2).fit(Model(), data(2), data(2))"
    return script("self.m = MeanSquaredError(num_outputs=2)", fit, **dict(zip(hooks, bodies, strict=True)))


@pytest.mark.parametrize(
    ("value", "stale", "right"),
    [
        ("self.m.compute().mean()", 12.5, 20),
        ("self.m.compute().mean().sqrt()", 12.5**0.5, 20**0.5),
        ("self.m.compute().sqrt().mean().item()", 2 * 2.5**0.5, 4),
        ("self.m.compute()[1]", 22.5, 36),
        ("self.m.compute()[1:].sum() * 100", 2250, 3600),
        ("(lambda m: m.compute().max())(self.m)", 22.5, 36),
    ],
)
@pytest.mark.parametrize(("mode", "training"), [("fix", True), ("audit", True), ("fix", False)])
@needs_torchmetrics_1
def test_a_value_made_from_a_metric_that_is_never_reset(lab, mode, training, value, stale, right):
    source = errors(f"self.log('v', {value})", training)
    assert [finding.key for finding in Script(source, mode, path=None)(lab).findings] == ["v"]  # with no source to read
    before, after = mend(lab, source, mode)
    assert [(finding.rule, finding.key) for finding in before.findings] == [("metric-never-reset", "v")]
    assert (before.values("v")[1], after.values("v")[1]) == pytest.approx((stale, right))


def test_a_metric_that_lasts_is_not_blamed_for_other_keys(lab):
    assert not Script(errors("print(self.m.compute())\nself.log('v', 1.0)"))(lab).findings


def best(end, step="pass", metric="MaxMetric", sanity=0):
    """The sanity check scores 5, and the epochs 0.2, 0.9 and 0.4."""
    score = "score = 5.0 if self.trainer.sanity_checking else [0.2, 0.9, 0.4][self.current_epoch]\n"
    return script(
        f"self.best = {metric}()",
        f"Trainer(max_epochs=3, num_sanity_val_steps={sanity}).fit(Model(), data(1), data(1))",
        validation_step=score + step,
        on_validation_epoch_end=f"{score}{end}\nself.log('best', self.best)",
    )


@BOTH_MODES
@pytest.mark.parametrize(("metric", "right"), [("MaxMetric", [0.2, 0.9, 0.9]), ("MinMetric", [0.2, 0.2, 0.2])])
def test_a_best_so_far_that_is_logged_as_an_object(lab, mode, metric, right):
    before, after = mend(lab, best("self.best(score)", metric=metric, sanity=1), mode)
    [finding] = before.findings
    epoch = 2 if metric == "MaxMetric" else 1
    assert (finding.rule, finding.epoch) == ("best-so-far-reset", epoch)
    assert (finding.logged, finding.correct) == pytest.approx((before.values("best")[epoch], right[epoch]))
    assert after.values("best") == pytest.approx(right)


@pytest.mark.parametrize(
    ("end", "step"),
    [
        ("", "self.best.update(score)"),
        ("self.best.update(torch.tensor([score, 0]))", "pass"),
        ("self.best.update(score); self.best.update(0)", "pass"),
    ],
)
def test_the_extreme_of_an_epoch_is_no_best_so_far(lab, end, step):
    outcome = Script(best(end, step))(lab)
    assert (outcome.findings, outcome.values("best")) == ([], pytest.approx([0.2, 0.9, 0.4]))


def monitored(callbacks, step, metric="BinaryAccuracy()", end="pass", **methods):
    """1, 3 and 2 of 4 predictions are right."""
    return script(
        f"self.m = {metric}",
        f"trainer = Trainer(max_epochs=3, callbacks=[{callbacks}])\ntrainer.fit(Model(), data(1), data(1))\n"
        "result = trainer.checkpoint_callback and trainer.checkpoint_callback.best_model_score.item()",
        validation_step=f"p, y = 1.0 * (torch.arange(4) < [1, 3, 2][self.current_epoch]), torch.ones(4)\n{step}",
        on_validation_epoch_end=end,
        **methods,
    )


@pytest.mark.parametrize(
    ("step", "end"),
    [
        ("self.m(p, y); self.log('v', self.m)", "pass"),
        ("self.log('v', self.m(p, y))", "pass"),
        ("self.m(p, y)", "self.log('v', self.m.compute().item()); self.m.reset()"),
    ],
)
def test_monitors_that_go_against_their_metric(lab, step, end):
    before, after = mend(lab, monitored("ModelCheckpoint(monitor='v'), EarlyStopping('v', patience=1)", step, end=end))
    assert before.rules == ["wrong-monitor-mode"] and before.findings[0].certain
    assert (before.result, len(before.values("v"))) == (0.25, 2)
    assert (after.result, after.values("v")) == (0.75, [0.25, 0.75, 0.5])


def test_an_error_rate_of_one_half_is_not_taken_for_the_accuracy(lab):
    end = "self.log('v', 1 - self.m.compute().item()); self.m.reset()"
    outcome = Script(monitored("ModelCheckpoint(monitor='v')", "self.m(p, y)", end=end).replace("[1, 3,", "[2, 3,"))(
        lab
    )
    assert (outcome.findings, outcome.values("v")) == ([], [0.5, 0.25, 0.5])


def test_a_loss_that_is_maximised(lab):
    source = monitored("ModelCheckpoint(monitor='val_loss', mode='max')", "self.log('val_loss', 1 - p.mean())")
    before, after = follow(lab, source, "'max'", "'min'", "audit")
    assert not before.findings[0].certain and (before.result, after.result) == (0.75, 0.25)


def test_a_plateau_scheduler_that_goes_against_its_metric(lab):
    optimizers = """o = torch.optim.SGD(self.parameters(), lr=1.0)
return {'optimizer': o, 'lr_scheduler': {'scheduler': ReduceLROnPlateau(o, patience=0), 'monitor': 'v'}}"""
    step = "self.m(p, y); self.log('v', self.m); self.log('lr', self.trainer.optimizers[0].param_groups[0]['lr'])"
    before, after = mend(lab, monitored("", step, configure_optimizers=optimizers))
    assert (before.values("lr"), after.values("lr")) == (pytest.approx([1, 1, 0.1]), [1, 1, 1])


ERROR_RATE = "type('ErrorRate', (BinaryAccuracy,), {'compute': lambda m: 1 - BinaryAccuracy.compute(m)})()"


@pytest.mark.parametrize(
    ("name", "modes", "step", "metric"),
    [
        ("v", ["max", "min"], "self.m(p, y); self.log('v', self.m)", "BinaryAccuracy()"),
        ("v", ["min"], "self.log('v', 1 - self.m(p, y))", "BinaryAccuracy()"),
        ("v", ["min"], "self.m(p, y); self.log('v', self.m)", ERROR_RATE),
        ("val_loss", ["max"], "self.m(p, y); self.log('val_loss', self.m)", "BinaryAccuracy()"),
        ("val_loss", ["max"], "self.log_dict({'val_loss': p.mean(), 'val_acc': p.mean()})", "None"),
        ("val_loss", ["max"], "self.log('val_loss', p.mean() - 1)", "None"),
        ("neg_loss", ["max"], "self.log('neg_loss', p.mean())", "None"),
    ],
)
def test_modes_that_are_meant(lab, name, modes, step, metric):
    callbacks = ", ".join(f"ModelCheckpoint(monitor={name!r}, mode={mode!r}, filename={mode!r})" for mode in modes)
    outcome = Script(monitored(callbacks, step, metric))(lab)
    assert outcome.findings == [] and len(outcome.values(name)) == 3


X, Y = [1.0, 2, 4, 8, 3, 5], [0.0, 1, 1, 0, 1, 1]


def scored(update, metric="R2Score()", stage="validation"):
    run = "validate(Model(), loader, verbose=False)" if stage == "validation" else "fit(Model(), loader)"
    step = f"x, y = batch\np = x / 4 + 0 * self.weight\n{update}\n"
    step += "self.log('v', self.m, on_step=False, on_epoch=True)\nreturn self.weight * 1"
    loader = f"loader = DataLoader(TensorDataset(torch.tensor({X}), torch.tensor({Y})), 3)"
    return script(f"self.m = {metric}", f"{loader}\nTrainer().{run}", **{f"{stage}_step": step})


@BOTH_MODES
@pytest.mark.parametrize(
    ("stage", "update"),
    [
        ("validation", "self.m.update(y, p)"),
        ("validation", "_ = self.m(y.double().view(-1), p)"),
        ("training", "self.m(y, p)"),
    ],
)
def test_targets_that_come_first(lab, mode, stage, update):
    before, after = mend(lab, scored(update, stage=stage), mode)
    predictions = [x / 4 for x in X]
    assert before.rules == ["swapped-arguments"]
    assert before.values("v") + after.values("v") == pytest.approx([r2_score(predictions, Y), r2_score(Y, predictions)])


def test_swapped_labels_turn_precision_into_recall(lab):
    _, after = mend(lab, scored("self.m.update(y.long(), (p > 0.9).long())", "BinaryPrecision()"))
    assert after.values("v") == pytest.approx([precision_score(Y, [x / 4 > 0.9 for x in X])])


@pytest.mark.parametrize(
    ("update", "metric"),
    [
        ("self.m.update(p, y)", "R2Score()"),
        ("self.m.update(target=y, preds=p)", "R2Score()"),
        ("self.m.update(y, p)", "MeanSquaredError()"),  # the order makes no difference
        ("self.m.update(x, y.double())", "R2Score()"),  # the batch has the predictions
        ("self.m.update(x, y.log1p())", "R2Score()"),  # a baseline
    ],
)
def test_arguments_that_are_not_swapped(lab, update, metric):
    outcome = Script(scored(update, metric))(lab)
    assert outcome.findings == [] and outcome.values("v")


@BOTH_MODES
def test_a_metric_gets_its_update_back_after_an_exception(lab, mode):
    metric = R2Score()
    update = metric.update
    with pytest.raises(ZeroDivisionError):
        lab.trainer(logfix={"mode": mode}).validate(lab.module(m=metric, validation_step=lambda *_: 1 / 0), [[1]])
    assert metric.update is update


def gradients(step, fit="Trainer()", init="", **methods):
    """Each batch is its own gradient."""
    values = "[1.5, 7.25, 3.1, 2.2, 9.3, 4.7, 5.9]"
    return script(init, f"{fit}.fit(Model(), data({values}))", training_step=f"{step}\nreturn loss", **methods).replace(
        "batch, i):\n", "batch, i):\n        loss = self.weight * batch[0]\n"
    )


NORM = "norm = sum(p.grad.norm().item() ** 2 for p in self.parameters() if p.grad is not None) ** 0.5\n"


@BOTH_MODES
@pytest.mark.parametrize(
    ("step", "key"),
    [
        (NORM + "self.log('size', norm)", "size"),
        ("self.log('grad_norm', torch.nn.utils.clip_grad_norm_(self.parameters(), 1e9))", "grad_norm"),
        ("self.log_dict(grad_norm(self, 2))", "grad_2.0_norm_total"),
    ],
)
def test_a_gradient_norm_from_before_the_backward_pass(lab, mode, step, key):
    lines = textwrap.indent(step, " " * 8)
    moved = f"{lines}\n        return loss", f"        return loss\n    def on_before_optimizer_step(self, _):\n{lines}"
    before, after = follow(lab, gradients(step), *moved, mode)
    assert [(finding.rule, finding.key) for finding in before.findings] == [("stale-gradient", key)]
    assert before.values(key)[-2:] + after.values(key)[-2:] == pytest.approx([9.3, 4.7, 4.7, 5.9])


def test_a_stale_gradient_that_is_logged_now_and_then(lab):
    step = "if i % 3 == 0:\n    top = 0.0 if self.weight.grad is None else self.weight.grad.max()\n"
    step += "    self.log_dict({'grad_top': top})"
    [finding] = Script(gradients(step))(lab).findings
    assert (finding.rule, finding.logged, is_comment(finding.fix)) == ("stale-gradient", pytest.approx(4.7), True)


@pytest.mark.parametrize(
    ("step", "fit", "init"),
    [
        ("self.log('grad_norm', torch.autograd.grad(loss, self.weight, retain_graph=True)[0])", "Trainer()", ""),
        ("self.log('grad_clip', 1.0)", "Trainer(gradient_clip_val=1.0)", ""),
        (
            f"self.zero_grad(); self.manual_backward(loss)\n{NORM}self.log('grad_norm', norm)",
            "Trainer()",
            "self.automatic_optimization = False",
        ),
    ],
)
def test_gradients_of_the_batch_itself(lab, step, fit, init):
    outcome = Script(gradients(step, fit, init))(lab)
    assert outcome.findings == [] and len(outcome.rows) == 7


@pytest.mark.parametrize("value", ["self.m.compute()", "self.m.compute().clone()"])
@needs_torchmetrics_1
def test_a_per_class_result_is_refused_with_the_way_to_log_it(lab, value):
    with pytest.raises(ValueError, match=r"(?i)log the Metric object itself") as error:
        Script(errors(f"self.log('v', {value})"))(lab)
    assert ("mean()" in str(error.value)) == ("clone" in value)
    outcome = Script(errors("self.log('v', self.m)"))(lab)
    assert (outcome.values("v/0"), outcome.values("v/1")) == ([1, 4], [9, 36])
