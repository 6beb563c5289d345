"""`over_epoch` in one process."""

import gc
import weakref
from functools import partial

import numpy as np
import pytest
import torch
from pytest import approx
from sklearn.metrics import confusion_matrix, f1_score, log_loss, precision_recall_fscore_support, roc_auc_score
from support import StatefulBatches, needs_exact_loader_state
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.functional.classification import multiclass_f1_score

import lightning_logfix.pytorch_lightning
from lightning_logfix import LogFixError, LogFixWarning, over_epoch, verify
from lightning_logfix._known_faults.lab import data

BOTH_MODES = pytest.mark.parametrize("mode", ["fix", "audit"])
Y, P = [0, 0, 0, 1, 1, 2, 2, 2, 2, 1, 0, 1], [0, 1, 0, 1, 2, 2, 2, 0, 2, 1, 1, 1]
F1 = f1_score(Y, P, average="macro")


def pairs(size=5, y=Y, p=P):
    return DataLoader(TensorDataset(torch.tensor(y), torch.tensor(p)), size)


def validated(lab, value, loader, mode="fix", **arguments):
    """What `validate` returns for a key "k", whose value is `value(*batch)`."""
    module = lab.module(validation_step=lambda self, batch, i: self.log("k", value(*batch), **arguments))
    return lab.trainer(logfix={"mode": mode}).validate(module, loader, verbose=False)[0]


def test_it_is_exported_for_both_namespaces():
    assert lightning_logfix.pytorch_lightning.over_epoch is over_epoch


@BOTH_MODES
def test_each_stage_gets_the_function_of_all_its_samples_from_one_call(lab, mode):
    sizes = []

    def f1(y, p):
        sizes.append(len(y))
        return f1_score(y, p, average="macro")

    def step(name):
        return lambda self, batch, i: self.log_dict({name: over_epoch(f1, *batch)}, prog_bar=True)

    module = lab.module(training_step=step("train"), validation_step=step("val"), test_step=step("test"))
    best, attributes = lab.checkpoint(monitor="train", save_top_k=1), set(vars(module))
    trainer = lab.trainer(best, logfix={"mode": mode}, max_epochs=2, num_sanity_val_steps=1)
    trainer.fit(module, pairs(), pairs(4, Y[:9], P[:9]))
    trainer.test(module, pairs(), verbose=False)
    assert lab.values("train") + lab.values("test") == approx([F1] * 3) and best.best_model_score == approx(F1)
    assert lab.values("val") == approx([f1_score(Y[:9], P[:9], average="macro")] * 2)
    assert sorted(sizes) == [4, 9, 9, 12, 12, 12] and not lab.logfix.findings
    assert (
        set(vars(module)) - attributes <= {"_hparams"}
        and list(module.state_dict()) == ["weight"]
        and not module._modules
    )


@BOTH_MODES
@pytest.mark.parametrize(
    ("levels", "steps", "epoch"),
    [({}, None, "k"), ({"on_step": True}, "k_step", "k_epoch"), ({"on_epoch": False}, "k", None)],
)
def test_a_step_value_is_made_only_if_asked_for(lab, mode, levels, steps, epoch):
    module = lab.module(training_step=lambda self, x, i: self.log("k", over_epoch(np.median, x.numpy()), **levels))
    lab.trainer(logfix={"mode": mode}).fit(module, data([1, 2, 9, 3, 20, 30], 3))
    logged = {tag: lab.values(tag) for _, row in lab.rows for tag in row if tag != "epoch"}
    assert logged == {tag: values for tag, values in ((steps, [2, 20]), (epoch, [6])) if tag}
    assert not lab.logfix.findings


