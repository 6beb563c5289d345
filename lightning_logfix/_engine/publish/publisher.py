"""Fix mode: merges a stage's values over the ranks, and puts them into the Trainer's dicts."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Generic

from lightning_logfix._engine.correct_weights_and_metrics import MetricCorrections, RankCorrections
from lightning_logfix._engine.publish.cumsum_over_ranks import Counters
from lightning_logfix._engine.stages.base import Stage, Wanted
from lightning_logfix._engine.stages.interfaces import Outputs
from lightning_logfix._output.place_and_write_rows import Row, RowPlace
from lightning_logfix._output.trainer_metrics import TrainerMetrics
from lightning_logfix._reduce.batches_to_steps import Selection, newest, to_step_values, to_tensors
from lightning_logfix._reduce.reductions import REDUCTIONS
from lightning_logfix._sync.gather_each_step import SyncedSteps
from lightning_logfix._sync.merge import Column, SentSteps, columns_of, merged_number, merged_steps, once_per_replica
from lightning_logfix._torchmetrics.compute_across_ranks import MetricResults
from lightning_logfix._torchmetrics.logged_registry import SyncStatus
from lightning_logfix._types import epoch_history
from lightning_logfix._types.counters import RankCounters
from lightning_logfix._types.errors_and_warnings import LogFixError
from lightning_logfix._types.events import Changed, RankTotals
from lightning_logfix._types.keys import Key, ends_run
from lightning_logfix._types.rank_message_topics import Body, Topic
from lightning_logfix._types.values import EpochValue, NonFiniteCount, Number, StepValue, Total


@dataclass(frozen=True)
class RankValues(Generic[Body]):
    """What one rank has gathered since its last message. `extra` is the stage's own."""

    extra: Body
    interval: int = 0  # its `log_every_n_steps`
    totals: dict[str, Total] = field(default_factory=dict)
    metrics: dict[str, SyncStatus] = field(default_factory=dict)
    withheld: set[str] = field(default_factory=set)
    steps: SentSteps = field(default_factory=SentSteps)
    nonfinite: dict[str, NonFiniteCount] = field(default_factory=dict)
    counters: RankCounters = field(default_factory=dict)
    mends: RankCorrections = field(default_factory=RankCorrections)


