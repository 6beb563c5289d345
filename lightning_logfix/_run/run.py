"""One `fit`, `validate`, `test` or `predict` with LogFix attached: its parts, its start and its end."""

import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torchmetrics import Metric

from lightning_logfix._audit.auditor import Auditor
from lightning_logfix._capture.capture import Capture, SideCapture
from lightning_logfix._capture.resolve import Resolver
from lightning_logfix._compat import namespace, patches, profiler
from lightning_logfix._compat.check import check
from lightning_logfix._compat.view import TrainerView
from lightning_logfix._model.errors import warn
from lightning_logfix._model.key_table import KeyTable
from lightning_logfix._model.keys import Key
from lightning_logfix._model.options import Options
from lightning_logfix._publish.writer import Writer
from lightning_logfix._reduce.device import Device
from lightning_logfix._run import state
from lightning_logfix._run.evaluation import Evaluation
from lightning_logfix._run.memory import Memory
from lightning_logfix._run.nonfinite import NonFinite
from lightning_logfix._run.resume import Resume
from lightning_logfix._run.stage import Stage
from lightning_logfix._run.training import Training
from lightning_logfix._sync.ranks import Ranks

Call = Callable[[], None]


class Run:
    def __init__(
        self, trainer: Any, callback: Any, options: Options, memory: Memory, on_end: Callable[["Run"], None]
    ) -> None:
        lightning = namespace.of(trainer)
        check(trainer, lightning)
        if not options.fixes:  # the audit measures stock against LogFix's defaults
            options = replace(options, step_values="latest", nonfinite="keep", keys={}, drop_padding=False)
        self.options, self.memory = options, memory
        self.callback, self._on_end = callback, on_end
        self.view = view = TrainerView(trainer, lightning)
        self.device = Device(trainer.strategy.root_device)
        self.ranks = Ranks(trainer.strategy, view.world_size)
        self.table = KeyTable(self.ranks.rank, tolerant=not options.fixes)
        self._resolver = Resolver(view, options, self.table, warn if options.fixes else lambda _: None)
        self.capture = (Capture if options.fixes else SideCapture)(view, self._resolver, self.device)
        self.writer = Writer(view, self.table, options.epoch_axis, lambda: memory.axes)
        self.nonfinite = NonFinite(options.nonfinite)
        self.training: Training = Training(self)
        self.evaluation: Evaluation = Evaluation(self)
        self.resume = Resume(self)
        self.audit = Auditor(self)
        self.active: Stage = self.training if view.fitting else self.evaluation
        self.capture.enter(self, view.fitting, None)
        self._profiler_reported = False
        self.empty_hooks = view.empty_batch_hooks(callback)
        self.around: dict[str, Callable[..., None]] = {
            "on_train_start": self.training.around_start,
            "on_train_epoch_start": self.training.around_epoch_start,
            "on_train_batch_end": self.training.around_batch_end,
            "on_train_epoch_end": self.training.around_epoch_end,
            "on_train_end": self.training.around_end,
            "on_validation_start": self.evaluation.around_start,
            "on_test_start": self.evaluation.around_start,
            "on_validation_end": self.evaluation.around_end,
            "on_exception": self._around_exception,
        }
        if options.fixes:
            self.around["on_before_backward"] = self.training.around_backward
        while memory.unreset:
            if (metric := memory.unreset.pop()()) is not None:
                metric.reset()
        if view.fitting and memory.loaded_by_hand:
            memory.loaded_by_hand = False
            self.resume.take_up(memory.progress)
        self._detach: Call | None = patches.attach(trainer, lightning, self)

    @property
    def is_trial(self) -> bool:
        """The Tuner has taken the callbacks and loggers away for a run that it will rewind."""
        return self.callback not in self.view.trainer.callbacks and not self.view.has_real_logger

    @property
    def writes(self) -> bool:
        return self.options.fixes and bool(self.view.trainer.loggers) and not self.is_trial

    def activate(self, stage: Stage) -> None:
        self.active.collect()
        self.active = stage
        self.capture.enter(self, stage.training, None)

    def end_evaluation(self) -> None:
        if self.active is self.evaluation:
            self.evaluation.end_epoch()
            self.audit.tell("evaluation_ended", self.evaluation)
            if self.view.fitting:
                self.activate(self.training)
                if self.training.batches:
                    self.resume.watch_metrics()

    def metric_logged(self, key: Key, metric: Metric, has_step_value: bool) -> None:
        stage, evaluation = self.active, self.evaluation
        # In the sanity check stock computes no Metric of one dataloader among several.
        unused = stage is evaluation and evaluation.sanity and evaluation.loader is not None
        entry = stage.metrics.log(key, metric, counts=not (stage.muted or unused))
        stage.hooks_logged |= not key.per_batch
        if stage is evaluation:
            evaluation.note_loader(key)
        # After a loop's first batches only a change is news to the audit.
        is_news = stage.index < 4 or not key.per_batch or entry.has_step_value is not has_step_value
        entry.has_step_value = has_step_value
        if is_news and not stage.muted:
            self.audit.tell("metric_logged", key, metric, has_step_value)

    def value_logged(self, key: Key, value: Any) -> None:
        self.audit.tell("value_logged", key, value)

    def meet(self, topic: str, **news: Any) -> list[dict[str, Any]]:
        """Every rank's news. Keys and findings travel with any exchange."""
        if self.ranks.size == 1:
            return [news]
        messages = self.ranks.exchange(
            {**news, "keys": self.table.take_news(), "findings": self.audit.take_news()}, topic
        )
        self.table.agree([message["keys"] for message in messages])
        self.audit.receive([message["findings"] for message in messages])
        return messages

    def tell_of_skipped(self, final: bool) -> None:
        if self.ranks.rank == 0:
            self.nonfinite.tell_of_skipped(final)

    def saved_state(self) -> dict[str, Any]:
        self.ranks.broken |= self.view.trainer.interrupted
        if not self.view.fitting:
            return state.pack(self.memory, self.memory.progress)
        return state.pack(self.memory, self.resume.pending or self.resume.progress())

    def around_teardown(self, call: Call) -> None:
        trainer = self.view.trainer
        reports = trainer.state.fn != "predict" and not trainer.barebones
        if reports:
            self.meet("end")
            self.tell_of_skipped(final=True)
            if self.view.fitting and self.ranks.rank == 0 and len(self.table):
                self._resolver.overrides.warn_of_unused({key.name for key in self.table if key.root == key.id})
            self.audit.save()
        profiler.print_if_silenced(self.view)
        call()
        self._profiler_reported = True
        self._remember_progress()
        self.detach()
        if reports:
            self.audit.print_report()
            self.audit.raise_if_strict()

    def _around_exception(self, call: Call, exception: BaseException) -> None:
        self.ranks.broken = True
        try:
            self._try(self.active.collect, "take the last logged values")
            if self.options.fixes:
                self._try(self._rescue, "write the last logged values")
            self._try(self.active.note_local_tallies, "count non-finite values")
            call()
        finally:
            self._try(self._remember_progress, "keep its state")
            if self.options.fixes:
                entries = (*self.training.metrics.entries.values(), *self.evaluation.metrics.entries.values())
                self.memory.unreset = [weakref.ref(entry.metric) for entry in entries]
            self.detach()
            self._try(self._report_after_exception, "finish its report")

    def _rescue(self) -> None:
        self.active.refresh(bar=True)
        if self.view.fitting:
            self.training.rescue()
        if self.active is self.evaluation:
            self.evaluation.rescue()
        self.writer.save()

    def _report_after_exception(self) -> None:
        if not self._profiler_reported:
            self._profiler_reported = True
            profiler.print_if_silenced(self.view)
            self.view.trainer.profiler.describe()
        self.tell_of_skipped(final=True)
        self.audit.save()
        self.audit.print_report()

    @staticmethod
    def _try(action: Call, purpose: str) -> None:
        """A second error, such as a read from a failed device, must not hide the first."""
        try:
            action()
        except Exception as error:
            warn(f"After the exception, LogFix could not {purpose}: {error!r}", never_raise=True)

    def _remember_progress(self) -> None:
        if self.view.fitting:
            self.memory.progress = self.resume.pending or self.resume.progress()

    def detach(self) -> None:
        if self._detach is not None:
            detach, self._detach = self._detach, None
            detach()
            self._on_end(self)