@BOTH_MODES
def test_each_argument_keeps_its_type_and_its_value_at_the_call(lab, mode):
    got = {}

    def step(self, batch, i):
        graded, array = (batch + self.weight * 0).bfloat16(), batch.numpy().copy()
        ragged, dicts = [torch.ones(int(n)) for n in batch], [{"n": n.clone()} for n in batch]
        words = tuple(f"w{n:.0f}" for n in batch)
        given = {"graded": graded, "array": array, "ragged": ragged, "dicts": dicts, "words": words}
        self.log("k", over_epoch(lambda **all_: got.update(all_) or 0, **given, squeezed=batch.squeeze(), unit="m"))
        for changed in (graded, array, ragged[0], dicts[0]["n"]):
            changed *= 0
        ragged.clear()

    lab.trainer(logfix={"mode": mode}).fit(lab.module(training_step=step), data([1, 2, 3], 2))
    assert got["graded"].numpy().tolist() == got["squeezed"].tolist() == [1, 2, 3] and got["unit"] == "m"
    assert type(got["array"]) is np.ndarray and got["array"].tolist() == [1, 2, 3]
    assert [part.sum() for part in got["ragged"]] == [part["n"] for part in got["dicts"]] == [1, 2, 3]
    assert got["words"] == ("w1", "w2", "w3")


WEIGHTS = torch.tensor([1.0, 2.0, 5.0])
SETTINGS = {
    "labels": (lambda y, p: over_epoch(f1_score, y, p, labels=[2, 1, 0], average=None), None),
    "equal sample weights": (
        lambda y, p: over_epoch(f1_score, y, p, labels=[2, 1, 0], sample_weight=[2] * len(y), average=None),
        None,
    ),
    "class weights": (lambda y, p: over_epoch(lambda y, p, w: w.sum(), y, p, WEIGHTS), 8),
    "equal labels": (lambda y, p: over_epoch(lambda y, p: y.sum(), torch.ones_like(y), p), 12),
    "functions": (lambda y, p: over_epoch(lambda y, f, kind: f(y.to(kind)), y, lambda v: v.sum(), torch.float32), 12),
}


@pytest.mark.parametrize("size", [3, 5, 12])
@pytest.mark.parametrize("kind", SETTINGS)
def test_what_is_the_same_in_each_batch_is_told_from_the_samples(lab, kind, size):
    value, right = SETTINGS[kind]
    by_class = {f"k/{i}": f1 for i, f1 in enumerate(f1_score(Y, P, average=None)[::-1])}
    assert validated(lab, value, pairs(size)) == approx(by_class if right is None else {"k": right})


@BOTH_MODES
def test_dict_and_per_class_results_become_keys(lab, mode):
    def scores(y, p):
        both = precision_recall_fscore_support(y, p, average="macro")[2:]
        return {"by_class": multiclass_f1_score(p, y, 3, average=None), "n": len(y), "f": both}

    by_class = {f"k/by_class/{i}_epoch": f1 for i, f1 in enumerate(f1_score(Y, P, average=None))}
    found = validated(lab, partial(over_epoch, scores), pairs(), mode, on_step=True, prog_bar=True)
    assert found == approx({**by_class, "k/n_epoch": 12, "k/f/0_epoch": F1})
    assert lab.values("k/n_step") == [5, 5, 2]


@BOTH_MODES
def test_each_dataloader_has_its_own_value(lab, mode):
    def step(self, batch, i, dataloader_idx):
        self.log("k", over_epoch(torch.median, batch))
        if mode == "fix":  # stock refuses one key for several dataloaders
            self.log("all", over_epoch(lambda x: x[5], batch), add_dataloader_idx=False)

    trainer = lab.trainer(logfix={"mode": mode})
    first, second = trainer.validate(lab.module(validation_step=step), [data([1, 9, 2], 2), data([7, 8, 30], 2)])
    assert (first["k/dataloader_idx_0"], second["k/dataloader_idx_1"]) == (2, 8)
    assert first.get("all") == (30 if mode == "fix" else None)


@BOTH_MODES
def test_an_epoch_end_hook_can_log_it(lab, mode):
    def end(self):
        self.log("k", over_epoch(f1_score, Y, P, average="macro"))
        self.seen.append(float(self.trainer.callback_metrics["k"]))

    module = lab.module(on_train_epoch_end=end, seen=[])
    lab.trainer(logfix={"mode": mode}).fit(module, data(2))
    assert lab.values("k") == module.seen == approx([F1])


