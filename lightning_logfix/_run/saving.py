"""Collects the open epoch's state for a checkpoint."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from torch import Tensor

from lightning_logfix._compat import metric_state
from lightning_logfix._reduce.steps import Step, newest, to_step_values
from lightning_logfix._run import state
from lightning_logfix._run.stage import ALL_BATCH_KEYS, ALL_END_KEYS

if TYPE_CHECKING:
    from lightning_logfix._run.run import Run


class Saving:
    def __init__(self, run: "Run") -> None:
        self._run = run
        self._view = run.view
        self.just_saved = False
        self.interrupted_step: Step | None = None
        self.cut_sums: list[dict[str, Any]] = []  # of an epoch that was stopped early, by rank
        self.finished = False  # that epoch saw all its batches
        self._updates: dict[str, int] = {}  # each Metric's count when training last took over
        self._batch_updates: dict[str, int] = {}  # and when the current batch began
        self.training_metrics: set[str] = set()
        self.metrics: dict[str, Any] = {}
        self.empty_before_validation: list[str] = []

    def note_training_metrics(self) -> None:
        """Whatever was updated since `watch_metrics` belongs to the training epoch, however it is logged."""
        changed = (path for path, m in self.metrics.items() if metric_state.updates(m) != self._updates.get(path))
        self.training_metrics.update(path for path in changed if path in self._updates)
        self._updates = {}

    def watch_metrics(self) -> None:
        self.metrics, self.empty_before_validation = self._view.metrics(), []
        self._updates = {path: metric_state.updates(metric) for path, metric in self.metrics.items()}

    def pause_for_validation(self) -> None:
        self.note_training_metrics()
        self.empty_before_validation = [path for path, m in self.metrics.items() if not metric_state.updates(m)]

    def mark_batch_start(self) -> None:
        self._batch_updates = {path: metric_state.updates(metric) for path, metric in self.metrics.items()}

    def own_sums(self) -> dict[str, Any]:
        """This rank's totals and Metric states, over the batches that a resume will not run again."""
        training = self._run.training
        training.absorb()
        watching = bool(self._updates)
        self.note_training_metrics()
        if watching:
            self.watch_metrics()
        logged = [entry.key for entry in training.metrics.entries.values() if entry.in_epoch]
        paths = sorted(self.training_metrics | {key.metric for key in logged if key.metric in self.metrics})
        owed = training.in_batch and not self._view.batch_trained
        totals = {key_id: training.own_total(key_id) for key_id in (*training.earlier, *training.own)}
        return {
            "totals": {key_id: [self._run.table[key_id].reduction, *total] for key_id, total in totals.items()},
            "nonfinite": {key_id: list(tally) for key_id, tally in training.count_nonfinite().items()},
            "logged": [key.id for key in logged],
            "metrics": {path: metric_state.snapshot(self.metrics[path], "cpu") for path in paths},
            # An update cannot be taken back, so the resume leaves out the batch's second update instead.
            "ahead": [p for p in paths if owed and metric_state.updates(self.metrics[p]) != self._batch_updates.get(p)],
        }

    def progress(self) -> dict[str, Any]:
        run, view, training = self._run, self._view, self._run.training
        run.active.collect()
        trained = training.in_batch and view.batch_trained
        ends_step = trained and not view.accumulating
        unlogged = self._unlogged() if trained else []
        if trained:
            training.commit_batch()
        next_step = view.step if training.next_step is None else training.next_step
        started = training.in_batch or training.batches > 0
        batches = 0 if not started else training.index + (not training.in_batch or trained)
        sums = self.cut_sums if training.closed else [self.own_sums()]
        complete = run.ranks.size == 1 or not run.ranks.broken
        withheld = set() if training.closed else training.withheld
        if not complete and not training.closed and batches:
            # A value from the epoch-end hooks may come out of a Metric.
            withheld = withheld | {ALL_BATCH_KEYS, *([ALL_END_KEYS] if sums[0]["metrics"] else [])}
        if training.closed:
            batches = self.cut_sums[0]["batches"] if self.cut_sums else 0
        return {
            "epoch": view.trainer.current_epoch,
            "batches": batches,
            "next_step": view.step + 1 if ends_step else next_step,
            "closed": training.closed,
            "finished": self.finished
            if training.closed
            else batches > 0 and (trained or not training.in_batch) and view.saw_all_batches,
            "validating": run.evaluation.running and not run.evaluation.sanity,
            "evaluation_metrics": self._evaluation_metrics(),
            "complete": complete,
            "withheld": sorted(withheld),
            "keys": [key.to_plain() for key in run.table],
            "published": self._published(),
            "nonfinite": {key_id: list(tally) for key_id, (_, tally) in run.nonfinite.tallies.items()},
            "unlogged": unlogged,
            "sums": sums,
            "steps": [self._own_steps(trained, ends_step, complete)],
        }

    def _evaluation_metrics(self) -> list[str]:
        """Those that the open validation has filled, and that the module's own state may bring back."""
        filled = {path for path in self.empty_before_validation if metric_state.updates(self.metrics[path])}
        return sorted(filled | {entry.key.metric or "" for entry in self._run.evaluation.metrics.entries.values()})

    def _unlogged(self) -> list[str]:
        """Epoch keys that the module's `on_train_batch_end` has yet to log for this batch."""
        training = self._run.training
        if not (training.in_callbacks and training.open) or not self._view.overrides("on_train_batch_end"):
            return []
        logged = {call.signature.key for record in training.open for call in record.layout.calls}
        late = (key for key in self._run.table.local.values() if key.hook == "on_train_batch_end" and key.on_epoch)
        return [key.tag for key in late if key not in logged and key.metric is None]

    def _own_steps(self, trained: bool, ends_step: bool, complete: bool) -> dict[str, Any]:
        training, table = self._run.training, self._run.table
        wanted = training.wanted_steps()
        if wanted is None or not self._run.options.fixes:
            return {"unwritten": [], "open": []}
        training.backlog.read(wanted)
        unwritten, opened = list(training.backlog.points), []
        step = training.steps.open or self.interrupted_step
        if step is not None:
            owed = training.batches + 1 if training.in_batch and not trained else None
            step = replace(step, batches=[record for record in step.batches if record.order != owed])
            fresh = to_step_values([newest([step], wanted)], training.skip) if step.batches else []
            opened = list({**step.earlier, **{point.key: point for point in fresh}}.values())
        if ends_step:
            # If a write is due, it follows at once, and the resumed run must not make it again.
            written = training.write_is_due or self._run.ranks.broken
            unwritten, opened = [] if written else training.backlog.condensed(unwritten + opened), []
        return {
            name: [list(point) for point in points if complete or not table[point.key].shares_steps]
            for name, points in (("unwritten", unwritten), ("open", opened))
        }

    def _published(self) -> dict[str, Any]:
        if self._run.options.fixes:
            self._run.active.refresh(bar=True)
        callback, logged, bar = self._view.published
        scalars = [
            {name: v for name, v in entries.items() if type(name) is str and isinstance(v, Tensor) and not v.ndim}
            for entries in (callback, logged)
        ]
        numbers = iter(self._run.device.read([tensor for entries in scalars for tensor in entries.values()]))
        plain = [{name: [next(numbers), str(v.dtype).removeprefix("torch.")] for name, v in e.items()} for e in scalars]
        on_bar = {name: value for name, value in bar.items() if type(name) is str and type(value) in (int, float)}
        return {"callback": plain[0], "logged": plain[1], "bar": on_bar}

    def with_all_ranks(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Add the other ranks' parts. All ranks are here, because saving a checkpoint needs them all."""
        run, progress = self._run, saved["progress"]
        self.just_saved = run.training.in_batch
        if not self.just_saved and not run.training.closed:
            run.writer.save()
        shares_steps = any(key.training and key.shares_steps for key in run.table.agreed.values())
        if not run.ranks.can_meet or progress is None or (progress["closed"] and not shares_steps):
            return saved
        keys = [key for key in progress["keys"] if run.table.id_of(key) not in run.table.agreed]
        own = {"keys": keys, "steps": progress["steps"][0], "sums": None if progress["closed"] else progress["sums"][0]}
        parts = run.ranks.exchange({**own, "withheld": progress["withheld"]}, "checkpoint")
        all_keys = {run.table.id_of(key): key for part in (*parts, progress) for key in part["keys"]}
        merged = {
            "keys": list(all_keys.values()),
            "withheld": sorted({key_id for part in parts for key_id in part["withheld"]}),
            "steps": [part["steps"] for part in parts],
            "sums": progress["sums"] if progress["closed"] else [part["sums"] for part in parts],
        }
        return state.sealed({**saved, "progress": {**progress, **merged}})
