"""The fixes of the rules about plain values, monitors and stock's faults, applied as they are printed."""

import math
import textwrap

import pytest
from applying import Script, follow, is_comment, mend

BOTH_MODES = pytest.mark.parametrize("mode", ["fix", "audit"])
LIBRARY = "site-packages/library"


def script(methods, run):
    return f"class Model(Module):\n{textwrap.indent(textwrap.dedent(methods), '    ')}\n{textwrap.dedent(run)}\n"


def training(body):
    return "def training_step(self, batch, i):\n" + textwrap.indent(textwrap.dedent(body), "    ") + "\n"


VALIDATION = "def validation_step(self, batch, i):\n    self.log('v', batch.mean())\n"
COLLISIONS = {
    "literal": training("self.log('v', batch.mean(), on_step=False, on_epoch=True)") + VALIDATION,
    "dict": training("out = {'v': batch.mean()}\nself.log_dict(out, on_step=False, on_epoch=True)") + VALIDATION,
    "shared step": """
        def training_step(self, batch, i):
            self.log("v", batch.mean(), on_step=False, on_epoch=True)
        def validation_step(self, batch, i):
            self.training_step(batch, i)""",
}


@BOTH_MODES
@pytest.mark.parametrize("kind", COLLISIONS)
def test_key_collision(lab, mode, kind):
    source = script(COLLISIONS[kind], "Trainer().fit(Model(), data([1]), data([9]))")
    if kind == "literal":
        before, after = mend(lab, source, mode)
    else:  # the call does not spell the name out, or logs both
        old = "{'v':" if kind == "dict" else '"v",'
        before, after = follow(lab, source, old, old[:-4] + '"train_v" if self.training else "v"' + old[-1], mode)
    assert (before.rules, after.values("train_v"), after.values("v")) == (["key-collision"], [1], [9])


@BOTH_MODES
@pytest.mark.parametrize("path", ["script", LIBRARY])
@pytest.mark.parametrize("at_epoch_end", [True, False])
def test_last_batch_monitor(lab, mode, path, at_epoch_end):
    run = f"""
        stopper = EarlyStopping("t", check_on_train_epoch_end={at_epoch_end})
        Trainer(callbacks=[stopper]).fit(Model(), data([10, 10, 1]), data(1))
        result = stopper.best_score"""
    before, after = mend(lab, script(training("self.log('t', batch.mean())") + VALIDATION, run), mode, path)
    assert (before.rules, before.result, after.result) == (["last-batch-monitor"], 1, 7)


@pytest.mark.parametrize("path", ["script", LIBRARY])
@pytest.mark.parametrize("value", ["batch.item()", "batch.mean()"])
def test_last_micro_batch(lab, path, value):
    source = script(
        training(f"self.log('t', {value})"), "Trainer(accumulate_grad_batches=3).fit(Model(), data([1, 8, 3]))"
    )
    before, after = mend(lab, source, "audit", path)
    assert (before.rules, before.values("t"), after.values("t")) == (["last-micro-batch"], [3], [4])


def test_a_librarys_name_cannot_be_mended(lab):
    source = script(COLLISIONS["literal"], "Trainer().fit(Model(), data([1, 8, 3]), data(1))")
    (finding,) = Script(source, path=LIBRARY)(lab).findings
    assert is_comment(finding.fix) and finding.fix.startswith("# No `keys=` override can mend it")


@pytest.mark.parametrize(
    ("value", "values", "old", "new"),
    [
        ("batch[batch > 0].mean()", "[0, 0, 1, 2, 0, 9]", ".mean()", ".mean(), batch_size=(batch > 0).sum()"),
        ("batch.mean()", "[1, 3, torch.nan, 0, 4, 8]", "Trainer()", "Trainer(logfix={'nonfinite': 'skip'})"),
    ],
)
def test_nonfinite_value(lab, value, values, old, new):
    methods = f"def validation_step(self, batch, i):\n    self.log('v', {value})"
    source = script(methods, f"Trainer().validate(Model(), data({values}, 2), verbose=False)")
    before, after = follow(lab, source, old, new)
    assert (before.rules, after.values("v")) == (["nonfinite-value"], [4])