WRONG = {
    "shapes": (lambda y, p: over_epoch(torch.sum, y.outer(y)), r"argument 1 is a tensor of shape \(5, 5\).*Pad them"),
    "numbers": (lambda y, p: over_epoch(torch.add, y, other=int(y.sum())), "argument `other` changes.*type int"),
    "reduced": (lambda y, p: over_epoch(torch.sqrt, y.sum()), r"argument 1 changes.*shape \(\)"),
    "objects": (lambda y, p: over_epoch(max, y, range(y.sum())), "argument 2 changes.*type range"),
    "types": (lambda y, p: over_epoch(len, y if y[0] else list(y)), "argument 1 is a list of 5 in one"),
    "raises": (lambda y, p: over_epoch(roc_auc_score, y, p), "`roc_auc_score` raised ValueError: multi_class"),
    "matrix": (lambda y, p: over_epoch(confusion_matrix, y, p), "the function's result is a matrix"),
    "text": (lambda y, p: over_epoch(str, y), "`str` returned a str"),
}


@BOTH_MODES
@pytest.mark.parametrize("kind", WRONG)
def test_an_error_names_the_key_and_the_cause(lab, mode, kind):
    value, cause = WRONG[kind]
    with pytest.raises(LogFixError, match=rf"'k', over_epoch.*validation_step.*test_over_epoch.py:\d+\): {cause}"):
        validated(lab, value, pairs(), mode)


@BOTH_MODES
def test_a_monitor_does_not_hide_the_error(lab, mode):
    module = lab.module(validation_step=lambda self, batch, i: self.log("k", over_epoch(lambda x: 1 / 0, batch)))
    with pytest.raises(LogFixError, match="ZeroDivisionError"):
        lab.trainer(lab.callbacks.EarlyStopping("k"), logfix={"mode": mode}).fit(module, data(1), data(2))


@BOTH_MODES
@pytest.mark.parametrize("hook", ["training_step", "validation_step"])
def test_an_error_costs_no_other_value(lab, mode, hook):
    def step(self, batch, i):
        self.log("bad", over_epoch(lambda x: 1 / 0, batch))
        self.log_dict({"mean": batch.mean(), "top": over_epoch(max, batch)}, on_step=False, on_epoch=True)

    with pytest.raises(LogFixError, match="'bad'") as raised:
        lab.trainer(logfix={"mode": mode}).fit(
            lab.module(**{"validation_step": lambda *_: None, hook: step}), data(4), data(4)
        )
    assert (lab.values("mean"), lab.values("top"), type(raised.value.__cause__)) == ([1.5], [3], ZeroDivisionError)


@BOTH_MODES
def test_a_result_in_place_of_the_function_is_refused(lab, mode):
    with pytest.raises(TypeError, match=r"'k'.*got a Tensor where the function goes"):
        validated(lab, lambda y, p: over_epoch(y.sum()), pairs(), mode)


def test_stock_says_that_it_needs_logfix(lab):
    module = lab.module(training_step=lambda self, batch, i: self.log("top", over_epoch(max, batch)))
    with pytest.raises(ValueError, match=r"top, <over_epoch\(max, ...\) needs LogFix: pass Trainer"):
        lab.trainer(logfix=False).fit(module, data(2))


@BOTH_MODES
def test_a_sanity_check_that_lacks_a_class_only_warns(lab, mode):
    y, p = [0, 0, 1, 1], [0.1, 0.6, 0.4, 0.9]
    module = lab.module(validation_step=lambda self, batch, i: self.log("k", over_epoch(log_loss, *batch)))
    with pytest.warns(LogFixWarning, match="'k'.*no value this time"):
        lab.trainer(logfix={"mode": mode}, num_sanity_val_steps=1).fit(module, data(1), pairs(2, y, p))
    assert lab.values("k") == approx([log_loss(y, p)])


@pytest.mark.parametrize("step", [1, 2, 3])
@needs_exact_loader_state
def test_a_resumed_epoch_has_all_its_samples(lab, step):
    def logging(self, batch, i):
        names = np.array([f"n{x:.0f}" for x in batch])
        score = lambda x, names, rows: {"x": x.median(), "n": len(set(names)), "r": sum(r["x"] for r in rows)}  # noqa: E731
        self.log("k", over_epoch(score, batch.bfloat16(), names, rows=[{"x": x} for x in batch]))

    values = [1, 50, 2, 9, 30]
    lab.trainer(lab.checkpoint(every_n_train_steps=1)).fit(
        lab.module(training_step=logging), StatefulBatches(values, 2)
    )
    path = lab.folder / f"{step}.ckpt"
    assert list(torch.load(path, weights_only=True)["state_dict"]) == ["weight"]
    lab.trainer(max_epochs=2).fit(lab.module(training_step=logging), StatefulBatches(values, 2), ckpt_path=path)
    assert [lab.values(f"k/{name}") for name in "xnr"] == [[9, 9], [5, 5], [92, 92]]


