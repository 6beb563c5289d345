"""The runs of one verification, in order."""

from collections.abc import Iterable

from lightning_logfix._lightning.trial_subject import Subject
from lightning_logfix._model.keys import Key
from lightning_logfix._model.options import Options
from lightning_logfix._verification.batch_check import BatchCheck
from lightning_logfix._verification.batching import flat
from lightning_logfix._verification.bench import Bench
from lightning_logfix._verification.growth import Growth, describe, grow
from lightning_logfix._verification.in_a_row import InARow
from lightning_logfix._verification.left_out import report_left_out
from lightning_logfix._verification.published import reconcile
from lightning_logfix._verification.rank_check import RankCheck
from lightning_logfix._verification.result import CannotRun, Judgement, Outcome
from lightning_logfix._verification.setting_up import bench_for

SAMPLES = 512


def check(subject: Subject, options: Options, samples: int, ranks: int, fixes: bool) -> Outcome:
    """Raises the module's own error if it cannot evaluate the user's own batches."""
    outcome = Outcome(subject.title)
    try:
        with bench_for(subject, options, samples) as bench:
            if bench.samples:
                _compare(bench, outcome, samples, ranks, fixes)
            else:
                _list_keys(bench, outcome)
            outcome.notes += bench.notes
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


def _list_keys(bench: Bench, outcome: Outcome) -> None:
    """No dataloader can be re-batched."""
    keys = bench.subject.keys or list(bench.run("the first batches", {}).keys.values())
    first = next(iter(bench.obstacles.values()), "there is no dataloader")
    outcome.judged = {k.id: Judgement(k, "unchecked", bench.obstacles.get(k.loader or 0, first)) for k in keys}
    leave_unchecked(outcome, (), first)


def _compare(bench: Bench, outcome: Outcome, samples: int, ranks: int, fixes: bool) -> None:
    growth = grow(bench, samples)
    is_whole = _describe_samples(bench, growth, outcome, ranks)
    users = growth.users
    if users.error is not None and is_whole and not isinstance(users.error, CannotRun):
        raise users.error
    if error := users.error or growth.one.error:
        what = "your batches fail" if users.error else "one batch of all the samples fails"
        reason = str(error) if isinstance(error, CannotRun) else f"{what}: {describe(error)}"
        leave_unchecked(outcome, [*bench.subject.keys, *users.keys.values()], reason)
        report_left_out(bench, growth.plan, outcome, None)
        return
    batches = BatchCheck(bench, growth, fixes)
    outcome.judged = batches.judge()
    if ranks > 1:
        RankCheck(bench, growth, batches, outcome, ranks).judge()
    if not bench.subject.training:  # its totals may be meant to last
        InARow(bench, growth, batches.rounding).judge(outcome)
    report_left_out(bench, growth.plan, outcome, batches.rounding)
    if not bench.subject.is_set_up:  # after a fit, its own audit has these
        told = {finding.key for finding in outcome.findings()}
        outcome.other_findings += [finding for finding in batches.sure_findings() if finding.key not in told]
        for key_id, judgement in outcome.judged.items():
            rules = [finding.rule for finding in outcome.other_findings if finding.key == judgement.key.tag]
            if rules and judgement.verdict == "stable":
                outcome.judged[key_id] = judgement._replace(as_one=None, reason=f"but see {rules[0]} below")
    reconcile(outcome, bench.subject, batches.rounding)
    if not outcome.judged:
        outcome.notes.append("The hooks logged nothing.")


def _describe_samples(bench: Bench, growth: Growth, outcome: Outcome, ranks: int) -> bool:
    """True if none was left out."""
    used = sum(len(flat(batches)) for batches in growth.plan.values())
    total = sum(samples.total for samples in bench.samples.values())
    is_whole = used == total and not any(samples.has_more for samples in bench.samples.values())
    of_all = f" of {total:,}" * (used < total)
    outcome.title += f", all {total:,} samples" if is_whole else f", a subset of {used:,}{of_all} samples"
    outcome.title += f", also on {ranks} ranks" * (ranks > 1)
    if (bench.subject.device.type, bench.subject.precision) != ("cpu", "32-true") or ranks > 1:
        outcome.title += f", on {bench.subject.device} in {bench.subject.precision}"
    if growth.limit is not None:
        outcome.notes.append(f"Fewer samples were used, because {growth.limit}.")
    return is_whole
