"""Fix mode's evaluation stage: decides when step values, results and epoch values are written."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from torchmetrics import Metric

from lightning_logfix._engine.correct_weights_and_metrics import MetricCorrections
from lightning_logfix._engine.fix_mode.stage import FixingStage
from lightning_logfix._engine.fix_mode.training import FixingTraining
from lightning_logfix._engine.publish.publisher import Publisher
from lightning_logfix._engine.stages.epoch_state import Phase, Rollback
from lightning_logfix._engine.stages.evaluation import EvaluationStage
from lightning_logfix._engine.stages.interfaces import Inputs, Outputs
from lightning_logfix._output.place_and_write_rows import CallbackRows, Row, RowPlace
from lightning_logfix._reduce.reductions import REDUCTIONS
from lightning_logfix._torchmetrics import state as metric_state
from lightning_logfix._torchmetrics.tracker_sanity_check import TrackerSteps
from lightning_logfix._types import epoch_history
from lightning_logfix._types.events import Changed, EvaluationStepsWritten
from lightning_logfix._types.keys import Key
from lightning_logfix._types.packed_log_calls import BatchValues, Layout
from lightning_logfix._types.rank_message_topics import Topic
from lightning_logfix._types.sampler_padding import Repeats
from lightning_logfix._types.trainer_records import LoopPosition
from lightning_logfix._types.values import StepValue, plain

_STEPS_IN_A_WRITE = 32  # or those of a second. Each is still a point, but they share one read of the device.


@dataclass(frozen=True)
class _LoadersEnd:
    """What one rank tells the others after the last dataloader. Ranks may differ in which ones have batches."""

    batch_counts: dict[int, int]
    loaders_of: dict[str, set[int]]
    repeats: Repeats


def _ids(metrics: Iterable[Metric]) -> set[int]:
    return set(map(id, metric_state.holders(metrics)))


class FixingEvaluation(FixingStage, EvaluationStage):
    """Writes all batches' step values, and merges the epoch values before the epoch-end hooks read them."""

    def __init__(self, inputs: Inputs, outputs: Outputs, training: FixingTraining) -> None:
        self._exchange, self._writer, _, self._control = outputs
        EvaluationStage.__init__(self, inputs, training)
        self.corrections = MetricCorrections(self, outputs, training.corrections.run)
        self._sharing, self._trained = training.corrections.run.sharing, training.metrics
        self._x_axis = training.x_axis
        self._take_colliding_steps, self._write_training_steps = training.take_colliding_steps, training.write_points
        self._restored, self._counters = training.resumer.restored, training.counters
        self.publisher = Publisher(self, outputs, self._counters, self.corrections)
        self.padded_batches: dict[int, int] = {}  # by dataloader, the index of a batch that is all padding
        self.unpadded: set[int] = set()  # the dataloaders whose padding is left out
        self.repeats = Repeats()  # this rank's until the last dataloader has ended, and then all ranks'
        self._noted_layout: Layout | None = None
        self._tracked = TrackerSteps(())
        self._waiting = 0  # batches with step values since the last write
        self._last_waiting = 0, 0  # the dataloader and index of the last of those

    def locate(self) -> LoopPosition:
        if not super().locate().fitting:
            weights = self._control.tested_weights()
            self.at = self.at._replace(epoch=weights.epoch, step=weights.step)
        return self.at

    def start_epoch(self) -> None:
        super().start_epoch()
        self._waiting = 0
        self._sharing.start_evaluation(self.corrections.find_metrics(), self.at.sanity)
        if self.at.sanity and self.corrections.is_on:
            self._tracked = TrackerSteps(self._control.modules())

    def prepare_batch(self, is_first: bool) -> None:
        if is_first and self.corrections.is_on:
            own = [metric for key, metric, _ in self.metrics.in_epoch() if key.loader is not None and key.per_batch]
            self._sharing.start_loader(self.corrections.find_metrics(), own)
            self.corrections.start_batches(self.epoch.loader, 0)
        self.corrections.start_batch()

    def counts(self, loader: int, index: int) -> bool:
        """Tell whether this batch counts, which one that is all padding does not.

        Such a batch still runs, as the model may use collectives, but what it adds to a Metric is undone.
        """
        if self.padded_batches.get(loader) != index:
            return True
        metrics = {id(metric): metric for metric in (*self._control.all_metrics().values(), *self.metrics.objects())}
        self.epoch.rollbacks += [Rollback(m, metric_state.snapshot(m), index + 1) for m in metrics.values()]
        return False

    def commit_batch(self) -> None:
        if self.epoch.loader is not None:
            for values in self.epoch.open:
                if values.layout is not self._noted_layout:
                    self._noted_layout = values.layout
                    for call in values.layout.calls:
                        self.epoch.note_loader(call.signature.key)
        super().commit_batch()

    def add_values(self, values: Sequence[BatchValues]) -> None:
        super().add_values(values)
        if not self.at.sanity:
            place = self.epoch.loader or 0, self.epoch.batch_idx
            occasion = self.at.epoch * 2**32 + self._training.epoch.batches  # several may come within one step
            self._counters.own.add_calls(values, place, occasion)

    def take_callback_rows(self, rows: CallbackRows, by_epoch: bool) -> None:
        """Write the rows that callbacks have sent to the loggers, at the x of this batch's step values."""
        if not self.at.sanity:
            loader, index = self.epoch.loader or 0, self.epoch.batch_idx
            self._advance_axis({loader: index + 1})
            self._writer.write_callback_rows(rows, self.epoch.first_x[loader] + index, gap=1)

    def end_step(self) -> None:
        if (step := self.steps.seal()) is not None and step.batches:
            self.unwritten.add(step, self.publisher.wanted_steps())
            self._waiting, self._last_waiting = self._waiting + 1, (step.loader, step.x)
            is_due = self._waiting >= _STEPS_IN_A_WRITE or self._writer.save_is_due()
            if is_due or self.options.nonfinite == "raise":
                self.write_waiting_steps()
        self._writer.save_if_due()

    def write_waiting_steps(self) -> None:
        """Write this rank's own step values. Synced ones wait for the last batch, as the ranks' counts may differ."""
        has_own, self._waiting = self._has_own_steps(), 0
        if has_own:
            self.fetch_steps(self.publisher.wanted_steps())
            points, alone = self.unwritten.take(lambda key: not key.shares_steps), self._exchange.size == 1
            self._write_steps(self.publisher.merge_steps(points) if alone else points)
            if alone:
                self.nonfinite.stop_if_asked()

    def _has_own_steps(self) -> bool:
        own = (key.on_step and not (key.training or key.shares_steps) for key in self.keys)
        return bool(self._waiting and self._writer.sinks()) and any(own)

    def before_checkpoint(self, is_abrupt: bool) -> None:
        """Write the waiting steps, so that a resume goes on after them. Where a logger may be in use, keep their x."""
        if not is_abrupt:
            self.write_waiting_steps()
        elif self._has_own_steps():
            loader, index = self._last_waiting
            self._advance_axis({loader: index + 1})

    def _write_steps(self, points: list[StepValue], batches: Mapping[int, int] | None = None) -> None:
        if self._writer.sinks():
            points = self._counters.in_steps(points)
            self._advance_axis({point.loader: point.step + 1 for point in sorted(points, key=lambda p: p.step)})
            self._writer.write_evaluation_steps(points, self.epoch.first_x)
            self.audit.emit(EvaluationStepsWritten(points, batches))

    def _advance_axis(self, batches: Mapping[int, int]) -> None:
        """Move each dataloader's x past this many batches. It counts them whether they log or not."""
        axes, epoch = self._writer.axes, self.epoch
        for loader, count in batches.items():
            counter = f"{self.at.stage}:{loader}"
            if loader not in epoch.first_x:
                # A run that began without LogFix has used an unknown stretch of this axis.
                unknown = axes.step_axis_only and self.at.fitting
                used = self._control.stock_validation_batches(loader) if unknown else 0
                epoch.first_x[loader] = axes.counters.get(counter, used)
            axes.counters[counter] = max(axes.counters.get(counter, 0), epoch.first_x[loader] + count)

    def end_batches(self) -> None:
        self.leave_batch()
        self.write_waiting_steps()
        self.publisher.show_last_steps()
        self.end_loader()

    def end_loader(self) -> None:
        one_of_several = self.phase is Phase.BETWEEN_BATCHES and self.epoch.loader is not None
        if self.phase is Phase.BETWEEN_BATCHES:
            if self._exchange.size > 1 and self.corrections.is_on:
                self.metrics.note_filled(self.epoch.loader, self._sharing.filled_by_loader())
            apart = set(map(id, self._sharing.end_loader()))
            self.corrections.weigh_means(always=one_of_several)
            self.metrics.hold(lambda entry: entry.key.loader is not None and not apart.isdisjoint(_ids([entry.metric])))
            self._sharing.join_loaders()
        super().end_loader()
        self._noted_layout = None
        if one_of_several and self._exchange.size == 1:
            self.publisher.finalize(Topic.EVALUATION_BATCHES, (), None, batches_only=True)
        elif one_of_several:
            self.metrics.hold(lambda entry: entry.key.per_batch)

    def settle_batch_values(self) -> None:
        epoch = self.epoch
        self.unwritten.read(None if self.at.sanity else self.publisher.wanted_steps())
        own = _LoadersEnd(dict(epoch.batch_counts), dict(epoch.loaders_of), self.repeats)
        points, ends = self.publisher.finalize(Topic.EVALUATION_BATCHES, self.unwritten.take(), own)
        self.repeats = Repeats.merged([end.repeats for end in ends])
        self.move_to(Phase.END_HOOKS)
        points = self._counters.in_steps(points)
        for end in ends:
            for loader, count in end.batch_counts.items():
                epoch.batch_counts[loader] = max(count, epoch.batch_counts.get(loader, 0))
            for key_id, loaders in end.loaders_of.items():
                epoch.loaders_of[key_id] = loaders | epoch.loaders_of.get(key_id, set())
        self._write_steps(points, epoch.batch_counts)
        if self._writer.sinks() and not self.at.sanity:
            self._advance_axis(epoch.batch_counts)
        if last := {self.keys[point.key]: point.value for point in sorted(points, key=lambda p: (p.loader, p.step))}:
            self.publisher.entries.set_steps(list(last), self.device.upload([float(value) for value in last.values()]))
        self._control.set_evaluation_results([self._row_of(loader) for loader in sorted({0, *epoch.batch_counts})])
        self.publisher.stop_if_due()

    def _row_of(self, loader: int | None) -> Row:
        """Return one dataloader's values, or with None the epoch-level hooks', which Lightning adds to each."""
        numbers = {} if self.at.sanity else self.epoch.numbers()
        return {key.epoch_tag: plain(n) for key, n in numbers.items() if key.logger and loader in self._loaders(key)}

    def _loaders(self, key: Key) -> set[int] | set[None]:
        if not key.per_batch:
            return {None}
        return self.epoch.loaders_of.get(key.root, {0}) if key.loader is None else {key.loader}

    def end_epoch_hooks(self) -> None:
        colliding = self._take_colliding_steps() if self.at.fitting and not self.at.sanity else []
        self._write_training_steps(self.publisher.finalize(Topic.EVALUATION_HOOKS, colliding, None)[0])
        if not self.at.sanity:
            epoch_history.record(
                self.history, self.epoch.numbers(), self.at.epoch, self.at.step, self.may_be_repeated()
            )
            self._restored.expire("evaluation")
            if self.unpadded:
                self._note_unpadded()
        self.report_hooks_ended(list(self.epoch.values))
        self.publisher.report_epoch()
        self.publisher.stop_if_due()

    def _note_unpadded(self) -> None:
        computed = self.corrections.computed_metrics()
        for key in self.epoch.numbers():
            moves = key.metric or key.id in computed or (key.per_batch and REDUCTIONS[key.reduction].additive)
            if moves and (key.loader is None or key.loader in self.unpadded):
                self.audit.emit(Changed(key.tag, "padding", "padded samples count once"))

    def hook_results(self) -> Row:
        """Return what the epoch-level hooks have logged, for the results of `validate` and `test`."""
        return self._row_of(None) if self.phase is Phase.VALUES_FINAL else {}

    def write_epoch(self) -> None:
        super().write_epoch()
        self._write_row()

    def _write_row(self) -> None:
        if not self.at.sanity:
            self._writer.write_epoch(self.publisher.epoch_row(), self._row_place(), self._axis_epoch)
        self.nonfinite.warn_of_skipped(final=False)

    def _row_place(self) -> RowPlace:
        if self.at.fitting:
            return RowPlace(self._x_axis.now(self.at.step), self.at.epoch, "evaluation")
        weights = self._control.tested_weights()
        return RowPlace(weights.x, weights.epoch, "evaluation", weights.from_checkpoint, outside_fit=True)

    def _axis_epoch(self, tag: str) -> int | None:
        at, axes = self.at, self._writer.axes
        if at.fitting:
            return None if at.validates_in_mid_epoch else axes.on_epochs(tag, at.epoch, "validation", in_fit=True)
        if at.stage == "validation" and at.global_step == 0 and not at.from_checkpoint:
            return axes.on_epochs(tag, -1, "alone", in_fit=False)  # epoch 0 belongs to the fit that may follow
        return axes.after_fit(tag, at.epoch, self.options.epoch_axis == "epoch")

    def write_last_hooks(self) -> None:
        """Write what `on_test_end`, or `on_validation_end` outside a fit, has logged."""
        if self.phase is Phase.WRITTEN and not self.at.fitting:
            self.publisher.write_last_hooks(self._row_place, self.at.step)

    def end_epoch(self) -> None:
        self.corrections.end_epoch()
        self.publisher.end_epoch()
        self._counters.own.fetch()
        self._counters.own.forget_steps(False, None)
        self._tracked.take_back()
        # Stock's reset would cost training a Metric that this stage has only read.
        metrics, is_last = self.corrections.find_metrics(), self._training.at.epoch_is_over
        kept = _ids(self.metrics.objects())
        kept &= kept if is_last else _ids(self._trained.objects())
        self._sharing.end_evaluation(metrics, kept, self.at.fitting)
        super().end_epoch()

    def rescue(self) -> None:
        """Write the complete values that are still unwritten after an exception, without the other ranks."""
        if self.at.sanity:
            return
        if (step := self.steps.seal()) is not None:
            self.unwritten.add(step, self.publisher.wanted_steps())
        self.unwritten.read(self.publisher.wanted_steps())
        self._waiting = 0
        self._write_steps(self.unwritten.take(lambda key: not key.shares_steps))
        if self.phase in (Phase.END_HOOKS, Phase.VALUES_FINAL):
            self._write_row()
