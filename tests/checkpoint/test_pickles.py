"""A pickle names only public classes, so that private ones are free to move."""

import copy
import io
import math
import pickle
import subprocess
import sys

import pytest
from checkpoint.test_released_files import V1
from support import EPOCH_ONLY, fit, logs

import lightning_logfix
from lightning_logfix import LogFix, LogFixError, LogFixWarning, _old_pickles, verify
from lightning_logfix._known_faults.lab import data


def through_a_pickle(thing):
    class Strict(pickle.Unpickler):
        def find_class(self, module, name):
            if module.startswith("lightning_logfix"):
                assert module == "lightning_logfix" and name in lightning_logfix.__all__
            return super().find_class(module, name)

    return Strict(io.BytesIO(pickle.dumps(thing))).load()


def step(self, batch, i):
    self.log("t", batch.mean())
    self.log("top", math.inf, **EPOCH_ONLY)
    self.log("seen", len(batch), reduce_fx="cumsum")


@pytest.mark.parametrize("duplicate", [through_a_pickle, copy.copy, copy.deepcopy])
def test_a_callback_keeps_all_that_it_knows(lab, duplicate):
    options = {"keys": {"top": {"reduce_fx": "max"}}}
    fit(lab, step, [1, 2, 4], lab.callbacks.EarlyStopping("t"), logfix=options)
    first, second = lab.logfix, duplicate(lab.logfix)
    assert first.history and first.changes and any(finding.edits for finding in first.findings)
    assert (second.history, second.changes, second.findings) == (first.history, first.changes, first.findings)
    assert [(f.edits, f.location.line) for f in second.findings] == [(f.edits, f.location.line) for f in first.findings]
    assert second.state_dict() == first.state_dict() and second.history["top"] is not first.history["top"]


def test_errors_and_a_verification(lab):
    result = verify(lab.module(validation_step=lambda self, batch, i: self.log("top", batch.max())), data([1, 2, 5], 2))
    assert through_a_pickle(result) == result and result.findings
    assert [type(through_a_pickle(kind("text"))) for kind in (LogFixError, LogFixWarning)] == [
        LogFixError,
        LogFixWarning,
    ]


def test_the_variables_callback_still_gives_way_to_another(lab, monkeypatch):
    monkeypatch.setenv("LOGFIX", "audit")
    (added,) = [callback for callback in lab.trainer(logfix=False).callbacks if isinstance(callback, LogFix)]
    monkeypatch.delenv("LOGFIX")
    fit(lab, logs(), [1, 3], through_a_pickle(added), accumulate_grad_batches=2)
    assert lab.values("t") == [2]


@pytest.mark.parametrize("module", _old_pickles.HOMES)
def test_each_old_name_of_a_class_leads_to_one(module):
    for name in _old_pickles.HOMES[module][1]:
        assert callable(pickle.loads(f"clightning_logfix.{module}\n{name}\n.".encode()))


@pytest.mark.slow
def test_the_oldest_pickle_loads_in_a_new_process_without_an_import_hook():
    program = (
        f"import pickle, sys; stored = pickle.load(open({str(V1 / 'objects.pickle')!r}, 'rb'))\n"
        "print(stored['history']['f1'][0].value)\n"
        "assert not any('logfix' in type(finder).__module__ for finder in sys.meta_path)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True, timeout=120).strip() == "3.0"
