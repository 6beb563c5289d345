"""Restores the training stage from a checkpoint's progress."""

from collections.abc import Callable

from lightning_logfix._checkpoint.plan import ResumePlan, ResumePoint, plan_resume
from lightning_logfix._checkpoint.state import ALL_BATCH_KEYS, METRIC, Progress
from lightning_logfix._engine.correct_weights_and_metrics import MetricCorrections
from lightning_logfix._engine.publish.cumsum_over_ranks import Counters, shown_name
from lightning_logfix._engine.publish.x_axis import axis_names
from lightning_logfix._engine.resume.restored_values import RestoredValues
from lightning_logfix._engine.stages.epoch_state import Rollback, TrainingEpoch
from lightning_logfix._engine.stages.interfaces import Outputs
from lightning_logfix._engine.stages.training import TrainingStage
from lightning_logfix._reduce.batches_to_steps import Step
from lightning_logfix._torchmetrics import state as metric_state
from lightning_logfix._torchmetrics.mean_weights import is_plain_mean
from lightning_logfix._torchmetrics.resume_best_so_far import Records
from lightning_logfix._types import epoch_history
from lightning_logfix._types.errors_and_warnings import warn
from lightning_logfix._types.events import Changed
from lightning_logfix._types.keys import OVER_EPOCH


