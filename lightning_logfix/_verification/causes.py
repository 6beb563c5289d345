"""Says why a value is unstable, and what would mend it."""

from collections.abc import Iterable
from typing import NamedTuple

from lightning_logfix._audit.advice import Advice, Code
from lightning_logfix._audit.rules import RULES
from lightning_logfix._model.findings import Finding
from lightning_logfix._model.keys import Key
from lightning_logfix._verification.remedies import Remedy


class Cause(NamedTuple):
    """`reason` is for the table, and `account` for the finding."""

    reason: str
    account: str
    fix: str


def is_guess(finding: Finding) -> bool:
    return "likely" in finding.message.replace(repr(finding.key), "")


def audits_view(key: Key, findings: Iterable[Finding], varies_with: str) -> Finding | None:
    """The audit's finding for the same mistake, a sure one first."""
    same = [f for f in findings if f.key == key.tag and RULES[f.rule].varies_with == varies_with]
    return min(same, key=is_guess, default=None)


def of_remedy(key: Key, remedy: Remedy, advice: Advice) -> Cause:
    arguments: dict[str, object] = {} if remedy.reduce_fx == key.reduction else {"reduce_fx": remedy.reduce_fx}
    if remedy.batch_size is None:
        return of_arguments(key, arguments, advice)
    fix = advice.with_batch_size(key, remedy.batch_size, False, **arguments)
    return _stable_with({**arguments, "batch_size": Code(remedy.batch_size)}, fix)


def of_arguments(key: Key, arguments: dict[str, object], advice: Advice) -> Cause:
    return _stable_with(arguments, advice.with_arguments(key, **arguments))


def _stable_with(arguments: dict[str, object], fix: str) -> Cause:
    written = ", ".join(f"{name}={value!r}" for name, value in arguments.items())
    return Cause(f"stable with {written}", f"It is stable with {written}.", fix)


def of_audit(finding: Finding) -> Cause:
    return Cause(finding.rule, "" if is_guess(finding) else finding.message, finding.fix)


def of_own_batch(key: Key, rule: str) -> Cause:
    account = (
        "It also changes when each sample is there twice, so it truly depends on its batch, as a contrastive loss"
        " does. No reduction mends that, and no batch size is the right one."
    )
    fix = f"LogFix(ignore=[{f'{rule}:{key.tag}'!r}])  # and compare it only between runs with one batch size"
    return Cause("depends on its batch, as a contrastive loss does", account, fix)


def of_unknown(key: Key, advice: Advice, is_padded: bool) -> Cause:
    """`is_padded`: the samples' shape differs from batch to batch."""
    cause = _of_reduction(key, advice)
    if not is_padded:
        return cause
    account = (
        "The batches differ in shape. If padding changes a sample's output or counts in the score, mask it:"
        f" nothing else mends that. Otherwise: {cause.account}"
    )
    return Cause(f"{cause.reason}, or padding counts", account, cause.fix)


def _of_reduction(key: Key, advice: Advice) -> Cause:
    if key.metric is not None:
        fix = advice.in_words(key, "give the Metric each sample's value, or a batch's mean with its true weight")
        account = "The Metric's result depends on how it is fed, or a sample's output depends on its batch."
        return Cause("the Metric's updates do not add up", account, fix)
    if not key.per_batch:
        fix = advice.in_words(key, "keep each sample's outputs and compute the value from all, or log a Metric object")
        return Cause("is made of per-batch results", f"`{key.hook}` builds it from per-batch results.", fix)
    account = "No reduce_fx or batch_size mends it. A score of the whole data set needs a Metric object."
    return Cause("needs a Metric object", account, advice.with_own_metric(key))
