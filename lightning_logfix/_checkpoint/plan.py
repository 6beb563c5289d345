"""Decides what a resume does with the saved progress, from that and from where Lightning resumes.

That place differs by release and by the hook that saved: the same batch again, the next one, a validation,
the epoch's end, or the next epoch without this one's end.
"""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from lightning_logfix._checkpoint.arrays import from_plain
from lightning_logfix._checkpoint.state import ALL_BATCH_KEYS, Progress, SavedResult
from lightning_logfix._reduce.merge_steps_on_host import merge_step_values
from lightning_logfix._reduce.reductions import REDUCTIONS
from lightning_logfix._types.keys import Key
from lightning_logfix._types.mesh import Mesh
from lightning_logfix._types.metric_state import MetricState
from lightning_logfix._types.values import NonFiniteCount, StepValue, Total

_EARLIER = "a part of it was lost before the checkpoint, as by an earlier resume"
_INCOMPLETE = (
    "the checkpoint's sums are incomplete: it was saved without the other ranks, as after an exception or from a"
    " signal handler, or while they were being changed"
)
_LOST = "the checkpoint was saved before the batch had ended, or could not hold its state"


class ResumePoint(NamedTuple):
    """Where Lightning resumes, and on which rank."""

    epoch: int
    batch_idx: int | None  # None at a validation, or at the epoch's end
    loaders_have_state: bool = False
    rank: int = 0
    mesh: Mesh = Mesh()


@dataclass
class ResumePlan:
    """This rank's share of the saved progress.

    `action` is "keep" if the epoch goes on, "finish" if Lightning skips its end, and else "drop".
    """

    action: Literal["keep", "finish", "drop"]
    unwritten: list[StepValue]
    open: list[StepValue] = field(default_factory=list)
    replay_below: int = 0  # batches with a lower index are in the sums, and must not count again
    withheld: dict[str, str] = field(default_factory=dict)  # with the reason
    totals: dict[str, tuple[str, Total]] = field(default_factory=dict)
    nonfinite: dict[str, NonFiniteCount] = field(default_factory=dict)
    metrics: dict[str, list[MetricState]] = field(default_factory=dict)  # to merge; a new rank gets none
    means: dict[str, list[list[float]]] = field(default_factory=dict)
    results: dict[str, list[SavedResult]] = field(default_factory=dict)
    without_results: set[str] = field(default_factory=set)  # keys of which a rank has totals, but no such state
    ahead: set[str] = field(default_factory=set)
    logged: list[str] = field(default_factory=list)
    due: dict[str, int] = field(default_factory=dict)  # as in `RankSums`, the earliest of all ranks


def plan_resume(saved: Progress, at: ResumePoint, skip_nonfinite: bool = False) -> ResumePlan | None:
    """Return this rank's plan, or None if it is too early to tell: some releases run a closed epoch's end again."""
    if saved.closed and at.batch_idx is None:
        return None
    continues = bool(at.batch_idx) if saved.closed else at.epoch == saved.epoch
    # Lightning runs at most one batch again. If the epoch has become shorter than the saved part, it starts over.
    starts_over = continues and at.batch_idx is not None and at.batch_idx < saved.batches - 1
    keys = {key.id: key for key in saved.keys}
    mine = at.mesh.inherited(at.rank, saved.mesh(at.mesh))
    steps = [saved.steps[rank] for rank in mine if rank < len(saved.steps)]  # an incomplete one has only rank 0's
    plan = ResumePlan("drop", _steps([part.unwritten for part in steps], keys, skip_nonfinite))
    if starts_over or not saved.batches or not (continues or (saved.finished and not saved.closed)):
        return plan
    plan.action = "keep" if continues else "finish"
    if continues:
        plan.open = _steps([part.open for part in steps], keys, skip_nonfinite)
        # Also at a validation: before 2.5 one can come ahead of the batch that runs again.
        plan.replay_below = 0 if at.loaders_have_state else saved.batches
    plan.withheld = {mark: _INCOMPLETE if mark == ALL_BATCH_KEYS else _EARLIER for mark in saved.withheld}
    for part in saved.sums:
        plan.withheld = dict.fromkeys(part.lost, _LOST) | plan.withheld
        for key_id, due in part.due.items():
            plan.due[key_id] = min(filter(None, (due, plan.due.get(key_id))), default=0)
    plan.metrics = {path: [] for part in saved.sums for path in part.metrics}
    plan.logged = list(dict.fromkeys(key_id for part in saved.sums for key_id in part.logged))
    for order, part in enumerate(saved.sums[rank] for rank in mine if rank < len(saved.sums)):
        plan.ahead.update(part.ahead)
        for path, state in part.metrics.items():
            plan.metrics[path].append(from_plain(state))
        for path, sums in part.means.items():
            plan.means.setdefault(path, []).append(sums)
        for key_id, result in part.results.items():
            plan.results.setdefault(key_id, []).append(from_plain(result))
        plan.without_results |= part.totals.keys() - part.results.keys()
        for key_id, count in part.nonfinite.items():
            plan.nonfinite[key_id] = count.plus(plan.nonfinite.get(key_id))
        for key_id, (reduction, total) in part.totals.items():
            if order == 0 or not keys[key_id].rank_zero_only:
                known = plan.totals.get(key_id, (reduction, Total()))[1]
                plan.totals[key_id] = reduction, REDUCTIONS[reduction].merge((known, total))
    return plan


def _steps(by_rank: list[list[StepValue]], keys: dict[str, Key], skip: bool) -> list[StepValue]:
    """Return the first rank's step values, with the synced ones of the others merged in."""
    same: dict[tuple[str, int], list[StepValue]] = {}
    for order, points in enumerate(by_rank):
        for point in points:
            if order == 0 or keys[point.key].shares_steps:
                same.setdefault((point.key, point.step), []).append(point)
    return [merge_step_values(keys[key_id], points, skip) for (key_id, _), points in same.items()]
