"""Rules about what checkpoints, early stopping and plateau schedulers get to judge."""

from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor

from lightning_logfix._audit import names
from lightning_logfix._audit.observe.base import Findings
from lightning_logfix._audit.rule import Rule, StockFault
from lightning_logfix._batches.sizes import BatchSizes
from lightning_logfix._reduce.reductions import REDUCTIONS
from lightning_logfix._reduce.totals import Totals
from lightning_logfix._types import events
from lightning_logfix._types.edits import FIX_MODE, Fix, SetOption
from lightning_logfix._types.keys import Key
from lightning_logfix._types.trainer_records import LoopPosition, Monitor
from lightning_logfix._types.values import Number
from lightning_logfix._utils.compare_numbers import differs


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
        self._means = Totals(
            self.trainer.device, lambda s: REDUCTIONS[s.key.reduction] if s.key in self._watched else None
        )
        self._saw_whole_epoch, self._sizes = True, BatchSizes(None, 0)

    def on_batches_start(self, event: events.BatchesStarted) -> None:
        if event.at.training:
            self._saw_whole_epoch, self._sizes = event.from_start, self.trainer.batch_sizes(True, None, 0)

    def on_value(self, event: events.ValueLogged) -> None:
        _, key, value = event
        floating = value.is_floating_point() if isinstance(value, Tensor) else isinstance(value, float)
        if floating and self._may_matter(key) and not ((origin := self.metrics.origin(value)) and origin.computed):
            self._watch(key)

    def on_metric(self, event: events.MetricLogged) -> None:
        if event.has_step_value and event.first_batch and self._may_matter(event.key):
            self._watch(event.key)

    def _may_matter(self, key: Key) -> bool:
        if not key.training or key.on_epoch or key.reduction in ("last", "cumsum") or not self.monitors_of(key):
            return False
        is_progress = names.has(key.name, names.PROGRESS) and not names.has(key.name, names.LOSSES)
        return not (is_progress or names.has(key.name, names.SMOOTHED))

    def _watch(self, key: Key) -> None:
        by_epoch = [monitor for monitor in self.monitors_of(key) if monitor.when != "step"]
        if by_epoch and self.is_open(key):
            self._watched[key] = by_epoch[0]
            self.watches_batches = True

    def on_batch(self, event: events.BatchEnded) -> None:
        if event.training:
            self._sizes.index = event.batch_idx
            self._means.add([replace(values, size=self._sizes.samples(event.batch) or 1) for values in event.values])

    def on_epoch_end(self, event: events.EpochEnded) -> Findings:
        if not event.at.training or not self._watched:
            return
        means = self._means.take_all()
        if event.batches <= event.at.accumulate_grad_batches:
            return
        logged = self.trainer.read_callback_metrics(key.tag for key in self._watched)
        for key, monitor in self._watched.items():
            if not any(other.on_epoch and key.tag in other.tags for other in self.keys):  # that is a collision
                whole = key in means and key.metric is None and self._saw_whole_epoch
                correct = self.if_alone(REDUCTIONS[key.reduction].result(means[key])) if whole else None
                message = f"{monitor.label} judges {key.tag!r} by the last step alone, not by the epoch."
                fix = self.fixes.with_arguments(key, on_epoch=True)
                # Stock has no training epoch value yet at the validation's end, and leaves the other ranks out.
                if monitor.when == "validation" or (self.keys.mesh.count > 1 and not (key.sync_dist or key.metric)):
                    fix = self.fixes.in_fix_mode(fix)
                yield self.finding(key, message, fix, logged.get(key.tag), correct)
        self._watched = {}
        self.watches_batches = False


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

    def on_batches_start(self, event: events.BatchesStarted) -> None:
        if event.at.training:
            self._epoch_start, self._since = event.at.step, {}

    def on_hooks_end(self, event: events.EpochHooksEnded) -> None:
        if not event.at.sanity and (monitored := {monitor.name for monitor in self.trainer.monitors()}):
            for key in event.keys:
                for name in monitored & {key.tag, key.epoch_tag}:
                    self._values[name] = key, event.at.total_batch_idx
                    self._since.setdefault(name, set()).add(event.at.total_batch_idx)

    def on_monitors(self, event: events.MonitorsRun) -> Findings:
        for monitor in self.trainer.monitors():
            if monitor.kind == "stopping" and monitor.when == event.when:
                yield from self._judge(monitor, event.at)

    def on_epoch_end(self, event: events.EpochEnded) -> Findings:
        for monitor in self.trainer.monitors():
            if monitor.kind != "plateau" or not event.at.training:
                continue
            if monitor.when == "epoch":
                if (event.at.epoch + 1) % monitor.frequency == 0:
                    yield from self._judge(monitor, event.at)
            elif (event.at.step - self._epoch_start) // monitor.frequency > len(self._since.get(monitor.name, ())) + 1:
                yield from self._report(monitor)

    def _judge(self, monitor: Monitor, at: LoopPosition) -> Findings:
        # A run that is ending in mid-epoch has nothing left to lose.
        if monitor.name in self._values and (monitor.when != "epoch" or at.saw_all_batches):
            step = self._values[monitor.name][1]
            if self._judged.get(monitor.owner) == step:
                yield from self._report(monitor)
            self._judged[monitor.owner] = step

    def _report(self, monitor: Monitor) -> Findings:
        if monitor.name not in self._values:
            return
        if any(key.training and key.on_step and monitor.name == key.tag for key in self.keys):
            return  # the steps renew it
        key = self._values[monitor.name][0]
        message = f"{monitor.label} judges one value of {monitor.name!r} again, and takes that for a lack of progress."
        if self.is_open(key):
            yield self.finding(key, message, self._fix(key, monitor))

    def _fix(self, key: Key, monitor: Monitor) -> Fix:
        if monitor.kind == "plateau":
            return self.fixes.in_words(key, f'set the scheduler\'s "frequency" to how often {monitor.name!r} is logged')
        if key.training == (monitor.when == "validation"):
            return Fix((SetOption("EarlyStopping", "check_on_train_epoch_end", str(key.training)),))
        return Fix(
            advice=f"Log {monitor.name!r} as often as {monitor.label} checks it, or set `check_val_every_n_epoch`."
        )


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

    def on_ranking(self, event: events.CheckpointsRanked) -> Findings:
        for name in [name for name, step in self._stale.items() if step != event.global_step]:
            yield from self._report(name, None)
        for name in event.names:
            if name in self._validated and self._validated[name][1] != event.global_step:
                self._stale[name] = event.global_step

    def on_epoch_end(self, event: events.EpochEnded) -> Findings:
        if event.at.training:
            for name in list(self._stale):
                yield from self._report(name, None)
        elif not event.at.sanity and (monitored := {m.name for m in self.trainer.monitors() if m.when == "step"}):
            for key, number in event.published.items():
                for name in key.tags & monitored:
                    if name in self._stale:
                        yield from self._report(name, number if self._stale[name] == event.at.global_step else None)
                    self._validated[name] = key, event.at.global_step, number

    def _report(self, name: str, correct: Number | None) -> Findings:
        saved_at = self._stale.pop(name)
        key, validated_at, logged = self._validated[name]
        if correct is None or logged is None or differs(logged, correct):
            message = f"The checkpoint of step {saved_at} is ranked by {name!r} from step {validated_at}."
            arguments = {
                "every_n_train_steps": "None",
                "train_time_interval": "None",
                "save_on_train_epoch_end": "False",
            }
            edits = tuple(SetOption("ModelCheckpoint", *argument) for argument in arguments.items())
            aligned = Fix(edits, f"The checkpoint that monitors {name!r} then saves after each validation:")
            yield self.finding(key, message, aligned if correct is None else FIX_MODE, logged, correct)


