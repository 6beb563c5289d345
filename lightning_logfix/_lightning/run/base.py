"""Holds what fix mode and audit mode both do in one `fit`, `validate`, `test` or `predict`."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from itertools import filterfalse
from typing import TYPE_CHECKING, Any

from lightning_logfix._audit.auditor import Auditor
from lightning_logfix._audit.rule import Rule
from lightning_logfix._capture.capture import Capture
from lightning_logfix._checkpoint.state import SavedState
from lightning_logfix._engine.stage_dispatch import Engine
from lightning_logfix._engine.stages.evaluation import EvaluationStage
from lightning_logfix._engine.stages.interfaces import Inputs
from lightning_logfix._engine.stages.nonfinite import NonFiniteLog
from lightning_logfix._engine.stages.training import TrainingStage
from lightning_logfix._lightning.call_stack import current_frames, module_of, running_callback
from lightning_logfix._lightning.callbacks.early_metric_reads import MetricReads
from lightning_logfix._lightning.loggers.rewind_csv_and_show_best_score import LoggerUpkeep
from lightning_logfix._lightning.loggers.sinks import Loggers
from lightning_logfix._lightning.patching import trainer_hooks
from lightning_logfix._lightning.patching.callback_selection import IdleCallbacks
from lightning_logfix._lightning.patching.lr_and_device_monitors import Take
from lightning_logfix._lightning.patching.trainer_hooks import Call
from lightning_logfix._lightning.run.moment_of_saving import present_moment
from lightning_logfix._lightning.run.reporting import Reporting
from lightning_logfix._lightning.state_between_runs import CallbackState
from lightning_logfix._lightning.trainer import monitors_and_checkpoints, show_profiler_report
from lightning_logfix._lightning.trainer.view import TrainerView
from lightning_logfix._output.place_and_write_rows import Row
from lightning_logfix._sync.exchange import Exchange
from lightning_logfix._torchmetrics.calls import MetricCalls, caches_result
from lightning_logfix._types.errors_and_warnings import contained
from lightning_logfix._types.events import CheckpointSaved, CheckpointsRanked, MetricsRead, MonitorsRun
from lightning_logfix._types.findings import Revision
from lightning_logfix._types.keys import Key
from lightning_logfix._types.keys_across_ranks import KeyTable
from lightning_logfix._types.options import Options
from lightning_logfix._types.rank_message_topics import Topic

if TYPE_CHECKING:
    from lightning.pytorch.callbacks import ModelCheckpoint


class Run(ABC):
    """One `fit`, `validate`, `test` or `predict` with LogFix attached.

    It passes the loops' events to an engine, and reports at the end. A subclass wires the parts of its mode.
    """

    engine: Engine[TrainingStage, EvaluationStage]
    capture: Capture
    take_callback_rows: Take | None = None

    def __init__(
        self, view: TrainerView, callback: object, options: Options, state: CallbackState, rules: Iterable[type[Rule]]
    ) -> None:
        self.view, self.options, self.state, self._callback = view, options, state, callback
        self.keys = KeyTable(view.rank, view.mesh)
        self.keys.on_added = self._note_caller
        self.loggers = Loggers(view)
        self._folders = LoggerUpkeep(view, state, self.keys)
        self._was_loaded = view.fitting and state.loaded_by_hand
        if view.fitting:
            state.has_fitted, state.loaded_by_hand = True, False
        self.reporting = Reporting(view, options, state, self.keys, self.loggers)
        self.findings = self.reporting.findings
        rules = list(rules)
        self.auditor = Auditor(rules, view, self.keys, options, self.findings)
        # What only one rule needs to hear is followed only for a fit, and only while that rule is on.
        self._checks = {rule.name for rule in rules if view.fitting and rule.name not in options.ignore}
        self._reads, self._metric_calls = MetricReads(view, self.keys, "early-read" in self._checks), MetricCalls()
        self.by_step: list[ModelCheckpoint] = []  # the checkpoints that save by step or by time
        # The states of a loaded file's `ModelCheckpoint`s. Older releases show them to callbacks only in a fit.
        self.loaded_rankings: Mapping[Any, Any] = {}
        self.is_trial = False
        self.verify: Callable[[], Revision] | None = None  # rank 0 calls it when the run has ended well
        self._thread = threading.get_ident()
        self._caller = next(
            (frame for frame in current_frames() if module_of(frame).endswith(".trainer.trainer")), None
        )
        self.idle = {hook: IdleCallbacks({id(callback): None}) for hook in view.empty_batch_hooks(callback)}
        self.around: dict[str, Callable[..., None]] = {
            "on_train_start": self._around_train_start,
            "on_train_epoch_start": self._around_epoch_start,
            "on_train_batch_end": self._around_batch_end,
            "on_train_epoch_end": self._around_epoch_end,
            "on_train_end": self._around_train_end,
            "on_validation_start": self._around_evaluation_start,
            "on_test_start": self._around_evaluation_start,
            "on_validation_end": self._around_validation_end,
            "on_exception": self._around_exception,
        }
        if "scaled-gradient" in self._checks and view.scaling.scaler is not None:
            self.around["on_after_backward"] = self._around_after_backward
            self.around["on_before_optimizer_step"] = self._around_before_step

    def _note_caller(self, key: Key) -> None:
        """Note which callbacks log in which stage, so that `verify` need not try them."""
        stage = "train" if key.training else "test" if self.view.run == "test" else "validate"
        known = self.state.logging_callbacks.setdefault(stage, set())
        if key.id == key.root and (callback := running_callback(current_frames())[0]) is not None:
            known.add(id(callback))

    def inputs(self) -> Inputs:
        """Return the parts that the engine of either mode needs."""
        view, nonfinite = self.view, NonFiniteLog(self.options.nonfinite, self.view.rank)
        parts = self.options, nonfinite, self.state.history, self.auditor, self._metric_calls
        return Inputs(self.capture, self.keys, view.device, view, *parts)

    def attach(self, on_end: Call) -> None:
        """Patch the Trainer to report to this run, until `detach`, which also calls `on_end`."""
        self._undo = trainer_hooks.attach(self.view.trainer, self.view.namespace, self)
        self._undo.callback(self._metric_calls.close)
        self._undo.callback(self.auditor.close)
        self._undo.callback(on_end)
        if self.options.fixes and self.view.rank == 0 and not self.is_trial:
            self._folders.attach(self._undo, self.auditor.emit)

    def detach(self) -> None:
        self._caller = None
        self._undo.close()

    def is_running(self) -> bool:
        """Tell whether the run is still under way. False also if its exception bypassed `on_exception`."""
        return self._thread != threading.get_ident() or self._caller in current_frames()

    def follow(self, action: Callable[..., object], *args: object) -> None:
        """Do LogFix's part of an event."""
        action(*args)

    def around_save(self, save: Call) -> None:
        """Run `Trainer.save_checkpoint`, which all ranks must call."""
        save()

    def after_save(self, path: object) -> None:
        """Update `hp_metric`, and tell the audit of the checkpoint file that was just saved."""
        view = self.view
        self._folders.show_best()
        if "misnamed-checkpoint" in self._checks and view.rank == 0:
            with self.auditor.checking("misnamed-checkpoint"):
                if namings := monitors_and_checkpoints.file_namings(view.trainer, view.namespace):
                    names = frozenset(name for name in list(view.dicts().callback) if isinstance(name, str))
                    self.auditor.emit(CheckpointSaved(str(path), namings, names))

    def note_fetch(self, entries: Mapping[str, object]) -> None:
        """Note that someone has fetched `callback_metrics` or `logged_metrics` from the Trainer."""
        self._reads.note_fetch(entries)

    def note_checkpoint(self, checkpoint: Mapping[str, Any]) -> None:
        """Note the checkpoint whose weights Lightning has just loaded."""
        states = (checkpoint.get("callbacks") or {}).items()
        self.loaded_rankings = {key: own for key, own in states if isinstance(own, Mapping) and "best_k_models" in own}

    def before_evaluation(self) -> None:
        self.follow(self.prepare_evaluation)

    def checkpoint_state(self) -> SavedState:
        """Return LogFix's state for a checkpoint, with its place in the logs.

        A signal handler or a thread may have come in the middle of a logger's save, so those do not save the CSV rows.
        """
        may_save = self._thread == threading.get_ident() and not present_moment().abrupt
        return replace(self.saved_state(), logs=self._folders.for_checkpoint(may_save))

    @abstractmethod
    def saved_state(self) -> SavedState:
        """Return LogFix's state for a checkpoint. Starts no collective, so any rank may ask at any time."""

    @abstractmethod
    def load(self, saved: SavedState) -> None: ...

    @abstractmethod
    def prepare_evaluation(self) -> None:
        """Get ready for an evaluation, before the loop makes its iterators."""

    @abstractmethod
    def _finish(self) -> None:
        """Do the ranks' last exchange, and set `unchecked`. Called on all ranks when the run has ended well."""

    def start_batch(self, batch: object, loader: int | None) -> None:
        self.engine.active.start_batch(batch, loader)

    def end_batch(self) -> None:
        self.engine.active.end_batch()

    def end_step(self) -> None:
        self.engine.active.end_step()

    def end_batches(self) -> None:
        self.engine.active.end_batches()

    def end_loaders(self) -> None:
        self.engine.evaluation.end_loaders()

    def end_epoch_hooks(self) -> None:
        self.engine.active.end_epoch_hooks()

    def write_epoch(self) -> None:
        self.engine.write_epoch()

    def end_evaluation(self) -> None:
        self.engine.end_evaluation()

    def hook_results(self) -> Row:
        """Return the values from the evaluation's epoch-level hooks, which Lightning adds to each loader's results."""
        return {}

    def refresh(self, bar: bool) -> None:  # noqa: B027 - in audit mode the dicts are stock's
        """Bring the Trainer's dicts up to date, as one is about to be read. `bar` says it is the progress bar's."""

    def around_loop(self, go: Callable[[], object], training: bool) -> object:
        """Run a fit or evaluation loop. The Tuner's trials get a run of their own, and leave this one untouched."""
        tuner = f"{self.view.namespace.name}.tuner."
        modules = map(module_of, current_frames())
        if self.is_trial or not any(name.startswith(tuner) for name in modules):
            self._folders.start_loop()
            return self._run_training(go) if training else self._run_evaluation(go)
        trial = type(self)(self.view, self._callback, replace(self.options, nonfinite="keep"), CallbackState(), ())
        trial.is_trial = True
        trial.attach(trial.engine.discard)
        try:
            return trial.around_loop(go, training)
        finally:
            trial.detach()

    def _run_training(self, go: Callable[[], object]) -> object:
        return go()

    def _run_evaluation(self, go: Callable[[], object]) -> object:
        return go()

    def _around_train_start(self, call: Call) -> None:
        self.follow(self.engine.start_training)
        self._around_epoch_start(call)

    def _around_epoch_start(self, call: Call) -> None:
        self.follow(self._start_epoch)
        call()
        if self.view.trainer.accumulate_grad_batches > 1:  # a scheduler sets it in this hook
            self.follow(lambda: self._metric_calls.watch(filterfalse(caches_result, self.view.metrics().values())))

    def _start_epoch(self) -> None:
        checkpoints = monitors_and_checkpoints.checkpoints(self.view.trainer, self.view.namespace)
        self.by_step = list(filter(monitors_and_checkpoints.saves_by_step, checkpoints))
        self.engine.training.start_epoch()

    def _around_after_backward(self, call: Call) -> None:
        self.view.scaling.note_backward()
        call()

    def _around_before_step(self, call: Call, optimizer: object) -> None:
        self.view.scaling.note_step(optimizer)
        call()

    def _around_batch_end(self, call: Call, *arguments: object) -> None:
        call()
        if self.by_step:
            self.follow(self._report_ranked, self.by_step)

    def _report_ranked(self, checkpoints: "list[ModelCheckpoint]") -> None:
        trainer = self.view.trainer
        with self.auditor.checking("monitored checkpoints"):
            names = [
                found.monitor
                for found in checkpoints
                if found.monitor and monitors_and_checkpoints.has_ranked(found, trainer)
            ]
            self.auditor.emit(CheckpointsRanked(trainer.global_step, [] if trainer.fast_dev_run else names))

    def _around_epoch_end(self, call: Call) -> None:
        with self._reads.noting() as reads:
            call()
        if reads:
            self.auditor.emit(MetricsRead(reads))

    def around_monitors(self, call: Call) -> None:
        """Run the `on_train_epoch_end` of checkpoints and early stopping, which follows the module's."""
        self.follow(self.engine.training.end_module_hooks)
        self.auditor.emit(MonitorsRun(self.engine.training.at, "epoch"))
        call()
        self._folders.show_best()

    def _around_train_end(self, call: Call) -> None:
        self.follow(self.engine.training.end_training)
        call()

    def _around_evaluation_start(self, call: Call) -> None:
        self.follow(self.engine.start_evaluation)
        call()

    def _around_validation_end(self, call: Call) -> None:
        if self.view.fitting and not self.view.trainer.sanity_checking:
            self.follow(lambda: self.auditor.emit(MonitorsRun(self.engine.evaluation.locate(), "validation")))
        call()

    def around_teardown(self, call: Call) -> None:
        """Finish the run around Lightning's `teardown` hooks: report, detach, and raise if `strict` asks for it."""
        view, reports = self.view, not (self.view.predicting or self.view.trainer.barebones)
        if reports:
            self._finish()
            self._folders.finish()
            self.reporting.warn_of_comments()
            self.reporting.save()
        with contained("show the profiler's report"):
            show_profiler_report.print_if_silenced(view)
        call()
        self._remember()
        self.detach()
        if reports or self.reporting.always_prints:
            self.reporting.print()
        if self.options.strict:
            self.reporting.raise_unless_clean()

    def _exchange_last(self, exchange: Exchange) -> None:
        """Exchange the last findings and the failed checks. The other ranks wait here while rank 0 verifies."""
        revision = Revision()
        if self.verify is not None and self.view.rank == 0:
            with self.auditor.checking("verify"):
                revision = self.verify()
        sent = exchange.send(Topic.END, (self.auditor.failed, revision, self.reporting.changes.of_run))
        self.reporting.unchecked = sorted({name for names, *_ in sent for name in names})
        self.findings.revise(sent[0][1])
        self.reporting.changes.adopt(sent[0][2])

    @abstractmethod
    def _remember(self) -> None:
        """Keep what a later run, or a checkpoint after this one, needs."""

    def _rescue(self, exception: BaseException) -> None:
        self.engine.active.collect()

    def _around_exception(self, call: Call, exception: BaseException) -> None:
        """Run the callbacks' `on_exception`, keep what can be kept, and end the run.

        A second error, such as a read from a failed device, must not hide the first.
        """
        self._checks.discard("misnamed-checkpoint")  # a file that is saved now has to do with what there is
        try:
            with contained("write the last logged values after the exception"):
                self._rescue(exception)
            with contained("count non-finite values after the exception"):
                self.engine.active.report_last_nonfinite()
            call()
        finally:
            with contained("keep its state after the exception"):
                self._remember()
            self.detach()
            with contained("finish its report after the exception"):
                show_profiler_report.print_if_silenced(self.view)
                self.view.trainer.profiler.describe()
                self.engine.active.nonfinite.warn_of_skipped(final=True)
            self.reporting.save()
            self.reporting.print()
