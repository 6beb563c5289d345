"""Follows docs/adopting.md on the template example, with the package from a built wheel."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import NAMESPACE, RELEASE, ROOT

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif((NAMESPACE, RELEASE) != ("lightning.pytorch", (2, 6)), reason="once"),
]

PAGE = (ROOT / "docs" / "adopting.md").read_text()
SECTIONS = ["".join(re.findall(r"```console\n(.*?)```", part, re.DOTALL)).splitlines() for part in PAGE.split("\n## ")]
(CHECK,), (FIX, TRAIN), GATES, (AUDIT, FIX_MODE) = SECTIONS[1:]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder, pip = tmp_path_factory.mktemp("wheel"), [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", folder, ROOT], check=True)
    subprocess.run([*pip, "install", "--no-deps", "--target", folder / "site", *folder.glob("*.whl")], check=True)
    return folder / "site"


@pytest.fixture
def run(wheel, tmp_path):
    shutil.copy(ROOT / "examples" / "template.py", tmp_path / "train.py")
    (tmp_path / "pyproject.toml").write_text(re.search(r"```toml\n(.*?)```", PAGE, re.DOTALL)[1])
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST")}
    environment |= {
        "PATH": os.pathsep.join([str(wheel / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]]),
        "PYTHONPATH": os.pathsep.join([str(wheel), str(ROOT / "tests" / "startup")]),
        "MASTER_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    }

    def run(command):
        options = {"cwd": tmp_path, "env": environment, "capture_output": True, "text": True, "timeout": 200}
        done = subprocess.run(command, shell=True, **options)
        return done.returncode, done.stdout + done.stderr

    assert str(wheel) in run("python -c 'import lightning_logfix as p; print(p.__file__)'")[1]
    return run


def errors(output):
    """For each row of the example's tables, how far its first run is from scikit-learn."""
    rows = re.findall(r"^(?:val|test)/\w+ +([\d.]+) +[\d.]+ +([\d.]+)$", output, re.MULTILINE)
    return [abs(float(logged) - float(right)) for logged, right in rows]


def test_the_steps_end_with_right_numbers_and_gates_that_pass(run):
    status, output = run(CHECK)
    assert status == 1 and "4 findings" in output
    assert run(FIX)[0] == 0
    status, output = run(TRAIN)
    assert (status, errors(output)) == (0, [pytest.approx(0, abs=2e-5)] * 15)
    assert [run(gate)[0] for gate in GATES] == [0, 0]


def test_the_unedited_script_fails_the_gate_and_is_right_only_in_fix_mode(run):
    status, output = run(GATES[1].replace("--ranks 1", "--ranks 2"))
    assert status != 0 and "LogFixError" in output
    assert max(errors(run(AUDIT)[1])) > 1e-3 > 2e-5 > max(errors(run(FIX_MODE)[1]))
