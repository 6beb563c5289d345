"""`verify --fix` and `--diff`: the repaired script logs the right values, and nothing else changes."""

import json
import signal
import subprocess

import pytest
from command import FIT, MEAN, RIGHT_RMSE, RMSE, copy_of, files, found, logfix, python, script, verify
from support import NAMESPACE

pytestmark = pytest.mark.slow
PRINT = f"{FIT}\nprint(float(trainer.callback_metrics['error']))"


def record_install(folder, file):
    """Leave what `pip install --target` does beside a library."""
    (info := folder / "library-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: library\nVersion: 1.0\n")
    (info / "RECORD").write_text(f"{file},,\ncafé.txt,,\n", encoding="latin-1")


def last_printed(folder):
    done = python(folder, "train.py")
    assert done.returncode == 0, done.stderr
    return float(done.stdout.split()[-1])


@pytest.mark.skipif(NAMESPACE != "lightning.pytorch", reason="the projects import `lightning`")
@pytest.mark.parametrize(
    ("project", "needs", "words"),
    [
        ("hydra", "hydra", ["-m", "src.train", "data.batch_size=24"]),
        ("lightning_cli", "jsonargparse", ["main.py", "fit", "--config", "config.yaml"]),
        ("language_model", "torch", ["train.py"]),
        ("sklearn_score", "sklearn", ["train.py"]),
    ],
)
def test_repaired_project_logs_what_an_independent_computation_gives(tmp_path, project, needs, words):
    pytest.importorskip(needs)
    before = files(folder := copy_of(project, tmp_path))
    done = logfix(folder, "verify", "--fix", "--json", *words)
    assert done.returncode == 0 and json.loads(done.stdout)["fixed"], done.stderr
    assert files(folder).keys() == before.keys()
    assert python(folder, *words).returncode == 0
    results = json.loads((folder / "results.json").read_text())
    assert {key: results["logged"][key] for key in results["right"]} == pytest.approx(results["right"], rel=1e-5)


def test_encoding_line_ends_comments_and_mode_stay_and_a_second_run_changes_nothing(tmp_path):
    source = "# coding: latin-1\n" + script(f"é = 1; {RMSE}  # größe", PRINT)
    (path := tmp_path / "train.py").write_bytes(source.replace("\n", "\r\n").encode("latin-1"))
    path.chmod(0o750)
    assert logfix(tmp_path, "verify", "--fix", "train.py").returncode == 0
    once = files(tmp_path)
    assert (logfix(tmp_path, "verify", "--fix", "train.py").returncode, files(tmp_path)) == (0, once)
    content = path.read_bytes()
    assert content.count(b"\n") == content.count(b"\r\n") and "reduce_fx='rms')  # größe".encode("latin-1") in content
    assert (path.stat().st_mode & 0o777, last_printed(tmp_path)) == (0o750, pytest.approx(RIGHT_RMSE))


def test_diff_prints_only_a_patch_that_git_applies(tmp_path):
    (tmp_path / "train.py").write_bytes(script(RMSE, PRINT, "print('noise')").rstrip().encode("utf-8-sig"))
    before = files(tmp_path)
    done = logfix(tmp_path, "verify", "--diff", "train.py", text=False)
    assert (done.returncode, files(tmp_path), done.stdout[:14]) == (1, before, b"--- a/train.py")
    subprocess.run(["git", "apply"], input=done.stdout, cwd=tmp_path, check=True)
    assert last_printed(tmp_path) == pytest.approx(RIGHT_RMSE)


def test_edit_that_moves_another_key_is_taken_back_and_the_other_edit_stays(tmp_path):
    top = "from torchmetrics import MeanMetric"
    methods = """
    def setup(self, stage):
        self.seen = MeanMetric()

    def on_validation_epoch_end(self):
        self.log("average", self.seen.compute())
    """
    step = f"{RMSE}\nself.log('source', x.mean() * ('reset' in open(__file__).read().partition('def setup')[2]))"
    status, report = verify(tmp_path, script(f"self.seen.update(x)\n{step}", PRINT, top, methods), "--fix")
    assert (status, found(report)) == (1, {("metric-never-reset", "average")})
    assert "reset()" not in (tmp_path / "train.py").read_text()
    assert last_printed(tmp_path) == pytest.approx(RIGHT_RMSE)


