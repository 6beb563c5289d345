"""Passes events to the rules, and collects their findings."""

from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor

from lightning_logfix._audit import report
from lightning_logfix._audit.compare import Comparison
from lightning_logfix._audit.metric_watch import MetricWatch
from lightning_logfix._audit.rule import Watcher
from lightning_logfix._audit.rules import RULES
from lightning_logfix._compat.monitors import Monitor
from lightning_logfix._model.errors import LogFixError, warn
from lightning_logfix._model.findings import Finding
from lightning_logfix._model.keys import Key
from lightning_logfix._model.values import Number

if TYPE_CHECKING:
    from lightning_logfix._run.run import Run
    from lightning_logfix._run.stage import Stage

# For the whole process, so that a sweep of many fits says each thing once.
_warned: set[tuple[Any, ...]] = set()
_printed: set[tuple[Any, ...]] = set()


class Auditor:
    def __init__(self, run: "Run") -> None:
        self.run = run
        self._found: dict[tuple[str, str], int] = {}  # in this run, and by which rank
        self._news: dict[tuple[str, str], Finding] = {}
        self._published: tuple[Stage, dict[Key, Number]] | None = None
        self._batch_watchers: dict[Watcher, Callable[..., Any]] = {}
        self.batch_watchers: list[Callable[..., Any]] = []
        self._report = report.Files(run.view)
        self.metrics = MetricWatch(self)
        self._watchers: list[Watcher] = [self.metrics]
        self._watchers += [rule(self) for rule in RULES.values() if not (rule.audit_only and run.options.fixes)]
        if not run.options.fixes:
            self._watchers.append(Comparison(self))
        self._listeners: dict[str, list[Watcher]] = {}

    def tell(self, event: str, *args: Any) -> None:
        self._published = None
        if not self.run.is_trial:
            for watcher in self._listening(event):
                self._guarded(watcher, event, *args)

    def ask(self, event: str, *args: Any) -> None:
        """Offer an event to one watcher after another, until one claims it."""
        any(self._guarded(watcher, event, *args) for watcher in self._listening(event))

    def _listening(self, event: str) -> list[Watcher]:
        if event not in self._listeners:
            idle = getattr(Watcher, event)
            self._listeners[event] = [w for w in self._watchers if getattr(type(w), event) is not idle]
        return self._listeners[event]

    def watch_batches(self, watcher: Watcher, on: bool) -> None:
        """Batch events are opt-in, because they are the audit's only cost per step."""
        if on and watcher in self._watchers:
            self._batch_watchers[watcher] = partial(self._guarded, watcher, "batch")
        else:
            self._batch_watchers.pop(watcher, None)
        self.batch_watchers = list(self._batch_watchers.values())

    def _guarded(self, watcher: Watcher, event: str, *args: Any) -> Any:
        try:
            return getattr(watcher, event)(*args)
        except Exception as error:
            self._watchers = [other for other in self._watchers if other is not watcher]
            self._listeners = {}
            self.watch_batches(watcher, False)
            name = getattr(watcher, "name", type(watcher).__name__)
            warn(
                f"LogFix's audit check {name!r} failed, and is off for the rest of this run: {error!r}",
                never_raise=True,
            )
            return None

    def published(self, stage: "Stage") -> dict[Key, Number]:
        """The epoch values that users get: LogFix's, or in audit mode stock's."""
        if self.run.options.fixes:
            return {key: value.number for key, value in stage.values.items() if value.number is not None}
        if self._published is None or self._published[0] is not stage:
            keys = [*stage.values, *(entry.key for entry in stage.metrics.entries.values() if entry.in_epoch)]
            self._published = stage, self.read_callback_metrics({key: key.epoch_tag for key in keys})
        return self._published[1]

    def read_callback_metrics(self, tags: dict[Key, str]) -> dict[Key, Number]:
        """What the dict holds now. Going through the property could start one of stock's collectives."""
        entries = self.run.view.published[0]
        found = {key: t for key, tag in tags.items() if isinstance(t := entries.get(tag), Tensor) and t.numel() == 1}
        return dict(zip(found, self.run.device.read(list(found.values())), strict=True))

    def monitors(self) -> list[Monitor]:
        return self.run.training.timing.monitors

    def monitors_of(self, key: Key) -> list[Monitor]:
        return [monitor for monitor in self.monitors() if monitor.name in key.tags]

    def is_open(self, rule: str, key: Key) -> bool:
        return (rule, key.tag) not in self._found and not self._is_ignored(rule, key.tag, key.name)

    def _is_ignored(self, rule: str, *names: str) -> bool:
        entries = (entry.partition(":") for entry in self.run.options.ignore)
        return any(r == rule and any(fnmatchcase(name, glob or "*") for name in names) for r, _, glob in entries)

    def add(self, finding: Finding, name: str, update: bool) -> None:
        slot = finding.rule, finding.key
        if (update or slot not in self._found) and not self._is_ignored(finding.rule, finding.key, name):
            self._news[slot] = finding
            self._enter(finding, self.run.ranks.rank)

    def finding(self, rule: str, tag: str) -> Finding | None:
        return self.run.memory.findings[rule, tag] if (rule, tag) in self._found else None

    def take_news(self) -> list[Finding]:
        news, self._news = self._news, {}
        return list(news.values())

    def receive(self, news_by_rank: list[list[Finding]]) -> None:
        """All ranks end up with the lowest rank's version of each finding."""
        for rank, news in enumerate(news_by_rank):
            for finding in news:
                if rank != self.run.ranks.rank and rank <= self._found.get((finding.rule, finding.key), rank):
                    self._enter(finding, rank)

    def _enter(self, finding: Finding, rank: int) -> None:
        slot = finding.rule, finding.key
        is_new = slot not in self._found
        if rank <= self._found.get(slot, rank):
            self._found[slot] = rank
            self.run.memory.findings[slot] = finding
        if is_new and self.run.ranks.rank == 0:
            self._save_json()  # now, because some of these mistakes end in a hang
            if (identity := (*slot, finding.location)) not in _warned:
                _warned.add(identity)
                warn(report.one_line(finding), never_raise=True)

    @property
    def _findings(self) -> list[Finding]:
        return [self.run.memory.findings[slot] for slot in self._found]

    def _save_json(self) -> None:
        follows_fit = self.run.view.fitting or self.run.memory.progress is not None
        self._report.save_json(list(self.run.memory.findings.values()), self.run.options.mode, follows_fit)

    def save(self) -> None:
        if self.run.ranks.rank == 0 and (self.run.table.local or self._found):  # an idle run keeps the old report
            self._save_json()
            self._report.show_in_tensorboard(self._findings)

    def print_report(self) -> None:
        fresh = [f for f in self._findings if (f.rule, f.key, f.location) not in _printed]
        if fresh and self.run.ranks.rank == 0:
            _printed.update((f.rule, f.key, f.location) for f in fresh)
            report.show(report.text(fresh, self._report.path))

    def raise_if_strict(self) -> None:
        if self.run.options.strict and self._found:
            self.run.ranks.wait_for_all()  # a launcher ends all ranks at the first error, and rank 0 is still saving
            lines = "\n".join(f"  {report.one_line(finding)}" for finding in self._findings)
            raise LogFixError(f"LogFix(strict=True): the run ended with {report.count(self._findings)}.\n{lines}")
