"""Passes a run's events to the rules, and records the findings that they yield."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import get_args, get_type_hints

from lightning_logfix._audit.fixes.call_edits import CallEdits
from lightning_logfix._audit.observe.base import Context, Watcher
from lightning_logfix._audit.observe.metric_updates_and_keys import MetricHistory
from lightning_logfix._audit.observe.trainer_facts import TrainerFacts
from lightning_logfix._audit.observe.variable_length_targets import TokenCounts
from lightning_logfix._audit.report.finding_log import FindingLog
from lightning_logfix._audit.rule import Rule
from lightning_logfix._types.errors_and_warnings import report_fault
from lightning_logfix._types.events import BatchEnded, Difference, Event
from lightning_logfix._types.findings import Finding
from lightning_logfix._types.keys_across_ranks import KeyTable
from lightning_logfix._types.options import Options
from lightning_logfix._types.trainer_records import LoopPosition

Answer = Iterable[Finding | Event] | None


class Auditor:
    """Sends each event to the watchers that listen for it. A watcher that raises is turned off, and the run goes on."""

    def __init__(
        self, rules: Iterable[type[Rule]], trainer: TrainerFacts, keys: KeyTable, options: Options, findings: FindingLog
    ) -> None:
        self.context = Context(trainer, keys, options, findings)
        self._watchers: list[Watcher] = []
        self._handlers: dict[type, list[tuple[Watcher, Callable[[Event], Answer]]]] = {}
        self._of_batches: list[tuple[Watcher, Callable[[Event], Answer]]] = []  # of those that watch batches now
        self.failed: list[str] = []  # the names of those that have raised
        self._told: set[str] = set()
        self._at = LoopPosition()  # of the latest event that has one
        with self.checking(MetricHistory.name):  # the rules cannot do without it
            self.add(metrics := MetricHistory(self.context))
            self.add(tokens := TokenCounts(self.context))
            fixes = CallEdits(keys, options.fixes, trainer.module, options.keys)
            for rule in rules:
                with self.checking(rule.name):
                    self.add(rule(self.context, metrics, tokens, fixes))

    @property
    def watches_batches(self) -> bool:
        """Whether any watcher wants `BatchEnded` now."""
        return bool(self._of_batches)

    @contextmanager
    def checking(self, name: str) -> Iterator[None]:
        """Guard work that only the audit needs. If it raises, the run goes on, and counts as not fully checked."""
        try:
            yield
        except Exception as error:
            self._note_failure(name, error)

    def add(self, watcher: Watcher) -> None:
        """Subscribe a watcher's `on_...` methods to their events."""
        self._watchers.append(watcher)
        watcher_class: type = type(watcher)
        for kind, name in _subscriptions(watcher_class):
            self._handlers.setdefault(kind, []).append((watcher, getattr(watcher, name)))

    def emit(self, event: Event) -> None:
        """Send an event to the watchers that listen for its type."""
        kind, self._at = type(event), getattr(event, "at", self._at)
        for watcher, handle in self._of_batches if kind is BatchEnded else self._handlers.get(kind, ()):
            answered = self.ask(watcher, partial(handle, event))
            if answered and kind is Difference and isinstance(watcher, Rule) and watcher.order:  # one is enough
                break
        # A batch can only end a watch, so its event need not ask all watchers.
        handlers = self._of_batches if kind is BatchEnded else self._handlers.get(BatchEnded, ())
        self._of_batches = [handler for handler in handlers if handler[0].watches_batches]

    def ask(self, watcher: Watcher, question: Callable[[], Answer]) -> bool:
        """Call a watcher, record its findings and pass on its events. Return True if it yielded any."""
        answered = False
        try:
            for answer in question() or ():
                answered = True
                if isinstance(answer, Finding):
                    self.context.findings.add(self._dated(answer), watcher.revises)
                else:
                    self.emit(answer)
        except Exception as error:
            self._handlers = {kind: [h for h in found if h[0] is not watcher] for kind, found in self._handlers.items()}
            watcher.watches_batches = False
            self._note_failure(watcher.name, error)
        return answered

    def _dated(self, finding: Finding) -> Finding:
        """Return the finding with the epoch that its numbers are from. A revised one keeps its own."""
        has_numbers = finding.logged is not None or finding.correct is not None
        is_due = has_numbers and finding.epoch is None and self._at.fitting
        return replace(finding, epoch=self._at.epoch) if is_due else finding

    def close(self) -> None:
        """Take the watchers' listeners off the user's objects."""
        for watcher in self._watchers:
            watcher.close()

    def _note_failure(self, name: str, error: Exception) -> None:
        if name in self._told:
            return
        self._told.add(name)
        if name not in self.context.options.ignore:
            self.failed.append(name)
        report_fault(f"LogFix's audit check {name!r} failed, and is off for the rest of this run: {error!r}")


@cache
def _subscriptions(watcher: type) -> list[tuple[type, str]]:
    """Return each type of event with the name of the method that takes it, in the order of the source."""
    names = dict.fromkeys(name for base in watcher.__mro__ for name in vars(base) if name.startswith("on_"))
    hints = {name: get_type_hints(getattr(watcher, name))["event"] for name in names}
    return [(kind, name) for name, hint in hints.items() for kind in get_args(hint) or [hint]]