def test_no_code_is_invented_for_a_metric_that_gives_nan(lab):
    methods = """
        def __init__(self):
            super().__init__()
            self.errors = torch.nn.ModuleList([__import__("torchmetrics").MeanSquaredError()])
        def validation_step(self, batch, i):
            self.errors[0].update(batch, batch * 0)
            self.log("v", self.errors[0])"""
    (finding,) = Script(script(methods, "Trainer().validate(Model(), data([torch.nan]), verbose=False)"))(lab).findings
    assert is_comment(finding.fix) and "`self.errors[0]`" in finding.fix


IMPROVES = "self.log('v', 9.0 - self.current_epoch)"
PLATEAU = """
def configure_optimizers(self):
    optimizer = super().configure_optimizers()
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "v", "strict": False}}
"""
STALE = {
    "condition": (f"def on_train_epoch_end(self):\n    if self.current_epoch % 2 == 0:\n        {IMPROVES}", "", 1),
    "return": (f"def on_train_epoch_end(self):\n    if self.current_epoch % 2:\n        return\n    {IMPROVES}", "", 1),
    "sparse validation": (f"def validation_step(self, batch, i):\n    {IMPROVES}", "", 2),
    "plateau": (f"def validation_step(self, batch, i):\n    {IMPROVES}", PLATEAU, 2),
}


@BOTH_MODES
@pytest.mark.parametrize("kind", STALE)
def test_stale_monitor(lab, mode, kind):
    methods, plateau, every = STALE[kind]
    stopper = "" if plateau else "EarlyStopping('v', patience=1, strict=False, check_on_train_epoch_end=True)"
    run = f"""
        trainer = Trainer(callbacks=[{stopper}], max_epochs=4, check_val_every_n_epoch={every})
        trainer.fit(Model(), data(1), {"data(1)" if every > 1 else None})
        result = trainer.current_epoch, trainer.optimizers[0].param_groups[0]["lr"]"""
    source = script(methods + plateau, run)
    if kind == "sparse validation":
        before, after = mend(lab, source, mode)
    else:
        before, after = follow(
            lab, source, *(("every_n_epoch=2", "every_n_epoch=1") if plateau else ("% 2", "% 1")), mode
        )
    assert (before.rules, before.result == (4, 1), after.result) == (["stale-monitor"], False, (4, 1))


@pytest.mark.parametrize(("mode", "every"), [("fix", 3), ("audit", 3), ("audit", 2)])
def test_stale_checkpoint_score(lab, mode, every):
    run = f"""
        saver = ModelCheckpoint("{mode}" + str(id(Model)), "{{step}}", monitor="v", every_n_train_steps={every})
        Trainer(callbacks=[saver], val_check_interval=2).fit(Model(), data(8), data(1))
        result = saver.best_model_path.rpartition("=")[2], saver.best_model_score"""
    methods = "def validation_step(self, batch, i):\n    self.log('v', abs(self.global_step - 4.0))"
    before, after = mend(lab, script(methods, run), mode)
    assert (before.rules, after.result) == (["stale-checkpoint-score"], ("4.ckpt", 0))


@BOTH_MODES
def test_partial_epoch(lab, mode):
    # Only a run in fix mode saves its sums, and the first one here has LogFix only once the fix is applied.
    run = """
        import tempfile
        saver = ModelCheckpoint(tempfile.mkdtemp(dir="."), "{step}", every_n_train_steps=2, save_top_k=-1)
        Trainer(callbacks=[saver], logfix=FIRST).fit(Model(), data(4))
        Trainer().fit(Model(), data(4), ckpt_path=saver.dirpath + "/step=2.ckpt")"""
    source = script(training("self.log('t', i + 1.0, on_step=False, on_epoch=True)"), run)
    before = Script(source.replace("FIRST", "{'mode': 'audit'}"), mode)(lab)
    after = before.script.fixed(before.findings)[0](lab)
    assert (before.rules, after.findings, after.values("t")) == (["partial-epoch"], [], [2.5])


