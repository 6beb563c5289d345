"""Writes the explanation and the fix for each cause of an unstable value."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from lightning_logfix._audit.fixes.call_edits import CallEdits
from lightning_logfix._audit.rules import RULES
from lightning_logfix._audit.rules.batch_size import BatchSizeGuess
from lightning_logfix._audit.rules.token_means import UnweightedTokens
from lightning_logfix._audit.rules.verify_rule_docs import BatchDependentValue
from lightning_logfix._types.edits import Fix, SetOption
from lightning_logfix._types.findings import Finding
from lightning_logfix._types.keys import Key
from lightning_logfix._verify.checks.argument_search import Remedy

_OF_WEIGHTS = (BatchSizeGuess.name, UnweightedTokens.name)


class Cause(NamedTuple):
    """Why a value is unstable. `reason` is for the table, and `account` for the finding."""

    reason: str
    account: str
    fix: Fix
    is_arbitrary: bool = False  # no batching is the right one


def matching_finding(key: Key, findings: Iterable[Finding], varies_with: str) -> Finding | None:
    """Return the audit's finding for the same mistake, a certain one first."""
    same = [f for f in findings if f.key == key.tag and RULES[f.rule].varies_with == varies_with]
    return max(same, key=lambda finding: finding.certain, default=None)


def rule_for(key: Key, remedy: Remedy | None, findings: Sequence[Finding]) -> str:
    """Name an unstable key's mistake as the audit does, but by a hint only if the measurement bears it out."""
    if (known := matching_finding(key, findings, "batches")) is not None and known.certain:
        return known.rule
    hints = [finding.rule for finding in findings if finding.key == key.tag and not finding.certain]
    if remedy is not None and remedy.batch_size is not None and remedy.reduce_fx == key.reduction:
        # One key's hint about tokens speaks for the others of its batches.
        hints += [finding.rule for finding in findings if finding.rule == UnweightedTokens.name]
        hints = [rule for rule in hints if rule in _OF_WEIGHTS]
    else:
        hints = [rule for rule in hints if rule not in _OF_WEIGHTS and RULES[rule].varies_with == "batches"]
    return next(iter(hints), BatchDependentValue.name)


def of_remedy(key: Key, remedy: Remedy, fixes: CallEdits) -> Cause:
    """Explain a value that other arguments make right.

    A `batch_size` is code, so it is only advice until it has run.
    """
    arguments = remedy.new_constants(key)
    if remedy.batch_size is None:
        return of_arguments(key, arguments, fixes)
    written = ", ".join(filter(None, (_written(arguments), f"batch_size={remedy.batch_size}")))
    return _stable_with(written, fixes.in_words(key, f"pass {written} when {key.name!r} is logged"))


def of_arguments(key: Key, arguments: Mapping[str, object], fixes: CallEdits) -> Cause:
    """Explain a value that these constant arguments make right."""
    return _stable_with(_written(arguments), fixes.with_arguments(key, **arguments))


def _written(arguments: Mapping[str, object]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in arguments.items())


def _stable_with(written: str, fix: Fix) -> Cause:
    return Cause(f"stable with {written}", f"It is stable with {written}.", fix)


def of_own_batch(key: Key, rule: str) -> Cause:
    """Explain a value that truly depends on its batch, as a contrastive loss does."""
    account = (
        "It also changes when each sample is there twice, so it truly depends on its batch, as a contrastive loss"
        " does. No reduction mends that, and no batch size is the right one."
    )
    note = "and compare it only between runs with one batch size"
    fix = Fix((SetOption("LogFix", "ignore", repr([f"{rule}:{key.tag}"]), note),))
    return Cause("depends on its batch, as a contrastive loss does", account, fix, is_arbitrary=True)


def of_fixed_size(key: Key, fixes: CallEdits) -> Cause:
    """Explain a value that is divided by a fixed batch size."""
    account = "It is divided by your batch size, which a short batch does not have."
    return Cause("divides by a fixed batch size", account, fixes.in_words(key, "divide by the batch's own size"))


def of_mixing(key: Key, fixes: CallEdits) -> Cause:
    """Explain a value from a model whose output for a sample depends on the rest of the batch."""
    account = "A layer of the model gives a sample another output in another batch."
    fix = fixes.in_words(key, "find what a sample takes from its batch, such as padding or batch statistics")
    return Cause("the model's outputs depend on the batch", account, fix, is_arbitrary=True)


def of_mean_metric(key: Key, fixes: CallEdits) -> Cause:
    """Explain a `MeanMetric` that gets batch values with the wrong weights, or values that are no means."""
    what = (
        "give the MeanMetric the count behind each value as `weight`, or log a value that is no mean with `over_epoch`"
    )
    return Cause(
        "its MeanMetric averages batch values", "Its MeanMetric averages batch values.", fixes.in_words(key, what)
    )


def of_unknown(key: Key, fixes: CallEdits) -> Cause:
    """Explain a value for which no cause was found. It says only what was seen."""
    if key.metric is not None:
        fix = fixes.in_words(key, "check that the Metric's state after two updates is that of one with both batches")
        return Cause("the Metric's updates do not add up", "The Metric's result depends on how it is fed.", fix)
    if not key.per_batch:
        fix = fixes.in_words(key, "compute the value from each sample's outputs, or log it with `over_epoch`")
        return Cause("is made of per-batch results", f"`{key.hook}` builds it from per-batch results.", fix)
    fix = fixes.in_words(key, "compute it once from all the samples, with `over_epoch` or a Metric object")
    return Cause("no reduction mends it", "No reduce_fx mends it, nor any count in the batch as batch_size.", fix)
