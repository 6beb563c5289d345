"""Fix mode's training stage: decides when step values and epoch values are written."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from lightning_logfix._engine.correct_weights_and_metrics import MetricCorrections, RunMetrics
from lightning_logfix._engine.fix_mode.stage import FixingStage
from lightning_logfix._engine.publish.background_write import BackgroundWrite
from lightning_logfix._engine.publish.cumsum_over_ranks import Counters
from lightning_logfix._engine.publish.publisher import Publisher
from lightning_logfix._engine.publish.x_axis import XAxis
from lightning_logfix._engine.resume.loading import Resumer
from lightning_logfix._engine.resume.restored_values import Source
from lightning_logfix._engine.resume.saving import StoppedEpoch, own_sums
from lightning_logfix._engine.stages.atomic_changes import changes_everything, changes_step_values
from lightning_logfix._engine.stages.base import Wanted
from lightning_logfix._engine.stages.epoch_state import IN_BATCH, Phase
from lightning_logfix._engine.stages.interfaces import Inputs, Outputs
from lightning_logfix._engine.stages.training import TrainingStage
from lightning_logfix._output.background import BackgroundWriter
from lightning_logfix._output.place_and_write_rows import CallbackRows, Row, RowPlace
from lightning_logfix._reduce.cumsum_on_this_rank import CounterUpdate, OwnCounters
from lightning_logfix._types import epoch_history
from lightning_logfix._types.counters import SAMPLES
from lightning_logfix._types.events import ValidationStarted
from lightning_logfix._types.keys import Key
from lightning_logfix._types.packed_log_calls import BatchValues
from lightning_logfix._types.rank_message_topics import Topic
from lightning_logfix._types.trainer_records import SaveMoment
from lightning_logfix._types.values import StepValue


@dataclass(frozen=True)
class _BatchesEnd:
    """What one rank tells the others when an epoch's batches are over."""

    stopped: bool  # before its last batch, so a resume may yet finish it
    late_hooks: bool  # one rank alone may have a bar


