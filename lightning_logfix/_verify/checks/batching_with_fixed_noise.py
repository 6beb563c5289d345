"""Checks the batching of values that move from run to run, such as a VAE's loss, with their noise held constant."""

from collections.abc import Mapping
from dataclasses import replace

from lightning_logfix._verify.checks.batches import BatchCheck
from lightning_logfix._verify.data.batching import as_one
from lightning_logfix._verify.result import Judgement
from lightning_logfix._verify.trials.largest_batch import LargestBatch
from lightning_logfix._verify.trials.runner import TrialRunner

_WITHOUT_NOISE = "with its noise held constant"


def judge_without_noise(
    runner: TrialRunner, largest: LargestBatch, judged: Mapping[str, Judgement]
) -> dict[str, Judgement]:
    """Judge the random keys again. Their values are then not the run's, so none counts as logged or correct."""
    random = {key_id: judgement for key_id, judgement in judged.items() if judgement.verdict == "random"}
    if not random:
        return {}
    with runner.constant_noise():
        users = runner.run(f"your batches, {_WITHOUT_NOISE}", largest.plan, as_given=True)
        one = runner.run(f"one batch, {_WITHOUT_NOISE}", {i: as_one(batches) for i, batches in largest.plan.items()})
        if users.error or one.error:
            return {}
        again = BatchCheck(runner, LargestBatch(largest.plan, users, one, [], largest.limit)).judge(only=random.keys())
    return {key_id: _joined(random[key_id], judgement) for key_id, judgement in again.items()}


def _joined(random: Judgement, steady: Judgement) -> Judgement:
    if steady.verdict == "stable":
        return random._replace(reason=f"{random.reason}; it is stable {_WITHOUT_NOISE}", settles=steady.settles)
    # Constant noise may make a score degenerate, so only a fix that works shows a mistake.
    if steady.finding is not None and steady.has_working_fix:
        message = f"{steady.finding.message} It is random, so these values are {_WITHOUT_NOISE}."
        finding = replace(steady.finding, message=message, logged=None, correct=None)
        reason = f"{_WITHOUT_NOISE}: {steady.reason}"
        return random._replace(
            verdict="unstable", reason=reason, finding=finding, override=steady.override, is_noisy=True
        )
    return random
