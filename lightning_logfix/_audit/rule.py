"""The base of all rules."""

import inspect
from dataclasses import replace
from typing import ClassVar, Literal

from torchmetrics import Metric

from lightning_logfix._audit.advice import Advice
from lightning_logfix._audit.advice_counters import as_cumsum
from lightning_logfix._audit.advice_metrics import MetricAdvice
from lightning_logfix._audit.metric_watch import MetricWatch
from lightning_logfix._audit.watcher import Context, Watcher
from lightning_logfix._model.errors import contained
from lightning_logfix._model.findings import Finding
from lightning_logfix._model.keys import Key


class Rule(Watcher):
    """Any subclass with a `name`, in any module of `rules`, is found by itself.

    Its docstring is the rule's page: one line on what it finds, then why that matters.
    """

    bad: ClassVar[str]
    good: ClassVar[str]
    modes: ClassVar[tuple[str, ...]] = ("fix", "audit")
    order: ClassVar[int] = 0  # set by rules that explain a `Difference`; the lowest that does so gets it
    # What makes the value move, if `verify` can measure that. Its result then takes the place of this finding.
    varies_with: ClassVar[Literal["batches", "ranks", "evaluations", None]] = None

    def __init__(self, context: Context, metrics: MetricWatch) -> None:
        self.metrics = metrics
        self.advice = Advice(context.keys, context.options.fixes, context.trainer.module, context.options.keys)
        super().__init__(context)

    @classmethod
    def text(cls) -> str:
        return inspect.cleandoc(cls.__doc__ or "")

    def finding(
        self, key: Key, message: str, fix: str, logged: float | None = None, correct: float | None = None
    ) -> Finding:
        logged, correct = (None if number is None else float(number) for number in (logged, correct))
        return Finding(self.name, key.tag, message, fix, key.location, logged, correct)

    def for_counters(self, key: Key, finding: Finding, total: float | None = None) -> Finding:
        """If the key is a counter kept by hand, the fix is "cumsum" and the right number its `total` over all ranks."""
        if self.is_open(key):
            with contained("work out a fix"):
                if fix := as_cumsum(self.advice, key, synced=not key.rank_zero_only or bool(self.monitors_of(key))):
                    return replace(finding, fix=fix, correct=None if total is None else float(total))
        return finding

    def advice_on(self, key: Key, metric: Metric) -> MetricAdvice:
        watch = self.metrics
        return MetricAdvice(self.advice, key, self.trainer.module, watch.path(metric, key), watch.route(metric))

    def is_open(self, key: Key) -> bool:
        """Neither reported nor ignored yet, so a measurement is worth its cost."""
        return self.findings.is_open(self.name, key.tag)


class StockFault(Rule):
    """A fault of stock Lightning, which fix mode does not have."""

    modes = ("audit",)
    good = "Trainer(callbacks=[LogFix()])"