@needs_exact_loader_state
def test_a_checkpoint_that_cannot_hold_the_arguments_gives_no_partial_value(lab):
    def module():
        return lab.module(training_step=lambda self, batch, i: self.log("k", over_epoch(len, [{i}])))

    lab.trainer(lab.checkpoint(every_n_train_steps=1)).fit(module(), StatefulBatches(3))
    with pytest.warns(LogFixWarning, match="no value of 'k' for the resumed epoch"):
        lab.trainer(max_epochs=2).fit(module(), StatefulBatches(3), ckpt_path=lab.folder / "1.ckpt")
    assert lab.values("k") == [3]


@BOTH_MODES
def test_keys_share_one_copy_until_the_epoch_ends(lab, mode):
    clones, alive = [], []

    class NoReads(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            assert operator.__name__.split(".")[0] not in ("_local_scalar_dense", "equal", "item")
            return operator(*args, **(kwargs or {}))

    def step(self, batch, i):
        with NoReads():
            for name in "abc":
                self.log(name, value := over_epoch(torch.sum, batch))
                clones.append(weakref.ref(value.arguments["0"]))
            self.log("changed", over_epoch(torch.sum, batch.add_(1)))

    def count(self):
        gc.collect()
        alive.append(sum(clone() is not None for clone in clones))

    module, trainer = (
        lab.module(validation_step=step, on_validation_epoch_end=count),
        lab.trainer(logfix={"mode": mode}),
    )
    assert trainer.validate(module, data(8, 2), verbose=False) == [{"a": 28, "b": 28, "c": 28, "changed": 36}]
    count(module)
    assert alive == [4, 0]


def test_the_function_leaves_the_random_state_alone(lab):
    torch.manual_seed(0)
    validated(lab, lambda y, p: over_epoch(len, y), pairs())
    expected = torch.rand(1)
    torch.manual_seed(0)
    validated(lab, lambda y, p: over_epoch(lambda y: torch.rand(1), y), pairs())
    assert torch.rand(1) == expected


def test_verify_calls_it_stable(lab):
    def step(self, batch, i):
        self.log("exact", over_epoch(f1_score, *batch, average="macro"))
        self.log("averaged", f1_score(*batch, average="macro"))

    rows = [line.split() for line in str(verify(lab.module(validation_step=step), pairs())).splitlines()]
    assert {row[0]: row[1] for row in rows[2:4]} == {"exact": "stable", "averaged": "unstable"}


@pytest.mark.slow
def test_a_compiled_step_stays_one_graph(lab):
    def step(self, batch, i):
        y, p = batch
        self.log("f1", over_epoch(f1_score, y, p, labels=[0, 1, 2], average="macro"))
        self.log_dict({"top": over_epoch(lambda x: x.max(), y * (self.weight * 0 + 2))})
        y += 1
        return self.weight * 1

    graphs = []
    torch._dynamo.reset()
    backend = lambda graph, inputs: graphs.append(graph) or graph.forward  # noqa: E731
    lab.trainer(max_epochs=2).fit(
        torch.compile(lab.module(training_step=step), backend=backend, fullgraph=True), pairs(4)
    )
    torch._dynamo.reset()
    assert (lab.values("f1"), lab.values("top"), len(graphs)) == (approx([F1] * 2), [4, 4], 1)


def test_a_mask_that_is_the_same_in_every_batch_is_joined(lab):
    def step(self, batch, i):
        error = over_epoch(lambda p, y, mask: (p - y).abs().sum() / mask.sum(), batch + 1, batch, torch.ones(4))
        self.log("v", error)

    assert lab.trainer().validate(lab.module(validation_step=step), data(12, 4), verbose=False) == [{"v": 1}]
