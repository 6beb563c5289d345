"""Other people's wrappers of `LightningModule.log` and `log_dict`, as tracers and tests install them."""

import functools
import subprocess
import sys
from contextlib import ExitStack
from importlib import import_module
from unittest import mock

import pytest
import torch
import torch._dynamo
from support import EPOCH_ONLY, NAMESPACE, L, callback, fit, logs

from lightning_logfix._known_faults.lab import data

BIG = 2**24 + 1  # stock rounds it, so it shows who took the call
MODES = ["fix", "audit"]


def bare(inner, calls):
    def traced(module, *args, **kwargs):
        calls.append(1)
        return inner(module, *args, **kwargs)

    return traced


def decorated(inner, calls):
    return functools.wraps(inner)(bare(inner, calls))


def renamed(inner, calls):
    def traced(module, name, value=None, **options):
        return bare(inner, calls)(module, name, *[value] * (value is not None), **options)

    return traced


def mocked(inner, calls):
    return mock.create_autospec(inner, side_effect=bare(inner, calls))


class Proxy:
    """As wrapt's: it passes for the function, and when bound for the method."""

    def __init__(self, inner, calls):
        self.__wrapped__, self.calls = inner, calls

    __class__ = property(lambda self: type(self.__wrapped__))

    def __getattr__(self, name):
        return getattr(self.__wrapped__, name)

    def __get__(self, module, owner):
        return Proxy(self.__wrapped__.__get__(module, owner), self.calls)

    def __call__(self, *args, **kwargs):
        self.calls.append(1)
        return self.__wrapped__(*args, **kwargs)


def wrapped(name, style, calls, owner=L.LightningModule):
    return mock.patch.object(owner, name, style(getattr(owner, name), calls))


def step(self, batch, i):
    self.log("sum", batch.mean(), reduce_fx="sum", **EPOCH_ONLY)
    self.log_dict({"n": BIG})


def counted_once(lab, mode, *callbacks):
    fit(lab, step, [1, 2, 4, 8], *callbacks, logfix={"mode": mode})
    assert lab.values("sum") == [value for *_, value in lab.logfix.history["sum"]] == [15]
    assert lab.values("n") == [BIG if mode == "fix" else BIG - 1] * 4
    assert "sum" not in {finding.key for finding in lab.logfix.findings}


def at_third_batch(action):
    return callback(on_train_batch_start=lambda self, trainer, module, batch, i: i == 2 and action())


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("style", [bare, decorated, renamed, mocked, Proxy])
@pytest.mark.parametrize(("name", "per_batch"), [("log", 2), ("log_dict", 1)])
def test_called_once_and_counted_once_whenever_it_comes_and_goes(lab, mode, style, name, per_batch):
    calls, function = [], vars(L.LightningModule)[name]
    code = function.__code__
    with ExitStack() as stack:
        counted_once(lab, mode, at_third_batch(lambda: stack.enter_context(wrapped(name, style, calls))))
        assert len(calls) == 2 * per_batch
        counted_once(lab, mode)
        assert len(calls) == (2 + 4) * per_batch
        counted_once(lab, mode, at_third_batch(stack.close))
    counted_once(lab, mode)
    assert len(calls) == (2 + 4 + 2) * per_batch
    assert vars(L.LightningModule)[name] is function and function.__code__ is code


@pytest.mark.parametrize("mode", MODES)
def test_a_wrapper_decides_what_is_logged(lab, mode):
    inner = L.LightningModule.log
    with mock.patch.object(L.LightningModule, "log", lambda self, key, value: inner(self, key.upper(), 2 * value)):
        fit(lab, logs(), [3], logfix={"mode": mode})
    assert lab.rows == [(0, {"T": 6, "epoch": 0})]
    with mock.patch.object(L.LightningModule, "log") as silenced:
        fit(lab, logs(), [3], logfix={"mode": mode})
    assert (silenced.call_count, lab.values("t")) == (1, [])