@pytest.mark.parametrize("folder", ["venv/lib/site-packages", "pip-target"])
def test_library_is_not_edited_and_gets_a_keys_entry(tmp_path, folder):
    (packages := tmp_path / folder).mkdir(parents=True)
    if folder == "pip-target":
        record_install(packages, "library.py")
        (tmp_path / "library.py").symlink_to(packages / "library.py")
    (packages / "library.py").write_text(script(RMSE, main=""))
    (tmp_path / "train.py").write_text(f"import sys\nsys.path.append({str(packages)!r})\nfrom library import *\n{FIT}")
    before = files(tmp_path)
    done = logfix(tmp_path, "verify", "--fix", "train.py")
    assert (done.returncode, files(tmp_path)) == (1, before)
    assert "keys={'error': {'reduce_fx': 'rms'}}" in done.stdout and "a library's" in done.stdout


def test_script_is_edited_beside_libraries_that_pip_has_put_in_its_folder(tmp_path):
    record_install(tmp_path, "library.py")
    assert verify(tmp_path, script(RMSE), "--fix")[0] == 0
    assert "reduce_fx='rms'" in (tmp_path / "train.py").read_text()


def test_file_that_changes_meanwhile_is_not_edited(tmp_path):
    edit = "import subprocess\nsubprocess.run('echo \"# mine\" >> train.py', shell=True)"
    (tmp_path / "train.py").write_text(source := script(RMSE, top=edit))
    done = logfix(tmp_path, "verify", "--fix", "train.py")
    assert (done.returncode, (tmp_path / "train.py").read_text()) == (1, source + "# mine\n")
    assert "has changed since" in done.stdout


def test_right_script_is_left_as_it_is(tmp_path):
    status, report = verify(tmp_path, source := script(MEAN), "--fix")
    assert (status, report["fixed"], (tmp_path / "train.py").read_text()) == (0, [], source)


def test_another_trainer_of_the_script_runs_the_repaired_module(tmp_path):
    other = f"import {NAMESPACE} as L\n\ndef evaluate(*given):\n    return L.Trainer().validate(*given, verbose=False)"
    (tmp_path / "other.py").write_text(other)
    source = script(RMSE, f"{FIT}\nprint(other.evaluate(Model(), data)[0]['error'])", "import other")
    assert verify(tmp_path, source, "--fix")[0] == 0
    assert last_printed(tmp_path) == pytest.approx(RIGHT_RMSE)


@pytest.mark.parametrize(("later", "status"), [("", 0), ("L.Trainer().validate(Model(), data)", 1)])
def test_module_with_callbacks_of_its_own_is_repaired_through_its_only_trainer(tmp_path, later, status):
    methods = "def configure_callbacks(self):\n    return L.callbacks.EarlyStopping('error')\n"
    top = "class ModelTrainer: ...\nModelTrainer()"
    main = PRINT.replace("max_epochs=1", "max_epochs=1, callbacks=L.callbacks.Timer()")
    assert verify(tmp_path, source := script(RMSE, f"{main}\n{later}", top, methods), "--fix")[0] == status
    assert (
        (tmp_path / "train.py").read_text() == source if status else last_printed(tmp_path) == pytest.approx(RIGHT_RMSE)
    )


@pytest.mark.skipif(not hasattr(signal, "SIGHUP"), reason="needs SIGHUP")
def test_closed_terminal_takes_the_edit_on_trial_back(tmp_path):
    top = """
    import os, signal, time
    if "reduce" + "_fx" in open(__file__).read():
        open("scratch", "w").close()
        os.kill(os.getppid(), signal.SIGHUP)
        time.sleep(60)
    """
    (tmp_path / "train.py").write_text(script(RMSE, top=top))
    before, handler = files(tmp_path), signal.signal(signal.SIGHUP, signal.SIG_DFL)  # `nohup` would pass its own on
    done = logfix(tmp_path, "verify", "--fix", "train.py")
    signal.signal(signal.SIGHUP, handler)
    assert (done.returncode, files(tmp_path)) == (130, before)


def test_repaired_module_leaves_a_logfix_of_the_user_in_charge_and_can_be_verified(tmp_path):
    assert verify(tmp_path, script(RMSE), "--fix")[0] == 0
    later = """
from lightning_logfix import verify
assert verify(Model(), data).verdicts == {"error": "stable"}
L.Trainer(callbacks=[own := LogFix()], max_epochs=1).fit(Model(), data, data)
print(own.best("error", "min").value)
"""
    with (tmp_path / "train.py").open("a") as file:
        file.write(later)
    assert last_printed(tmp_path) == pytest.approx(RIGHT_RMSE)
