"""The rule about scores that each rank computes for itself."""

from lightning_logfix._audit import names
from lightning_logfix._audit.observe.base import Findings
from lightning_logfix._audit.rule import BY_VERIFY_ON_RANKS, Rule
from lightning_logfix._reduce.reductions import REDUCTIONS
from lightning_logfix._types import events
from lightning_logfix._utils.compare_numbers import differs

_ROUND_SCORES = (-1, 0, 0.5, 1)  # ranks with different samples can well agree on these


class RankAveragedScore(Rule):
    """Each rank computes a score such as AUROC or F1 from its own samples, and `sync_dist` averages the scores.

    The mean of the ranks' scores is not the score of the data set, and changes with the number of ranks. You get
    a hint, by the key's name, if the ranks' values differ, or if they agree on a round AUROC or correlation such as 1.
    """

    name = "rank-averaged-score"
    varies_with = "ranks"
    bad = 'def on_validation_epoch_end(self):\n    self.log("auroc", binary_auroc(scores, labels), sync_dist=True)'
    good = 'def validation_step(self, batch):\n    self.log("auroc", over_epoch(binary_auroc, scores, labels))'

    def on_totals(self, event: events.RankTotals) -> Findings:
        results = {use.key for use in self.metrics.uses(event.at.training) if use.certain}
        for key in event.published:
            is_averaged = key.sync_dist and key.reduction == "mean" and not (key.metric or key.rank_zero_only)
            if not (is_averaged and key.hook.endswith("epoch_end") and (score := names.score_of(key.name))):
                continue
            first, *others = map(REDUCTIONS["mean"].result, event.of(key))
            # Equal parts of other scores, such as an F1 of 1 on each rank, give the same score together.
            may_agree_by_chance = score.ranks_samples and first in _ROUND_SCORES and key not in results
            if any(differs(first, other) for other in others) or (
                others and may_agree_by_chance and not _have_the_same_samples(event)
            ):
                message = (
                    f"{key.tag!r} is likely {score.description}, and the mean of each rank's own is not the data's."
                )
                yield self.hint(key, message, BY_VERIFY_ON_RANKS)


def _have_the_same_samples(event: events.RankTotals) -> bool:
    """Tell whether all ranks have the same mean over their batches, down to the last digit."""
    keys = [key for key in event.published if key.per_batch and key.reduction == "mean"]
    shares = [set(event.of(key)) for key in keys]
    means = [share for share in shares if any(total.total % 1 for total in share)]
    return bool(means) and all(len(share) == 1 for share in means)
