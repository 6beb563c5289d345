"""Compares `verify`'s values with those of the user's real run, to decide where it can state the correct one."""

from dataclasses import replace

from lightning_logfix._types.findings import Finding
from lightning_logfix._verify.checks.rounding_tolerance import Rounding
from lightning_logfix._verify.result import Judgement, Outcome
from lightning_logfix._verify.subject import Subject


def reconcile(outcome: Outcome, subject: Subject, rounding: Rounding) -> None:
    """Put the run's logged values into `outcome`, and decide for each key whether one batch gives its correct value.

    It does only if it has all the samples, and the run's weights.
    """

    def is_reproduced(judgement: Judgement) -> bool:
        logged, replayed = subject.logged.get(judgement.key.id), judgement.replayed
        return logged is not None and replayed is not None and not rounding.differ(judgement.key.id, logged, replayed)

    known = [j for j in outcome.judged.values() if j.is_whole and j.key.id in subject.logged]
    witnesses = [j for j in known if j.verdict == "stable" and j.as_one is not None]
    if subject.ranks > 1 and not subject.is_mended:  # stock's other values are one rank's
        witnesses = [
            j for j in witnesses if j.key.metric or any(k.id == j.key.id and k.sync_dist for k in subject.keys)
        ]
    strays = [j.key.tag for j in witnesses if not is_reproduced(j)]
    # An unstable key moves with a shuffle, and with the ranks' batches. Other keys then vouch for the weights.
    has_same_weights = subject.has_same_weights and not strays and (bool(witnesses) or subject.ranks > 1)
    if strays and subject.has_same_weights and subject.ranks == 1:
        outcome.notes.append(f"The run logged another {strays[0]!r}, so its weights or its data were not these.")
    for key_id, judgement in outcome.judged.items():
        is_carried = judgement.is_carried and subject.has_same_weights and not strays
        is_right = (
            judgement.is_whole
            and not judgement.is_arbitrary
            and (not subject.is_real_run or has_same_weights or is_carried or is_reproduced(judgement))
        )
        outcome.judged[key_id] = judgement._replace(logged=subject.logged.get(key_id), is_right=is_right)
    by_tag = outcome.by_tag()

    def with_true_numbers(finding: Finding) -> Finding:
        if (judgement := by_tag.get(finding.key)) is None:
            return finding
        logged = judgement.logged if subject.is_real_run else finding.logged if judgement.is_whole else None
        is_of_a_fit = subject.is_real_run and subject.trainer.state.fn == "fit" and logged is not None
        correct = finding.correct if judgement.is_right else None
        return replace(finding, logged=logged, correct=correct, epoch=subject.epoch if is_of_a_fit else None)

    outcome.other_findings = list(map(with_true_numbers, outcome.other_findings))
    for key_id, judgement in outcome.judged.items():
        if judgement.finding is not None:
            outcome.judged[key_id] = judgement._replace(finding=with_true_numbers(judgement.finding))
