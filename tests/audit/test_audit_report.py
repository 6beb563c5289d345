"""How findings reach the user."""

import dataclasses
import json
import math

import fsspec
import pytest
from support import EPOCH_ONLY, ROOT, csv_rows, fit, found, interruptible, logs

from lightning_logfix import LogFixError, LogFixWarning
from lightning_logfix.__main__ import main
from lightning_logfix._audit.report import output
from lightning_logfix._audit.rules import RULES
from lightning_logfix._known_faults.lab import data


@pytest.fixture(autouse=True)
def fresh_process(monkeypatch):
    monkeypatch.setattr(output, "_warned", set())
    monkeypatch.setattr(output, "_printed", set())


def mistake(self, batch, i):
    self.log_dict({"f1": batch.mean()}, **EPOCH_ONLY)


def certain_mistake(self, batch, i):
    self.log("t", math.inf * (i + 1), **EPOCH_ONLY)


LINE = mistake.__code__.co_firstlineno + 1


def test_finding_is_frozen_and_points_through_overrides_at_the_call(lab):
    def log(self, *args, **kwargs):
        lab.lightning.LightningModule.log(self, *args, **kwargs)

    fit(lab, mistake, 2, module={"log": log})
    (finding,) = lab.logfix.findings
    assert (finding.location.file, finding.location.line) == (__file__, LINE)
    with pytest.raises(dataclasses.FrozenInstanceError):
        finding.key = "other"


def test_a_sweep_warns_and_prints_once(lab, capsys):
    with pytest.warns(LogFixWarning) as caught:
        for _ in range(3):
            fit(lab, certain_mistake, 2, max_epochs=2)
            assert len(lab.logfix.findings) == 1
    assert [warning.category for warning in caught].count(LogFixWarning) == 1
    screen = capsys.readouterr().out
    assert screen.count("warning[nonfinite-value]") == 1
    assert f'{LINE + 4} | self.log("t", math.inf * (i + 1), **EPOCH_ONLY)' in screen
    assert "= fix: # Look for the cause." in screen


def test_a_hint_is_one_line_with_the_way_to_measure_it(lab, capsys, monkeypatch):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    fit(lab, mistake, 2, logger=False)
    lines = capsys.readouterr().out.strip().splitlines()
    assert lines[0].startswith("hint[batch-averaged-metric]") and lines[0].endswith("pass verify=True to LogFix.")
    assert lines[1] == "" and "0 findings, 1 hint." in lines[2] and lines[-1].startswith("::notice ")
    assert json.loads((lab.folder / "logfix-report.json").read_text())["findings"][0]["certain"] is False


def test_clean_run_prints_nothing_and_leaves_no_file(lab, capsys):
    fit(lab, logs(), 2, logger=False)
    assert (capsys.readouterr().out, list(lab.folder.iterdir())) == ("", [])


def test_report_survives_ctrl_c(lab, capsys):
    def step(self, batch, i):
        self.log("t", math.nan)
        raise KeyboardInterrupt

    with interruptible():
        fit(lab, step, 2)
    assert "warning[nonfinite-value]" in capsys.readouterr().out
    assert json.loads((lab.folder / "logfix-report.json").read_text())["findings"][0]["key"] == "t"


@pytest.mark.parametrize(("ignore", "left"), [(["batch-averaged-metric"], []), (["batch-averaged-metric:a*"], ["f1"])])
def test_ignore(lab, ignore, left):
    fit(lab, lambda s, b, i: s.log_dict({"f1": i, "auc": i}, **EPOCH_ONLY), 2, logfix={"ignore": ignore})
    assert [finding.key for finding in lab.logfix.findings] == left


def test_a_key_mended_by_keys_is_silent(lab):
    fit(lab, logs("rmse", **EPOCH_ONLY), 2, logfix={"keys": {"rmse": {"reduce_fx": "rms"}}, "strict": True})
    assert not lab.logfix.findings


def test_strict_raises_after_everything_is_saved(lab):
    table = lab.loggers.CSVLogger(lab.folder)
    with pytest.raises(LogFixError, match=r"1 finding\.\n.*nonfinite-value"):
        fit(lab, certain_mistake, 2, lab.checkpoint(), logger=table, logfix={"strict": True, "verify": False})
    assert (csv_rows(table)[0]["t"], (lab.folder / "2.ckpt").exists()) == (math.inf, True)
    with pytest.raises(LogFixError):
        fit(lab, certain_mistake, 2, fast_dev_run=2, logfix={"strict": True, "verify": False})


@pytest.mark.filterwarnings("error::lightning_logfix.LogFixWarning")
def test_a_failing_rule_does_not_end_the_run(lab, monkeypatch, capsys, faults):
    monkeypatch.setattr(RULES["key-collision"], "start", lambda self: None)
    fit(lab, mistake, 2, max_epochs=2)
    assert (lab.values("f1"), list(found(lab))) == ([0.5, 0.5], [("batch-averaged-metric", "f1")])
    assert capsys.readouterr().err.count("'key-collision' failed") == 1
    assert "AttributeError" in faults.pop()


