"""What a run says at its end, and where."""

import json
import math
import re
import sys
import warnings

import pytest
from support import EPOCH_ONLY, L, fit, logs
from wandb_files import wandb_records

from lightning_logfix import LogFixError, LogFixWarning
from lightning_logfix._audit.report import output


@pytest.fixture(autouse=True)
def fresh_process(monkeypatch):
    monkeypatch.setattr(output, "_warned", set())
    monkeypatch.setattr(output, "_printed", set())


def step(self, batch, i):
    self.log("a. F1, 5%\n::error::", batch.mean(), **EPOCH_ONLY)
    self.log_dict({f"loss{n}": batch.mean() for n in range(6)})


LINE = step.__code__.co_firstlineno + 1


def test_one_summary_and_a_line_for_a_later_fit(lab, capsys):
    fit(lab, step, 4, accumulate_grad_batches=2)
    end = capsys.readouterr().out.split("\n\n")[-1].splitlines()
    assert end[:2] == [
        "LogFix (fix mode): 7 keys checked, 6 changes, 0 findings, 1 hint.",
        "  'loss0', 'loss1', 'loss2' and 3 more: averaged over 2 micro-batches",
    ]
    fit(lab, step, 4, accumulate_grad_batches=2)
    (line,) = capsys.readouterr().out.strip().splitlines()
    assert line.startswith(f"{end[0]} As in an earlier run: batch-averaged-metric for 'a. F1")


def test_the_warning_is_short_and_points_at_the_users_line(lab):
    with pytest.warns(LogFixWarning) as caught:
        fit(lab, step, 2, logfix={"keys": {"nothing": {"prog_bar": True}}})
    finding, other = (warning for warning in caught if warning.category is LogFixWarning)
    assert (finding.filename, finding.lineno) == (__file__, LINE)
    assert "::error::' is likely an F-score" in str(finding.message) and "\n" not in str(finding.message)
    assert other.filename == fit.__code__.co_filename


def test_a_warning_is_not_glued_to_the_bar(lab, capsys, monkeypatch):
    monkeypatch.setattr(sys, "stderr", sys.stdout)  # as in a terminal
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = lambda *parts: sys.stderr.write(warnings.formatwarning(*parts[:4]))
        fit(lab, step, 2, L.callbacks.TQDMProgressBar(), max_epochs=2)
    lines = re.split(r"[\r\n]", capsys.readouterr().out)
    assert any(line.startswith("Epoch 1") for line in lines)
    assert [line.partition(":")[0] for line in lines if "LogFixWarning" in line] == [__file__]
    assert len([line for line in lines if line.startswith(("hint[", "LogFix ("))]) == 2


@pytest.mark.parametrize("strict", [False, True])
def test_github_gets_an_annotation_on_the_line(lab, capsys, monkeypatch, strict):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_WORKSPACE", __file__.rsplit("/", 2)[0])
    with pytest.raises(LogFixError) if strict else warnings.catch_warnings():
        fit(lab, step, [0, math.inf], logfix={"strict": strict, "verify": False, "ignore": ["nonfinite-value:loss*"]})
    command, hint = [line for line in capsys.readouterr().out.splitlines() if line.lstrip().startswith("::")]
    level = "error" if strict else "warning"
    assert command.startswith(f"::{level} file=output/test_summary.py,line={LINE},title=LogFix nonfinite-value::")
    assert hint.startswith(f"::notice file=output/test_summary.py,line={LINE},title=LogFix batch-averaged-metric::")
    assert "F1, 5%25" in command and "%0AFix: " in command


def test_mlflow_and_wandb_get_the_report(lab):
    pytest.importorskip("mlflow")
    pytest.importorskip("wandb")
    mlflow = lab.loggers.MLFlowLogger(save_dir=str(lab.folder / "mlruns"))
    wandb = lab.loggers.WandbLogger(save_dir=str(lab.folder), offline=True)
    fit(lab, logs("f1", **EPOCH_ONLY), 2, logger=[mlflow, wandb])
    wandb.experiment.finish()
    (artifact,) = (lab.folder / "mlruns").rglob("artifacts/logfix-report.txt")
    assert artifact.read_text().startswith("hint[batch-averaged-metric]")
    stored = [
        item.value_json
        for record in wandb_records(next(lab.folder.rglob("*.wandb")))
        for item in record.summary.update
        if item.key == "logfix-report"
    ]
    assert [json.loads(text) for text in stored] == [artifact.read_text()]
