"""The examples run, and the docs show what they print."""

import re
import subprocess
import sys

import pandas
import pytest
from sklearn.datasets import load_diabetes
from sklearn.linear_model import LinearRegression
from sklearn.metrics import mean_absolute_error, r2_score, root_mean_squared_error
from support import NAMESPACE, RELEASE, ROOT

pytestmark = pytest.mark.skipif(NAMESPACE != "lightning.pytorch" or RELEASE < (2, 1), reason="they import `lightning`")


def without_figures(text):
    return re.sub(r"\d+\.\d+ *", "N", text.replace(f"{ROOT}/", ""))


def run(name, folder, *arguments):
    command = [sys.executable, ROOT / "examples" / name, *arguments]
    return subprocess.check_output(command, cwd=folder, text=True, timeout=240)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", ["1", "2", "3"])
def test_template_agrees_with_scikit_learn(tmp_path, ranks):
    table = run("template.py", tmp_path, "--ranks", ranks).partition(f"ranks: {ranks}")[2].strip().splitlines()[1:]
    rows = {line.split()[0]: [float(cell) for cell in line.split()[1:]] for line in table}
    assert set(rows) == {"val/loss", "val/acc", "val/acc_best", "test/loss", "test/acc"}
    assert all(logfix == pytest.approx(independent, abs=2e-5) for _, logfix, independent in rows.values())
    assert rows["val/loss"][0] != pytest.approx(rows["val/loss"][2], abs=1e-3)


@pytest.mark.slow
def test_digits_agrees_with_scikit_learn(tmp_path):
    lines = run("digits.py", tmp_path, "--epochs", "2", "--plot", "curves.png").splitlines()[-4:]
    rows = {line.split()[0]: [float(cell) for cell in line.split()[1:]] for line in lines}
    assert all(logfix == pytest.approx(independent, abs=2e-4) for _, logfix, independent, *_ in rows.values())
    assert rows["train_loss_step"][0] != rows["train_loss_step"][1]
    assert rows["val_loss"][3:] == [21, 1]
    assert (tmp_path / "curves.png").stat().st_size > 10_000


@pytest.mark.slow
def test_the_docs_show_a_real_finding(tmp_path):
    report = run("mistakes.py", tmp_path).strip()
    assert report.count("warning[") == 2
    assert without_figures(report.split("\n\n")[1]) in without_figures((ROOT / "docs/reference/audit.md").read_text())


@pytest.mark.slow
def test_readme_shows_the_real_verdicts_and_they_agree_with_scikit_learn(tmp_path):
    table = run("scores.py", tmp_path).partition("\n\n")[0]
    assert without_figures(table) in without_figures((ROOT / "README.md").read_text())
    x, y = load_diabetes(return_X_y=True)
    preds = LinearRegression().fit(x[:300], y[:300]).predict(x[300:])
    right = [score(y[300:], preds) for score in (mean_absolute_error, root_mean_squared_error, r2_score)]
    assert [float(line.split()[3]) for line in table.splitlines()[2:]] == pytest.approx(right, rel=1e-3)


@pytest.mark.slow
@pytest.mark.skipif(RELEASE < (2, 5), reason="older releases resume a dataloader's state one batch off")
def test_the_killed_language_model_has_the_uncut_runs_curves(tmp_path):
    output = run("language_model.py", tmp_path, "--logs", "logs")
    cut, uncut = (pandas.read_csv(tmp_path / "logs" / name / "csv/version_0/metrics.csv") for name in ("cut", "uncut"))
    pandas.testing.assert_frame_equal(cut, uncut, check_like=True)
    assert len(list((tmp_path / "logs/cut/csv/version_0").glob("*.csv"))) == 2  # one has the abandoned rows
    steps = cut.dropna(subset="tokens")
    assert (len(steps), list(steps["step"])) == (24, list(steps["tokens"]))
    assert cut["val_perplexity"].dropna().iloc[-1] == pytest.approx(float(output.split()[-1]), rel=1e-5)
