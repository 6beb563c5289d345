"""Fixes that make, log, reset or copy a Metric give the right number as they are printed."""

import re
import textwrap

import pytest
from applying import Script, follow, is_comment, mend, right_in_the_end
from sklearn.metrics import f1_score, fbeta_score

from lightning_logfix._types.edits import FileEdit

BOTH_MODES = pytest.mark.parametrize("mode", ["fix", "audit"])
TRAIN = [1, 1, 0, 1, 1, 0], [1, 1, 1, 0, 1, 0]
VAL = [1, 0, 1, 1, 0, 0], [1, 0, 0, 0, 1, 0]
TRAIN_F1, VAL_F1 = f1_score(*TRAIN[::-1]), f1_score(*VAL[::-1])
FIT = "Trainer(max_epochs=2, num_sanity_val_steps=1).fit(Model(), train, val)"
VALIDATE = "Trainer().validate(Model(), val, verbose=False)"
TWO_LOADERS = "Trainer().validate(Model(), [train, val], verbose=False)"


def script(methods, run=FIT, made=""):
    init = f"def __init__(self):\n    super().__init__()\n    {made}\n" if made else ""
    return f"""
import sklearn.metrics
import torchmetrics as tm
import torchmetrics.functional as F
from torch.nn import ModuleDict, ModuleList
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.functional.classification import binary_f1_score as score
class Model(Module):
{textwrap.indent(init + textwrap.dedent(methods), "    ")}
train, val = (DataLoader(TensorDataset(*map(torch.tensor, pair)), 2) for pair in ({TRAIN}, {VAL}))
{textwrap.dedent(run)}
"""


def step(body):
    return "def validation_step(self, batch, i):\n    p, y = batch\n" + textwrap.indent(textwrap.dedent(body), "    ")


FUNCTIONAL = {
    "inline": ('self.log("f1", score(p, y))', VAL_F1),
    "task": ('self.log("f1", F.f1_score(target=y, preds=p, task="binary"), prog_bar=True)', VAL_F1),
    "starred": ('self.log("f1", score(*batch), on_step=False)', VAL_F1),
    "positional setting": (
        'self.log("f1", F.classification.binary_fbeta_score(p, y, 2.0))',
        fbeta_score(*VAL[::-1], beta=2),
    ),
    "variable": ('f1 = score(p, y).item()\nself.log("f1", f1)', VAL_F1),
    "percent": ('self.log("f1", score(p, y) * 100)', 100 * VAL_F1),
    "local setting": (
        'n = 2\nself.log("f1", F.f1_score(p, y, "multiclass", num_classes=n, average="macro"))',
        f1_score(*VAL[::-1], average="macro"),
    ),
    "dict literal": ('self.log_dict({"n": 1.0, "f1": score(p, y)})', VAL_F1),
    "scikit-learn": ('self.log("f1", float(sklearn.metrics.f1_score(y.numpy(), p.numpy())))', VAL_F1),
}


@pytest.mark.parametrize("kind", FUNCTIONAL)
def test_a_functional_score_is_logged_over_the_epoch(lab, kind):
    body, right = FUNCTIONAL[kind]
    before, after = mend(lab, script(step(body)), "audit", verify=True)
    assert before.findings[0].fix.startswith("from lightning_logfix import over_epoch")
    assert after.values("f1") == pytest.approx([right] * 2)
    assert after.values("n") == [1, 1] * ("1.0" in body)


@BOTH_MODES
def test_a_method_is_logged_over_the_epoch_and_keeps_its_step_values(lab, mode):
    methods = """
        def overlap(self, p, y):
            return 2 * (p * y).sum() / (p.sum() + y.sum())
        def training_step(self, batch, i):
            p, y = batch
            self.log("f1", self.overlap(p, y), on_epoch=True)"""
    _, after = mend(lab, script(methods, "Trainer().fit(Model(), train)"), mode, verify=True)
    assert after.values("f1_step") + after.values("f1_epoch") == pytest.approx([1, 0, 1, TRAIN_F1])


@pytest.mark.parametrize(
    "body",
    [
        'f1 = score(p, y)\np = 0 * p\nself.log("f1", f1)',
        'f1 = score(p, y)\np.zero_()\nself.log("f1", f1)',
        'out = {"n": 1.0}\nout["f1"] = score(p, y)\nself.log_dict(out)',
        "for k, v in dict(n=1.0, f1=score(p, y)).items():\n    self.log(k, v)",
    ],
)
def test_where_no_edit_gives_the_right_value_the_fix_is_a_sentence(lab, body):
    (finding,) = Script(script(step(body), VALIDATE), settings={"LogFix": {"verify": True}})(lab).findings
    assert (finding.correct, is_comment(finding.fix), "over_epoch" in finding.fix) == (
        pytest.approx(VAL_F1),
        True,
        True,
    )


