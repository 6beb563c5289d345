"""Withdraws, rewords or replaces the audit's findings, by what `verify` has measured."""

from dataclasses import replace

from lightning_logfix._audit.rule import BY_VERIFY, asks_for_verify
from lightning_logfix._audit.rules import RULES
from lightning_logfix._lightning.run.base import Run
from lightning_logfix._types.edits import Fix
from lightning_logfix._types.findings import Finding, Revision
from lightning_logfix._user_code.editing import with_fix
from lightning_logfix._verify.result import Outcome


def revise(run: Run, outcome: Outcome, revision: Revision) -> None:
    """Add to `revision` what one stage's measurement changes in the run's findings."""
    findings = list(filter(None, (run.findings.get(f.rule, f.key) for f in run.findings.of_run())))
    measured, placed = outcome.findings(), []
    for judgement in outcome.judged.values():
        key = judgement.key
        of_key = [f for f in findings if (f.key, f.location) == (key.tag, key.location)]
        if judgement.settles and judgement.verdict in ("stable", "random"):
            for finding in (f for f in _varying_with("batches", of_key) if not f.certain):
                revision.withdrawn.append(finding)
                outcome.notes.append(f"Withdrawn: the {finding.rule} hint for {key.tag!r}, which is stable.")
        elif judgement.finding is None:
            for hint in filter(asks_for_verify, of_key):
                why = f"`verify` could not measure it: {judgement.reason or 'it is the same in every batch'}."
                revision.withdrawn.append(hint)
                reworded = replace(hint, message=hint.message.replace(BY_VERIFY, why))
                revision.added.append(with_fix(reworded, Fix(advice=why)))
        for new in (f for f in measured if (f.key, f.location) == (key.tag, key.location) and f not in placed):
            placed.append(new)
            _put_in_place(new, _varying_with(RULES[new.rule].varies_with, of_key), revision)
    revision.added.extend(finding for finding in measured if not finding.key)  # such as a hang


def _varying_with(what: str | None, findings: list[Finding]) -> list[Finding]:
    return [finding for finding in findings if what and RULES[finding.rule].varies_with == what]


def _put_in_place(new: Finding, same: list[Finding], revision: Revision) -> None:
    """Keep one finding for a mistake, under the audit's name for it."""
    if len(same) == 1 and same[0].certain and not new.edits:  # the audit has seen the cause
        is_better = new.correct is not None and new.logged is not None
        new = replace(same[0], logged=new.logged, correct=new.correct, epoch=new.epoch) if is_better else same[0]
    revision.withdrawn.extend(same)
    revision.added.append(replace(new, rule=next((old.rule for old in same if old.certain), new.rule)))
