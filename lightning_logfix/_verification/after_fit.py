"""`LogFix(verify=True)`: measures when a fit ends, and revises the audit's findings."""

from dataclasses import replace

from lightning_logfix._audit.report_text import show
from lightning_logfix._audit.rules import RULES
from lightning_logfix._lightning import trial_subject
from lightning_logfix._lightning.run import Run
from lightning_logfix._model.findings import Finding, Revision
from lightning_logfix._verification.causes import is_guess
from lightning_logfix._verification.growth import describe
from lightning_logfix._verification.procedure import SAMPLES, check, leave_unchecked
from lightning_logfix._verification.result import Outcome


def verify_fit(run: Run) -> Revision:
    """Whatever goes wrong only leaves keys unchecked."""
    if run.engine.training.next_step is None:  # the Tuner's fit, or a resume with nothing left to do
        return Revision()
    if (subject := trial_subject.after_fit(run)) is None:
        show("LogFix verify: nothing was checked, as no validation of this fit logged a value.")
        return Revision()
    try:
        outcome = check(subject, run.options, SAMPLES, ranks=1, fixes=run.options.fixes)
    except Exception as error:
        outcome = Outcome("validation")
        leave_unchecked(outcome, subject.keys, f"it fails outside the fit: {describe(error)}")
    revision = _revise(run.findings.of_run(), outcome)
    show(outcome.table())
    return revision


def _revise(findings: list[Finding], outcome: Outcome) -> Revision:
    revision, measured = Revision(), outcome.findings()
    for judgement in outcome.judged.values():
        key, new = judgement.key, judgement.finding if judgement.finding in measured else None
        same = [f for f in findings if (f.key, f.location) == (key.tag, key.location)]
        same = [finding for finding in same if RULES[finding.rule].varies_with == "batches"]
        if judgement.verdict == "stable" and judgement.settles:
            for finding in filter(is_guess, same):
                revision.withdrawn.append(finding)
                outcome.notes.append(f"Withdrawn: the {finding.rule} finding for {key.tag!r}, which is stable.")
        # What the audit has measured on the whole set is worth more than a subset's value.
        elif new and (judgement.settles or all(is_guess(f) or f.correct is None for f in same)):
            revision.withdrawn.extend(same)
            revision.added.append(replace(new, rule=same[0].rule) if same else new)
    return revision
