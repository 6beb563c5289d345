"""Rules about what checkpoints, early stopping and plateau schedulers get to judge."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torchmetrics import Metric

from lightning_logfix._audit.rule import Rule, differs, log_line, words
from lightning_logfix._audit.rules.batch_size import leading_size
from lightning_logfix._compat import monitors
from lightning_logfix._compat.monitors import Monitor
from lightning_logfix._model.batches import BatchValues
from lightning_logfix._model.keys import Key
from lightning_logfix._model.values import Number
from lightning_logfix._reduce.device import fetch
from lightning_logfix._reduce.reductions import REDUCTIONS
from lightning_logfix._reduce.totals import Totals

if TYPE_CHECKING:
    from lightning_logfix._run.stage import Stage

_NOT_PER_BATCH = {"step", "steps", "epoch", "iter", "iteration", "lr", "learning", "samples", "tokens", "time"}
_SMOOTHED = {"ema", "running", "smooth", "smoothed", "moving"}


def _epoch_keys(stage: "Stage") -> list[Key]:
    return [*stage.values, *(entry.key for entry in stage.metrics.entries.values() if entry.in_epoch)]


class LastBatchMonitor(Rule):
    """A monitor that judges epochs watches a training key that has only step values.

    `training_step` logs with `on_epoch=False` by default, so the monitor sees the epoch's last step.
    One lucky batch then picks the checkpoint or stops the run. Counters and learning rates are exempt.
    """

    name = "last-batch-monitor"
    bad = 'self.log("loss", loss)  # with EarlyStopping("loss")'
    good = 'self.log("loss", loss, on_epoch=True)'

    def start(self) -> None:
        self._watched: dict[Key, Monitor] = {}
        self._records: list[BatchValues] = []
        self._means = Totals(
            self.run.device,
            lambda signature: REDUCTIONS[signature.key.reduction] if signature.key in self._watched else None,
        )

    def value_logged(self, key: Key, value: Any) -> None:
        floating = value.is_floating_point() if isinstance(value, Tensor) else isinstance(value, float)
        if (
            floating
            and self._may_matter(key)
            and not ((origin := self.audit.metrics.origin(value)) and origin.computed)
        ):
            self._watch(key)

    def metric_logged(self, key: Key, metric: Metric, has_step_value: bool) -> None:
        if has_step_value and self.run.training.batches == 0 and self._may_matter(key):
            self._watch(key)

    def _may_matter(self, key: Key) -> bool:
        if not key.training or key.on_epoch or key.reduction == "last" or not self.audit.monitors_of(key):
            return False
        parts = set(words(key.name))
        return not (parts & _SMOOTHED or (parts & _NOT_PER_BATCH and "loss" not in parts))

    def _watch(self, key: Key) -> None:
        by_epoch = [monitor for monitor in self.audit.monitors_of(key) if monitor.when(self.view.trainer) != "step"]
        if by_epoch and self.is_open(key):
            self._watched[key] = by_epoch[0]
            self.audit.watch_batches(self, True)

    def batch(self, stage: "Stage", records: list[BatchValues]) -> None:
        if stage.training:
            self._records += [replace(record, size=leading_size(stage.capture.batch)) for record in records]
            if len(self._records) >= 64:
                self._means.add(self._records)
                self._records = []

    def epoch_ended(self, stage: "Stage") -> None:
        if not stage.training or not self._watched:
            return
        self._means.add(self._records)
        self._records = []
        self._means.fold()
        fetch([self._means])
        means = self._means.take()
        if stage.batches <= self.view.trainer.accumulate_grad_batches:
            return
        logged = self.audit.read_callback_metrics({key: key.tag for key in self._watched})
        for key, monitor in self._watched.items():
            if not any(other.on_epoch and key.tag in other.tags for other in self.run.table):  # that is a collision
                whole = key in means and key.metric is None and not self.run.resume.lost_batches
                correct = self.audit.metrics.if_alone(REDUCTIONS[key.reduction].result(means[key])) if whole else None
                message = f"{monitor.label} judges {key.tag!r} by the last step alone, not by the epoch."
                self.report(key, message, log_line(key, arguments="on_epoch=True"), logged.get(key), correct)
        self._watched = {}
        self.audit.watch_batches(self, False)


class StaleMonitor(Rule):
    """Early stopping or a plateau scheduler judges the same value again.

    `callback_metrics` keeps a key's last value. If the key is logged less often than it is judged, each
    repeat counts as a lack of progress, so the run stops or the learning rate drops too soon.
    """

    name = "stale-monitor"
    bad = 'if self.current_epoch % 3 == 0:\n    self.log("score", score)  # with EarlyStopping("score", patience=2)'
    good = 'Trainer(check_val_every_n_epoch=3)  # and "frequency": 3 for a scheduler'

    def start(self) -> None:
        self._values: dict[str, tuple[Key, int]] = {}  # each monitored name's key, and the step of its last value
        self._judged: dict[int, int] = {}
        self._since: dict[str, set[int]] = {}
        self._epoch_start = 0

    def batches_started(self, stage: "Stage") -> None:
        if stage.training:
            self._epoch_start, self._since = self.view.step, {}

    def values_settled(self, stage: "Stage") -> None:
        names = {monitor.name for monitor in self.audit.monitors()}
        now = self.view.trainer.fit_loop.total_batch_idx
        for key in _epoch_keys(stage) if names and not self.in_sanity_check(stage) else ():
            for name in names & {key.tag, key.epoch_tag}:
                self._values[name] = key, now
                self._since.setdefault(name, set()).add(now)

    def judging(self, when: str) -> None:
        for monitor in self.audit.monitors():
            if monitor.kind == "stopping" and monitor.when(self.view.trainer) == when:
                self._judge(monitor, when)

    def epoch_ended(self, stage: "Stage") -> None:
        for monitor in self.audit.monitors() if stage.training else ():
            if monitor.kind != "plateau":
                continue
            frequency = monitor.owner.frequency
            if monitor.when(self.view.trainer) == "epoch":
                if (self.view.trainer.current_epoch + 1) % frequency == 0:
                    self._judge(monitor, "epoch")
            elif (self.view.step - self._epoch_start) // frequency > len(self._since.get(monitor.name, ())) + 1:
                self._report(monitor)

    def _judge(self, monitor: Monitor, when: str) -> None:
        # A run that is ending in mid-epoch has nothing left to lose.
        if monitor.name in self._values and (when != "epoch" or self.view.saw_all_batches):
            step = self._values[monitor.name][1]
            if self._judged.get(id(monitor.owner)) == step:
                self._report(monitor)
            self._judged[id(monitor.owner)] = step

    def _report(self, monitor: Monitor) -> None:
        if monitor.name not in self._values:
            return
        if any(key.training and key.on_step and monitor.name == key.tag for key in self.run.table):
            return  # the steps renew it
        key = self._values[monitor.name][0]
        message = f"{monitor.label} judges one value of {monitor.name!r} again, and takes that for a lack of progress."
        other = '"frequency": n in the scheduler\'s dict' if monitor.kind == "plateau" else "check_val_every_n_epoch=n"
        self.report(key, message, f"{log_line(key)}  # before each check; or check less often: {other}")


class StaleCheckpointScore(Rule):
    """A checkpoint saved by step is ranked by the validation of older weights.

    Stock saves before the validation of the same step. LogFix waits for that validation, but where the
    two intervals differ there is none, and the file gets the previous score.
    """

    name = "stale-checkpoint-score"
    bad = 'ModelCheckpoint(monitor="val_loss", every_n_train_steps=300)  # with val_check_interval=500'
    good = 'ModelCheckpoint(monitor="val_loss", every_n_train_steps=500)'

    def start(self) -> None:
        self._validated: dict[str, tuple[Key, int, Number | None]] = {}
        self._stale: dict[str, int] = {}  # the step at which each name was judged

    def step_judged(self, checkpoints: list[Any]) -> None:
        trainer = self.view.trainer
        for name in [name for name, step in self._stale.items() if step != trainer.global_step]:
            self._report(name, None)
        for checkpoint in checkpoints:
            known = self._validated.get(checkpoint.monitor)
            if known and known[1] != trainer.global_step and monitors.last_judged(checkpoint, trainer):
                self._stale[checkpoint.monitor] = trainer.global_step

    def epoch_ended(self, stage: "Stage") -> None:
        step = self.view.trainer.global_step
        if stage.training:
            for name in list(self._stale):
                self._report(name, None)
        elif self.view.fitting and not self.in_sanity_check(stage) and self.run.training.timing.by_step:
            for key, number in self.audit.published(stage).items():
                for name in key.tags:
                    if name in self._stale:
                        self._report(name, number if self._stale[name] == step else None)
                    self._validated[name] = key, step, number

    def _report(self, name: str, correct: Number | None) -> None:
        saved_at = self._stale.pop(name)
        key, validated_at, logged = self._validated[name]
        if correct is None or logged is None or differs(logged, correct):
            message = f"The checkpoint of step {saved_at} is ranked by {name!r} from step {validated_at}."
            aligned = f"ModelCheckpoint(monitor={name!r}, save_on_train_epoch_end=False)  # saves after each validation"
            self.report(key, message, aligned if correct is None else self.FIX_MODE, logged, correct)


class StaleTrainingValue(Rule):
    """A monitor or file name at the validation's end gets a training value that is not this epoch's.

    Stock computes training epoch values after the validation. A checkpoint that saves at the
    validation's end sees the last batch, or the previous epoch.
    """

    name = "stale-training-value"
    bad = 'ModelCheckpoint(monitor="train_loss")  # with check_val_every_n_epoch=2'
    good = "Trainer(callbacks=[LogFix()])"
    audit_only = True

    def judging(self, when: str) -> None:
        if when != "validation" or not self.view.epoch_is_over:
            return
        trainer = self.view.trainer
        names = {m.name for m in self.audit.monitors() if m.when(trainer) == "validation"}
        for checkpoint in monitors.checkpoints(self.view):
            if Monitor(checkpoint, "checkpoint", "", "").when(trainer) == "validation":
                names.update(monitors.names_in_filename(checkpoint))
        names -= {name for key in self.run.table if not key.training for name in key.tags}
        for key, (right, _) in self.run.training.values.items():
            for name in names & {key.tag, key.epoch_tag}:
                stock = self.audit.read_callback_metrics({key: name}).get(key)
                if right is not None and (stock is None or differs(stock, right)):
                    message = f"At the validation's end {name!r} is not yet this epoch's training value."
                    self.report(key, message, self.FIX_MODE, stock, right)