STAGES = {
    "two steps": """
        def training_step(self, batch, i):
            self.log("train_f1", SCORE(*batch), on_step=False, on_epoch=True)
        def validation_step(self, batch, i):
            self.log("val_f1", SCORE(*batch))""",
    "shared step": """
        def shared(self, batch, stage):
            self.log(f"{stage}_f1", SCORE(*batch), on_step=False, on_epoch=True)
        def training_step(self, batch, i):
            self.shared(batch, "train")
        def validation_step(self, batch, i):
            self.shared(batch, "val")""",
    "returned": """
        def shared(self, batch):
            p, y = batch
            f1 = SCORE(p, y)
            return 0, f1
        def training_step(self, batch, i):
            _, f1 = self.shared(batch)
            self.log("train_f1", f1, on_step=False, on_epoch=True)
        def validation_step(self, batch, i):
            _, f1 = self.shared(batch)
            self.log("val_f1", f1)""",
}
F1 = "tm.classification.BinaryF1Score()"


@BOTH_MODES
@pytest.mark.parametrize(
    ("source", "kind"), [("score", "two steps"), ("score", "shared step"), *(("self.f1", kind) for kind in STAGES)]
)
def test_each_stage_gets_its_own_metric(lab, mode, source, kind):
    program = script(STAGES[kind].replace("SCORE", source), made=f"self.f1 = {F1}")
    after = right_in_the_end(lab, program, mode, source == "self.f1", verify=source == "score")
    assert after.values("train_f1") + after.values("val_f1") == pytest.approx([TRAIN_F1] * 2 + [VAL_F1] * 2)


def test_a_shared_step_is_mended_for_the_stages_that_have_not_run(lab):
    methods = textwrap.dedent(STAGES["shared step"]).replace("SCORE", "score")
    methods += "\ndef test_step(self, batch, i):\n    self.shared(batch, 'test')"
    found = Script(script(methods, VALIDATE), settings={"LogFix": {"verify": True}})(lab).findings
    everything = """
        model, trainer = Model(), Trainer()
        trainer.fit(model, train, val)
        trainer.test(model, train, verbose=False)"""
    after = Script(
        Script(script(methods, VALIDATE)).fixed(found)[0].source.replace(VALIDATE, textwrap.dedent(everything))
    )(lab)
    numbers = [value for stage in ("train", "val", "test") for value in after.values(f"{stage}_f1")]
    assert (after.findings, numbers) == ([], pytest.approx([TRAIN_F1, VAL_F1, TRAIN_F1]))


@BOTH_MODES
@pytest.mark.parametrize("source", ["score", "self.f1"])
def test_each_dataloader_gets_its_own_metric(lab, mode, source):
    methods = f"def validation_step(self, batch, i, dataloader_idx):\n    self.log('f1', {source}(*batch))"
    after = right_in_the_end(
        lab, script(methods, TWO_LOADERS, f"self.f1 = {F1}"), mode, source == "self.f1", verify=source == "score"
    )
    assert [after.values(f"f1/dataloader_idx_{i}")[0] for i in (0, 1)] == pytest.approx([TRAIN_F1, VAL_F1])


@BOTH_MODES
@pytest.mark.parametrize("source", ["score", "self.f1"])
def test_a_callback_puts_its_metric_on_the_module(lab, mode, source):
    run = f"""
        class Watch(L.Callback):
            def __init__(self):
                self.f1 = {F1}
            def on_validation_batch_end(self, trainer, pl_module, outputs, batch, i):
                pl_module.log("f1", {source}(*batch))
        Trainer(callbacks=[Watch()], max_epochs=2, num_sanity_val_steps=1).fit(Model(), train, val)"""
    after = right_in_the_end(lab, script(step("pass"), run), mode, source == "self.f1", verify=source == "score")
    assert after.values("f1") == pytest.approx([VAL_F1] * 2)


OBJECTS = {
    "inline": 'self.log("f1", self.f1(p, y), prog_bar=True)',
    "variable": 'f1 = self.f1(p, y)\nself.log("f1", f1)',
    "running": 'self.f1.update(p, y)\nself.log("f1", self.f1.compute())',
    "with steps": 'self.log("f1", self.f1(p, y), on_step=True)',
}


