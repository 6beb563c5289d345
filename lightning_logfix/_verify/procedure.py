"""Runs the checks of one verification, in order."""

from collections.abc import Iterable

from lightning_logfix._types.keys import Key
from lightning_logfix._types.options import Options
from lightning_logfix._verify.checks.batches import BatchCheck
from lightning_logfix._verify.checks.batching_with_fixed_noise import judge_without_noise
from lightning_logfix._verify.checks.carried_over import CarryOverCheck
from lightning_logfix._verify.checks.compare_with_real_run import reconcile
from lightning_logfix._verify.checks.dropped_samples import report_left_out
from lightning_logfix._verify.checks.ranks import RankCheck
from lightning_logfix._verify.data.batching import flat
from lightning_logfix._verify.result import CannotRun, Judgement, Outcome
from lightning_logfix._verify.subject import Subject
from lightning_logfix._verify.trials.largest_batch import LargestBatch, describe, find_largest_batch
from lightning_logfix._verify.trials.prepare_and_restore import runner_for
from lightning_logfix._verify.trials.runner import TrialRunner

SAMPLES = 512


def check(subject: Subject, options: Options, samples: int, ranks: int) -> Outcome:
    """Run all checks on one stage of a module. Raises the module's own error if it fails on the user's own batches."""
    outcome = Outcome(subject.title)
    try:
        with runner_for(subject, options, samples) as runner:
            if runner.samples:
                _compare(runner, outcome, samples, ranks)
            else:
                _list_keys(runner, outcome)
            outcome.notes += runner.notes
    except CannotRun as reason:
        leave_unchecked(outcome, subject.keys, str(reason))
    for key in subject.keys:
        if not any(judgement.key.root == key.root for judgement in outcome.judged.values()):
            outcome.judged[key.id] = Judgement(key, "unchecked", "no hook logged it in these runs")
    for key_id, judgement in list(outcome.judged.items()):
        outcome.judged[key_id] = judgement._replace(logged=subject.logged.get(key_id))
        if subject.training and not (judgement.key.on_epoch or subject.accumulates):
            del outcome.judged[key_id]
    return outcome


def leave_unchecked(outcome: Outcome, keys: Iterable[Key], reason: str) -> None:
    outcome.judged |= {key.id: Judgement(key, "unchecked", reason) for key in keys}
    if not outcome.judged:
        outcome.notes.append(f"Nothing was checked: {reason}.")


def _list_keys(runner: TrialRunner, outcome: Outcome) -> None:
    """List every key as unchecked, for when no dataloader can be re-batched."""
    keys = runner.subject.keys or list(runner.run("the first batches", {}).keys.values())
    first = next(iter(runner.obstacles.values()), "there is no dataloader")
    outcome.judged = {k.id: Judgement(k, "unchecked", runner.obstacles.get(k.loader or 0, first)) for k in keys}
    leave_unchecked(outcome, (), first)


def _compare(runner: TrialRunner, outcome: Outcome, samples: int, ranks: int) -> None:
    largest = find_largest_batch(runner, samples)
    is_whole = _describe_samples(runner, largest, outcome, ranks)
    users = largest.users
    if users.error is not None and is_whole and not isinstance(users.error, CannotRun):
        raise users.error
    if error := users.error or largest.one.error:
        what = "your batches fail" if users.error else "one batch of all the samples fails"
        reason = str(error) if isinstance(error, CannotRun) else f"{what}: {describe(error)}"
        leave_unchecked(outcome, [*runner.subject.keys, *users.keys.values()], reason)
        report_left_out(runner, largest.plan, outcome, None)
        return
    batches = BatchCheck(runner, largest)
    outcome.judged = batches.judge()
    outcome.judged |= judge_without_noise(runner, largest, outcome.judged)
    if ranks > 1:
        RankCheck(runner, largest, batches, outcome, ranks).judge()
    if not runner.subject.training:  # its totals may be meant to last
        CarryOverCheck(runner, largest, batches.rounding).judge(outcome)
    report_left_out(runner, largest.plan, outcome, batches.rounding)
    if not runner.subject.is_set_up:  # after a fit, its own audit has these
        told = {finding.key for finding in outcome.findings()}
        outcome.other_findings += [finding for finding in batches.sure_findings() if finding.key not in told]
        for key_id, judgement in outcome.judged.items():
            rules = [finding.rule for finding in outcome.other_findings if finding.key == judgement.key.tag]
            if rules and judgement.verdict == "stable":
                outcome.judged[key_id] = judgement._replace(as_one=None, reason=f"but see {rules[0]} below")
    reconcile(outcome, runner.subject, batches.rounding)
    if not outcome.judged:
        outcome.notes.append("The hooks logged nothing.")


def _describe_samples(runner: TrialRunner, largest: LargestBatch, outcome: Outcome, ranks: int) -> bool:
    """Add the number of samples and the device to the outcome's title. Return True if no sample was left out."""
    used = sum(len(flat(batches)) for batches in largest.plan.values())
    total = sum(samples.total for samples in runner.samples.values())
    is_whole = used == total and not any(samples.has_more for samples in runner.samples.values())
    of_all = f" of {total:,}" * (used < total)
    outcome.title += f", all {total:,} samples" if is_whole else f", a subset of {used:,}{of_all} samples"
    outcome.title += f", also on {ranks} ranks" * (ranks > 1)
    if (runner.subject.device.type, runner.subject.precision) != ("cpu", "32-true") or ranks > 1:
        outcome.title += f", on {runner.subject.device} in {runner.subject.precision}"
    if largest.limit is not None:
        outcome.notes.append(f"Fewer samples were used, because {largest.limit}.")
    return is_whole
