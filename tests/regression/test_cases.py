"""The fault cases, their isolation, and the docs that are generated from them."""

import json
import os
import time

import pytest
from support import NAMESPACE, ROOT

from lightning_logfix._regression import isolate, runner, versions
from lightning_logfix._regression.case import CASES


@pytest.mark.parametrize("name", [name for name in CASES if name != "A1b-inductor"])  # that one takes a C++ build
@pytest.mark.slow
def test_logfix_is_right(tmp_path, name):
    value, details = runner.outcome(CASES[name], NAMESPACE, True, tmp_path)
    assert runner.matches(value, CASES[name].right), details


def hang(lab):
    time.sleep(600)


def crash(lab):
    os._exit(3)


@pytest.mark.slow
def test_hangs_and_crashes_are_results(tmp_path):
    jobs = isolate.Job(crash, NAMESPACE, tmp_path), isolate.Job(hang, NAMESPACE, tmp_path, timeout=1)
    assert [isolate.run(job)[0].kind for job in jobs] == ["crashes", "hangs"]


def test_table_and_readme_summary_match_the_record():
    recorded = json.loads((ROOT / "tests" / "fixtures" / "stock_faults.json").read_text())
    assert (ROOT / "docs" / "versions.md").read_text() == versions.page(recorded)
    assert f"| stock | {' | '.join(map(str, versions.faults(recorded)))} |" in (ROOT / "README.md").read_text()