@BOTH_MODES
@pytest.mark.parametrize("kind", OBJECTS)
def test_the_object_is_logged_in_place_of_its_results(lab, mode, kind):
    resets = "\ndef on_validation_epoch_end(self):\n    self.f1.reset()" * (kind == "running")
    program = script(step(OBJECTS[kind]) + resets, made=f"self.f1 = {F1}")
    after = right_in_the_end(lab, program, mode, kind != "running")
    assert after.values("f1") + after.values("f1_epoch") == pytest.approx([VAL_F1] * 2)
    assert len(after.values("f1_step")) == 6 * (kind == "with steps")


@BOTH_MODES
@pytest.mark.parametrize("body", ["self.log_dict(self.all(p, y))", "out = self.all(p, y)\nself.log_dict(out)"])
def test_a_collection_is_logged_whole(lab, mode, body):
    made = f"self.all = tm.MetricCollection({{'f1': {F1}, 'p': tm.Precision('binary')}}, prefix='val/')"
    after = right_in_the_end(lab, script(step(body), made=made), mode, True)
    assert after.values("val/f1") + after.values("val/p") == pytest.approx([VAL_F1] * 2 + [1 / 3] * 2)


@pytest.mark.parametrize(
    "body",
    [
        'out = self.all(p, y)\nself.log("val_f1", out["f1"])',
        'for name, value in self.all(p, y).items():\n    self.log(f"val_{name}", value)',
        'self.log_dict({"val_" + name: value for name, value in self.all(p, y).items()})',
    ],
)
def test_an_entry_of_a_collection_gets_a_copy_of_its_member(lab, body):
    made = f"self.all = tm.MetricCollection({{'f1': {F1}, 'acc': tm.Accuracy('binary')}})"
    _, after = mend(lab, script(step(body), made=made), "audit")
    assert after.values("val_f1") == pytest.approx([VAL_F1] * 2)
    assert after.values("val_acc") == [3 / 6] * 2 * ("name" in body)


def test_a_metric_is_copied_if_a_stage_that_has_not_run_feeds_it_too(lab):
    methods, made = (
        step(OBJECTS["inline"]) + "\ndef training_step(self, batch, i):\n    self.f1(*batch)",
        f"self.f1 = {F1}",
    )
    found = Script(script(methods, VALIDATE, made), "audit")(lab).findings
    after = Script(script(methods, FIT, made)).fixed(found)[0](lab)
    assert (after.findings, after.values("f1")) == ([], pytest.approx([VAL_F1] * 2))


HOLDERS = {
    "self.metrics[1]": f"self.metrics = ModuleList([tm.MeanMetric(), {F1}])",
    "self.metrics['val/f1']": f"self.metrics = ModuleDict({{'val/f1': {F1}}})",
    "self.metrics['0'][0]": f"self.metrics = ModuleDict({{'0': ModuleList([{F1}])}})",
    "self.metrics['top-1']": f"self.metrics = tm.MetricCollection({{'top-1': {F1}}})",
    "self.plain['a.b']": f"self.plain = {{'a.b': {F1}}}",
    "self.get_submodule('f 1')": f"setattr(self, 'f 1', {F1})",
}


@pytest.mark.parametrize("path", HOLDERS)
def test_the_way_to_a_metric_is_valid_python(lab, path):
    methods = (
        step(f"{path}.update(p, y)") + f"\ndef on_validation_epoch_end(self):\n    self.log('f1', {path}.compute())"
    )
    before, after = mend(lab, script(methods, made=HOLDERS[path]))
    assert re.findall("`(.*)`", before.findings[0].message) == [path.removesuffix("['top-1']")]
    assert after.values("f1") == pytest.approx([VAL_F1] * 2)
    _, after = mend(lab, script(step(f"self.log('f1', {path}(p, y))"), made=HOLDERS[path]), "audit")
    assert after.values("f1") == pytest.approx([VAL_F1] * 2)


