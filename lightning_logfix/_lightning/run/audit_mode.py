"""Wires audit mode. Stock stays in charge: there is no writer, and the ranks first talk when the run has ended."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from lightning_logfix._audit.rule import Rule
from lightning_logfix._audit.stock_comparison import Notes, StockComparison
from lightning_logfix._audit.totals_without_repeats import WithoutRepeats
from lightning_logfix._capture.audit_mode import AuditCapture
from lightning_logfix._capture.resolve import Resolver
from lightning_logfix._checkpoint.state import Logs, SavedState
from lightning_logfix._engine.audit_mode import ObservedEvaluation, ObservedTraining
from lightning_logfix._engine.stage_dispatch import Engine
from lightning_logfix._lightning.distributed.collectives import StrategyCollectives
from lightning_logfix._lightning.distributed.sampler_padding.detection import find_paddings
from lightning_logfix._lightning.patching.trainer_hooks import Call
from lightning_logfix._lightning.run.audit_over_epoch import AuditOverEpoch
from lightning_logfix._lightning.run.base import Run
from lightning_logfix._lightning.state_between_runs import CallbackState
from lightning_logfix._lightning.trainer.view import TrainerView
from lightning_logfix._sync.exchange import Exchange
from lightning_logfix._types.errors_and_warnings import contained, report_fault
from lightning_logfix._types.events import PaddingFound
from lightning_logfix._types.options import Options
from lightning_logfix._types.rank_message_topics import Topic


class AuditRun(Run):
    """A run in audit mode: stock Lightning logs, and LogFix compares those values with its own."""

    capture: AuditCapture

    def __init__(
        self, view: TrainerView, callback: object, options: Options, state: CallbackState, rules: Iterable[type[Rule]]
    ) -> None:
        # Stock is measured on its own curves, and no value may end its run.
        options = replace(options, x_axis="step", epoch_axis="auto", step_values="latest", loader_names=False)
        options = replace(options, writes="inline", nonfinite="skip" if options.nonfinite == "skip" else "keep")
        super().__init__(view, callback, options, state, rules)
        self._comparison: StockComparison | None = None
        with self.auditor.checking(StockComparison.name):
            self._comparison = StockComparison(self.auditor.context)
            self.auditor.add(self._comparison)
        self._unpadded = WithoutRepeats(self.auditor.context)
        self.auditor.add(self._unpadded)
        self.capture = AuditCapture(view, Resolver(view, options, self.keys, warn=lambda _: None), view.device)
        self._scores = AuditOverEpoch(view, options)
        self.capture.log_score = self._scores.log
        inputs = self.inputs()
        training = ObservedTraining(inputs)
        self.engine = Engine(training, ObservedEvaluation(inputs, training))

    def attach(self, on_end: Call) -> None:
        super().attach(on_end)
        self._undo.callback(self._scores.close)

    def start_batch(self, batch: object, loader: int | None) -> None:
        self._scores.start_batch(loader)
        super().start_batch(batch, loader)

    def end_batch(self) -> None:
        self._scores.end_batch()
        super().end_batch()

    def follow(self, action: Callable[..., object], *args: object) -> None:
        """Do LogFix's part of an event. Whatever goes wrong here ends the audit, and not the run."""
        if self.capture.is_on:
            try:
                action(*args)
            except Exception as error:
                self.capture.is_on = False
                self.auditor.failed.append("audit mode")
                report_fault(f"LogFix's audit failed, and is off for the rest of this run: {error!r}")

    def saved_state(self) -> SavedState:
        if self.view.fitting:  # stock has plotted everything by step, and gone past any place in the logs
            self.state.axes.step_axis_only, self.state.logs = True, Logs()
        return self.state.saved(None)

    def load(self, saved: SavedState) -> None:
        self.state.load(saved)

    def prepare_evaluation(self) -> None:
        self._scores.start_evaluation(paddings := find_paddings(self.view))
        left = {index: found for index, found in paddings.items() if found.obstacle or not self.options.drop_padding}
        self.auditor.emit(PaddingFound(left))

    def _finish(self) -> None:
        self.reporting.unchecked = ["the comparison of the ranks"]  # unless it gets to its end
        with contained("compare the ranks"):
            exchange = Exchange(StrategyCollectives(self.view), self.keys, self.findings)
            comparison = self._comparison
            sent = exchange.send(Topic.END, (comparison.notes if comparison else Notes(), self._unpadded.totals))
            notes, unpadded = map(list, zip(*sent, strict=True))
            self.auditor.ask(self._unpadded, lambda: self._unpadded.complete(unpadded))
            if comparison and len(notes) > 1:
                self.auditor.ask(comparison, lambda: comparison.compare_ranks(notes))
            self._exchange_last(exchange)

    def _remember(self) -> None:
        self.saved_state()
