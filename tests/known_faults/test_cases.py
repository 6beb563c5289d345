"""The fault cases, their isolation, and the docs that are generated from them."""

import json
import os
import time
from dataclasses import replace

import pytest
from support import NAMESPACE, ROOT, Faultless, fit, logs

from lightning_logfix._audit.rule import Rule
from lightning_logfix._audit.rules import RULES
from lightning_logfix._known_faults import isolate, runner, versions
from lightning_logfix._known_faults.case import CASES, Case
from lightning_logfix._types.events import EpochEnded


def outcome(case, folder):
    """The case runs in other processes, where the `faults` fixture hears nothing."""
    return runner.outcome(replace(case, program=Faultless(case.program)), NAMESPACE, True, folder)


@pytest.mark.parametrize("name", [name for name in CASES if name != "A1b-inductor"])  # that one takes a C++ build
@pytest.mark.slow
def test_logfix_is_right(tmp_path, name):
    value, details = outcome(CASES[name], tmp_path)
    assert runner.matches(value, CASES[name].right), details


def right_answer_with_a_broken_rule(lab):
    class Broken(Rule):
        name = "broken"

        def on_epoch_ended(self, event: EpochEnded):
            raise ZeroDivisionError

    if lab.rank == lab.ranks - 1:
        RULES[Broken.name] = Broken
    fit(lab, logs(), [7])
    return lab.values("t")


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.slow
def test_a_rule_that_crashes_on_any_rank_fails_the_case(tmp_path, ranks):
    case = Case("broken", right_answer_with_a_broken_rule, [7], ranks, needs=None, patience=40)
    value, details = outcome(case, tmp_path)
    assert not runner.matches(value, case.right)
    assert "audit check 'broken' failed" in details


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
    assert (ROOT / "docs/reference/versions.md").read_text() == versions.page(recorded)
    assert f"| stock | {' | '.join(map(str, versions.faults(recorded)))} |" in (ROOT / "README.md").read_text()
