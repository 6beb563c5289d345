"""LogFix beside other code: overrides, copies, other Trainers and unknown Lightnings."""

import copy
import gc
import logging
import pickle
import subprocess
import sys
import weakref
from functools import partial
from importlib import import_module

import pytest
from support import EPOCH_ONLY, NAMESPACE, L, callback, fit, interruptible, logs

from lightning_logfix import LogFix, LogFixError, LogFixWarning
from lightning_logfix._known_faults.lab import Lab, data
from lightning_logfix._lightning.namespace import installed

BIG = 2**24 + 1  # stock rounds it, so it shows who took the call


def test_override_of_log_sees_every_call(lab):
    def log(self, name, value, **arguments):
        if name != "secret":
            L.LightningModule.log(self, name.upper(), value, **arguments)

    fit(lab, lambda self, *_: self.log_dict({"n": BIG, "secret": 1}), 2, module={"log": log})
    assert lab.rows == [(x, {"N": BIG, "epoch": 0}) for x in (0, 1)]


def test_callback_log_and_a_reference_bound_before_the_run(lab):
    model = lab.module(training_step=lambda self, batch, i: self.early("t", batch.mean()))
    model.early = partial(model.log, on_epoch=True)
    counter = callback(on_train_batch_end=lambda self, *_: self.log("n", BIG))
    lab.trainer(counter, accumulate_grad_batches=2).fit(model, data([1, 3]))
    assert (lab.values("t_step"), lab.values("t_epoch"), lab.values("n")) == ([2], [2], [BIG])


@pytest.mark.parametrize(("mode", "expected"), [("fix", BIG), ("audit", BIG - 1)])
def test_a_reference_bound_before_the_run_keeps_numbers_exact(lab, mode, expected):
    def step(self, batch, i):
        self.early("n", BIG)
        self.early_dict({"m": BIG})

    model = lab.module(training_step=step)
    model.early, model.early_dict = partial(model.log, prog_bar=True), partial(model.log_dict)
    lab.trainer(logfix={"mode": mode}).fit(model, data(1))
    assert lab.values("n") == lab.values("m") == [expected]


def test_audit_mode_hears_once_of_each_call_through_a_reference_bound_before_the_run(lab):
    def step(self, batch, i):
        for prefix, log in (("early", self.early), ("direct", self.log)):
            log(f"{prefix}/loss", batch.mean())
            log(f"{prefix}/n", BIG)
            log(f"{prefix}/sum", 1, on_step=False, on_epoch=True, reduce_fx="sum")

    model = lab.module(training_step=step)
    model.early = partial(model.log, prog_bar=True)
    lab.trainer(logfix={"mode": "audit"}, accumulate_grad_batches=4).fit(model, data([1, 9, 2, 8]))
    assert {finding.key: (finding.logged, finding.correct) for finding in lab.logfix.findings} == {
        **dict.fromkeys(("early/loss", "direct/loss"), (8, 5)),
        **dict.fromkeys(("early/n", "direct/n"), (BIG - 1, BIG)),
    }
    assert len({finding.location for finding in lab.logfix.findings}) == 2
    assert lab.values("early/loss") == [8]


def test_another_trainer_keeps_stock_even_inside_a_run(lab):
    other = Lab(NAMESPACE, lab.folder, fix=False)

    def step(self, batch, i):
        fit(other, lambda inner, *_: inner.log("n", BIG), 1)
        self.log("n", BIG)

    fit(lab, step, 1)
    assert (lab.values("n"), other.values("n")) == ([BIG], [BIG - 1])


def fail(self, batch, i):
    raise OSError


@pytest.mark.parametrize("step", [logs(), fail])
def test_nothing_stays_behind(lab, step):
    owners = [L.LightningModule, import_module(f"{NAMESPACE}.trainer.call"), type(lab.trainer().validate_loop)]
    model, trainer = lab.module(training_step=step), lab.trainer(callback())
    callbacks, connector = list(trainer.callbacks), type(trainer._logger_connector)
    before = [{name: v for name, v in vars(owner).items() if callable(v)} for owner in owners]
    try:
        trainer.fit(model, data(2))
    except OSError:
        assert step is fail
    assert [{name: v for name, v in vars(owner).items() if callable(v)} for owner in owners] == before
    assert (trainer.callbacks, type(trainer._logger_connector)) == (callbacks, connector)
    assert callbacks[0].log.__func__ is L.LightningModule.log
    assert not [
        name for thing in (model, trainer, trainer._logger_connector) for name in vars(thing) if "logfix" in name
    ]


def test_a_kept_callback_does_not_keep_the_trainer_alive(lab):
    trainer = weakref.ref(fit(lab, logs(), 1))
    kept = copy.copy(lab.logfix)
    lab.logfix = None
    gc.collect()
    assert trainer() is None
    assert kept.findings == []


def test_copies_before_during_and_after_a_run_work(lab):
    logfix = LogFix(step_values="mean")
    copies = [copy.deepcopy(logfix)]
    copier = callback(
        on_train_batch_end=lambda *_: copies.extend((copy.deepcopy(logfix), pickle.loads(pickle.dumps(logfix))))
    )
    fit(lab, logs(**EPOCH_ONLY), 1, copier, logfix, logfix=False)
    copies.append(pickle.loads(pickle.dumps(logfix)))
    assert copies[-1].history == logfix.history == {"t": [(0, 0, 0)]}
    for each in (*copies, logfix):
        fit(lab, logs(on_epoch=True), [1, 3], each, logfix=False, log_every_n_steps=2)
        assert (lab.points("t_step"), each.history["t"]) == ([(1, 2)], [(0, 1, 2)])