def test_a_log_that_goes_straight_to_the_results_is_counted(lab):
    def log(self, name, value):
        self.trainer._results.log(self._current_fx_name, name, value, batch_size=1)

    with mock.patch.object(L.LightningModule, "log", log):
        fit(lab, logs(), [1, 3])
    assert lab.values("t") == [2]


@pytest.mark.slow
def test_a_bare_wrapper_from_before_the_import(lab):
    program = (
        f"import {NAMESPACE} as L\n"
        "inner, calls = L.LightningModule.log, []\n"
        "L.LightningModule.log = lambda *args, **kwargs: (calls.append(1), inner(*args, **kwargs))[1]\n"
        "from lightning_logfix._known_faults.lab import Lab, data\n"
        f"lab = Lab({NAMESPACE!r}, '.')\n"
        f"lab.trainer().fit(lab.module(training_step=lambda self, *_: self.log('n', {BIG})), data(2))\n"
        f"assert (lab.values('n'), calls) == ([{BIG}] * 2, [1, 1])"
    )
    assert subprocess.run([sys.executable, "-c", program], timeout=120).returncode == 0


def passing_on(inner, calls):
    return lambda *args, **kwargs: inner(*args, **kwargs)


def barred(inner, calls):
    return torch._dynamo.disable(inner)  # as Lightning's own is after 2.6


@pytest.mark.slow
@pytest.mark.parametrize("style", [passing_on, barred])
def test_a_wrapped_log_compiles_into_one_graph(lab, style):
    torch._dynamo.reset()
    model = lab.module(training_step=step)
    model.training_step = torch.compile(model.training_step, backend="eager", fullgraph=True)
    with wrapped("log", style, []) as wrapper:
        lab.trainer().fit(model, data([1, 2, 4, 8]))
        assert L.LightningModule.log is wrapper
    assert (lab.values("sum"), lab.values("n")) == ([15], [BIG] * 4)


@pytest.mark.slow
def test_one_compiled_step_serves_runs_with_and_without_logfix(lab):
    torch._dynamo.reset()
    model = lab.module(training_step=lambda self, batch, i: self.early("t", batch.mean()))
    model.early = functools.partial(model.log, on_step=True)
    model.training_step, seen = torch.compile(model.training_step, backend="eager", fullgraph=True), []
    for _ in range(2):
        lab.trainer(accumulate_grad_batches=2).fit(model, data([1, 3]))
        seen += lab.values("t")
        with pytest.raises(torch._dynamo.exc.TorchDynamoException):  # stock's `log` does not fit into one graph
            lab.trainer(logfix=False).fit(model, data([1, 3]))
    assert seen == [2, 2]


@pytest.mark.parametrize("style", [bare, decorated, mocked, Proxy])
def test_a_finding_has_the_users_line_and_not_the_wrappers(lab, style):
    def validation_step(self, batch, i):
        self.log("f1", batch.mean())

    with wrapped("log", style, []):
        fit(lab, logs(), 1, validation=3, module={"validation_step": validation_step})
    (finding,) = lab.logfix.findings
    assert finding.location == f"{__file__}:{validation_step.__code__.co_firstlineno + 1}"


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("style", [bare, Proxy])
def test_wrappers_of_the_loops_and_of_the_hooks_call(lab, mode, style):
    hooks, epochs, steps = import_module(f"{NAMESPACE}.trainer.call"), [], []
    loop = type(lab.trainer().fit_loop.epoch_loop)
    counter = callback(on_train_epoch_end=lambda *_: epochs.append(1))
    with mock.patch.dict(vars(hooks)), wrapped("advance", style, steps, loop):

        def wrap():
            hooks._call_callback_hooks = style(hooks._call_callback_hooks, [])

        counted_once(lab, mode, at_third_batch(wrap))
        counted_once(lab, mode, counter)
    assert (len(epochs), len(steps)) == (1, 8)
