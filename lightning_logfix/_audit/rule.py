"""The base class of all rules, and the two things that a rule reports: a certain finding, or a hint."""

import inspect
from typing import ClassVar, Literal

from lightning_logfix._audit.fixes.call_edits import CallEdits
from lightning_logfix._audit.observe.base import Context, Watcher
from lightning_logfix._audit.observe.metric_updates_and_keys import MetricHistory
from lightning_logfix._audit.observe.variable_length_targets import TokenCounts
from lightning_logfix._types.edits import Fix
from lightning_logfix._types.findings import Finding
from lightning_logfix._types.keys import Key, Location
from lightning_logfix._user_code.editing import fix_text

BY_VERIFY = "To measure it, pass verify=True to LogFix."
BY_VERIFY_ON_RANKS = "To measure it, call verify with ranks=2."


def certain_finding(
    rule: str,
    tag: str,
    message: str,
    fix: Fix,
    location: Location | None = None,
    logged: float | None = None,
    correct: float | None = None,
) -> Finding:
    """Make a finding that the run or `verify` has shown to be true, with its fix as edits and as their text."""
    logged, correct = (None if number is None else float(number) for number in (logged, correct))
    return Finding(rule, tag, message, fix_text(fix), location, logged, correct, edits=fix.edits)


def asks_for_verify(finding: Finding) -> bool:
    """Tell whether it is a hint that `verify=True` can measure."""
    return finding.fix == fix_text(Fix(advice=BY_VERIFY))


class Rule(Watcher):
    """Watches a run for one mistake. Any subclass with a `name`, in any module of `rules`, is found by itself.

    Its docstring is the rule's page: one line on what it finds, then why that matters.
    """

    bad: ClassVar[str]
    good: ClassVar[str]
    modes: ClassVar[tuple[str, ...]] = ("fix", "audit")
    order: ClassVar[int] = 0  # set by rules that explain a `Difference`; the lowest that does so gets it
    # What makes the value move, if `verify` can measure that. Its result then takes the place of this finding.
    varies_with: ClassVar[Literal["batches", "ranks", "evaluations", None]] = None

    def __init__(self, context: Context, metrics: MetricHistory, tokens: TokenCounts, fixes: CallEdits) -> None:
        self.metrics, self.tokens, self.fixes = metrics, tokens, fixes
        super().__init__(context)

    @classmethod
    def text(cls) -> str:
        return inspect.cleandoc(cls.__doc__ or "")

    def finding(
        self, key: Key, message: str, fix: Fix, logged: float | None = None, correct: float | None = None
    ) -> Finding:
        """Make a certain finding, for a mistake that the run has shown."""
        return certain_finding(self.name, key.tag, message, fix, key.location, logged, correct)

    def hint(self, key: Key, message: str, how_to_measure: str = BY_VERIFY) -> Finding:
        """Make a hint: a guess from a name, or from what a batch holds. It has no numbers and no code."""
        fix = fix_text(Fix(advice=how_to_measure))
        return Finding(self.name, key.tag, f"{message} {how_to_measure}", fix, key.location, certain=False)

    def is_open(self, key: Key) -> bool:
        """Tell whether the key is neither reported nor ignored yet, so that a measurement is worth its cost."""
        return self.findings.is_open(self.name, key.tag)


class StockFault(Rule):
    """A fault of stock Lightning, which fix mode does not have."""

    modes = ("audit",)
    good = "Trainer(callbacks=[LogFix()])"