def test_json_and_tensorboard_keep_a_keys_name_as_plain_text(lab):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from tensorboard.plugin_util import markdown_to_safe_html

    name, logger = "<b>*f1*</b>\n# [x](y)", lab.tensorboard()
    fit(lab, logs(name, **EPOCH_ONLY), [0, math.inf], logger=logger)
    report = json.loads(
        (lab.folder / "tensorboard/version_0/logfix-report.json").read_text(), parse_constant=pytest.fail
    )
    assert (report["version"], [(f["key"], f["logged"]) for f in report["findings"]]) == (
        1,
        [(name, None), (name, None)],
    )
    (event,) = EventAccumulator(logger.log_dir).Reload().Tensors("LogFix/text_summary")
    html = markdown_to_safe_html(event.tensor_proto.string_val[0])
    assert "&lt;b&gt;*f1*" in html and not any(tag in html for tag in ("<b>", "<em>", "<h1>", "<a "))


def test_report_on_an_fsspec_path(lab):
    fit(lab, mistake, 2, logger=False, default_root_dir="memory://runs/one")
    files = fsspec.filesystem("memory")
    assert files.find("/runs/one") == ["/runs/one/logfix-report.json"]
    assert json.loads(files.cat("/runs/one/logfix-report.json"))["findings"][0]["location"]["line"] == LINE


@pytest.mark.parametrize("protocol", ["memory://", ""])
def test_report_in_a_folder_whose_name_looks_like_a_glob(lab, protocol):
    folder = f"{lab.folder}/dims=[64,64]"
    fit(lab, mistake, 2, logger=False, default_root_dir=protocol + folder)
    files = fsspec.filesystem("memory" if protocol else "file")
    assert files.ls(folder, detail=False) == [f"{folder}/logfix-report.json"]


def test_unwritable_folder_is_a_warning(lab):
    (lab.folder / "file").touch()
    with pytest.warns(LogFixWarning, match="could not save its report"):
        fit(lab, mistake, 2, logger=False, default_root_dir=str(lab.folder / "file" / "below"))
    assert len(lab.logfix.findings) == 1


def test_explain_and_the_rules_page_come_from_the_rules(capsys):
    assert main(["explain", "shared-metric"]) == 0
    assert "A Metric has one state." in capsys.readouterr().out
    with pytest.raises(SystemExit):
        main(["explain", "shared-metrik"])
    assert "Did you mean 'shared-metric'" in capsys.readouterr().err
    main(["explain", "--markdown"])
    assert capsys.readouterr().out == (ROOT / "docs/reference/rules.md").read_text()
    main(["explain", "--patches"])
    assert capsys.readouterr().out == (ROOT / "docs/reference/patches.md").read_text()


@pytest.mark.parametrize("mode", ["fix", "audit"])
@pytest.mark.parametrize(("name", "left"), [("kl", []), ("kl_epoch", []), ("kl_step", []), ("k_epoch", ["kl"])])
def test_ignore_takes_each_name_that_the_user_sees(lab, mode, name, left):
    fit(lab, logs("kl", on_epoch=True), [math.nan], logfix={"mode": mode, "ignore": [f"nonfinite-value:{name}"]})
    assert [finding.key for finding in lab.logfix.findings] == left


@pytest.mark.parametrize(("name", "left"), [("kl_epoch/dataloader_idx_1", ["kl/dataloader_idx_0"]), ("kl_epoch", [])])
def test_ignore_takes_a_name_with_or_without_its_dataloader(lab, name, left):
    trainer = lab.trainer(logfix={"ignore": [f"nonfinite-value:{name}"]})
    trainer.validate(lab.module(validation_step=logs("kl", on_step=True)), [data([math.nan])] * 2, verbose=False)
    assert [finding.key for finding in lab.logfix.findings] == left


def two_keys(self, batch, i):
    self.log_dict({"n": 1.0, "t": batch.mean()})


def test_a_fix_of_several_lines_is_lined_up_in_the_report_and_left_out_of_the_warning(lab, capsys):
    with pytest.warns(LogFixWarning) as caught:
        fit(lab, two_keys, 2, lab.callbacks.EarlyStopping("t"))
    first, second, *_ = lab.logfix.findings[0].fix.splitlines()
    (warning,) = (str(warning.message) for warning in caught if warning.category is LogFixWarning)
    assert "\n" not in warning and first not in warning
    lines = capsys.readouterr().out.splitlines()
    (at,) = (i for i, line in enumerate(lines) if line.endswith(f"= fix: {first}"))
    assert lines[at + 1] == " " * lines[at].index(first) + second


def test_a_loop_over_many_keys_shows_ten_findings_and_saves_all(lab, capsys):
    names = [f"f1/class{n}" for n in range(25)]

    def step(self, batch, i):
        for name in names:
            self.log(name, batch.mean(), **EPOCH_ONLY)
        self.log("auroc", batch.mean(), **EPOCH_ONLY)

    with pytest.warns(LogFixWarning) as caught:
        fit(lab, step, 2, logger=False)
    screen = capsys.readouterr().out
    assert [warning.category for warning in caught].count(LogFixWarning) == 11
    assert screen.count("hint[batch-averaged-metric]") == 11
    assert "also for 'f1/class10', 'f1/class11', 'f1/class12' and 12 more. The JSON report has them all." in screen
    assert "26 hints" in screen
    saved = json.loads((lab.folder / "logfix-report.json").read_text())["findings"]
    assert [finding["key"] for finding in saved] == [f.key for f in lab.logfix.findings] == [*names, "auroc"]
