"""Puts a training stage's state into the form in which a checkpoint keeps it."""

from collections.abc import Container
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from lightning_logfix._checkpoint.arrays import from_plain, to_plain
from lightning_logfix._checkpoint.state import (
    ALL_BATCH_KEYS,
    ALL_END_KEYS,
    BATCH_END_KEYS,
    METRIC,
    Progress,
    Published,
    RankSteps,
    RankSums,
)
from lightning_logfix._engine.correct_weights_and_metrics import MetricCorrections
from lightning_logfix._engine.stages.epoch_state import IN_BATCH, Changing, Phase
from lightning_logfix._engine.stages.evaluation import EvaluationStage
from lightning_logfix._engine.stages.training import TrainingStage
from lightning_logfix._output.trainer_metrics import MetricDicts
from lightning_logfix._reduce.batches_to_steps import newest, to_step_values
from lightning_logfix._reduce.device_transfers import Device
from lightning_logfix._torchmetrics import state as metric_state
from lightning_logfix._types.trainer_records import SaveMoment


class StoppedEpoch(NamedTuple):
    """An epoch that ended before its last batch, with each rank's sums."""

    batches: int
    sums: list[RankSums]
    complete: bool  # else it has this rank's only


def own_sums(stage: TrainingStage, corrections: MetricCorrections, moment: SaveMoment) -> RankSums:
    """Return this rank's totals and Metric states for the epoch so far."""
    stage.fetch_totals()
    epoch, usage, logged = stage.epoch, stage.epoch.usage, [entry.key for entry in stage.metrics.in_epoch()]
    paths = sorted((usage.all_trained() | {key.metric or "" for key in logged}) & usage.metrics.keys())
    in_batch = stage.phase in IN_BATCH
    owed = in_batch and not stage.at.batch_trained
    cut_short = stage.phase is Phase.BATCH and not owed and (moment.abrupt or moment.before_batch_end)
    # A resume can leave out a batch's second run, but it cannot finish a batch.
    unfinished = usage.unfinished() & usage.updated_in_batch() if owed else usage.unfinished() if cut_short else set()
    metrics, means = {}, {}
    for path in paths:
        if not moment.in_metric and path not in unfinished:
            with suppress(TypeError):  # it holds objects that a checkpoint must not
                metric = usage.metrics[path]
                aside = corrections.run.sharing.trainings_state(metric)
                state = metric_state.copied(aside, "cpu") if aside else metric_state.snapshot(metric, "cpu")
                metrics[path] = to_plain(state)
                if weighted := corrections.means.weighted(metric, state):
                    means[path] = list(map(float, weighted[""]["states"].values()))
    lost = [METRIC + path for path in paths if path not in metrics]
    if set(paths) - metrics.keys() - {key.metric for key in logged}:
        lost.append(ALL_END_KEYS)  # the user computes it, most likely there
    results, unsaved = corrections.saved_results()
    for key_id, score in stage.metrics.scores().items():
        with suppress(TypeError):
            if (batches := score.saved()) is not None:
                metrics[key_id] = to_plain(batches)
        # Its call may have been yet to come in a batch that will not run again.
        is_late = cut_short and score.key.hook == "on_train_batch_end" and key_id not in _logged_in_batch(stage)
        unsaved += [key_id] * (key_id not in metrics or is_late)
    return RankSums(
        totals={key.id: (key.reduction, total) for key, total in stage.totals().items()},
        nonfinite=dict(stage.unreported if stage.changing else stage.count_nonfinite()),
        logged=[key.id for key in logged],
        metrics=metrics,
        ahead=sorted(usage.updated_in_batch().intersection(metrics)) if owed else [],
        due=epoch.resumed.due | epoch.frequency.due(epoch.batches + (in_batch and not owed)),
        lost=lost + unsaved + (_yet_to_be_logged(stage) if cut_short else []),
        means=means,
        results=results,
    )


def _logged_in_batch(stage: TrainingStage) -> Container[str]:
    return stage.epoch.frequency.logged_in(stage.epoch.batches + 1)


