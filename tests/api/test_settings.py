"""The LOGFIX variable and [tool.logfix]."""

import pytest
from support import EPOCH_ONLY, fit, logs

from lightning_logfix import LogFix, LogFixError
from lightning_logfix._known_faults.lab import data


def mistake(self, batch, i):
    self.log("Val_RMSE", batch.square().mean().sqrt(), **EPOCH_ONLY)


def run(lab, monkeypatch, variable, step=mistake, **arguments):
    """Returns the LogFix that was in charge."""
    monkeypatch.setenv("LOGFIX", variable)
    trainer = fit(lab, step, [1, 7], **{"logfix": False, **arguments})
    (logfix,) = [callback for callback in trainer.callbacks if isinstance(callback, LogFix)]
    return logfix


@pytest.mark.parametrize(
    "variable",
    [
        "audit,strict",
        " Audit , STRICT ",
        "strict",
        '"audit, strict,"',
        "audit strict",
        "mode = fix,strict=Yes",
        "fix epoch_axis = step strict",
    ],
)
def test_the_gate_as_users_type_it(lab, monkeypatch, variable):
    with pytest.raises(LogFixError, match="batch-averaged-metric"):
        run(lab, monkeypatch, variable)


def test_options_have_values(lab, monkeypatch):
    run(lab, monkeypatch, "FIX, Step-Values = All, strict=off", logs(), log_every_n_steps=2)
    assert lab.values("t") == [1, 7]


def test_no_number_changes_unless_fix_mode_is_asked_for(lab, monkeypatch):
    run(lab, monkeypatch, "step_values=all", logs(), accumulate_grad_batches=2)
    assert lab.values("t") == [7]


@pytest.mark.parametrize(("name", "left"), [("Val_RMSE", 0), ("V[a,b]l*", 0), ("val_rmse", 1)])
def test_letter_case_matters_in_key_names_only(lab, monkeypatch, name, left):
    logfix = run(lab, monkeypatch, f"audit,IGNORE = Batch-Averaged-Metric : {name},ignore=key-collision")
    assert len(logfix.findings) == left


@pytest.mark.parametrize(
    ("variable", "message"),
    [
        ("audit,stict", "'stict'. Did you mean 'strict'"),
        ("fix,epoch_axes=step", "'epoch_axes'. Did you mean 'epoch_axis'"),
        ("fix,epoch_axis=stpe", "'stpe'. Did you mean 'step'"),
        ("fix,epoch_axis", "The choices are 'auto'"),
        ("audit,fix", "both 'audit' and 'fix'"),
        ("audit,ignore=key-colision", "Did you mean 'key-collision'"),
        ("audit,ignore=key-collision:x strict", "Put a comma before it"),
        ("audit,ignore=key-collision,nonfinite-value", "Write ignore=nonfinite-value"),
        ("true", "'audit' or 'fix'"),
        ("fix,keys=x", r"\[tool.logfix\]"),
    ],
)
def test_a_bad_variable_fails_when_the_trainer_is_made(lab, monkeypatch, variable, message):
    monkeypatch.setenv("LOGFIX", variable)
    with pytest.raises(ValueError, match=f"LOGFIX=.*{message}"):
        lab.trainer(logfix=False)


def test_an_explicit_logfix_wins_but_keeps_the_gate_and_verify(lab, monkeypatch):
    def evaluate(self, batch, i):
        self.log("top", batch.max())

    monkeypatch.setenv("LOGFIX", "audit,strict,verify")
    trainer = lab.trainer(accumulate_grad_batches=2)
    module = lab.module(training_step=logs(), validation_step=evaluate)
    for _ in range(2):  # the variable's own callback has left by the second
        trainer.fit_loop.max_epochs = trainer.current_epoch + 1
        with pytest.raises(LogFixError, match="batch-dependent-value"):
            trainer.fit(module, data([1, 7]), data([1, 2, 3], 2))
    assert lab.values("t") == [4, 4]
    monkeypatch.setenv("LOGFIX", "audit,strict=false")
    with pytest.raises(LogFixError):
        fit(lab, mistake, [1, 7], logfix={"strict": True})


