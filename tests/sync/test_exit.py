"""A rank that exits right after LogFix's last collective."""

import subprocess
import sys

import pytest
from support import NAMESPACE, ROOT


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="sets the priority of single threads")
def test_no_rank_aborts_while_gloo_still_holds_the_last_collective(tmp_path):
    command = [sys.executable, ROOT / "tests" / "sync" / "exiting.py", NAMESPACE, "3"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=240)
    assert done.stdout.splitlines() == ["0 0"] * 3, done.stderr
