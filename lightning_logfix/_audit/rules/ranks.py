"""Rules about runs on several ranks."""

from collections.abc import Mapping, Sequence

from lightning_logfix._audit import names
from lightning_logfix._audit.observe.base import Findings
from lightning_logfix._audit.rule import BY_VERIFY_ON_RANKS, Rule, StockFault
from lightning_logfix._reduce.reductions import REDUCTIONS
from lightning_logfix._torchmetrics.over_epoch_metric import OverEpochMetric
from lightning_logfix._torchmetrics.state import keeps_extremes
from lightning_logfix._types import events
from lightning_logfix._types.edits import FIX_MODE, Fix, SetOption
from lightning_logfix._types.keys import AXIS, OVER_EPOCH, SUMS, Key
from lightning_logfix._types.sampler_padding import Padding
from lightning_logfix._types.values import Number, Total
from lightning_logfix._utils.compare_numbers import differs


def _over_all_ranks(event: events.RankTotals, key: Key) -> Number:
    reduction = REDUCTIONS[key.reduction]
    return reduction.result(reduction.merge(event.of(key)))


class UnsyncedSum(Rule):
    """A sum or a `cumsum` is logged on several ranks without `sync_dist`.

    The loggers get rank 0's share. LogFix does not add the shares unasked, because the value may be a
    total already. If one rank's share is what you want, say so with `rank_zero_only=True`.
    """

    name = "unsynced-sum"
    varies_with = "ranks"
    bad = 'self.log("tokens", mask.sum(), reduce_fx="sum")'
    good = 'self.log("tokens", mask.sum(), reduce_fx="sum", sync_dist=True)'

    def on_totals(self, event: events.RankTotals) -> Findings:
        for key in self.keys.local.values():
            unsynced = key.reduction in SUMS and not (key.sync_dist or key.rank_zero_only or key.metric)
            if not unsynced or key.training != event.at.training or not self.is_open(key):
                continue
            shares = [share.total for share in event.of(key)]
            if len(shares) > 1 or (not key.on_epoch and event.mesh.count > 1):
                # Equal values from an epoch-level hook may be a total that the user has gathered.
                sure = key.per_batch or len(set(shares)) > 1
                correct = _over_all_ranks(event, key) if shares and sure else None
                if key.reduction == "cumsum" and event.published.get(key) not in shares:
                    correct = None  # the shares are this epoch's, and the total has earlier ones
                message = f"{key.tag!r} is {'likely ' * (not sure)}one rank's share of a sum over all ranks."
                if sure:
                    fix = self.fixes.with_arguments(key, sync_dist=True)
                    yield self.finding(key, message, fix, event.published.get(key), correct)
                else:
                    yield self.hint(key, message, BY_VERIFY_ON_RANKS)


class RankZeroMonitor(Rule):
    """A monitor watches a key that is logged with `rank_zero_only=True`.

    Monitors run on every rank. The other ranks lack the key and raise, while rank 0 waits for them.
    """

    name = "rank-zero-monitor"
    bad = 'if self.trainer.is_global_zero:\n    self.log("score", score, rank_zero_only=True)'
    good = (
        'if self.trainer.is_global_zero:\n    self.log("score", score, sync_dist=True)  # LogFix hands it to all ranks'
    )

    def on_call(self, event: events.ValueLogged | events.MetricLogged) -> Findings:
        key = event.key
        if key.rank_zero_only and self.trainer.world_size > 1 and self.is_open(key):
            for monitor in self.monitors_of(key):
                message = f"{monitor.label} runs on every rank, but {key.tag!r} is logged for rank 0 only."
                # Stock would wait for the ranks that do not make the call.
                fix = self.fixes.in_fix_mode(self.fixes.with_arguments(key, rank_zero_only=False, sync_dist=True))
                yield self.finding(key, message, fix)


