"""Files that a release wrote still open whole. `released.py` has their programs.

They hold Metrics' states by the names that torchmetrics has used since 1.0.
"""

import ast
import json
import math
import pickle
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from checkpoint import released
from checkpoint.released import BATCHES, CUTS, EPOCHS, value
from support import csv_rows, fit, logs, needs_torchmetrics_1

from lightning_logfix import LogFix

V1 = Path(__file__).parent.parent / "fixtures" / "v1"
V2, V3 = V1.with_name("v2"), V1.with_name("v3")
in_each_version = pytest.mark.parametrize("folder", [V1, V2, V3], ids=["v1", "v2", "v3"])
from_version_2 = pytest.mark.parametrize("folder", [V2, V3], ids=["v2", "v3"])
TRAINING_KEYS = "loss_epoch", "total", "least", "spiky", "mean", "by_hand"


def weighted(epoch, batches, ranks):
    pairs = [(value(epoch, i, rank), i + 1) for i in batches for rank in range(ranks)]
    return sum(number * size for number, size in pairs) / sum(size for _, size in pairs)


def whole(key, epoch, ranks=1):
    numbers = [value(epoch, i, rank) for i in range(BATCHES) for rank in range(ranks)]
    right = {
        "loss_epoch": weighted(epoch, range(BATCHES), ranks),
        "total": sum(numbers),
        "least": min(numbers),
        "spiky": math.nan,
        "mean": sum(numbers) / len(numbers),
        "by_hand": sum(numbers),
        "val_epoch": (value(epoch, 0) + value(epoch, 1)) / 2,
    }
    return pytest.approx(right[key], nan_ok=True)


def history(cut, epochs):
    steps = BATCHES // cut.accumulate
    points = {
        key: [(epoch, (epoch + 1) * steps - 1, whole(key, epoch, cut.ranks)) for epoch in epochs]
        for key in (*TRAINING_KEYS, "val_epoch")
    }
    return {**points, "loss": points["loss_epoch"], "val": points["val_epoch"]}


def steps(cut, first):
    """(x, value) of `loss_step`, from that step to the run's end."""
    windows = [(e, range(i, i + cut.accumulate)) for e in range(EPOCHS) for i in range(0, BATCHES, cut.accumulate)]
    return [(x, pytest.approx(weighted(*window, cut.ranks))) for x, window in enumerate(windows)][first:]


def stored_state(name, folder):
    return torch.load(folder / f"{name}.ckpt", weights_only=True)["callbacks"]["LogFix"]


def resume(name, folder, lab, mode="fix"):
    released.fit(lab, name, mode=mode, ckpt_path=folder / f"{name}.ckpt")
    curves = {tag: lab.points(tag) for _, row in lab.rows for tag in row}
    if mode is None:
        return curves
    points = {key: [tuple(point) for point in points] for key, points in lab.logfix.history.items()}
    return curves, points, {(finding.rule, finding.key): finding.message for finding in lab.logfix.findings}


def assert_whole(name, first_step, curves, points, findings):
    cut = CUTS[name]
    epochs = range(cut.epoch + (name == "epoch_end"), EPOCHS)
    for key in (*TRAINING_KEYS, "val_epoch"):
        assert curves[key] == [(epoch, whole(key, epoch, cut.ranks)) for epoch in epochs], key
    assert curves["loss_step"] == steps(cut, first_step)
    assert curves["val_step"] == [(2 * epoch + i, value(epoch, i)) for epoch in epochs for i in range(2)]
    assert points == history(cut, range(EPOCHS))
    assert list(findings) == [("nonfinite-value", "spiky")]
    assert f"{2 * EPOCHS * cut.ranks} times, first in epoch 0, batch 0" in findings["nonfinite-value", "spiky"]


# Writes follow steps 3 and 7, and the file holds the steps since. A crash has written them itself.
@pytest.mark.parametrize(
    ("name", "first_step"), [("mid_epoch", 8), ("mid_accumulation", 4), ("epoch_end", 4), ("crash", 10)]
)
@in_each_version
@needs_torchmetrics_1
def test_checkpoint_resumes_as_if_never_stopped(lab, name, first_step, folder):
    assert f"v{stored_state(name, folder)['version']}" == folder.name
    assert_whole(name, first_step, *resume(name, folder, lab))


@in_each_version
@needs_torchmetrics_1
def test_a_fit_that_max_steps_stopped_in_mid_epoch_resumes(lab, folder):
    released.fit(lab, "mid_epoch", mode=None, ckpt_path=folder / "stopped.ckpt")
    in_stock = len(lab.values("total"))
    released.fit(lab, "mid_epoch", ckpt_path=folder / "stopped.ckpt")
    totals = [point.value for point in lab.logfix.history["total"]]
    assert len(lab.values("total")) == in_stock
    assert (totals[:2], totals[-1]) == ([whole("total", 0), 11 + 12 + 13 + 14], whole("total", 2))