class StaleTrainingValue(StockFault):
    """A monitor or file name at the validation's end gets a training value that is not this epoch's.

    Stock computes training epoch values after the validation. A checkpoint that saves at the
    validation's end sees the last batch, or the previous epoch.
    """

    name = "stale-training-value"
    bad = 'ModelCheckpoint(monitor="train_loss")  # with check_val_every_n_epoch=2'

    def start(self) -> None:
        self._right: Mapping[Key, Number] = {}

    def on_validation_start(self, event: events.ValidationStarted) -> None:
        self._right = event.values

    def on_monitors(self, event: events.MonitorsRun) -> Findings:
        if event.when != "validation" or not event.at.epoch_is_over:
            return
        monitored = {
            m.name for m in self.trainer.monitors() if m.when == "validation"
        } | self.trainer.names_in_filenames()
        monitored -= {name for key in self.keys if not key.training for name in key.tags}
        stock = self.trainer.read_callback_metrics(monitored)
        for key, right in self._right.items():
            for name in monitored & {key.tag, key.epoch_tag}:
                if not key.needs_fix_mode and (name not in stock or differs(stock[name], right)):
                    message = f"At the validation's end {name!r} is not yet this epoch's training value."
                    yield self.finding(
                        key, message, FIX_MODE, stock.get(name), self.if_alone(right) if key.pools else right
                    )