class Publisher:
    """Merges one stage's values over the ranks, and keeps the Trainer's dicts up to date.

    `refresh` never starts a collective. `merge_steps` and `finalize` always do, on several ranks.
    """

    def __init__(self, stage: Stage, outputs: Outputs, counters: Counters, corrections: MetricCorrections) -> None:
        self._stage, self._counters, self._corrections = stage, counters, corrections
        self._exchange = outputs.exchange
        self._writer = outputs.writer
        self._metric_results = MetricResults(
            stage.metrics, stage.keys, stage.device, outputs.exchange, outputs.control.metrics, corrections.adopt
        )
        self.entries = TrainerMetrics(outputs.dicts)
        keep_all = stage.options.step_values != "latest"
        self.synced = SyncedSteps(outputs.exchange, stage.keys, stage.device, stage.skip, keep_all)
        self.interval: int | None = None  # rank 0's `log_every_n_steps` at the last exchange, which all ranks go by
        self._shown = self._shown_on_bar = 0  # the serial of the newest batch whose step values are in the dicts

    def wanted_steps(self) -> Wanted | None:
        """Return a filter for the keys whose step values a write needs, or None if it needs none.

        A rank without a logger still sends its synced values to those that have one.
        """
        if self._writer.sinks():
            return lambda key: key.logger
        return (lambda key: key.logger and key.shares_steps) if self._exchange.size > 1 else None

    def refresh(self, bar: bool = False) -> None:
        """Bring the Trainer's dicts up to date. Reads the device only for the bar, or for a hook's epoch values."""
        stage, steps = self._stage, self._stage.steps
        stage.collect()
        if self.synced.rounds:
            self._show_synced_steps(bar)
        if stage.epoch.hooks_logged:
            self._show_hook_values()
        if self._shown < steps.serial:
            selection = self.synced.without_synced(newest(steps.recent, since=self._shown))
            self._shown = steps.serial
            if selection:
                keys, values = to_tensors(selection, stage.device, stage.skip)
                self.entries.set_steps(keys, values[0], selection)
                if counted := [key for key in keys if key.reduction == "cumsum"]:
                    self.entries.set_steps(counted, self._counters.tensor(counted, stage.epoch.open))
        if bar and self._shown_on_bar < steps.serial:
            self._show_own_steps_on_bar()
            self._shown_on_bar = steps.serial
        self.entries.show()

    def _show_synced_steps(self, bar: bool) -> None:
        latest = self.synced.rounds[-1]
        if not latest.in_dicts:
            latest.in_dicts = True
            self.entries.set_steps(*self.synced.tensors())
        if bar and not latest.on_bar and any(key.prog_bar for key in latest.keys):
            latest.on_bar = True
            self._show_on_bar(self.synced.points([latest]))

    def _show_own_steps_on_bar(self) -> None:
        stage, found = self._stage, self._bar_steps()
        selection = {key: found[key] for key in stage.keys if key in found}  # in one order, whenever the bar draws
        self._show_on_bar(to_step_values([selection], stage.skip))
        if counted := [key for key in selection if key.reduction == "cumsum"]:
            for key, total in zip(counted, self._counters.tensor(counted, stage.epoch.open).tolist(), strict=True):
                self.entries.set_bar(key.step_tag, total)

    def _show_on_bar(self, points: list[StepValue]) -> None:
        for point in points:
            if (key := self._stage.keys[point.key]).prog_bar:
                self.entries.set_bar(key.step_tag, point.value)

    def _bar_steps(self) -> Selection:
        return self.synced.without_synced(newest(self._stage.steps.recent, lambda k: k.prog_bar, self._shown_on_bar))

    def _show_hook_values(self) -> None:
        """Put the values from epoch-level hooks into the dicts. They are this rank's until the next `finalize`."""
        stage = self._stage
        stage.epoch.hooks_logged = False
        stage.fetch_totals()
        keys = [key for key in map(stage.keys.__getitem__, stage.epoch.changed) if not key.per_batch]
        values = self._with_tensors({key: REDUCTIONS[key.reduction].result(stage.total(key.id)) for key in keys})
        values.update(self._metric_results.compute_locally(lambda key: key.hook.endswith("epoch_end")))
        stage.epoch.values.update(values)
        self.entries.set_epoch(values)

    def _with_tensors(self, numbers: Mapping[Key, Number]) -> dict[Key, EpochValue]:
        numbers = self._counters.in_epoch(numbers)
        tensors = self._stage.device.scalars(list(numbers.values()), [key.epoch_dtype for key in numbers])
        return dict(zip(numbers, map(EpochValue, numbers.values(), tensors), strict=True))

    def show_last_steps(self) -> None:
        """Publish the last step values, ahead of the epoch values that follow them."""
        self._stage.collect()
        if steps := dict.fromkeys(step for step, _ in self._bar_steps().values()):
            self._stage.fetch_totals(also=[values for step in steps for values in step.batches])
        self.refresh(bar=True)

    def merge_steps(self, points: Sequence[StepValue] = ()) -> list[StepValue]:
        """Return the step values, merged over the ranks where they are synced."""
        return self._send(Topic.WRITE, RankValues(None), points)[0]

    def finalize(
        self, topic: Topic, points: Sequence[StepValue], extra: Body, final: bool = True, batches_only: bool = False
    ) -> tuple[list[StepValue], list[Body]]:
        """Merge what was logged since the last call over the ranks, and publish the epoch values.

        Unless `final`, the epoch may still change, and only monitors get to see them. With `batches_only`,
        Metrics from epoch-level hooks wait for a later call. Returns the merged step values, and each rank's extra.
        """
        stage, epoch = self._stage, self._stage.epoch
        stage.collect()
        epoch.hooks_logged = False
        stage.fetch_totals()
        mends = self._corrections.own_part()
        totals, epoch.changed = {key_id: stage.total(key_id) for key_id in epoch.changed}, {}
        due = stage.metrics.due(batches_only)
        own = RankValues(extra, totals=totals, metrics=due, withheld=set(epoch.resumed.withheld), mends=mends)
        merged, sent = self._send(topic, own, points)
        if len(sent) < self._exchange.size:  # the others are out of reach
            sent = [own if rank == self._exchange.rank else RankValues(extra) for rank in range(self._exchange.size)]
        for rank, values in enumerate(sent):
            epoch.rank_totals.setdefault(rank, {}).update(values.totals)
            epoch.resumed.withheld |= values.withheld
        stage.review_restored()
        # This rank's keys come first, so that they keep the order in which they were logged.
        keys = map(stage.keys.__getitem__, dict.fromkeys(i for values in (own, *sent) for i in values.totals))
        by_rank = list(epoch.rank_totals.values())
        numbers = {key: n for key in keys if (n := merged_number(key, stage.keys, by_rank)) is not None}
        numbers = self._corrections.mended(numbers, [values.mends for values in sent])
        results, spoiled = self._metric_results.compute([values.metrics for values in sent], final, stage.at.sanity)
        if spoiled and not stage.at.sanity:
            stage.nonfinite.add_result(spoiled[0], stage.at.epoch)
        epoch.values |= self._with_tensors(numbers) | results
        if epoch.resumed.withheld or epoch.resumed.gone:
            epoch.values = {
                k: v for k, v in epoch.values.items() if not (epoch.is_withheld(k) or k.root in epoch.resumed.gone)
            }
        self.entries.set_epoch(epoch.values, monitors_only=not final)
        self.entries.show()
        return merged, [values.extra for values in sent]

    def _send(
        self, topic: Topic, own: RankValues[Body], points: Sequence[StepValue]
    ) -> tuple[list[StepValue], list[RankValues[Body]]]:
        stage, keys = self._stage, self._stage.keys
        if self._exchange.size == 1:
            stage.report_nonfinite(stage.take_nonfinite())
            return list(points), [own]
        synced = SentSteps.of([point for point in points if keys[point.key].shares_steps])
        own = replace(own, interval=stage.loop.log_every_n_steps(), steps=synced, nonfinite=stage.take_nonfinite())
        sent = self._exchange.send(topic, replace(own, counters=self._counters.own.fetch()))
        self._counters.hear([values.counters for values in sent])
        self.interval = sent[0].interval
        if keys.conflicts:
            raise LogFixError(next(iter(keys.conflicts.values())))
        for counts in once_per_replica([values.nonfinite for values in sent], keys.mesh):
            stage.report_nonfinite(counts)
        columns = columns_of([values.steps for values in sent])
        merged = merged_steps(keys, columns, len(sent), stage.options.step_values, stage.skip)
        if len({(values.steps.weights, values.steps.scales) for values in sent}) > 1:
            self._note_weighting(merged, columns, len(sent))
        return [point for point in points if not keys[point.key].shares_steps] + merged, sent

    def _note_weighting(self, merged: list[StepValue], columns: list[Column], ranks: int) -> None:
        """Report each mean that differs from stock Lightning's, which weighs the ranks' step values alike."""
        parts: dict[tuple[str, int, int], list[Number]] = {}
        for point, _, of_ranks, *_ in columns:
            parts.setdefault((point.key, point.loader, point.step), []).extend(of_ranks)
        for point in merged:
            key, values = self._stage.keys[point.key], parts[point.key, point.loader, point.step]
            if key.reduction == "mean" and abs(sum(values) / len(values) - point.value) > 1e-6 * abs(point.value):
                self._stage.audit.emit(Changed(key.tag, "ranks", f"merged over {ranks} ranks, each by its samples"))

    def epoch_row(self) -> Row:
        return {key.epoch_tag: number for key, number in self._stage.epoch.numbers().items() if key.logger}

    def write_last_hooks(self, place: Callable[[], RowPlace], step: int) -> None:
        """Write one row for the hooks that end a run, which come after the last epoch's row."""
        stage, axes = self._stage, self._writer.axes
        self.finalize(Topic.LAST_HOOKS, (), None)
        if not (numbers := {key: n for key, n in stage.epoch.numbers().items() if ends_run(key.hook)}):
            return
        at, by_epoch = place(), stage.options.epoch_axis == "epoch"
        epoch_history.record(stage.history, numbers, at.epoch, step, replace=False)
        row = {key.epoch_tag: number for key, number in numbers.items() if key.logger}
        self._writer.write_epoch(row, at, lambda tag: axes.after_fit(tag, at.epoch, by_epoch))
        for key in numbers:
            self._stage.audit.emit(Changed(key.tag, "refused", f"logged in `{key.hook}`, which stock refuses"))
        self.stop_if_due()

    def stop_if_due(self) -> None:
        """Raise a pending error of `over_epoch` or `nonfinite="raise"`.

        Call it after `finalize`, once the values are safe. All ranks raise alike.
        """
        failure, self._metric_results.failure = self._metric_results.failure, None
        if failure is not None:
            raise failure
        self._stage.nonfinite.stop_if_asked()

    def report_epoch(self) -> None:
        stage, numbers = self._stage, self._stage.epoch.numbers()
        stage.report_epoch(numbers, frozenset(self._corrections.made))
        self._corrections.note_copies()
        for key in numbers:
            if (
                key.reduction != "cumsum"
                and key.per_batch
                and (before := stage.epoch.resumed.restored.get(key.id))
                and self._matters(key, before[1])
            ):
                self._stage.audit.emit(Changed(key.tag, "resume", "carried through a resume"))
        if stage.epoch.resumed.withheld or stage.epoch.resumed.gone:
            for key in stage.keys:
                if (
                    key.training
                    and key.on_epoch
                    and (stage.epoch.is_withheld(key) or key.root in stage.epoch.resumed.gone)
                ):
                    self._stage.audit.emit(
                        Changed(key.tag, "resume", "withheld for the resumed epoch, of which it has a part")
                    )
        if self._exchange.size > 1 and not stage.at.sanity:
            stage.audit.emit(RankTotals(stage.at, list(stage.epoch.rank_totals.values()), numbers, stage.keys.mesh))

    def _matters(self, key: Key, before: Total) -> bool:
        """Tell whether the batches after the resume would by themselves have given another value, or none."""
        reduction, whole = REDUCTIONS[key.reduction], self._stage.total(key.id)
        is_same = math.isclose(reduction.result(before), reduction.result(whole), rel_tol=1e-6)
        if not reduction.additive:
            return is_same
        return whole.weight == before.weight or (not is_same if reduction.weighted else before.total != 0)

    def end_epoch(self) -> None:
        for metric in self._stage.metrics.objects():
            metric.reset()
        self.entries.retire()