class PaddedSamples(Rule):
    """Some evaluation samples count twice.

    `DistributedSampler` repeats samples so that all ranks get the same number, so the result depends on the number
    of ranks. Fix mode leaves the repeats out, and reports only where it cannot: with a sampler or loader of another
    kind, and in a step that needs whole batches. There is one finding per dataloader. For outputs that you collect
    or gather you get a hint, as you may cut the repeats off yourself.
    """

    name = "padded-samples"
    varies_with = "ranks"
    bad = "DataLoader(samples, batch_sampler=MyBatches(DistributedSampler(samples)))  # 7 samples on 2 ranks"
    good = "DataLoader(samples, batch_size=4)"

    def start(self) -> None:
        self._told: set[int | None] = set()  # the dataloaders, and None for the outputs
        self._padding = events.PaddingFound({})

    def on_padding(self, event: events.PaddingFound) -> None:
        self._padding = event

    def on_epoch_end(self, event: events.EpochEnded) -> Findings:
        if event.at.training or event.at.sanity or self.trainer.rank != 0:
            return
        keys = [key for key in self.keys if key in event.published and key.name != AXIS and self.is_open(key)]
        spared = {
            key.id for key, metric, _ in event.metrics if isinstance(metric, OverEpochMetric) and metric.is_spared
        }
        keys = [key for key in keys if key.root not in spared and (key.metric or REDUCTIONS[key.reduction].additive)]
        for loader, padding in self._padding.counted_twice.items():
            own = self._with_repeat([key for key in keys if key.loader in (None, loader)], padding, event)
            if own and loader not in self._told:
                self._told.add(loader)
                key = min(own, key=lambda key: (not self.monitors_of(key), key.loader != loader, bool(key.metric)))
                keys.remove(key)
                samples = "1 sample counts" if padding.repeats == 1 else f"{padding.repeats} samples count"
                others = " and its dataloader's other keys" * (not any(padding.spared.values()))
                message = f"{samples} twice in {key.tag!r}{others}: DistributedSampler pads the data."
                fix = self.fixes.option("drop_padding", True)
                if padding.obstacle:
                    fix = Fix((SetOption("Trainer", "devices", "1", f"to evaluate, as {padding.obstacle}"),))
                yield self.finding(key, message, fix, event.published[key])
        if self._padding.is_in_outputs and not self._told and (own := self._from_outputs(keys, event)):
            self._told.add(None)
            key = min(own, key=lambda key: not self.monitors_of(key))
            message = (
                f"{key.tag!r} likely counts a sample twice: what you keep or gather has DistributedSampler's repeat."
            )
            yield self.hint(key, message, BY_VERIFY_ON_RANKS)

    @staticmethod
    def _with_repeat(keys: list[Key], padding: Padding, event: events.EpochEnded) -> list[Key]:
        """Return the keys that count the repeated sample.

        Where Metrics have left the repeat out, a plain value that may be their result is named last of all.
        """
        if not any(padding.spared.values()):
            return keys
        results = {key for key in keys if event.has_mended(key, "result")}
        unclear = [key for key in keys if not key.metric and (key in results or not key.per_batch)]
        sure = [key for key in keys if key not in unclear and not (key.metric and padding.spares(key.metric))]
        return sure if sure or all(padding.spared.values()) else unclear

    def _from_outputs(self, keys: list[Key], event: events.EpochEnded) -> list[Key]:
        """Return the epoch-end hooks' keys, except those from a best-so-far or from a Metric that the batches fed."""
        spans = self.metrics.loops[False]
        metrics = {use.key: use.origin.metric for use in self.metrics.uses(False)}
        metrics |= {logged.key: logged.metric for logged in event.metrics if logged.key.metric != OVER_EPOCH}
        clean = {k for k, m in metrics.items() if keeps_extremes(m) or id(m) not in spans or spans[id(m)].was_updated}
        return [key for key in keys if key.hook.endswith("epoch_end") and key not in clean]