@from_version_2
def test_a_csv_folder_on_a_token_axis_is_rewound_and_goes_on(lab, folder):
    shutil.copytree(folder / "by_tokens", "by_tokens")
    logger = released.fit_by_tokens(lab, ckpt_path="by_tokens/10.ckpt")
    totals = [(21 * epoch + (i + 1) * (i + 2) // 2, value(epoch, i)) for epoch in range(EPOCHS) for i in range(BATCHES)]
    assert [(row["step"], row["tokens"], row["loss"]) for row in csv_rows(logger)] == [(n, n, v) for n, v in totals]
    assert len(Path("by_tokens/metrics.abandoned-1.csv").read_text().splitlines()) == 1 + 8


@in_each_version
@needs_torchmetrics_1
def test_two_ranks_resume_as_if_never_stopped(on_ranks, folder):
    first, second = on_ranks(partial(resume, "two_ranks", folder))
    assert_whole("two_ranks", 8, *first)
    assert second[1] == history(CUTS["two_ranks"], range(EPOCHS))


@in_each_version
def test_audit_checkpoint_resumes_in_audit_mode_with_stocks_rows(lab, folder):
    resume("audit", folder, lab, mode=None)
    stock = list(lab.rows)
    _, points, _ = resume("audit", folder, lab, mode="audit")
    assert stock
    assert lab.rows == [(x, pytest.approx(row, rel=0, abs=0, nan_ok=True)) for x, row in stock]
    # Stock has only a part of the cut epoch.
    assert {key: [p for p in found if p[0] != 1] for key, found in points.items()} == history(CUTS["audit"], (0, 2))


@needs_torchmetrics_1
def test_audit_checkpoint_of_version_1_resumes_in_fix_mode_with_whole_epochs(lab):
    curves, points, _ = resume("audit", V1, lab)
    for key in TRAINING_KEYS:  # on the step axis, where stock began these curves
        assert curves[key] == [(11, whole(key, 1)), (17, whole(key, 2))], key
    assert points == history(CUTS["audit"], range(EPOCHS))


@pytest.mark.parametrize("name", CUTS)
@in_each_version
def test_state_keeps_its_history_when_loaded_and_saved_again(name, folder):
    first, second = LogFix(), LogFix()
    first.load_state_dict(stored_state(name, folder))
    second.load_state_dict(first.state_dict())
    assert first.history == history(CUTS[name], [0])
    assert second.history == history(CUTS[name], [0])


@in_each_version
def test_report_keeps_every_field_and_its_meaning(lab, folder):
    stored = json.loads((folder / "logfix-report.json").read_text())
    today = json.loads(Path(released.write_report(lab)).read_text())
    assert stored.keys() <= today.keys()
    assert today["version"] >= stored["version"]
    assert today["mode"] == stored["mode"]
    findings = {(finding["rule"], finding["key"]): finding for finding in today["findings"]}
    source = Path(released.__file__).read_text().splitlines()
    assert len(stored["findings"]) == 4
    for old in stored["findings"]:
        new = findings[old["rule"], old["key"]]
        assert {name: type(new[name]) for name in old} == {name: type(old[name]) for name in old}
        assert (new["logged"], new["correct"]) == pytest.approx((old["logged"], old["correct"]))
        # The wording may improve, and the program's lines may move.
        assert repr(old["key"]) in new["message"]
        assert new["fix"] and ast.parse(new["fix"])
        assert new["location"]["file"] == old["location"]["file"]
        assert f'self.log("{old["key"]}"' in source[new["location"]["line"] - 1]


def test_pickles_from_the_first_release_load(lab):
    """Written by 0.1.0 after a fit that logged 2 and 4 as `f1`."""
    stored = pickle.loads((V1 / "objects.pickle").read_bytes())
    assert stored["history"]["f1"][0].value == stored["callback"].history["f1"][0].value == 3
    assert (stored["findings"][0].rule, stored["findings"][0].location.line) == ("batch-averaged-metric", 2)
    assert stored["callback"].state_dict()["progress"]["closed"]
    fit(lab, logs(), [1, 5], stored["callback"], logfix=False, log_every_n_steps=2)
    assert lab.values("t") == [3]  # by its step_values="mean"


@needs_torchmetrics_1
@from_version_2
def test_pickles_from_later_releases_load_and_resume(lab, folder):
    stored = pickle.loads((folder / "objects.pickle").read_bytes())
    for points in (stored["history"]["total"], stored["callback"].history["total"]):
        assert [point.value for point in points] == [whole("total", 0), 11 + 12 + 13 + 14]
    assert [(finding.rule, finding.key) for finding in stored["findings"]] == [("nonfinite-value", "spiky")]
    assert ("total", "plotted by epoch") in [(change.key, change.reason) for change in stored["changes"]]
    checkpoint = torch.load(folder / "mid_epoch.ckpt", weights_only=True)  # from the same batch
    checkpoint["callbacks"]["LogFix"] = stored["callback"].state_dict()
    torch.save(checkpoint, "again.ckpt")
    released.fit(lab, "mid_epoch", ckpt_path="again.ckpt")
    assert [lab.values(key)[0] for key in ("total", "mean")] == [whole("total", 1), whole("mean", 1)]
