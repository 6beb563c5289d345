"""What `verify` returns."""

import glob
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from lightning_logfix._audit.report.ignore_comments import is_silenced
from lightning_logfix._audit.report.text import in_full, rounded, table
from lightning_logfix._types.findings import Finding
from lightning_logfix._types.keys import Key

Verdict = Literal["stable", "unstable", "random", "unchecked"]
_WORST_FIRST = ("unstable", "unchecked", "random", "stable")


class CannotRun(Exception):
    """Says why the module, or one of its dataloaders, cannot be checked."""


class Judgement(NamedTuple):
    """The verdict on one key, with its measured values and any finding."""

    key: Key
    verdict: Verdict
    reason: str = ""
    replayed: float | None = None  # in the user's batches
    as_one: float | None = None  # in one batch
    finding: Finding | None = None
    override: dict[str, object] | None = None  # it was run, and made the value stable
    has_working_fix: bool = False  # the finding's fix was run, or is arithmetic on the recorded values
    is_constant: bool = False  # the same in every batch, which shows nothing
    is_noisy: bool = False  # it is unstable, and also moves from run to run
    settles: bool = False  # it overrules the audit's hints
    is_whole: bool = False  # no sample of its dataloaders was left out of these runs
    is_arbitrary: bool = False  # one batch is no more right than any other batching
    is_carried: bool = False  # the run's value has earlier evaluations in it
    logged: float | None = None  # by the run that has just ended
    is_right: bool = False  # `as_one` is what that run should have logged


@dataclass
class Outcome:
    """The result of checking one stage: the judgements by key id, and the notes and findings beside them."""

    title: str
    judged: dict[str, Judgement] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    other_findings: list[Finding] = field(default_factory=list)

    def findings(self) -> list[Finding]:
        """Return all findings. The entries of one Metric's result share a mistake, so the first speaks for them."""
        by_root = {j.key.root: j.finding for j in reversed(self.judged.values()) if j.finding}
        return list({(f.rule, f.key): f for f in (*reversed(by_root.values()), *self.other_findings)}.values())

    def add_mistake(self, key: Key, reason: str, finding: Finding | None) -> None:
        """Mark a key as unstable, and add the reason and the finding to any that it has already."""
        judgement = self.judged[key.id]
        if judgement.verdict != "unstable":
            judgement = judgement._replace(verdict="unstable", reason=reason)
        elif reason not in judgement.reason:
            judgement = judgement._replace(reason=f"{judgement.reason}; {reason}")
        if judgement.finding is not None and finding is not None:
            self.other_findings.append(finding)
        self.judged[key.id] = judgement._replace(finding=judgement.finding or finding)

    def overrides(self) -> dict[str, dict[str, object]]:
        """Return the `LogFix(keys=...)` overrides that were run, and made a value stable."""
        return {glob.escape(j.key.name): j.override for j in self.judged.values() if j.override}

    def by_tag(self) -> dict[str, Judgement]:
        """Return the judgements by logged name. Of two hooks that log under one name, the worse counts."""
        worst: dict[str, Judgement] = {}
        for judgement in self.judged.values():
            known = worst.get(judgement.key.tag, judgement)
            worst[judgement.key.tag] = min(known, judgement, key=lambda j: _WORST_FIRST.index(j.verdict))
        return worst

    def table(self) -> str:
        judged = self.by_tag()
        is_right = all(judgement.is_right for judgement in judged.values() if judgement.as_one is not None)
        start = 0 if any(judgement.logged is not None for judgement in judged.values()) else 1
        rows = [("key", "verdict", *("logged", "your batches", "correct" if is_right else "one batch")[start:], "")]
        for tag, judgement in judged.items():
            numbers = (judgement.logged, judgement.replayed, judgement.as_one)[start:]
            rows.append((tag, judgement.verdict, *map(shown, numbers), judgement.reason))
        lines = table(rows) if self.judged else []
        return "\n".join([f"LogFix verify: {self.title}", *lines, *self.notes])


def shown(number: float | None) -> str:
    """Format a number with five digits, which show any difference that is more than rounding."""
    return "" if number is None else rounded(number, 5)


@dataclass(frozen=True, repr=False)
class Verification:
    """The result of `verify`. It prints as a table of every key, then the findings.

    Attributes:
        verdicts: For each key: "stable", "unstable", "random" or "unchecked".
        reasons: For each key that is not stable, why.
        findings: The mistakes, with `logged` and `correct` if they were measured on all the samples.
        keys: For `LogFix(keys=...)`: the overrides that were run, and made a value stable.
    """

    __module__ = "lightning_logfix"  # where a pickle finds it

    verdicts: dict[str, Verdict]
    reasons: dict[str, str]
    findings: list[Finding]
    keys: dict[str, dict[str, object]]
    _table: str

    @classmethod
    def of(cls, outcome: Outcome) -> "Verification":
        judged = outcome.by_tag()
        reasons = {tag: judgement.reason for tag, judgement in judged.items() if judgement.verdict != "stable"}
        verdicts = {tag: judgement.verdict for tag, judgement in judged.items()}
        findings = [finding for finding in outcome.findings() if not is_silenced(finding)]
        return cls(verdicts, reasons, findings, outcome.overrides(), outcome.table())

    def __repr__(self) -> str:
        return "\n\n".join([self._table, *in_full(self.findings)])
