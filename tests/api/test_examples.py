"""The examples run, and the README shows what they print."""

import re
import subprocess
import sys

import pytest
from support import NAMESPACE, RELEASE, ROOT

pytestmark = pytest.mark.skipif(NAMESPACE != "lightning.pytorch" or RELEASE < (2, 1), reason="they import `lightning`")


def run(name, folder, *arguments):
    command = [sys.executable, ROOT / "examples" / name, *arguments]
    return subprocess.check_output(command, cwd=folder, text=True, timeout=240)


@pytest.mark.slow
def test_digits_agrees_with_scikit_learn(tmp_path):
    lines = run("digits.py", tmp_path, "--epochs", "2", "--plot", "curves.png").splitlines()[-4:]
    rows = {line.split()[0]: [float(cell) for cell in line.split()[1:]] for line in lines}
    assert all(logfix == pytest.approx(independent, abs=2e-4) for _, logfix, independent, *_ in rows.values())
    assert rows["train_loss_step"][0] != rows["train_loss_step"][1]
    assert rows["val_loss"][3:] == [21, 1]
    assert (tmp_path / "curves.png").stat().st_size > 10_000


@pytest.mark.slow
def test_readme_shows_the_real_report(tmp_path):
    def without_figures(text):
        return re.sub(r"\d+\.\d+", "N", text.replace(f"{ROOT}/", ""))

    report = run("mistakes.py", tmp_path).strip()
    assert report.count("warning[") == 3
    assert without_figures(report) in without_figures((ROOT / "README.md").read_text())
