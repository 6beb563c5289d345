"""Reads a training stage's state for a checkpoint."""

from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from lightning_logfix._checkpoint.state import ALL_BATCH_KEYS, ALL_END_KEYS, Progress, Published, RankSteps, RankSums
from lightning_logfix._engine.stage import EvaluationStage, TrainingStage
from lightning_logfix._engine.state import IN_BATCH, Phase
from lightning_logfix._metrics import state as metric_state
from lightning_logfix._output.trainer_metrics import MetricDicts
from lightning_logfix._reduce.device import Device
from lightning_logfix._reduce.steps import newest, to_step_values


class StoppedEpoch(NamedTuple):
    """An epoch that ended before its last batch, with each rank's sums."""

    batches: int
    sums: list[RankSums]


def own_sums(stage: TrainingStage) -> RankSums:
    stage.fetch_totals()
    usage, logged = stage.epoch.usage, [entry.key for entry in stage.metrics.in_epoch()]
    paths = sorted((usage.all_trained() | {key.metric or "" for key in logged}) & usage.metrics.keys())
    owed = stage.phase in IN_BATCH and not stage.at.batch_trained
    return RankSums(
        totals={key.id: (key.reduction, total) for key, total in stage.totals().items()},
        nonfinite=dict(stage.count_nonfinite()),
        logged=[key.id for key in logged],
        metrics={path: metric_state.snapshot(usage.metrics[path], "cpu") for path in paths},
        ahead=sorted(usage.updated_in_batch().intersection(paths)) if owed else [],
    )


def own_progress(
    stage: TrainingStage, evaluation: EvaluationStage, stopped: StoppedEpoch | None, interrupted: bool
) -> Progress:
    """This rank's part. After an exception, the step values of a trained batch have been written."""
    at, epoch, in_batch = stage.locate(), stage.epoch, stage.phase in IN_BATCH
    trained = in_batch and at.batch_trained
    ends_step = trained and not stage.loop.accumulating()
    if trained:
        stage.commit_batch()
    closed = stage.phase >= Phase.END_HOOKS
    if closed:
        batches, sums = stopped or (0, [])
        finished = stopped is None
    else:
        batches = epoch.batch_idx + (trained or not in_batch) if in_batch or epoch.batches else 0
        sums = [own_sums(stage)]
        finished = batches > 0 and (trained or not in_batch) and at.saw_all_batches
    evaluated = {entry.key.metric or "" for entry in evaluation.metrics.entries.values()}
    return Progress(
        epoch=at.epoch,
        batches=batches,
        next_step=at.step + 1 if ends_step else at.step if stage.next_step is None else stage.next_step,
        closed=closed,
        finished=finished,
        validating=Phase.NOT_STARTED < evaluation.phase < Phase.WRITTEN and not evaluation.at.sanity,
        sums=sums,
        steps=[_own_steps(stage, in_batch and not trained, ends_step, interrupted)],
        keys=list(stage.keys),
        withheld=[] if closed else sorted(epoch.withheld),
        # The module's own state may bring back what an open validation has put into these.
        evaluation_metrics=sorted(evaluated | epoch.usage.filled_by_validation()),
        nonfinite={key.id: count for key, count in stage.nonfinite.counts.values()},
    )


def _own_steps(stage: TrainingStage, batch_is_owed: bool, ends_step: bool, interrupted: bool) -> RankSteps:
    if (wanted := stage.wanted_steps()) is None:
        return RankSteps()
    stage.unwritten.read(wanted)
    unwritten, opened = list(stage.unwritten.points), []
    if (step := stage.steps.open) is not None:
        owed = stage.epoch.batches + 1 if batch_is_owed else None
        step = replace(step, batches=[values for values in step.batches if values.order != owed])
        fresh = to_step_values([newest([step], wanted)], stage.skip) if step.batches else []
        opened = list({**step.earlier, **{point.key: point for point in fresh}}.values())
    if not ends_step:
        return RankSteps(unwritten, opened)
    # If a write is due, it follows at once, and the resumed run must not make it again.
    return RankSteps([] if stage.write_is_due() or interrupted else stage.unwritten.condensed(unwritten + opened))


def unlogged_tags(stage: TrainingStage) -> list[str]:
    """Epoch keys that the module's `on_train_batch_end` has yet to log for this batch."""
    logged = {call.signature.key for values in stage.epoch.open for call in values.layout.calls}
    late = (key for key in stage.keys.local.values() if key.hook == "on_train_batch_end" and key.on_epoch)
    return [key.tag for key in late if logged and key not in logged and key.metric is None]


def read_published(dicts: MetricDicts, device: Device) -> Published:
    def scalars(entries: dict[str, object]) -> dict[str, Tensor]:
        return {name: v for name, v in entries.items() if type(name) is str and isinstance(v, Tensor) and not v.ndim}

    both = scalars(dicts.callback), scalars(dicts.logged)
    numbers = iter(device.read([tensor for entries in both for tensor in entries.values()]))
    callback, logged = ({n: (next(numbers), str(v.dtype).removeprefix("torch.")) for n, v in e.items()} for e in both)
    bar = {name: v for name, v in dicts.bar.items() if type(name) is str and (type(v) is int or type(v) is float)}
    return Published(callback, logged, bar)


def as_incomplete(own: Progress) -> Progress:
    """One rank's part as a checkpoint of its own, from which no value of all ranks can be published."""
    synced = {key.id for key in own.keys if key.shares_steps}
    steps = [
        RankSteps(*([p for p in points if p.key not in synced] for points in (part.unwritten, part.open)))
        for part in own.steps
    ]
    withheld = set(own.withheld)
    if not own.closed and own.batches:
        # A value from the epoch-end hooks may come out of a Metric.
        withheld |= {ALL_BATCH_KEYS, *([ALL_END_KEYS] if own.sums[0].metrics else [])}
    return replace(own, complete=False, steps=steps, withheld=sorted(withheld))


def joined(own: Progress, parts: list[Progress]) -> Progress:
    """The parts of all ranks as one."""
    return replace(
        own,
        keys=list({key.id: key for part in (*parts, own) for key in part.keys}.values()),
        withheld=sorted({mark for part in parts for mark in part.withheld}),
        steps=[part.steps[0] for part in parts],
        sums=own.sums if own.closed else [part.sums[0] for part in parts],
    )
