"""Puts a checkpoint's state back, once it is known where Lightning goes on.

That differs by release and by the hook that saved: the same batch again, the next one, a validation,
the epoch's end, or the next epoch without this one's end.
"""

from typing import TYPE_CHECKING, Any

from torchmetrics import Metric

from lightning_logfix._compat import metric_state
from lightning_logfix._model.axes import Axes
from lightning_logfix._model.errors import warn
from lightning_logfix._model.keys import Key
from lightning_logfix._model.values import NonFiniteCount, StepValue, Total
from lightning_logfix._publish.board import split
from lightning_logfix._reduce.reductions import REDUCTIONS
from lightning_logfix._reduce.step_values import merge_step_values
from lightning_logfix._reduce.steps import Step
from lightning_logfix._run import state
from lightning_logfix._run.saving import Saving
from lightning_logfix._run.stage import ALL_BATCH_KEYS, ALL_END_KEYS, METRIC

if TYPE_CHECKING:
    from lightning_logfix._run.run import Run


class Resume(Saving):
    def __init__(self, run: "Run") -> None:
        super().__init__(run)
        self.pending: dict[str, Any] | None = None  # loaded, and not yet put back
        self.is_busy = True  # has work to do at each batch
        self.lost_batches = 0  # of this epoch; stock's numbers lack them
        self.has_sums = False  # and LogFix's have them
        self._was_loaded = False
        self._position: dict[str, Any] | None = None  # until the first batch
        self._covered = 0  # batches below this index are in the restored sums
        self._reloads: list[tuple[Metric, metric_state.State, int]] = []

    def load(self, saved: dict[str, Any]) -> None:
        run = self._run
        if run.training.next_step is not None:  # the Tuner rewinds its trial
            run.evaluation.discard()
            run.training.discard()
        self.take_up(state.unpack(saved, run.memory))

    def take_up(self, progress: dict[str, Any] | None) -> None:
        run = self._run
        self.pending = self._position = progress
        self._was_loaded = self.is_busy = True
        for key in self.pending["keys"] if self.pending else ():
            run.table.remember(Key.from_plain(key))

    def start(self) -> None:
        """Training starts. Lightning has restored its loops, and emptied its dicts."""
        run, trainer = self._run, self._view.trainer
        if not self._was_loaded and trainer.global_step > 0 and (trainer.ckpt_path or run.memory.progress is None):
            run.memory.axes = Axes(step_axis_only=True)
        run.memory.axes.step_axis_only |= not run.options.fixes
        if self.pending is None or not run.options.fixes:
            return
        callback, logged, bar = self._view.published
        for entries, saved in (
            (callback, self.pending["published"]["callback"]),
            (logged, self.pending["published"]["logged"]),
        ):
            values = run.device.upload([number for number, _ in saved.values()])
            entries.update(zip(saved, split([dtype for _, dtype in saved.values()], values), strict=True))
        for key_id, tally in self.pending["nonfinite"].items() if run.options.nonfinite != "raise" else ():
            run.nonfinite.tallies[key_id] = run.table[key_id], NonFiniteCount(*tally)
        bar.update(self.pending["published"]["bar"])
        if self.pending["validating"]:
            self._view.repeat_validation()
            for path, metric in self._view.metrics().items():
                if path in self.pending["evaluation_metrics"]:
                    metric.reset()

    def start_batch(self, index: int) -> None:
        run, training = self._run, self._run.training
        if training.batches == 0:
            self.cut_sums, self.training_metrics, self.lost_batches = [], set(), index
            self.has_sums = False
        self.apply(index)
        if (position := self._position) is not None:
            self._position = None
            if index > 0:
                self._warn_if_data_starts_over(position)
            if run.options.fixes and index >= self._covered:
                self._view.step = position["next_step"]  # Lightning's count is off by one after some checkpoints
        if not self._updates:
            self.watch_metrics()
        training.muted = index < self._covered
        if self.metrics:
            self.mark_batch_start()
        self.is_busy = bool(self.metrics or self._covered)

    def end_batch(self, index: int) -> None:
        for metric, saved, until in self._reloads:
            if index < until:
                metric_state.load(metric, saved)
        self._reloads = [reload for reload in self._reloads if index + 1 < reload[2]]
        if index + 1 >= self._covered:
            self._covered = 0

    def close(self, cut_sums: list[dict[str, Any] | None]) -> None:
        """The epoch is over. If it was stopped early, a resume may yet finish it."""
        training = self._run.training
        batches = training.index + 1 if training.batches else 0
        self.cut_sums = [{**sums, "batches": batches} for sums in cut_sums if sums is not None]
        self.finished = not self.cut_sums
        self._updates = {}

    def apply(self, index: int | None) -> None:
        """`index` is the batch that is starting, or None at a validation or at the epoch's end."""
        saved = self.pending
        if saved is None or (index is None and saved["closed"]):
            return
        self.pending = None
        training = self._run.training
        continues = bool(index) if saved["closed"] else self._view.trainer.current_epoch == saved["epoch"]
        self._restore_steps(saved, continues)
        if not saved["batches"]:
            return
        if continues:
            self._restore_sums(saved, replays=index is not None and not self._loaders_have_state())
            self.lost_batches, self.has_sums = saved["batches"], True
        elif not saved["closed"] and saved["finished"] and self._run.options.fixes:
            self._finish_skipped_epoch(saved)
        if continues and index is None:
            training.index = saved["batches"] - 1

    def withhold(self, mark: str, reason: str) -> None:
        training = self._run.training
        if mark not in training.withheld and mark != ALL_END_KEYS and self._run.options.fixes:
            if mark.startswith(METRIC):
                what = f"the Metric `self.{mark.removeprefix(METRIC)}`"
            else:
                what = "the training keys" if mark == ALL_BATCH_KEYS else repr(self._run.table[mark].tag)
            warn(f"LogFix publishes no value of {what} for the resumed epoch, because {reason}. Later ones are whole.")
        training.withheld.add(mark)

    def _loaders_have_state(self) -> bool:
        return (
            all(hasattr(loader, "load_state_dict") for loader in self._view.train_loaders)
            and self._view.restores_loaders
        )

    def _warn_if_data_starts_over(self, position: dict[str, Any]) -> None:
        run = self._run
        if run.options.fixes and run.ranks.rank == 0 and position["batches"] and not self._loaders_have_state():
            warn(
                f"Resuming after batch {position['batches']} of an epoch, but the training dataloader has no state and"
                " starts over. LogFix keeps the sums, so this epoch's values count some samples twice and miss"
                " others. Use a stateful dataloader, or resume from the end of an epoch."
            )

    def _mine(self, parts: list[Any]) -> list[Any]:
        """The saved ranks that this rank takes over; the world size may have changed."""
        return parts[self._run.ranks.rank :: self._run.ranks.size]

    def _restore_steps(self, saved: dict[str, Any], continues: bool) -> None:
        training, table = self._run.training, self._run.table
        if not self._run.options.fixes:
            return
        restored: dict[str, list[StepValue]] = {}
        for name in ("unwritten", "open"):
            same: dict[tuple[str, int], list[StepValue]] = {}
            for order, part in enumerate(self._mine(saved["steps"])):
                for point in (StepValue(*fields) for fields in part[name]):
                    if order == 0 or table[point.key].shares_steps:
                        same.setdefault((point.key, point.step), []).append(point)
            restored[name] = [
                merge_step_values(table[key_id], points, training.skip) for (key_id, _), points in same.items()
            ]
        training.backlog.points = restored["unwritten"]
        if continues and restored["open"]:
            first = restored["open"][0]
            training.steps.open = Step(
                first.step, first.epoch, earlier={point.key: point for point in restored["open"]}
            )

    def _restore_sums(self, saved: dict[str, Any], replays: bool) -> None:
        run, training = self._run, self._run.training
        training.batches = saved["batches"]
        self._covered = saved["batches"] if replays else 0
        for mark in saved["withheld"]:
            crashed = "the checkpoint's sums are incomplete: it was written after an exception on several ranks"
            self.withhold(mark, crashed if mark == ALL_BATCH_KEYS else "an earlier resume lost a part")
        if saved["unlogged"] and run.options.fixes:
            warn(
                f"The checkpoint was saved before the module's `on_train_batch_end`, so this epoch's"
                f" {', '.join(map(repr, saved['unlogged']))} may lack one batch. ModelCheckpoint waits for it."
            )
        mine = self._mine(saved["sums"])
        for order, part in enumerate(mine):
            for key_id, tally in part["nonfinite"].items():
                training.untold[key_id] = NonFiniteCount(*tally).plus(training.untold.get(key_id))
            for key_id, (reduction, *total) in part["totals"].items():
                if order == 0 or not run.table[key_id].rank_zero_only:
                    known = training.earlier.get(key_id, (reduction, Total()))[1]
                    training.earlier[key_id] = reduction, REDUCTIONS[reduction].merge((known, Total(*total)))
                    training.changed[key_id] = None
        if run.options.fixes:
            self._restore_metrics(saved, mine, replays)

    def _restore_metrics(self, saved: dict[str, Any], mine: list[dict[str, Any]], replays: bool) -> None:
        metrics = self._view.metrics()
        restored = set()
        for path in dict.fromkeys(path for part in saved["sums"] for path in part["metrics"]):
            states = [part["metrics"][path] for part in mine if path in part["metrics"]]
            metric = metrics.get(path)
            fits = metric is not None and all(metric_state.fits(metric, part) for part in states)
            merged = metric_state.merged(metric, states) if metric is not None and fits and states else None
            if metric is None or (states and merged is None):
                self.withhold(METRIC + path, "it has changed, is gone, or cannot be merged over ranks")
                continue
            if merged is None:  # this rank is new, or had no part in it
                metric.reset()
            else:
                metric_state.load(metric, merged)
            restored.add(path)
            ahead = any(path in part["ahead"] for part in mine)
            if replays:
                self._reloads.append((metric, metric_state.snapshot(metric), saved["batches"] + ahead))
        self.training_metrics |= restored
        self.is_busy = True
        for key_id in dict.fromkeys(key_id for part in saved["sums"] for key_id in part["logged"]):
            key = self._run.table[key_id]
            if key.metric is not None and key.metric in restored:
                self._run.training.metrics.log(key, metrics[key.metric])
            else:
                self.withhold(f"{METRIC}{key.metric}", "it is not an attribute of the module")

    def _finish_skipped_epoch(self, saved: dict[str, Any]) -> None:
        """From 2.5 on, a resume after an epoch's last batch goes straight to the next epoch."""
        training = self._run.training
        training.absorb()
        started = training.own, training.changed
        training.own, training.changed, training.values = {}, {}, {}
        before = [(metric, metric_state.snapshot(metric)) for metric in self._view.metrics().values()]
        self._restore_sums(saved, replays=False)
        training.settle("epoch")
        place = saved["epoch"], max(saved["next_step"] - 1, 0)
        training.record_history(*place)
        training.write_epoch_at(*place)
        for metric, own in before:  # the module's hook, which may have reset them, does not run
            metric_state.load(metric, own)
        training.end_epoch()
        training.own, training.changed = started
        self.training_metrics = set()
