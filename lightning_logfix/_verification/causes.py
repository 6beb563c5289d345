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
    is_arbitrary: bool = False  # no batching is the right one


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


def of_own_batch(key: Key, rule: str) -> Cause:
    account = (
        "It also changes when each sample is there twice, so it truly depends on its batch, as a contrastive loss"
        " does. No reduction mends that, and no batch size is the right one."
    )
    fix = f"LogFix(ignore=[{f'{rule}:{key.tag}'!r}])  # and compare it only between runs with one batch size"
    return Cause("depends on its batch, as a contrastive loss does", account, fix, is_arbitrary=True)


def of_fixed_size(key: Key, advice: Advice) -> Cause:
    account = "It is divided by your batch size, which a short batch does not have."
    return Cause("divides by a fixed batch size", account, advice.in_words(key, "divide by the batch's own size"))


def of_mixing(key: Key, advice: Advice) -> Cause:
    account = "A layer of the model gives a sample another output in another batch."
    fix = advice.in_words(key, "find what a sample takes from its batch, such as padding or batch statistics")
    return Cause("the model's outputs depend on the batch", account, fix, is_arbitrary=True)


def of_unknown(key: Key, advice: Advice) -> Cause:
    """It says only what was seen."""
    if key.metric is not None:
        fix = advice.in_words(key, "check that the Metric's state after two updates is that of one with both batches")
        return Cause("the Metric's updates do not add up", "The Metric's result depends on how it is fed.", fix)
    if not key.per_batch:
        fix = advice.in_words(key, "compute the value from each sample's outputs, or log it with `over_epoch`")
        return Cause("is made of per-batch results", f"`{key.hook}` builds it from per-batch results.", fix)
    fix = advice.in_words(key, "compute it once from all the samples, with `over_epoch` or a Metric object")
    return Cause("no reduction mends it", "No reduce_fx mends it, nor any count in the batch as batch_size.", fix)