def _yet_to_be_logged(stage: TrainingStage) -> list[str]:
    """Return the epoch keys of `on_train_batch_end` that this batch has not logged yet.

    In a run's first batch they are not known, so a mark stands for all of them.
    """
    if stage.next_step is None:
        return [BATCH_END_KEYS]
    logged = _logged_in_batch(stage)
    late = (key for key in stage.keys.local.values() if key.hook == "on_train_batch_end" and key.on_epoch)
    return [key.id for key in late if key.id not in logged and key.metric is None]


def own_progress(
    stage: TrainingStage,
    corrections: MetricCorrections,
    evaluation: EvaluationStage,
    stopped: StoppedEpoch | None,
    moment: SaveMoment,
    failed: bool,
) -> Progress:
    """Return this rank's part of a checkpoint.

    If the run has `failed`, a trained batch's step values have been written already.
    """
    at, epoch = stage.locate(), stage.epoch
    trained = stage.phase in IN_BATCH and at.batch_trained  # a resume will not run the open batch again
    closed = stage.phase > Phase.END_HOOKS or epoch.end_hooks_began
    torn = epoch.torn or stage.changing is Changing.EVERYTHING
    if closed:
        batches, sums, complete = stopped or (0, [], True)
        finished = stopped is None
    else:
        if trained and not torn:
            stage.commit_batch()
        batches, sums, complete = (
            _trained_batches(stage),
            [] if torn else [own_sums(stage, corrections, moment)],
            not torn,
        )
        finished = at.saw_all_batches if trained else epoch.finished
    ends_step = trained and not stage.loop.accumulating()
    steps = RankSteps() if torn or stage.changing else _own_steps(stage, ends_step, failed)
    next_step = at.step if stage.next_step is None else stage.next_step
    evaluated = {entry.key.metric or "" for entry in evaluation.metrics.entries.values()}
    nonfinite = {key.id: count for key, count in stage.nonfinite.counts.values()}
    progress = Progress(
        epoch=at.epoch,
        batches=batches,
        next_step=at.step + 1 if ends_step else next_step,
        closed=closed,
        finished=finished,
        validating=Phase.NOT_STARTED < evaluation.phase < Phase.WRITTEN and not evaluation.at.sanity,
        sums=sums,
        steps=[steps],
        withheld=[] if closed else sorted(epoch.resumed.withheld),
        # The module's own state may bring back what an open validation has put into these.
        evaluation_metrics=sorted(evaluated | epoch.usage.filled_by_validation()),
        nonfinite=nonfinite,
        records=corrections.saved_records(),
        trends=stage.trends.state(stage.steps.open),
    )
    used = [*nonfinite, *(point.key for point in steps.unwritten + steps.open), *progress.withheld]
    used += [key_id for part in sums for key_id in (*part.totals, *part.nonfinite, *part.logged, *part.due)]
    progress = replace(progress, keys=stage.keys.listed_and(used))
    return progress if complete else as_incomplete(progress)


def _trained_batches(stage: TrainingStage) -> int:
    """Count the batches that this epoch has trained, including those from before a resume."""
    if (stage.phase in IN_BATCH or stage.changing or stage.epoch.torn) and not stage.at.batch_trained:
        return stage.loop.batch_idx()
    return stage.epoch.batch_idx + 1 if stage.phase in IN_BATCH or stage.epoch.batches else 0


def _own_steps(stage: TrainingStage, ends_step: bool, failed: bool) -> RankSteps:
    if (wanted := stage.wanted_steps()) is None:
        return RankSteps()
    stage.read_steps(wanted)
    unwritten, opened = list(stage.unwritten.points), []
    if (step := stage.steps.open) is not None:
        owed = stage.epoch.batches + 1 if stage.phase in IN_BATCH and not stage.at.batch_trained else None
        step = replace(step, batches=[values for values in step.batches if values.order != owed])
        fresh = to_step_values([newest([step], wanted)], stage.skip) if step.batches else []
        opened = list({**step.earlier, **{point.key: point for point in fresh}}.values())
    if not ends_step:
        return RankSteps(unwritten, opened)
    # If a write is due, it follows at once, and the resumed run must not make it again.
    return RankSteps([] if stage.write_is_due() or failed else stage.unwritten.condensed(unwritten + opened))


