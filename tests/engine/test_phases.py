"""The moves that a stage may make from one phase to the next."""

from itertools import pairwise

import pytest
from driver import Fit, batch, epoch_end

from lightning_logfix import LogFixWarning
from lightning_logfix._engine.stages.epoch_state import MOVES, Phase

EPOCH_END = "END_HOOKS VALUES_FINAL WRITTEN"


@pytest.mark.parametrize(
    "path",
    [
        pytest.param(f"NOT_STARTED START_HOOKS BATCH BETWEEN_BATCHES {EPOCH_END} START_HOOKS", id="two epochs"),
        pytest.param(f"START_HOOKS {EPOCH_END}", id="no batches"),
        pytest.param("START_HOOKS SKIPPED_BATCH BETWEEN_BATCHES BATCH", id="a resume repeats a batch"),
        pytest.param("BETWEEN_BATCHES BETWEEN_LOADERS BATCH BETWEEN_BATCHES BETWEEN_LOADERS END_HOOKS", id="loaders"),
    ],
)
def test_the_paths_of_lightnings_loops_are_allowed(path):
    moves = pairwise(Phase[name] for name in path.split())
    assert [(here, there) for here, there in moves if there not in MOVES[here]] == []


@pytest.mark.parametrize("start", Phase, ids=lambda phase: phase.name)
def test_from_any_phase_a_new_epoch_can_reach_every_other(start):
    reached = {start}
    for _ in Phase:
        reached |= {there for here in reached for there in MOVES[here]}
    assert reached >= set(Phase) - {Phase.NOT_STARTED}


@pytest.mark.parametrize(
    ("here", "there"),
    [
        ("NOT_STARTED", "BATCH"),
        ("BATCH", "BATCH"),
        ("BATCH", "END_HOOKS"),
        ("END_HOOKS", "BATCH"),
        ("END_HOOKS", "WRITTEN"),
        ("VALUES_FINAL", "BATCH"),
        ("WRITTEN", "WRITTEN"),
    ],
)
@pytest.mark.parametrize(("stage", "name"), [("training", "training"), ("evaluation", "validation")])
def test_a_move_that_is_not_allowed_is_a_fault_that_names_both_phases(faults, stage, name, here, there):
    stage = getattr(Fit([]).engine, stage)
    stage.phase = Phase[here]
    with pytest.warns(LogFixWarning, match=f"did not expect {name} to go from {here} to {there}"):
        stage.move_to(Phase[there])
    assert len(faults) == 1
    faults.clear()


def test_an_epoch_written_twice_is_a_fault_and_gives_no_second_row(faults):
    fit = Fit([batch(), epoch_end(t=7)])
    with pytest.warns(LogFixWarning, match="from WRITTEN to WRITTEN"):
        fit.engine.write_epoch()
    assert fit.points("t") == [(0, 7)]
    faults.clear()


def test_a_loop_that_starts_over_after_an_exception_forgets_the_cut_epoch():
    fit = Fit([batch(t=100)], {"t": {"on_step": False, "on_epoch": True}})
    fit.loop.index = -1
    fit.play([batch(t=1), batch(t=3), epoch_end()])
    assert [value for _, value in fit.points("t")] == [2]