class RankLocalValue(Rule):
    """A value covers one rank's data only.

    Each rank then has its own number, so the best checkpoint and the early stop follow a part of the
    data. LogFix combines means, minima and maxima from batch-level hooks over all ranks. It cannot know
    whether a value from an epoch-level hook is global already, so it reports one that differs by rank.
    Times and memory figures are exempt unless they are monitored, as is `rank_zero_only=True`.
    """

    name = "rank-local-value"
    varies_with = "ranks"
    order = 40
    bad = 'def on_validation_epoch_end(self):\n    self.log("val_loss", torch.stack(self.losses).mean())'
    good = (
        'def on_validation_epoch_end(self):\n    self.log("val_loss", torch.stack(self.losses).mean(), sync_dist=True)'
    )

    def start(self) -> None:
        self._by_rank: Sequence[Mapping[str, Total]] = ()

    def on_totals(self, event: events.RankTotals) -> Findings:
        self._by_rank = event.by_rank
        for key in event.published:
            if key.pools or key.metric or key.rank_zero_only or key.reduction in SUMS:
                continue
            own = list(map(REDUCTIONS[key.reduction].result, event.of(key)))
            watching, about_the_rank = self.monitors_of(key), names.has(key.name, names.MACHINE)
            if any(differs(own[0], other) for other in own) and (watching or not (key.per_batch or about_the_rank)):
                message = f"{key.tag!r} differs from rank to rank, and the loggers get rank 0's value."
                if watching:
                    message = f"{watching[0].label} judges {key.tag!r}, which differs from rank to rank."
                # The mean of the ranks' scores, or of their means, need not be that of all the data.
                correct = _over_all_ranks(event, key) if key.per_batch or key.reduction in ("min", "max") else None
                if self.is_open(key):
                    yield self.finding(key, message, self._fix(key), own[0], correct)

    def _fix(self, key: Key) -> Fix:
        if not key.per_batch and key.reduction == "mean":  # the mean of the ranks' scores, or counts, is not the data's
            what = "log it in the step, as a score with `over_epoch` or as a count with reduce_fx='sum' or 'cumsum'"
            return self.fixes.in_words(key, f"pass sync_dist=True if {key.name!r} is a mean. Else {what}")
        fix = self.fixes.with_arguments(key, sync_dist=True)
        weights = [totals[key.id].weight if key.id in totals else 0 for totals in self._by_rank]
        # Stock rounds the mean of the weights down, and waits for a rank that lacks the key.
        is_even = all(weights) and not (key.reduction == "mean" and sum(weights) % max(len(weights), 1))
        return fix if is_even else self.fixes.in_fix_mode(fix)

    def on_difference(self, event: events.Difference) -> Findings:
        _, key, stock, right, *_ = event
        ranks = self.trainer.world_size
        if ranks > 1 and key.pools and not (event.per_step or event.rounded or key.sync_dist):
            message = f"{key.tag!r} covers one rank's data, not that of all {ranks}."
            yield self.finding(key, message, self._fix(key), stock, right)


class MixedKeys(Rule):
    """Ranks log synced keys in different orders, and stock mixes their values.

    Stock matches keys across ranks by position. One rank's loss is averaged with another's accuracy.
    """

    name = "mixed-keys"
    order = 20
    bad = "for name in set_of_names:\n    self.log(name, values[name], sync_dist=True)"
    good = "for name in sorted(set_of_names):\n    self.log(name, values[name], sync_dist=True)"
    modes = ("audit",)

    def on_difference(self, event: events.Difference) -> Findings:
        _, key, stock, right, *_ = event
        alike = {k.id for k in self.keys if k.sync_dist and k.training == key.training}
        orders = [[key_id for key_id in order if key_id in alike] for order in self.keys.orders.values()]
        if key.sync_dist and len({order.index(key.id) if key.id in order else None for order in orders}) > 1:
            message = f"{key.tag!r} is merged with another key's value, because the ranks log in different orders."
            yield self.finding(key, message, FIX_MODE, stock, right)


class WrongRankMean(StockFault):
    """A value with `sync_dist=True` is merged wrongly over the ranks.

    Stock averages the sums and the weights separately, and rounds the weights down, so ranks with
    unequal numbers of samples give a wrong mean. Its minimum and maximum can drop another rank's NaN.
    """

    name = "wrong-rank-mean"
    order = 50
    bad = 'self.log("acc", acc, sync_dist=True)  # with 4 samples on one rank and 3 on the other'

    def on_difference(self, event: events.Difference) -> Findings:
        _, key, stock, right, *_ = event
        if key.sync_dist and not event.rounded:
            message = f"{key.tag!r} is not what one process would get from the same samples."
            yield self.finding(key, message, FIX_MODE, stock, right)
