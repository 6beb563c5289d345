"""Plays a list of events to fix mode's engine, in the order of Lightning's loops. All its wiring is here."""

from types import SimpleNamespace
from unittest.mock import Mock

import torch

from lightning_logfix._batches.sizes import BatchSizes
from lightning_logfix._capture.capture import Capture
from lightning_logfix._capture.resolve import LogArguments, Resolver
from lightning_logfix._engine.fix_mode.engine import FixingEngine
from lightning_logfix._engine.stages.interfaces import Inputs, LoopControl, Outputs
from lightning_logfix._engine.stages.nonfinite import NonFiniteLog
from lightning_logfix._output.place_and_write_rows import RowWriter
from lightning_logfix._output.trainer_metrics import MetricDicts
from lightning_logfix._reduce.device_transfers import Device
from lightning_logfix._sync.exchange import Exchange
from lightning_logfix._torchmetrics.calls import MetricCalls
from lightning_logfix._types.keys_across_ranks import KeyTable
from lightning_logfix._types.options import Options
from lightning_logfix._types.trainer_records import LoopPosition
from lightning_logfix._types.x_per_key import Axes


def batch(size=1, **values):
    """A batch of `size` samples, whose step logs these values."""
    return "batch", size, values


def failed_batch(size=1, **values):
    """A batch whose step logs these values, and then raises."""
    return "failed_batch", size, values


def validation(*batches, **logged_at_its_end):
    return "validation", batches, logged_at_its_end


def epoch_end(raises=False, **logged_there):
    return "epoch_end", logged_there, raises


TRAINING_END = ("training_end",)


class Sink:
    """A logger that keeps its rows. `saved` is how many of them a kill would leave."""

    epoch_is_column, hides_repeats = True, False

    def __init__(self, plots_epochs):
        self.logger = self
        self.plots_epochs, self.rows, self.rows_by_epoch, self.saved = plots_epochs, [], [], 0

    def write(self, row, x, occasion):
        self.rows.append((x, dict(row)))

    def xs_to_reach(self, tags):
        return {}

    def write_by_epoch(self, row, x, step, epoch, occasion):
        self.rows_by_epoch.append((x, dict(row)))

    def save(self):
        self.saved = len(self.rows)


class Loop:
    """The Trainer's counters."""

    def __init__(self, accumulate, every):
        self.at, self.index, self.every = LoopPosition(accumulate_grad_batches=accumulate), -1, every

    def move(self, **fields):
        self.at = self.at._replace(**fields)

    def position(self):
        return self.at

    def step(self):
        return self.at.step

    def batch_idx(self):
        return self.index

    def accumulating(self):
        return (self.index + 1) % self.at.accumulate_grad_batches != 0 and not self.at.saw_all_batches

    def saw_all_batches(self):
        return self.at.saw_all_batches

    def log_every_n_steps(self):
        return self.every


class Module:
    """What `self.log` asks of the LightningModule. A batch is just its size."""

    world_size, misconfiguration, run = 1, ValueError, "fit"
    predicting = steps_over_iterator = False
    nested = None

    def __init__(self):
        self.module = self

    def log(self): ...

    def log_dict(self): ...

    def logging_levels(self, hook, on_step, on_epoch):
        by_step = hook == "training_step"
        return by_step if on_step is None else on_step, not by_step if on_epoch is None else on_epoch

    def batch_size(self, batch):
        return batch

    def holders(self):
        return []

    def group_ranks(self, group):
        return None


class Fit:
    """`arguments` has the `self.log` arguments by name, and `options` those of LogFix."""

    def __init__(self, events, arguments=None, accumulate=1, every=1, plots_epochs=False, **options):
        self.loop, self.sink, self.history = Loop(accumulate, every), Sink(plots_epochs), {}
        self._arguments, self._dicts = arguments or {}, MetricDicts({}, {}, {})
        self._ends_step = False
        options, keys, device, module = Options(**options), KeyTable(), Device(torch.device("cpu")), Module()
        self._capture = Capture(module, Resolver(module, options, keys, Mock()), device)
        audit = SimpleNamespace(watches_batches=False, emit=lambda event: None)
        exchange = Exchange(SimpleNamespace(rank=0, size=1, device=device.device, gather=None), keys, None)
        writer = RowWriter(lambda: [self.sink], keys, Axes(), options.epoch_axis)
        control = Mock(
            LoopControl, metrics=dict, all_metrics=dict, modules=list, batch_sizes=lambda *_: BatchSizes(None, 0)
        )
        nonfinite = NonFiniteLog(options.nonfinite, 0)
        self.engine = FixingEngine(
            Inputs(self._capture, keys, device, self.loop, options, nonfinite, self.history, audit, MetricCalls()),
            Outputs(exchange, writer, lambda: self._dicts, control),
        )
        self.engine.start_training()
        self.play(events)

    def play(self, events):
        names = [name for name, *_ in events]
        for at, (name, *details) in enumerate(events):
            if name.endswith("batch"):
                is_last = [later for later in names[at + 1 :] if later != "validation"][:1] == ["epoch_end"]
                self.loop.move(saw_all_batches=is_last, epoch_is_over=is_last)
            getattr(self, f"_{name}")(*details)

    def points(self, tag):
        return [(x, row[tag]) for x, row in self.sink.rows if tag in row]

    def callback_metrics(self):
        self.engine.refresh()
        return {name: value.item() for name, value in self._dicts.callback.items()}

    def _log(self, hook, values):
        for name, value in values.items():
            call = LogArguments(hook, name, False, None, None, None, "mean", False, False, None, True, None, False)
            self._capture.log(tuple(call._replace(**self._arguments.get(name, {}))), torch.tensor(float(value)), None)

    def _count_step(self):
        """Lightning counts a step after the validation that follows it."""
        self.loop.move(step=self.loop.step() + self._ends_step)
        self._ends_step = False

    def _start_batch(self, size, values):
        if self.loop.index < 0:
            self.engine.training.start_epoch()
        self._count_step()
        self.loop.index += 1
        self._ends_step = not self.loop.accumulating()
        self.engine.active.start_batch(size, None)
        self._log("training_step", values)

    def _batch(self, size, values):
        self._start_batch(size, values)
        self.engine.active.end_batch()
        self.engine.active.end_step()

    def _failed_batch(self, size, values):
        self._start_batch(size, values)
        self.engine.rescue()

    def _validation(self, batches, logged_at_its_end):
        engine = self.engine
        self.loop.move(stage="validation")
        engine.start_evaluation()
        for name, size, values in batches:
            engine.active.start_batch(size, None)
            self._log("validation_step", values)
            if name == "failed_batch":
                engine.rescue()
                return
            engine.active.end_batch()
            engine.active.end_step()
        engine.active.end_batches()
        engine.evaluation.end_loaders()
        self._log("on_validation_epoch_end", logged_at_its_end)
        engine.active.end_epoch_hooks()
        engine.write_epoch()
        engine.end_evaluation()
        self.loop.move(stage="training")

    def _epoch_end(self, values, raises):
        engine, loop = self.engine, self.loop
        self._count_step()
        engine.active.end_batches()
        self._log("on_train_epoch_end", values)
        if raises:
            engine.rescue()
            return
        engine.training.end_module_hooks()
        engine.active.end_epoch_hooks()
        engine.write_epoch()
        loop.index = -1
        loop.move(epoch=loop.at.epoch + 1)

    def _training_end(self):
        self.engine.training.end_training()
