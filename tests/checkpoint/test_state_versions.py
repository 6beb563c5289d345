"""State of an older format is migrated. State that cannot be read does not stop an audited run."""

import json
import math
import zlib

import pytest
import torch
from support import EPOCH_ONLY, ROOT, fit, logs

from lightning_logfix import LogFix, LogFixError, LogFixWarning
from lightning_logfix._known_faults.lab import data

AUDIT = {"mode": "audit"}
DAMAGE = {
    "newer": (lambda state: {**state, "version": 99}, "version 99"),
    "a field is missing": (lambda state: {name: state[name] for name in state if name != "axes"}, "damaged"),
    "a value is changed": (lambda state: {**state, "history": {"t": "0,1,7.0;"}}, "damaged"),
    "a field has another type": (lambda state: {**state, "history": {"t": 7}}, "damaged"),
    "no dict": (lambda state: "text", "damaged"),
}


def write_damaged(lab, damage):
    fit(lab, logs(on_epoch=True), [1, 3], lab.checkpoint())
    checkpoint = torch.load("2.ckpt", weights_only=True)
    checkpoint["callbacks"]["LogFix"] = damage(checkpoint["callbacks"]["LogFix"])
    torch.save(checkpoint, "damaged.ckpt")


def resume_damaged(lab, logfix):
    trainer = lab.trainer(max_epochs=2, logfix=logfix)
    trainer.fit(lab.module(training_step=logs(on_epoch=True)), data([1, 3]), ckpt_path="damaged.ckpt")
    return lab.rows


@pytest.mark.parametrize(("damage", "message"), DAMAGE.values(), ids=DAMAGE)
def test_audit_mode_warns_of_unreadable_state_and_resumes_as_stock(lab, damage, message):
    write_damaged(lab, damage)
    stock = resume_damaged(lab, False)
    with pytest.warns(LogFixWarning, match=f"empty history.*{message}"):
        assert resume_damaged(lab, AUDIT) == stock
    assert lab.logfix.history["t"] == [(1, 3, 2)]
    with pytest.raises(LogFixError, match=message):
        resume_damaged(lab, True)


@pytest.mark.filterwarnings("error::lightning_logfix.LogFixWarning")
def test_that_warning_does_not_end_the_run_where_warnings_are_errors(lab, capsys):
    write_damaged(lab, DAMAGE["newer"][0])
    resume_damaged(lab, AUDIT)
    assert lab.values("t_epoch") == [2]
    assert "version 99" in capsys.readouterr().err


def as_version_1(state, history, unlogged=None):
    """The layout of the released files, with these two fields."""
    content = {"version": 1, "axes": state["axes"], "history": history, "progress": None}
    if unlogged is not None:
        old = torch.load(ROOT / "tests" / "fixtures" / "v1" / "mid_epoch.ckpt", weights_only=True)
        layout, progress = old["callbacks"]["LogFix"]["progress"], {**state["progress"], "unlogged": unlogged}
        progress["sums"] = [{name: part[name] for name in layout["sums"][0]} for part in progress["sums"]]
        content["progress"] = {name: progress[name] for name in layout}
    return {**content, "checksum": zlib.crc32(json.dumps(content, sort_keys=True).encode())}


def test_version_1_history_keeps_odd_values_and_is_saved_in_the_current_version():
    points = [(-1, step, number) for step, number in enumerate([math.nan, math.inf, -math.inf, 10**40 + 1, -3, 3.0])]
    first, second = LogFix(), LogFix()
    first.load_state_dict(as_version_1(first.state_dict(), {"t": list(map(list, points)), "empty": []}))
    state = first.state_dict()
    assert state["version"] == 3
    assert state["history"] == {"t": f"-1,0,nan;-1,1,inf;-1,2,-inf;-1,3,{10**40 + 1};-1,4,-3;-1,5,3.0;", "empty": ""}
    second.load_state_dict(state)
    assert repr(list(map(tuple, second.history["t"]))) == repr(points)


@pytest.mark.parametrize(("unlogged", "late"), [([], [1.5, 1.5]), (["late"], [1.5])])
def test_version_1_key_that_lacked_the_last_batch_is_withheld(lab, unlogged, late, recwarn):
    hooks = {
        "training_step": lambda self, batch, i: self.log("t", float(i), **EPOCH_ONLY),
        "on_train_batch_end": lambda self, outputs, batch, i: self.log("late", float(i), **EPOCH_ONLY),
    }
    lab.trainer(lab.checkpoint(every_n_train_steps=2)).fit(lab.module(**hooks), data(4))
    checkpoint = torch.load("2.ckpt", weights_only=True)
    checkpoint["callbacks"]["LogFix"] = as_version_1(checkpoint["callbacks"]["LogFix"], {}, unlogged)
    torch.save(checkpoint, "old.ckpt")
    lab.trainer(max_epochs=2).fit(lab.module(**hooks), data(4), ckpt_path="old.ckpt")
    assert (lab.values("t"), lab.values("late")) == ([1.5, 1.5], late)
    assert sum("no value of 'late'" in str(warning.message) for warning in recwarn) == len(unlogged)