class FixingTraining(FixingStage, TrainingStage):
    """Writes step values every `log_every_n_steps`, and one row at each epoch's end."""

    def __init__(self, inputs: Inputs, outputs: Outputs) -> None:
        super().__init__(inputs)
        self._exchange, self._writer, _, self._control = outputs
        own = OwnCounters(self.device, self.skip, self.options.is_x_axis)
        self.counters = Counters(own, self.keys, self._exchange.size)
        self.corrections = MetricCorrections(self, outputs, RunMetrics(inputs.metric_calls, self.keys.mesh))
        self.publisher = Publisher(self, outputs, self.counters, self.corrections)
        self.resumer = Resumer(self, outputs, self.counters, self.corrections, self._write_skipped_epoch)
        self.x_axis = XAxis(self.options.x_axis, self.counters, self.audit.emit)
        self._callback_rows: dict[int, dict[int, Row]] = {}  # by step and logger, until that step is written
        self.stopped: StoppedEpoch | None = None
        self._written_step = -1

    def wanted_steps(self) -> Wanted | None:
        if self.loop.log_every_n_steps() == 0:
            return (lambda key: key.logger and key.shares_steps) if self.publisher.interval else None
        if (wanted := self.publisher.wanted_steps()) and self.publisher.interval == 0:
            return lambda key: wanted(key) and not key.shares_steps  # rank 0 sends none, so a merge would lack its part
        return wanted

    def start_epoch(self) -> None:
        if self.phase is Phase.START_HOOKS:  # those of training are over, and the first epoch's follow
            self.resumer.put_records_back()
        super().start_epoch()
        self.corrections.run.sharing.start_training(self.corrections.find_metrics())

    def prepare_batch(self, index: int, is_first: bool) -> None:
        if self.resumer.start_batch(index) or is_first:
            self.epoch.usage.watch(self._control.metrics())
            self.corrections.find_metrics()
            self.corrections.start_batches(None, index if self._control.loaders_have_state() else 0)
        self.corrections.start_batch()
        if self.epoch.usage.metrics:
            self.epoch.usage.start_batch()

    def add_values(self, values: Sequence[BatchValues]) -> None:
        super().add_values(values)
        if self.phase in IN_BATCH:
            self.counters.own.add_calls(values, (0, self.step))
        else:
            self.counters.own.add_calls(values, (0, self.next_step or self.at.step), occasion=self.at.epoch)

    def commit_batch(self) -> None:
        step = self.steps.open
        if self.options.x_axis == "samples" and self.phase is Phase.BATCH and (step is None or step.ran):
            self._count_samples()
        super().commit_batch()

    def _count_samples(self) -> None:
        """Add this batch to the count of samples. It counts once, even if a checkpoint commits it before its end."""
        epoch = self.epoch
        if epoch.counted == epoch.batch_idx:
            return
        # A logged `batch_size` comes last, as it may be a count of tokens.
        given = (
            v.sizes[call.size_at] for v in epoch.open for call in v.layout.calls if call.signature.sizing == "number"
        )
        found = self._control.samples_in(self.capture.batch, self.corrections.sizes)
        if (count := found or next(given, None)) is not None:
            earlier, self.resumer.uncounted_batches = self.resumer.uncounted_batches, 0
            epoch.counted = epoch.batch_idx
            self.counters.own.add(CounterUpdate(SAMPLES, "sum", None, (0, self.step), count * (earlier + 1)))

    def take_callback_rows(self, rows: CallbackRows, by_epoch: bool) -> None:
        """Take the rows that callbacks have sent to the loggers: write an epoch's now, and hold a step's.

        A step's rows wait for its x, which includes the step, and its micro-batches leave one row.
        """
        step, in_batch = self.loop.step(), self.phase in IN_BATCH
        if self.phase is Phase.SKIPPED_BATCH or (not in_batch and self.resumer.continues_epoch()):
            return  # they were written before the resume
        if by_epoch:
            self._writer.write_callback_rows(rows, self.x_axis.now(step), epoch=self.at.epoch)
            return
        for logger, row in rows.items():
            self._callback_rows.setdefault(step, {}).setdefault(logger, {}).update(row)

    def share_step(self) -> None:
        """Gather the step's `sync_dist` values in one collective, so that a later read needs none."""
        if not self.loop.accumulating():
            self.collect()
            self._share()

    def _share(self) -> None:
        totals = partial(self.counters.tensor, open_batch=self.epoch.open, alone=True)
        self.publisher.synced.share(self.steps, totals, self.step, self.at.epoch)

    def exchanges_after_batch(self) -> bool:
        """Tell whether the ranks exchange values at this step's end, or at the epoch's. All ranks answer alike."""
        interval = self.publisher.interval
        return interval is None or self.write_is_due(interval) or self.loop.saw_all_batches()

    def end_step(self) -> None:
        if self.step_has_ended:
            self.resumer.check_axis()
            publisher, alone = self.publisher, self._exchange.size == 1
            if not alone and publisher.interval is None:  # the ranks learn the interval, and each other's synced keys
                publisher.merge_steps()
                self._share_new_keys()
            own = self.write_is_due()
            together = own if alone else self.write_is_due(publisher.interval)
            if own and alone and self.options.nonfinite != "raise" and isinstance(self._writer, BackgroundWriter):
                write = self._hand_over()
                self._writer.submit(write.write, write.finish)
            elif own or together:
                self._write_steps(own, together)
        self._writer.save_if_due()

    @changes_step_values
    def _hand_over(self) -> BackgroundWrite:
        self._written_step = self.step
        return BackgroundWrite(self, self.counters, self._writer, self._take_ended_rows())

    @changes_step_values
    def _take_steps(self, own: bool = True, synced: bool = True) -> list[StepValue]:
        self.fetch_steps(self.wanted_steps())
        if synced:
            self._written_step = self.step
            self.publisher.synced.written()
        return self.unwritten.take(None if own and synced else lambda key: synced if key.shares_steps else own)

    def _write_steps(self, own: bool = True, together: bool = True) -> None:
        """Write the unwritten step values.

        Each rank writes its own by its own interval. The ranks exchange the synced ones by rank 0's.
        """
        points = self._take_steps(own, together)
        if together:
            points = self.publisher.merge_steps(points)
        else:
            self._guess_counters()
        self.report_write(self.write_points(points))
        if together:
            self.x_axis.check_course()
            self.counters.own.forget_steps(True, (0, self.step))
        if together and self.phase < Phase.END_HOOKS:
            self._share_new_keys()
        self.nonfinite.stop_if_asked()

    def write_points(self, points: Sequence[StepValue]) -> list[StepValue]:
        """Write step values, with the callbacks' rows of the steps that have ended. Return the values as written."""
        written, beside = self.counters.in_steps(points), self._take_ended_rows()
        self._writer.write_training_steps(written, self.x_axis.of_steps(written, beside), beside)
        return written

    def _take_ended_rows(self) -> dict[int, CallbackRows]:
        held, end = self._callback_rows, self.step + 1 if self.steps.open is None else self.steps.open.x
        return {step: held.pop(step) for step in list(held) if step < end}

    def _guess_counters(self) -> None:
        """Estimate the other ranks' counters, for a write without them."""
        self.counters.hear(self.counters.without_exchange(self.publisher.synced.rank_totals())[0])

    def _share_new_keys(self) -> None:
        if self.publisher.synced.adopt_agreed_keys():
            self._share()

    @changes_step_values
    def take_colliding_steps(self) -> list[StepValue]:
        """Take the unwritten step values that share a tag with an epoch value, and so must be written before it."""
        keys = [key for key in self.keys if key.logger]
        tags = {key.step_tag for key in keys if key.on_step and key.training}
        tags &= {key.epoch_tag for key in keys if key.on_epoch}
        if not tags:
            return []
        self.fetch_steps(self.wanted_steps())
        return self.unwritten.take(lambda key: key.step_tag in tags)

    @changes_everything
    def start_validation(self) -> None:
        self.resumer.apply(None)
        self.epoch.usage.pause_for_validation()
        self.publisher.show_last_steps()
        if self.locate().epoch_is_over:
            self.publisher.finalize(Topic.TRAINING_BATCHES, (), _BatchesEnd(False, False), final=False)
            for entry in self.metrics.entries.values():  # a validation hook may reset them
                if entry.stale and entry.key.per_batch:
                    entry.keep_state()
            self._expire_restored("training batches")
        self.audit.emit(ValidationStarted(self.at, self.epoch.numbers()))

    def end_validation(self) -> None:
        if self.epoch.batches:
            self.epoch.usage.watch(self._control.metrics())

    def end_batches(self) -> None:
        self._writer.drain()  # the audit hears of the writes ahead of the epoch's end
        self.report_write(self.write_points(self._finalize_batches()))
        self._writer.drain()
        if self.wanted_steps() is None:
            self.x_axis.check_course()
            self.counters.own.forget_steps(True, None)
        self.publisher.stop_if_due()

    @changes_everything
    def _finalize_batches(self) -> list[StepValue]:
        self.leave_batch()
        if (step := self.steps.open) is not None and not step.ran:
            self._callback_rows.pop(step.x, None)
        self.resumer.apply(None)
        self.report_batches_ended()
        publisher, epoch = self.publisher, self.epoch
        publisher.entries.clear()  # already shown, and must not be laid over a validation value of the same name
        publisher.show_last_steps()
        publisher.entries.retire()
        late = self._exchange.size == 1 or self._control.late_hooks_may_log()
        own = _BatchesEnd(not self.at.saw_all_batches, late)
        # When the run is known to end here, its last step goes out ahead of the epoch's row and checkpoint.
        points, ends = publisher.finalize(
            Topic.TRAINING_BATCHES, self._take_steps() if self.at.is_last_epoch else (), own
        )
        self.stopped = None
        if any(end.stopped for end in ends):
            sums = own_sums(self, self.corrections, SaveMoment())
            by_rank = self._exchange.collect(sums)
            self.stopped = StoppedEpoch(epoch.batch_idx + 1 if epoch.batches else 0, by_rank or [sums], bool(by_rank))
        self._expire_restored("training batches")
        epoch.late_hooks, epoch.row_at = any(end.late_hooks for end in ends), self.row_position()
        self.move_to(Phase.END_HOOKS)
        # Already now, for a checkpoint from a callback's hook.
        epoch_history.record(self.history, epoch.numbers(), *epoch.row_at)
        return points

    def _expire_restored(self, source: Source) -> None:
        """Remove the checkpoint's values for this source from the Trainer's dicts.

        Nothing goes if the resume went straight to the epoch's end. What this epoch logged before the resume stays.
        """
        epoch = self.epoch

        def is_spared(key: Key) -> bool:
            return epoch.is_withheld(key) or (key.root in epoch.resumed.due and key.root not in epoch.resumed.gone)

        if self.next_step is not None:
            self.resumer.restored.expire(source, is_spared)

    def start_end_hooks(self) -> None:
        self.epoch.end_hooks_began = True

    def end_callback_hooks(self) -> None:
        """Keep the state of the Metrics that the callbacks' epoch hooks have logged.

        In stock Lightning the progress bar's read computes them here, before the module's hook.
        """
        self.metrics.hold(lambda entry: not entry.key.per_batch)

    def end_module_hooks(self) -> None:
        points, _ = self.publisher.finalize(Topic.TRAINING_HOOKS, self.take_colliding_steps(), None)
        self.write_points(points)
        epoch_history.record(self.history, self.epoch.numbers(), *self.row_position())
        self._expire_restored("training hooks")
        if not self._control.validates():
            self.resumer.restored.expire("evaluation")
        self.report_hooks_ended(list(self.epoch.values))
        self.publisher.stop_if_due()

    def end_epoch_hooks(self) -> None:
        if self.phase is not Phase.VALUES_FINAL or self.epoch.late_hooks:
            self.end_module_hooks()
        self.publisher.report_epoch()

    def write_epoch(self) -> None:
        super().write_epoch()
        self._write_row()

    def _write_row(self) -> None:
        if self.epoch.row_at is not None:
            (epoch, step), self.epoch.row_at = self.epoch.row_at, None
            axes, row = self._writer.axes, self.publisher.epoch_row()
            at = RowPlace(self.x_axis.now(step), epoch, "training_epoch")
            self._writer.write_epoch(row, at, lambda tag: axes.on_epochs(tag, epoch, "training", True))
            self.nonfinite.warn_of_skipped(final=False)

    def _write_skipped_epoch(self, epoch: int, step: int) -> None:
        self.publisher.finalize(Topic.TRAINING_BATCHES, (), _BatchesEnd(False, False))
        epoch_history.record(self.history, self.epoch.numbers(), epoch, step)
        self.epoch.row_at = epoch, step
        self._write_row()

    def end_epoch(self) -> None:
        self.corrections.end_epoch()
        self.publisher.end_epoch()
        self.corrections.run.sharing.end_training_epoch()
        self.resumer.restored.renew(self.epoch.values)
        super().end_epoch()

    def end_training(self) -> None:
        self.resumer.apply(0)  # for a checkpoint from the last epoch's last batch
        self._write_steps()
        self._writer.save()
        self._writer.drain()
        self.publisher.entries.retire()

    def write_last_hooks(self) -> None:
        """Write what `on_train_end` or `on_fit_end` has logged."""
        epoch, step = self._control.tested_weights().epoch, max(self.loop.step(), self.resumer.saved_step, 1) - 1
        self.publisher.write_last_hooks(lambda: RowPlace(self.x_axis.now(step), epoch, "training_epoch"), step)
        self.corrections.end_epoch()
        self.publisher.end_epoch()
        super().end_epoch()

    def rescue(self) -> None:
        """Write the complete values that are still unwritten after an exception, without the other ranks."""
        in_batch, step = self.phase in IN_BATCH, self.steps.open
        with self.counters.tentative():  # the failed batch's values are written, but a resume may run it again
            self.counters.own.add_calls(self.epoch.open, (0, self.step))
            if self.options.x_axis == "samples" and self.phase is Phase.BATCH:
                self._count_samples()
            self._guess_counters()
            self._rescue_all_steps(in_batch)
        if in_batch or self.loop.accumulating():
            self.steps.open = step  # a checkpoint needs its micro-batches
        self._write_row()

    def _rescue_all_steps(self, in_batch: bool) -> None:
        if in_batch and self.loop.accumulating():
            self._rescue_steps()  # the open step lacks micro-batches, so it must not displace the last whole one
        self.seal_step()
        self._rescue_steps()

    def _rescue_steps(self) -> None:
        self.unwritten.read(self.wanted_steps())
        local = [point for point in self.unwritten.take() if not self.keys[point.key].shares_steps]
        synced = self.publisher.synced
        shared = [point for point in synced.points(synced.rounds) if point.step > self._written_step]
        self._written_step = max((point.step for point in shared), default=self._written_step)
        self.write_points(local + self.unwritten.condensed(shared))
