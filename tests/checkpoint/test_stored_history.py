"""The history in a checkpoint: it comes back exactly, follows the user's changes, and does not slow a long run."""

import math

import pytest
import torch
from support import EPOCH_ONLY, callback, fit, logs

from lightning_logfix import LogFix
from lightning_logfix._checkpoint import v2
from lightning_logfix._known_faults.lab import data
from lightning_logfix._types.epoch_history import HistoryPoint

ODD_VALUES = [math.nan, math.inf, -math.inf, 2**53 + 1, -(10**40), 0.1, 3.0, -0.0, 5e-324, 1e300]


def saved_history(path):
    loaded = LogFix()
    loaded.load_state_dict(torch.load(path, weights_only=True)["callbacks"]["LogFix"])
    return loaded.history


def before_epoch(lab, epoch, change):
    def hook(self, trainer, module):
        if trainer.current_epoch == epoch:
            change(lab.logfix.history)

    return callback(on_train_epoch_start=hook)


def logs_epoch(self, batch, i):
    self.log_dict({"t": float(self.current_epoch), "u": 1.0}, **EPOCH_ONLY)


def test_odd_values_come_back_exactly(lab):
    def step(self, batch, i):
        self.log("t", ODD_VALUES[self.current_epoch], reduce_fx="sum", **EPOCH_ONLY)

    points = [HistoryPoint(-1, 2**40 + step, number) for step, number in enumerate(ODD_VALUES)]
    adder = before_epoch(lab, 0, lambda history: history.update({"a, b; é": points}))
    fit(lab, step, 1, adder, lab.checkpoint(), max_epochs=3)
    lab.trainer(max_epochs=3).fit(lab.module(), data(1), ckpt_path="3.ckpt")
    assert repr(lab.logfix.history["a, b; é"]) == repr(points)  # tells 3 from 3.0, and NaN equals NaN
    assert repr([point.value for point in lab.logfix.history["t"]]) == "[nan, inf, -inf]"


CHANGES = {
    "a point replaced": (lambda h: h["t"].__setitem__(0, h["t"][0]._replace(value=9.5)), [9.5, 1, 2, 3]),
    "a point removed": (lambda h: h["t"].pop(1), [0, 2, 3]),
    "a point put in front": (lambda h: h["t"].insert(0, HistoryPoint(0, 0, 7)), [7, 0, 1, 2, 3]),
    "reversed": (lambda h: h["t"].reverse(), [2, 1, 0, 3]),
    "the list emptied": (lambda h: h["t"].clear(), [3]),
    "the list replaced": (lambda h: h.update(t=h["t"][-1:]), [2, 3]),
    "all keys removed": (lambda h: h.clear(), [3]),
    "a tensor as a value": (lambda h: h["t"].append(HistoryPoint(2, 9, torch.tensor(0.5))), [0, 1, 2, 0.5, 3]),
}


@pytest.mark.parametrize(("change", "values"), CHANGES.values(), ids=CHANGES)
def test_a_save_has_what_the_user_has_changed_since_the_last(lab, change, values):
    fit(lab, logs_epoch, 1, before_epoch(lab, 3, change), lab.checkpoint(), max_epochs=4)
    assert [point.value for point in saved_history("3.ckpt")["t"]] == [0, 1, 2]
    assert [point.value for point in saved_history("4.ckpt")["t"]] == values


@pytest.mark.parametrize(
    "entry", [{"best": 0.5}, {"notes": ["warm-up"]}, {("t", "smooth"): []}, {7: []}], ids=lambda entry: repr(entry)
)
def test_an_entry_that_cannot_be_saved_costs_only_itself(lab, entry, faults):
    fit(lab, logs_epoch, 1, before_epoch(lab, 1, lambda history: history.update(entry)), lab.checkpoint(), max_epochs=2)
    assert saved_history("2.ckpt") == {"t": [(0, 0, 0), (1, 1, 1)], "u": [(0, 0, 1), (1, 1, 1)]}
    assert "could not save" in faults[0]
    faults.clear()


def test_a_save_formats_only_the_points_since_the_last(lab, monkeypatch):
    counts, points_text = [], v2.points_text

    def counting(points):
        counts[-1] += len(points)
        return points_text(points)

    monkeypatch.setattr(v2, "points_text", counting)
    counter = callback(on_train_epoch_start=lambda *_: counts.append(0))
    fit(lab, logs(**EPOCH_ONLY), 1, counter, lab.checkpoint(filename="last", save_top_k=1), max_epochs=12)
    assert len(counts) == 12
    assert 0 < min(counts) <= max(counts) <= 2  # the new point, and the one before it, which could still change


def test_the_number_of_objects_to_pickle_does_not_grow(lab):
    def objects(entry):
        inner = entry.values() if isinstance(entry, dict) else entry if isinstance(entry, list | tuple) else ()
        return 1 + sum(map(objects, inner))

    fit(lab, logs_epoch, 1, lab.checkpoint(), max_epochs=12)
    early, late = (torch.load(f"{step}.ckpt", weights_only=True)["callbacks"]["LogFix"] for step in (2, 12))
    assert objects(late) == objects(early)
    assert len(saved_history("12.ckpt")["t"]) == 12