UPDATE = step("self.f1.update(p, y)") + "\n"
LIFE = {
    "not reset": (
        "metric-never-reset",
        UPDATE + "def on_validation_epoch_end(self):\n    self.log('f1', self.f1.compute())",
    ),
    "sanity check skipped": (
        "metric-never-reset",
        UPDATE
        + """def on_validation_epoch_end(self):
            if self.trainer.sanity_checking:
                return
            self.log("f1", self.f1.compute())""",
    ),
    "object skipped": (
        "metric-never-reset",
        step("self.f1.update(p, y)\nif not self.trainer.sanity_checking:\n    self.log('f1', self.f1)")
        + "\ndef on_validation_epoch_start(self):\n    return",
    ),
    "reset": (
        "metric-reset-early",
        UPDATE + "def on_validation_epoch_end(self):\n    self.log('f1', self.f1)\n    self.f1.reset()",
    ),
    "reset unseen": (
        "metric-reset-early",
        UPDATE + "def on_validation_epoch_end(self):\n    self.log('f1', self.f1)\n    [m.reset() for m in [self.f1]]",
    ),
    "reset in the step": ("metric-reset-early", step("self.f1.update(p, y)\nself.log('f1', self.f1)\nself.f1.reset()")),
    "no step value": ("metric-without-step-value", step("self.f1.update(p, y)\nself.log('f1', self.f1, on_step=True)")),
}
RESETS = "    def on_validation_end(self):\n        self.f1.reset()\n    def validation_step"
BY_HAND = {
    "sanity check skipped": ("    def validation_step", RESETS),
    "object skipped": ("    def validation_step", RESETS),
    "reset in the step": ("self.f1.reset()", "pass"),
    "no step value": ("self.f1.update(", "self.f1("),
}


@BOTH_MODES
@pytest.mark.parametrize("kind", LIFE)
def test_a_metrics_life_is_mended(lab, mode, kind):
    rule, methods = LIFE[kind]
    program, by_itself = script(methods, made=f"self.f1 = {F1}"), kind in ("object skipped", "reset", "reset unseen")
    assert Script(program, "audit")(lab).rules == [rule]
    if kind in BY_HAND and not (by_itself and mode == "fix"):
        after = follow(lab, program, *BY_HAND[kind], mode)[1]
    else:
        after = right_in_the_end(lab, program, mode, by_itself)
    assert after.values("f1") + after.values("f1_epoch") == pytest.approx([VAL_F1] * 2)


def test_a_reset_at_the_epochs_end_is_mended_by_fix_mode(lab):
    methods = """
        def training_step(self, batch, i):
            self.f1.update(*batch)
            self.log("f1", self.f1, on_step=False, on_epoch=True)
        def on_train_epoch_end(self):
            self.f1.reset()"""
    _, after = mend(lab, script(methods, "Trainer().fit(Model(), train)", f"self.f1 = {F1}"), "audit")
    assert (after.script.mode, after.values("f1")) == ("fix", pytest.approx([TRAIN_F1]))


@BOTH_MODES
@pytest.mark.parametrize("path", ["script", "site-packages/library"])
@pytest.mark.parametrize("best", ["tm.MaxMetric()", "tm.MinMaxMetric(tm.MeanMetric())"])
def test_a_best_so_far_loses_the_sanity_checks_value(lab, mode, path, best):
    result = "self.best.compute()" + "['max']" * ("MinMax" in best)
    reset = "self.best.reset()" * ("MinMax" in best)  # which keeps the records
    methods = f"""
        def validation_step(self, batch, i):
            self.best.update(9.0 if self.trainer.sanity_checking else 1.0)
        def on_validation_epoch_end(self):
            self.log("best", {result})
            {reset}"""
    assert right_in_the_end(lab, script(methods, made=f"self.best = {best}"), mode, True, path).values("best") == [1, 1]


@BOTH_MODES
def test_a_wrapper_is_updated_and_not_called(lab, mode):
    methods = step("self.best(p.float())") + (
        "\ndef on_validation_epoch_end(self):\n    self.log('m', self.best.compute()['raw'])\n    self.best.reset()"
    )
    before, after = follow(
        lab,
        script(methods, VALIDATE, "self.best = tm.MinMaxMetric(tm.MeanMetric())"),
        "self.best(",
        "self.best.update(",
        mode,
    )
    assert (before.rules, after.values("m")) == (["metric-loses-batches"], [3 / 6])


SHARING = {
    "objects": """
        def training_step(self, batch, i):
            self.m[0].update(*batch)
            self.log("train_f1", self.m[0], on_step=False, on_epoch=True)
        def validation_step(self, batch, i):
            self.m[0].update(*batch)
            self.log("val_f1", self.m[0])""",
    "helpers": """
        def training_step(self, batch, i):
            self.feed(batch)
        def validation_step(self, batch, i):
            self.feed(batch)
        def feed(self, batch):
            for metric in self.m:
                metric.update(*batch)
        def on_train_epoch_end(self):
            self.log("train_f1", self.m[0].compute())
            self.m[0].reset()
        def on_validation_epoch_end(self):
            self.log("val_f1", self.m[0].compute())
            self.m[0].reset()""",
}


