"""Wires audit mode. Stock stays in charge: there is no writer, and the ranks first talk when the run has ended."""

from collections.abc import Iterable

from lightning_logfix._audit.compare import StockComparison
from lightning_logfix._audit.rule import Rule
from lightning_logfix._capture.capture import SideCapture
from lightning_logfix._capture.resolve import Resolver
from lightning_logfix._checkpoint.state import SavedState
from lightning_logfix._engine.engine import Engine
from lightning_logfix._engine.observer import ObservedEvaluation, ObservedTraining
from lightning_logfix._lightning.callback_state import CallbackState
from lightning_logfix._lightning.collectives import StrategyCollectives
from lightning_logfix._lightning.padding import find_paddings
from lightning_logfix._lightning.run import Run
from lightning_logfix._lightning.view import TrainerView
from lightning_logfix._model.events import PaddingFound
from lightning_logfix._model.messages import Topic
from lightning_logfix._model.options import Options
from lightning_logfix._sync.exchange import Exchange


class AuditRun(Run):
    """A run in which stock logs, and LogFix compares."""

    def __init__(
        self, view: TrainerView, callback: object, options: Options, state: CallbackState, rules: Iterable[type[Rule]]
    ) -> None:
        # Stock is measured against LogFix's defaults.
        options = Options("audit", sync=options.sync, strict=options.strict, ignore=options.ignore)
        super().__init__(view, callback, options, state, rules)
        self._comparison = StockComparison(self.auditor.context)
        self.auditor.add(self._comparison)
        self.capture = SideCapture(view, Resolver(view, options, self.keys, warn=lambda _: None), view.device)
        inputs = self.inputs()
        training = ObservedTraining(inputs)
        self.engine = Engine(training, ObservedEvaluation(inputs, training))

    def saved_state(self, all_ranks: bool) -> SavedState:
        self.state.axes.step_axis_only |= self.view.fitting  # stock has plotted everything by step
        return self.state.saved(None)

    def load(self, saved: SavedState) -> None:
        self.state.load(saved)

    def prepare_evaluation(self) -> None:
        self.auditor.emit(PaddingFound(find_paddings(self.view), whole_batches=False))

    def _finish(self) -> None:
        if self.view.world_size > 1:
            exchange = Exchange(StrategyCollectives(self.view), self.keys, self.findings)
            notes = exchange.send(Topic.END, self._comparison.notes)
            self.auditor.ask(self._comparison, lambda: self._comparison.compare_ranks(notes))
            exchange.send(Topic.END, None)  # for the findings

    def _remember(self) -> None:
        super()._remember()
        self.saved_state(all_ranks=False)
