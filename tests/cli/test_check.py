"""The `check` command."""

import dataclasses
import json
import multiprocessing
import os
import subprocess
import sys

import pytest
from support import NAMESPACE

from lightning_logfix.__main__ import main
from lightning_logfix._known_faults import isolate
from lightning_logfix._known_faults.runner import CASES
from lightning_logfix._verify.isolation import rank_processes


@pytest.fixture
def check(monkeypatch, capsys):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    return lambda *arguments: (main(["check", "--namespace", NAMESPACE, *arguments]), capsys.readouterr())


@pytest.mark.slow
def test_command_prints_json_and_progress_and_leaves_nothing(tmp_path):
    (temporary := tmp_path / "temporary").mkdir()
    command = [sys.executable, "-m", "lightning_logfix", "check", "b1", "--json", "--namespace", NAMESPACE]
    environment = {**os.environ, "LOGFIX": "fix", "TMPDIR": str(temporary)}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=200)
    (case,) = json.loads(done.stdout)["cases"]
    assert (done.returncode, case["stock"], case["logfix"], case["status"]) == (0, [4, 8], [2.5, 6.5], "passed")
    assert "[1/1] B1 passed" in done.stderr
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


@pytest.mark.slow
def test_wrong_answer_fails_and_a_missing_tool_is_skipped(check, monkeypatch):
    monkeypatch.setitem(CASES, "B1", dataclasses.replace(CASES["B1"], right=[0, 0]))
    monkeypatch.setenv("CXX", "no-such-compiler")
    status, output = check("B1", "A1b-inductor")
    assert (status, output.out.splitlines()[-1]) == (1, "0 passed, 1 failed, 1 skipped")
    assert "LOGFIX IS WRONG" in output.out and "skipped: no C++ compiler" in output.out


@pytest.mark.slow
@pytest.mark.parametrize("has_loopback", [True, False])
def test_ranks_find_the_loopback_or_the_case_is_skipped(check, monkeypatch, has_loopback):
    names = ("no-such-0", *rank_processes._LOOPBACKS * has_loopback)
    monkeypatch.setattr(rank_processes, "_LOOPBACKS", names)
    monkeypatch.setattr(isolate, "_context", lambda: multiprocessing.get_context("fork"))  # so that ranks see them
    status, output = check("C1")
    assert (status, output.out.splitlines()[-1]) == (
        0,
        f"{has_loopback:d} passed, 0 failed, {1 - has_loopback} skipped",
    )
    assert has_loopback or "no loopback interface, by the name of 'no-such-0'" in output.out


def test_unknown_case_is_an_error(check, capsys):
    with pytest.raises(SystemExit):
        check("B99")
    assert "no case 'B99'" in capsys.readouterr().err
