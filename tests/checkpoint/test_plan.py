"""What a resume does with the saved progress, by docs/reference/checkpoints.md.

The table's last two rows leave no progress to plan with, and a changed `reduce_fx` or Metric shows only once the
run is under way. `test_resume.py` has those.
"""

from copy import deepcopy
from dataclasses import replace

import pytest
from plain_keys import key

from lightning_logfix._checkpoint.plan import ResumePoint, plan_resume
from lightning_logfix._checkpoint.state import ALL_BATCH_KEYS, Progress, RankSteps, RankSums
from lightning_logfix._types.mesh import Mesh
from lightning_logfix._types.values import NonFiniteCount, StepValue, Total

T = key()
SUMS = {T.id: ("mean", Total(1 + 2 + 6, 3))}
MID_EPOCH = Progress(epoch=1, batches=3, next_step=9, sums=[RankSums(SUMS)], keys=[T])
LAST_BATCH = replace(MID_EPOCH, finished=True)
CLOSED = Progress(epoch=1, batches=0, next_step=9, closed=True, finished=True, keys=[T])
STOPPED = replace(MID_EPOCH, closed=True)
CRASHED = replace(MID_EPOCH, complete=False, withheld=[ALL_BATCH_KEYS])

# The checkpoint, where Lightning goes on, the action, and the batches that count in the resumed epoch of five.
SITUATIONS = {
    "the dataloader has no state": (MID_EPOCH, ResumePoint(1, 3), "keep", [3, 4]),
    "the last batch runs again": (MID_EPOCH, ResumePoint(1, 2), "keep", [3, 4]),
    "a stateful dataloader gives a new batch the old index": (MID_EPOCH, ResumePoint(1, 2, True), "keep", [2, 3, 4]),
    "the epoch's end is skipped": (LAST_BATCH, ResumePoint(2, 0), "finish", [0, 1, 2, 3, 4]),
    "a crash in validation": (replace(MID_EPOCH, validating=True), ResumePoint(1, None), "keep", []),
    "a crash on several ranks": (CRASHED, ResumePoint(1, 3), "keep", [3, 4]),
    "max_steps stopped the epoch": (STOPPED, ResumePoint(1, 3), "keep", [3, 4]),
    "a stopped epoch is left": (STOPPED, ResumePoint(2, 0), "drop", [0, 1, 2, 3, 4]),
    "an unfinished epoch is left": (MID_EPOCH, ResumePoint(2, 0), "drop", [0, 1, 2, 3, 4]),
    "the epoch was over": (CLOSED, ResumePoint(2, 0), "drop", [0, 1, 2, 3, 4]),
    "a shorter epoch starts over": (MID_EPOCH, ResumePoint(1, 0), "drop", [0, 1, 2, 3, 4]),
}


@pytest.mark.parametrize(("saved", "at", "action", "counted"), SITUATIONS.values(), ids=SITUATIONS)
def test_which_sums_and_batches_count(saved, at, action, counted):
    plan = plan_resume(saved, at)
    to_run = [] if at.batch_idx is None else range(at.batch_idx, 5)
    assert plan.action == action
    assert plan.totals == ({} if action == "drop" else SUMS)
    assert [index for index in to_run if index >= plan.replay_below] == counted
    assert list(plan.withheld) == ([ALL_BATCH_KEYS] if saved is CRASHED else [])


def test_the_decision_waits_while_a_closed_epochs_end_runs_again():
    assert plan_resume(CLOSED, ResumePoint(1, None)) is None


def test_each_withheld_value_has_its_reason():
    plan = plan_resume(replace(CRASHED, withheld=[ALL_BATCH_KEYS, T.id]), ResumePoint(1, 3))
    assert "without the other ranks" in plan.withheld[ALL_BATCH_KEYS]
    assert "earlier resume" in plan.withheld[T.id]


def test_totals_keep_the_reduction_that_made_them_so_that_a_change_can_be_seen():
    saved = replace(MID_EPOCH, keys=[key(reduction="sum")])
    assert plan_resume(saved, ResumePoint(1, 3)).totals == {T.id: ("mean", (9, 3))}


@pytest.mark.parametrize(("at", "goes_on"), [(ResumePoint(1, 3), True), (ResumePoint(1, 0), False)])
def test_unwritten_steps_are_always_kept_and_an_open_step_only_if_it_goes_on(at, goes_on):
    whole, opened = StepValue(T.id, 8, 1, 0, 5, 2), StepValue(T.id, 9, 1, 0, 7, 1)
    plan = plan_resume(replace(MID_EPOCH, steps=[RankSteps([whole], [opened])]), at)
    assert (plan.unwritten, plan.open) == ([whole], [opened] if goes_on else [])


def on_three_ranks(logged):
    """The ranks have seen 1, 10 and 100; rank r has also seen r + 1 NaN, first in batch 2 - r."""
    sums = [
        RankSums(
            totals={logged.id: ("mean", Total(value, 1))},
            nonfinite={logged.id: NonFiniteCount(1, 8 - rank, 2 - rank, rank + 1)},
            metrics={"acc": {"": {"count": 3, "states": {"seen": value}, "extras": {}}}},
        )
        for rank, value in enumerate([1, 10, 100])
    ]
    steps = [RankSteps([StepValue(logged.id, 8, 1, 0, value, 1)]) for value in [1, 10, 100]]
    return replace(MID_EPOCH, sums=sums, steps=steps, keys=[logged])


@pytest.mark.parametrize("shares", [[[1, 10, 100]], [[1, 100], [10]], [[1], [10], [100]], [[1], [10], [100], []]])
def test_saved_ranks_are_dealt_out_to_the_new_ones(shares):
    for rank, share in enumerate(shares):
        plan = plan_resume(on_three_ranks(T), ResumePoint(1, 3, rank=rank, mesh=Mesh.data_parallel(len(shares))))
        assert plan.totals == ({T.id: ("mean", (sum(share), len(share)))} if share else {})
        assert [state[""]["states"]["seen"] for state in plan.metrics["acc"]] == share


def test_nonfinite_counts_add_up_and_keep_the_earliest_place():
    assert plan_resume(on_three_ranks(T), ResumePoint(1, 3)).nonfinite == {T.id: (1, 6, 0, 1 + 2 + 3)}


def test_a_key_of_rank_zero_takes_nothing_from_the_other_ranks():
    assert plan_resume(on_three_ranks(key(rank_zero_only=True)), ResumePoint(1, 3)).totals == {T.id: ("mean", (1, 1))}


@pytest.mark.parametrize(("sync_dist", "value"), [(True, 111 / 3), (False, 1)])
def test_only_synced_step_values_merge_over_the_saved_ranks(sync_dist, value):
    plan = plan_resume(on_three_ranks(key(on_step=True, sync_dist=sync_dist)), ResumePoint(1, 3))
    assert [(point.step, point.value) for point in plan.unwritten] == [(8, value)]


def test_planning_leaves_the_saved_progress_as_it_was():
    saved = on_three_ranks(key(on_step=True, sync_dist=True))
    before = deepcopy((saved.sums, saved.steps))
    plan_resume(saved, ResumePoint(1, 3))
    assert (saved.sums, saved.steps) == before
