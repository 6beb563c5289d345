"""`LogFix(verify=True)`: measures each stage when a fit, a validation or a test ends."""

from lightning_logfix._audit.report.text import show
from lightning_logfix._lightning.run.base import Run
from lightning_logfix._types.findings import Revision
from lightning_logfix._types.options import Options
from lightning_logfix._verify.procedure import SAMPLES, check, leave_unchecked
from lightning_logfix._verify.result import Outcome
from lightning_logfix._verify.revise_audit_findings import revise
from lightning_logfix._verify.subject import Subject, from_run
from lightning_logfix._verify.trials.largest_batch import describe


def verify_run(run: Run) -> Revision:
    """Measure each stage of a run, and return the changes to its findings. An error only leaves keys unchecked."""
    revision, view = Revision(), run.view
    if view.fitting and run.engine.training.next_step is None:  # the Tuner's fit, or a resume with nothing left to do
        show("LogFix verify: nothing was checked, as this fit ran no batch.")
        return revision
    if not (subjects := from_run(run)):
        show("LogFix verify: nothing was checked, as this run logged no epoch value.")
    for subject in subjects:
        outcome = outcome_of(subject, run.options, SAMPLES, ranks=1)
        revise(run, outcome, revision)
        show(outcome.table())
    return revision


def outcome_of(subject: Subject, options: Options, samples: int, ranks: int) -> Outcome:
    """Measure one stage. If its hooks fail, its keys are unchecked."""
    try:
        return check(subject, options, samples, ranks)
    except Exception as error:
        outcome = Outcome(subject.title)
        leave_unchecked(outcome, subject.keys, f"it fails outside the run: {describe(error)}")
        outcome.judged = {i: j._replace(logged=subject.logged.get(i)) for i, j in outcome.judged.items()}
        return outcome