@BOTH_MODES
@pytest.mark.parametrize("kind", SHARING)
def test_a_metric_that_stages_share_is_copied(lab, mode, kind):
    program = script(SHARING[kind], made=f"self.m = ModuleList([{F1}])")
    before, after = Script(program, "audit")(lab), right_in_the_end(lab, program, mode, True)
    assert (before.rules, len({finding.fix for finding in before.findings})) == (["shared-metric"], 1)
    assert after.values("train_f1") + after.values("val_f1") == pytest.approx([TRAIN_F1] * 2 + [VAL_F1] * 2)


@BOTH_MODES
def test_a_metric_that_dataloaders_share_is_copied(lab, mode):
    methods = (
        "def validation_step(self, batch, i, dataloader_idx):\n    self.f1.update(*batch)\n    self.log('f1', self.f1)"
    )
    program = script(methods, TWO_LOADERS, f"self.f1 = {F1}")
    assert Script(program, "audit")(lab).rules == ["shared-metric"]
    after = right_in_the_end(lab, program, mode, True)
    assert [after.values(f"f1/dataloader_idx_{i}")[0] for i in (0, 1)] == pytest.approx([TRAIN_F1, VAL_F1])


IN_LIBRARY = [
    step("self.log('f1', score(p, y))"),
    step(OBJECTS["inline"]),
    LIFE["not reset"][1],
    LIFE["reset"][1],
    SHARING["objects"].replace("m[0]", "f1"),
]


@pytest.mark.parametrize("methods", IN_LIBRARY, ids=range(len(IN_LIBRARY)))
def test_a_library_is_not_to_be_edited(lab, methods):
    found = Script(script(methods, made=f"self.f1 = {F1}"), "audit", "site-packages/library")(lab).findings
    assert found and not any(isinstance(edit, FileEdit) for finding in found for edit in finding.edits)


def test_a_librarys_metric_without_step_values_is_logged_by_epoch(lab):
    source = script(LIFE["no step value"][1], made=f"self.f1 = {F1}")
    assert mend(lab, source, path="site-packages/library")[1].values("f1") == pytest.approx([VAL_F1] * 2)


MARGIN = {
    "constant first": 'score = 100 * self.f1.compute()\nself.log("margin", 0.5)\nself.log("score", score)',
    "one line": 'self.log_dict({"margin": torch.tensor(0.25), "score": 100 * self.f1.compute()})',
    "no multiple": 'x = self.f1.compute()\nself.log("margin", 0.7)\nself.log("score", x + self.global_step)',
    "variable": 'out = {"margin": 0.5, "score": 100 * self.f1.compute()}\nself.log_dict(out)',
    "only printed": 'str(self.f1.compute())\nself.log("margin", 0.5)',
}


@pytest.mark.parametrize(("kind", "path"), [*((kind, "script") for kind in MARGIN), ("one line", None)])
def test_the_key_that_came_out_of_the_metric_is_the_one_reported(lab, kind, path):
    methods = UPDATE + "def on_validation_epoch_end(self):\n" + textwrap.indent(MARGIN[kind], "    ")
    found = Script(script(methods, made=f"self.f1 = {F1}"), path=path)(lab).findings
    assert [(f.rule, f.key) for f in found] == [("metric-never-reset", "score")] * (kind != "only printed")


@BOTH_MODES
def test_no_reset_is_printed_ahead_of_another_hooks_read(lab, mode):
    methods = LIFE["not reset"][1] + "\ndef on_train_epoch_end(self):\n    self.log('again', self.f1.compute())"
    resets = "    def on_validation_epoch_start(self):\n        self.f1.reset()\n    def validation_step"
    _, after = follow(lab, script(methods, made=f"self.f1 = {F1}"), "    def validation_step", resets, mode)
    assert after.values("f1") + after.values("again") == pytest.approx([VAL_F1] * 4)


def test_a_running_result_gets_one_whole_fix_from_verify(lab):
    _, after = mend(lab, script(step(OBJECTS["running"]), made=f"self.f1 = {F1}"), verify=True)
    assert after.values("f1") == pytest.approx([VAL_F1] * 2)


def test_over_epoch_in_a_shared_step_keeps_the_training_curve(lab):
    methods = (
        textwrap.dedent(STAGES["shared step"]).replace("SCORE", "score").replace(", on_step=False, on_epoch=True", "")
    )
    before, after = mend(lab, script(methods), verify=True)
    assert (len(after.values("train_f1")), after.values("train_f1")) == (6, before.values("train_f1"))
    assert after.values("val_f1") == pytest.approx([VAL_F1] * 2)