@pytest.mark.skipif(
    L.__version__ == "2.0.0", reason="its copy of a module includes the Trainer, and fails in stock too"
)
def test_module_can_be_copied_during_a_run(lab):
    copies = []
    fit(lab, logs(), 2, module={"on_train_epoch_end": lambda self: copies.append(copy.deepcopy(self))})
    with pytest.warns(UserWarning, match="not registered"):
        copies[0].log("n", 1.0)


@pytest.mark.parametrize("first", [True, False])
def test_order_of_callbacks_does_not_matter(lab, first):
    seen = []
    other = callback(
        on_train_batch_end=lambda self, trainer, *_: (self.log("n", BIG), seen.append(trainer.callback_metrics["t"])),
        on_train_epoch_end=lambda self, trainer, _: seen.append(trainer.callback_metrics["t"]),
    )
    fit(lab, logs(on_epoch=True), [1, 3], *[LogFix(), other][:: 1 if first else -1], logfix=False)
    assert (seen, lab.values("n")) == ([1, 3, 2], [BIG, BIG])


def test_subclassed_trainer_and_loop_and_configure_callbacks(lab):
    class Trainer(L.Trainer):
        def __init__(self, **arguments):
            super().__init__(**arguments)
            loop = type("Loop", (type(self.fit_loop.epoch_loop),), {})
            self.fit_loop.epoch_loop = loop(self)

    model = lab.module(training_step=lambda self, *_: self.log("n", BIG), configure_callbacks=lambda self: LogFix())
    Trainer(logger=lab.recorder(), max_epochs=1, accelerator="cpu", enable_progress_bar=False).fit(model, data(1))
    assert lab.values("n") == [BIG]


@pytest.mark.parametrize("namespace", list(installed()))
def test_one_class_serves_both_namespaces(lab, namespace):
    other = Lab(namespace, lab.folder)
    fit(other, lambda self, *_: self.log("n", BIG), 1)
    assert other.values("n") == [BIG]


@pytest.mark.slow
def test_works_where_only_pytorch_lightning_is_installed(lab):
    program = (
        "import sys; sys.modules['lightning'] = None\n"
        "import pytorch_lightning as pl, lightning_logfix as top, lightning_logfix.pytorch_lightning as own\n"
        "from lightning_logfix._known_faults.lab import Lab, data\n"
        "lab = Lab('pytorch_lightning', '.')\n"
        f"model = lab.module(training_step=lambda self, *_: self.log('n', {BIG}))\n"
        "lab.trainer(top.LogFixProgressBar()).fit(model, data(1))\n"
        f"assert lab.values('n') == [{BIG}] and top.LogFixProgressBar is own.LogFixProgressBar"
    )
    assert subprocess.run([sys.executable, "-c", program], timeout=120).returncode == 0


def test_changed_internals_are_refused_at_setup(lab, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(LogFixError, match=r"`LightningModule\.log` has other param"):
        patch.setattr(L.LightningModule, "log", lambda self, name, value, weight=1: None)
        fit(lab, logs(), 1)
    monkeypatch.delattr(type(lab.trainer()._logger_connector), "update_train_step_metrics")
    with pytest.raises(LogFixError, match=r"update_train_step_metrics not found.*remove LogFix"):
        fit(lab, logs(), 1)


def test_newer_lightning_runs_with_one_warning(lab, monkeypatch):
    monkeypatch.setattr("lightning_logfix._lightning.compat.release_check.NEWEST", (1, 9))
    monkeypatch.setattr("lightning_logfix._lightning.compat.release_check._warned", set())
    with pytest.warns(LogFixWarning) as caught:
        fit(lab, logs(), 1)
        fit(lab, logs(), [5])
    assert ["newer" in str(warning.message) for warning in caught].count(True) == 1
    assert lab.values("t") == [5]


def ends_by(ending):
    def step(self, batch, i):
        if i == 2 and ending:
            raise ending

    return step


@pytest.mark.parametrize("ending", [None, KeyboardInterrupt, SystemExit])
@pytest.mark.parametrize("profiler", ["simple", "advanced", "pytorch"])
def test_profiler_reports_once_though_silenced(lab, capsys, profiler, ending):
    assert not logging.getLogger(NAMESPACE).isEnabledFor(logging.INFO)
    with interruptible():
        fit(lab, ends_by(ending), 4, profiler=profiler)
    assert "".join(capsys.readouterr()).count("Profiler Report") == 1


def test_profiler_with_a_file_prints_nothing(lab, capsys):
    profiler = import_module(f"{NAMESPACE}.profilers").SimpleProfiler(lab.folder, "profile")
    with pytest.raises(OSError):
        fit(lab, ends_by(OSError), 4, profiler=profiler)
    report = (lab.folder / "fit-profile.txt").read_text()
    assert (report.count("Profiler Report"), "training_step" in report) == (1, True)
    assert "Profiler" not in "".join(capsys.readouterr())


def test_a_trainer_copied_during_its_run_is_stock(lab):
    copies = []
    trainer = lab.trainer(callback(on_fit_start=lambda self, trainer, _: copies.append(copy.deepcopy(trainer))))
    model = lab.module(validation_step=lambda self, *_: self.log("n", BIG))
    trainer.fit(model, data(1))
    copies[0].callbacks = []
    assert copies[0].validate(model, data(1), verbose=False) == [{"n": BIG - 1}]


def test_logging_goes_on_if_a_library_replaces_the_callbacks(lab):
    fit(lab, logs(), 2, module={"on_fit_start": lambda self: setattr(self.trainer, "callbacks", [])})
    assert lab.values("t") == [0, 1]