def read_published(dicts: MetricDicts, device: Device) -> Published:
    """Read the scalars in the Trainer's three dicts, for a checkpoint."""

    def scalars(entries: dict[str, object]) -> dict[str, Tensor]:
        return {name: v for name, v in entries.items() if type(name) is str and isinstance(v, Tensor) and not v.ndim}

    both = scalars(dicts.callback), scalars(dicts.logged)
    numbers = iter(device.read([tensor for entries in both for tensor in entries.values()]))
    callback, logged = ({n: (next(numbers), str(v.dtype).removeprefix("torch.")) for n, v in e.items()} for e in both)
    bar = {name: v for name, v in dicts.bar.items() if type(name) is str and (type(v) is int or type(v) is float)}
    return Published(callback, logged, bar)


def without_sums(stage: TrainingStage) -> Progress:
    """Return a progress with only the loop's position, for when the sums cannot be saved."""
    at = stage.loop.position()
    batches = stage.loop.batch_idx() + at.batch_trained if stage.phase < Phase.END_HOOKS else 0
    return as_incomplete(Progress(at.epoch, batches, stage.next_step or at.step, steps=[RankSteps()]))


def add_results(progress: Progress, stage: TrainingStage, corrections: MetricCorrections) -> None:
    """Add the results of `over_epoch` to a checkpoint from after an epoch's last batch.

    The resumed run would not see the function in time to compute them.
    """
    if progress.finished and progress.complete and not progress.closed:
        for key_id, score in stage.metrics.scores().items():
            states = [part.metrics.get(key_id) for part in progress.sums]
            if any(states) and not any(key_id in part.lost for part in progress.sums):
                result = score.result_for_checkpoint(from_plain(states), corrections.run.copies)
                for state in filter(None, states):
                    state[""]["extras"] = {} if result is None else {"resumed": result}


def as_rank_alone(own: Progress) -> Progress:
    """Make one rank's part a checkpoint of its own.

    It is incomplete unless the epoch is closed, whose values already cover all ranks.
    """
    synced = {key.id for key in own.keys if key.shares_steps}
    steps = [
        RankSteps(*([p for p in points if p.key not in synced] for points in (part.unwritten, part.open)))
        for part in own.steps
    ]
    return replace(own if own.closed else as_incomplete(own), steps=steps)


def as_incomplete(own: Progress) -> Progress:
    """Mark the progress as incomplete, so that a resume publishes no partial value of this epoch."""
    withheld = set(own.withheld)
    if own.batches:
        # A value from the epoch-end hooks may come out of a Metric.
        from_metrics = not own.sums or any(part.metrics for part in own.sums)
        withheld |= {ALL_BATCH_KEYS, *([ALL_END_KEYS] if from_metrics else [])}
    return replace(own, complete=False, withheld=sorted(withheld))


def joined(own: Progress, parts: list[Progress]) -> Progress:
    """Join the parts of all ranks. If one is incomplete or covers other batches, use this rank's alone."""
    if (
        any(not part.complete and not own.closed for part in parts)
        or len({(p.epoch, p.batches, p.closed) for p in parts}) > 1
    ):
        return as_rank_alone(own)
    return replace(
        own,
        keys=list({key.id: key for part in (*parts, own) for key in part.keys}.values()),
        withheld=own.withheld if own.closed else sorted({mark for part in parts for mark in part.withheld}),
        steps=[part.steps[0] for part in parts],
        counters=[next(iter(part.counters), {}) for part in parts],
        guessed=[],
        sums=own.sums if own.closed else [part.sums[0] for part in parts],
    )