class Resumer:
    """Holds a checkpoint's progress until it is clear where Lightning resumes, and then applies it once.

    `write_epoch(epoch, step)` publishes and writes an epoch whose end Lightning skips.
    """

    def __init__(
        self,
        stage: TrainingStage,
        outputs: Outputs,
        counters: Counters,
        corrections: MetricCorrections,
        write_epoch: Callable[[int, int], None],
    ) -> None:
        self._stage, self._counters, self._corrections = stage, counters, corrections
        self._exchange, _, dicts, self._control = outputs
        self.restored = RestoredValues(dicts, stage.keys)
        self._write_epoch = write_epoch
        self.pending: Progress | None = None  # loaded, and not yet applied
        self._before_first_batch: Progress | None = None
        self._next_step: int | None = None
        self._records: Records = {}
        self.saved_step = 0  # Lightning's own count may lack the checkpoint's last step
        self._lacks_axis = False
        self.uncounted_batches = 0  # from before this run, whose samples nobody has counted

    def load(self, saved: Progress | None) -> None:
        """Take a checkpoint's progress. Its counters and keys apply at once, and the rest waits for `apply`."""
        self._next_step = None
        self.pending = self._before_first_batch = saved
        self._counters.load(saved)
        self._stage.trends.load(saved.trends if saved else {})
        self.saved_step, self._records = (saved.next_step, saved.records) if saved else (0, {})
        if saved is not None:
            for key in saved.keys:
                self._stage.keys.remember(key)

    def carry_over(self, last_fit: Progress) -> None:
        """Continue the counters of the same Trainer's last fit."""
        self._counters.load(last_fit)
        self._stage.trends.load(last_fit.trends)

    def continues_epoch(self) -> bool:
        """Tell whether the epoch that is starting had begun before the checkpoint."""
        saved = self.pending
        return saved is not None and saved.epoch == self._stage.at.epoch and bool(saved.batches or saved.closed)

    def start(self) -> None:
        """Put the checkpoint's values back as training starts.

        Lightning has restored its loops, and emptied its dicts.
        """
        stage, saved = self._stage, self.pending
        if stage.options.x_axis != "step" and all(
            self._counters.value(name) is None for name in axis_names(stage.options.x_axis)
        ):
            self.uncounted_batches = stage.locate().total_batch_idx + 1
            self._lacks_axis = self.uncounted_batches > 0 and self._exchange.rank == 0
        if saved is None:
            return
        self.restored.put_back(saved, stage.device)
        stage.nonfinite.restore({stage.keys[key_id]: count for key_id, count in saved.nonfinite.items()})
        if saved.guessed and self._exchange.rank == 0:
            warn(
                f"The checkpoint was saved without the other ranks. For {', '.join(map(shown_name, saved.guessed))},"
                " LogFix takes each of them to have added as much as rank 0 since they last exchanged values."
            )
        if saved.validating:
            self._control.repeat_validation()
            for path, metric in self._control.metrics().items():
                if path in saved.evaluation_metrics:
                    metric.reset()

    def put_records_back(self) -> None:
        """Restore the best-so-far Metrics, such as a `MaxMetric`.

        This runs after `on_train_start`, where users reset them to drop the sanity check, and before any other hook.
        """
        if records := self._records:
            self._records = {}
            self._corrections.load_records(records)

    def check_axis(self) -> None:
        """Warn if the earlier training did not count what `x_axis` names.

        This runs after a step, when it is known how the axis is logged: a counter of the user's may have its own state.
        """
        if not self._lacks_axis:
            return
        self._lacks_axis, options = False, self._stage.options
        if options.x_axis == "samples":
            warn(
                "The samples from before this run were not counted, as that took no LogFix(x_axis='samples')."
                " The x takes those batches to have been as large as this run's first."
            )
        elif any(options.is_x_axis(key) and key.reduction == "cumsum" for key in self._stage.keys):
            warn(
                f"The x axis {options.x_axis!r} starts at 0, as the training before this run did not log that total."
                " Give the logger a new version or run, or the curves will go back."
            )

    def start_batch(self, index: int) -> bool:
        """Apply the checkpoint if this is the first batch after a resume, and tell whether it is."""
        saved, self._before_first_batch = self._before_first_batch, None
        if saved is None:
            self._correct_step(index)
            return False
        self.apply(index)
        keeps_sums = index > 0 and saved.batches and saved.complete
        if keeps_sums and self._exchange.rank == 0 and not self._control.loaders_have_state():
            warn(
                f"Resuming after batch {saved.batches} of an epoch, but the training dataloader has no state and"
                " starts over. LogFix keeps the sums, so this epoch's values count some samples twice and miss"
                " others. Use a stateful dataloader, or resume from the end of an epoch."
            )
        self._next_step = saved.next_step
        self._correct_step(index)
        return True

    def _correct_step(self, index: int) -> None:
        """Set Lightning's step at the first batch that counts. It is off by one after some checkpoints."""
        if self._next_step is not None and index >= self._stage.epoch.resumed.replay_below:
            self._control.set_step(self._next_step)
            self._next_step = None

    def apply(self, batch_idx: int | None) -> None:
        """Restore the pending progress, if it is now clear what to do with it.

        `batch_idx` is the batch that is starting, or None at a validation or at the epoch's end.
        """
        stage, saved, keys = self._stage, self.pending, self._stage.keys
        if saved is None:
            return
        self.put_records_back()
        at = ResumePoint(stage.locate().epoch, batch_idx, self._control.loaders_have_state(), keys.rank, keys.mesh)
        if (plan := plan_resume(saved, at, stage.skip)) is None:
            return
        self.pending = None
        stage.unwritten.points = plan.unwritten
        if plan.open:
            stage.steps.open = Step(plan.open[0].step, plan.open[0].epoch, earlier={p.key: p for p in plan.open})
        if plan.action == "keep":
            self._restore(saved, plan)
        elif plan.action == "finish":
            self._finish_skipped_epoch(saved, plan)

    def _restore(self, saved: Progress, plan: ResumePlan) -> None:
        stage, epoch = self._stage, self._stage.epoch
        epoch.batches, epoch.batch_idx, epoch.resumed.replay_below = saved.batches, saved.batches - 1, plan.replay_below
        epoch.resumed.restored, epoch.resumed.due, epoch.finished = plan.totals, plan.due, saved.finished
        epoch.changed |= dict.fromkeys(plan.totals)
        stage.unreported |= plan.nonfinite
        ended = plan.totals if saved.finished else ()  # whether the others matter shows at the epoch's end
        for key in map(stage.keys.__getitem__, (*ended, *plan.logged, *(point.key for point in plan.open))):
            if key.per_batch:
                stage.audit.emit(Changed(key.tag, "resume", "carried through a resume"))
        if saved.finished and not saved.closed:  # its end runs again, maybe at another step
            epoch_history.retract(
                stage.history, [key for key in saved.keys if key.training], saved.epoch, saved.next_step - 1
            )
        for mark, reason in sorted(plan.withheld.items(), key=lambda entry: entry[0] != ALL_BATCH_KEYS):
            stage.withhold(mark, reason)
        metrics = self._control.metrics()
        scores = {k.id: k for k in map(stage.keys.__getitem__, plan.logged) if k.metric == OVER_EPOCH}
        for key_id, key in scores.items():
            score = stage.metrics.score(key, stage.device.device)
            metric_state.restore(score, plan.metrics.get(key_id, []))
            stage.metrics.log(key, score)
        for path, states in plan.metrics.items():
            if path in scores:
                continue
            if path not in metrics or not metric_state.restore(metrics[path], states):
                stage.withhold(METRIC + path, "it has changed, is gone, or cannot be merged over ranks")
                continue
            epoch.usage.trained.add(path)
            if is_plain_mean(metrics[path]):
                sums = plan.means.get(path, [])
                self._corrections.means.resume(metrics[path], sums if len(sums) == len(states) else [])
            if plan.replay_below:  # an update cannot be taken back, so the batch's second one is left out instead
                below = plan.replay_below + (path in plan.ahead)
                epoch.rollbacks.append(Rollback(metrics[path], metric_state.snapshot(metrics[path]), below))
        self._corrections.load_results(plan.results, plan.without_results)
        for key in (stage.keys[key_id] for key_id in plan.logged if key_id not in scores):
            if key.metric in epoch.usage.trained:
                self._corrections.metric_logged(key, metrics[key.metric])
                stage.metrics.log(key, metrics[key.metric])
            else:
                stage.withhold(f"{METRIC}{key.metric}", "it is not an attribute of the module")

    def _finish_skipped_epoch(self, saved: Progress, plan: ResumePlan) -> None:
        """Publish and write an epoch whose end Lightning skips.

        From 2.5 on, a resume after an epoch's last batch goes straight to the next epoch.
        """
        stage = self._stage
        stage.fetch_totals()
        current, stage.epoch = stage.epoch, TrainingEpoch()
        before = [(metric, metric_state.snapshot(metric)) for metric in self._control.metrics().values()]
        self._restore(saved, plan)
        self._write_epoch(saved.epoch, max(saved.next_step - 1, 0))
        for metric, state in before:  # the module's hook, which may have reset them, does not run
            metric_state.load(metric, state)
        stage.end_epoch()
        stage.epoch = current