TABLE = """
[project]
name = "café"

[tool.logfix]
mode = "fix"
strict = true
ignore = ["key-collision"]

[tool.logfix.keys."*RMSE"]
reduce_fx = "rms"
"""


@pytest.mark.parametrize(
    "content",
    [
        TABLE.encode(),
        TABLE.replace("\n", "\r\n").encode("utf-8-sig"),
        TABLE.replace("reduce_fx", "reduce-fx").replace('"fix"', '"Fix"').replace("true", '"True"').encode(),
    ],
)
def test_the_nearest_file_upwards_holds_the_options(lab, monkeypatch, content):
    (lab.folder / "project" / "deep").mkdir(parents=True)
    (lab.folder / "pyproject.toml").write_text("[tool.logfix]\nwrong = 1")
    (lab.folder / "project" / "pyproject.toml").write_bytes(content)
    monkeypatch.chdir(lab.folder / "project" / "deep")
    assert run(lab, monkeypatch, "verify").findings == [] and lab.values("Val_RMSE") == [5]


def test_the_variables_words_win_over_the_file(lab, monkeypatch):
    (lab.folder / "pyproject.toml").write_text(TABLE)
    logfix = run(lab, monkeypatch, "audit,strict=false", lambda self, batch, i: self.log("Val_RMSE", batch[0] / 0))
    assert [finding.rule for finding in logfix.findings] == ["nonfinite-value"]
    assert run(lab, monkeypatch, "audit").findings == [] and lab.values("Val_RMSE") == [4]


def test_code_never_depends_on_the_file(lab, monkeypatch):
    (lab.folder / "pyproject.toml").write_text(TABLE)
    assert len(run(lab, monkeypatch, "fix", logfix=True).findings) == 1 and lab.values("Val_RMSE") == [4]
    monkeypatch.delenv("LOGFIX")
    (lab.folder / "pyproject.toml").write_text("not TOML")
    assert not any(isinstance(callback, LogFix) for callback in lab.trainer(logfix=False).callbacks)
    fit(lab, mistake, [1, 7])
    assert lab.values("Val_RMSE") == [4]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[tool.logfix]\nstrct = true", "'strct'. Did you mean 'strict'"),
        ("[tool.logfix]\nnonfinite = 'skp'", "'skp'. Did you mean 'skip'"),
        ("[tool.logfix]\nstrict = 'ture'", "'ture'. Did you mean 'true'"),
        ("[tool.logfix]\nignore = 'stale-monitr'", "Did you mean 'stale-monitor'"),
        ("[tool.logfix]\nkeys = {x = {reduce_fx = 'rsm'}}", "'rsm'.*did you mean 'rms'"),
        ("[tool.logfix]\nkeys = ['x']", "expected name patterns"),
        ("[tool.lightning-logfix]\nstrict = true", r"called \[tool.logfix\]"),
        ("[tool.logfix]\nstrict = True", "line 2"),
    ],
)
def test_a_bad_file_is_named_with_the_word_and_the_nearest(lab, monkeypatch, content, message):
    (lab.folder / "pyproject.toml").write_text(content)
    monkeypatch.setenv("LOGFIX", "audit")
    with pytest.raises(ValueError, match=rf"pyproject\.toml: .*{message}"):
        lab.trainer(logfix=False)


def test_the_variable_always_gets_its_line(lab, monkeypatch, capsys):
    run(lab, monkeypatch, "audit", logs())
    assert capsys.readouterr().out == "\nLogFix (audit mode): 1 key checked, 0 changes, 0 findings.\n"


def test_the_variable_can_be_switched_off(lab, monkeypatch):
    monkeypatch.setenv("LOGFIX", "Off")
    assert not any(isinstance(callback, LogFix) for callback in lab.trainer(logfix=False).callbacks)


def test_a_gate_in_the_file_is_not_dropped_in_silence(lab, monkeypatch, tmp_path):
    (tmp_path / "pyproject.toml").write_text("[tool.logfix]\nstrict = true\n")
    monkeypatch.chdir(tmp_path)
    with pytest.warns(UserWarning, match="does not take 'strict'"):
        assert len(run(lab, monkeypatch, "audit", logfix=True).findings) == 1
