"""The rule about scores that each rank computes for itself."""

import ast

from lightning_logfix._audit.flow import expressions as ex
from lightning_logfix._audit.flow import meaning
from lightning_logfix._audit.flow.trace import Trace
from lightning_logfix._audit.rule import Rule
from lightning_logfix._audit.watcher import Findings, differs, words
from lightning_logfix._model import events
from lightning_logfix._model.keys import Key
from lightning_logfix._reduce.reductions import REDUCTIONS

_CROSSES_RANKS = {"gather", "allgather", "reduce", "broadcast", "sync", "synchronize", "barrier"}
_ROUND_SCORES = (-1, 0, 0.5, 1)  # ranks with different samples can well agree on these


class RankAveragedScore(Rule):
    """Each rank computes a score such as AUROC or F1 from its own samples, and `sync_dist` averages the scores.

    The mean of the ranks' scores is not the score of the data set, and changes with the number of ranks.
    LogFix reads from your source which function gave the value. If it cannot, it goes by the name and says
    "likely". It is silent if the ranks agree, unless they agree on a round score such as 1 and nothing in
    the hooks gathers the samples.
    """

    name = "rank-averaged-score"
    varies_with = "ranks"
    bad = 'def on_validation_epoch_end(self):\n    self.log("auroc", binary_auroc(scores, labels), sync_dist=True)'
    good = 'def validation_step(self, batch):\n    self.log("auroc", over_epoch(binary_auroc, scores, labels))'

    def start(self) -> None:
        self._traces: dict[str, tuple[Trace, Trace]] = {}

    def on_totals(self, event: events.RankTotals) -> Findings:
        for key in event.published:
            is_averaged = key.sync_dist and key.reduction == "mean" and not (key.metric or key.rank_zero_only)
            if is_averaged and key.hook.endswith("epoch_end") and self.is_open(key):
                own = list(map(REDUCTIONS["mean"].result, event.of(key)))
                if len(own) > 1:
                    yield from self._judge(event, key, any(differs(own[0], other) for other in own), own[0])

    def _judge(self, event: events.RankTotals, key: Key, varies: bool, first: float) -> Findings:
        if not varies and (first not in _ROUND_SCORES or self._share_their_samples(event)):
            return
        if key.hook not in self._traces:
            module = self.trainer.module
            self._traces[key.hook] = Trace(module, [key.hook]), Trace.of_batches(module, event.at.stage)
        hook, batches = self._traces[key.hook]
        logged = hook.logged(key)
        score, call = (logged and meaning.score_of(logged.value)) or (None, None)
        is_sure = varies and score is not None
        if not varies:
            # Equal parts of other scores, such as an F1 of 1 on each rank, give the same score together.
            names = {word for made in hook.calls + batches.calls for word in words(ex.called(made.node))}
            if score != meaning.RANKING or names & _CROSSES_RANKS or not (call and _gathered(call, batches)):
                return
        elif score is None and (logged is None or not meaning.is_mean(logged.value)):
            score = None if "exp" in words(key.name) else meaning.score_named(key.name)
        if score is not None and not meaning.named_like_no_mean(key.name):
            message = (
                f"{key.tag!r} is {'' if is_sure else 'likely '}the mean of each rank's own result, but it is {score}:"
                " all the data would give another."
            )
            yield self.finding(key, message, self.advice.with_own_metric(key), event.published[key])

    def _share_their_samples(self, event: events.RankTotals) -> bool:
        """All ranks have the same mean over their batches, down to the last digit."""
        keys = [key for key in event.published if key.per_batch and key.reduction == "mean"]
        shares = [set(event.of(key)) for key in keys]
        means = [share for share in shares if any(total.total % 1 for total in share)]
        return bool(means) and all(len(share) == 1 for share in means)


def _gathered(call: ast.Call, batches: Trace) -> list[int]:
    """The positions of the arguments that come from attributes which the batches have filled."""
    owners = [
        made.node.func.value
        for made in batches.calls
        if isinstance(made.node.func, ast.Attribute) and made.node.func.attr in ("append", "extend")
        if any(map(ex.uses_batch, made.node.args))
    ]
    owners += [made.target for made in batches.assignments if ex.uses_batch(made.value)]
    filled = {name for owner in owners for name in _attributes(owner, batches.module)}
    given = [*call.args, *(keyword.value for keyword in call.keywords)]
    return [i for i, argument in enumerate(given) if filled & _attributes(argument, batches.module)]


def _attributes(node: ast.expr, module: object) -> set[str]:
    return {part.attr for part in ex.parts(node) if isinstance(part, ast.Attribute) and ex.held(part.value) is module}