BY_EPOCH = "on_step=False, on_epoch=True"
IN_TURN = f"""
    def training_step(self, batch, i):
        self.log("t", batch.mean(), reduce_fx="REDUCTION", {BY_EPOCH})
        self.manual_backward(self.weight * 1)
        self.log("t", 1.0, reduce_fx="REDUCTION", {BY_EPOCH})
    def on_after_backward(self):
        self.log("other", 0.0)
    automatic_optimization = False"""
STOCKS_FAULTS = [
    (
        "empty-batch-value",
        training(f"self.log('t', batch.mean(), batch_size=i % 2, {BY_EPOCH})"),
        "[torch.nan, 3]",
        [3],
    ),
    (
        "lost-precision",
        training(f"self.log('t', batch.sum(), reduce_fx='sum', {BY_EPOCH})"),
        "[2**24, 1, 1]",
        [2**24 + 2],
    ),
    ("repeated-step-value", training("i or self.log('t', 7.0)"), "3", [7]),
    ("dropped-values", IN_TURN.replace("REDUCTION", "sum"), "[0.5, 60]", [62.5]),  # 0.8% is lost
    ("dropped-values", IN_TURN.replace("REDUCTION", "mean"), "[6, 4]", [3]),
    ("dropped-values", IN_TURN.replace("REDUCTION", "max"), "[6, 4]", [6]),
]


@pytest.mark.parametrize(("rule", "methods", "values", "right"), STOCKS_FAULTS, ids=[f[0] for f in STOCKS_FAULTS])
def test_stocks_faults(lab, rule, methods, values, right):
    before, after = mend(lab, script(methods, f"Trainer().fit(Model(), data({values}))"), "audit")
    assert (before.rules, after.values("t")) == ([rule], right)


def test_stale_training_value(lab):
    run = """
        saver = ModelCheckpoint(monitor="t", save_on_train_epoch_end=False)
        Trainer(callbacks=[saver]).fit(Model(), data([10, 10, 1]), data(1))
        result = saver.best_model_score"""
    before, after = mend(lab, script(training("self.log('t', batch.mean(), on_epoch=True)") + VALIDATION, run), "audit")
    assert (before.rules, after.result) == (["stale-training-value"], 7)


@pytest.mark.parametrize("factor", [1.008, 2, math.nan])
@pytest.mark.parametrize(
    "methods", [training(f"self.log('t', batch.mean(), {BY_EPOCH})"), IN_TURN], ids=["", "in turn"]
)
def test_no_cause_is_named_unless_it_accounts_for_the_difference(lab, factor, methods):
    methods = textwrap.dedent(methods).replace("REDUCTION", "mean") + textwrap.dedent(f"""
        def on_train_epoch_end(self):
            self.trainer._results["training_step.t"].value *= float("{factor}")""")
    before = Script(script(methods, "Trainer().fit(Model(), data([1.5, 2.25]))"), "audit")(lab)
    assert before.rules == ["unexplained-difference"]
    assert "No cause was found" in before.findings[0].message


def test_drift_over_many_values_is_put_down_to_float32(lab):
    # Beside 2**23, float32 has no room for less than a half.
    body = f"for value in [2.0**23 + 0.49] + [0.49] * 1800:\n    self.log('t', value, reduce_fx='sum', {BY_EPOCH})"
    (finding,) = Script(script(training(body), "Trainer().fit(Model(), data(1))"), "audit")(lab).findings
    assert (finding.rule, finding.logged) == ("lost-precision", 2**23)
    assert finding.correct == pytest.approx(2**23 + 1801 * 0.49, abs=0.01)
