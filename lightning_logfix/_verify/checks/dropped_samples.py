"""Reports the samples that an evaluation's dataloader drops, and measures the values with them."""

from dataclasses import replace

from lightning_logfix._audit.report.text import count
from lightning_logfix._audit.rule import certain_finding
from lightning_logfix._audit.rules.verify_rule_docs import DroppedSamples
from lightning_logfix._types.edits import Fix
from lightning_logfix._verify.checks.rounding_tolerance import Rounding
from lightning_logfix._verify.data.batching import as_one
from lightning_logfix._verify.result import Outcome
from lightning_logfix._verify.trials.runner import Plan, TrialRunner

_REASON = "drop_last=True leaves samples out"


def report_left_out(runner: TrialRunner, plan: Plan, outcome: Outcome, rounding: Rounding | None) -> None:
    """Add a finding for each dataloader that drops samples.

    Without `rounding` nothing could be compared, and nothing more is run.
    """
    rests = {index: samples.left_out for index, samples in runner.samples.items() if samples.left_out}
    if not rests or runner.subject.training:  # the next epoch's shuffle has them
        return
    values: dict[str, float] = {}
    if rounding is not None and any(judgement.is_whole for judgement in outcome.judged.values()):
        whole = {index: as_one([*batches, rests.get(index, [])]) for index, batches in plan.items()}
        values = runner.run("with the dropped samples", whole).values
    for index, rest in rests.items():
        moved = []
        own = [j for j in outcome.judged.values() if j.key.loader in (None, index) and j.key.on_epoch]
        for judgement in own:
            key, before = judgement.key, judgement.as_one
            right = values.get(key.id) if judgement.is_whole and before is not None else None
            finding = judgement.finding and replace(judgement.finding, correct=right)
            outcome.judged[key.id] = judgement._replace(as_one=right, finding=finding)
            if rounding and right is not None and before is not None and rounding.differ(key.id, before, right):
                moved.append(key)
                outcome.add_mistake(key, _REASON, None)
        if first := next(iter(moved or [judgement.key for judgement in own]), None):
            total, judgement = runner.samples[index].total + len(rest), outcome.judged[first.id]
            message = (
                f"{first.tag!r} and its dataloader's other keys lack {count(len(rest), 'sample')} of {total:,}:"
                " it has drop_last=True."
            )
            fix = Fix(advice=f"Give the {runner.subject.title} dataloader, and its sampler, drop_last=False.")
            numbers = judgement.replayed, judgement.as_one
            finding = certain_finding(DroppedSamples.name, first.tag, message, fix, first.location, *numbers)
            outcome.add_mistake(first, _REASON, finding)
