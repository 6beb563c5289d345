"""Rules about several processes."""

from typing import TYPE_CHECKING, Any

from torchmetrics import Metric

from lightning_logfix._audit.rule import Rule, differs, log_line
from lightning_logfix._model.keys import AXIS, Key
from lightning_logfix._model.values import Number
from lightning_logfix._reduce.reductions import REDUCTIONS

if TYPE_CHECKING:
    from lightning_logfix._audit.compare import Difference
    from lightning_logfix._run.stage import Stage


def _over_all_ranks(stage: "Stage", key: Key) -> Number:
    reduction = REDUCTIONS[key.reduction]
    return reduction.result(reduction.merge(totals[key.id] for totals in stage.by_rank if key.id in totals))


class UnsyncedSum(Rule):
    """A sum is logged on several ranks without `sync_dist`.

    The loggers get rank 0's share. LogFix does not add the shares unasked, because the value may be a
    total already. If one rank's share is what you want, say so with `rank_zero_only=True`.
    """

    name = "unsynced-sum"
    bad = 'self.log("tokens", mask.sum(), reduce_fx="sum")'
    good = 'self.log("tokens", mask.sum(), reduce_fx="sum", sync_dist=True)'

    def epoch_ended(self, stage: "Stage") -> None:
        if self.run.ranks.size == 1 or self.in_sanity_check(stage):
            return
        for key in self.run.table.local.values():
            unsynced = key.reduction == "sum" and not (key.sync_dist or key.rank_zero_only or key.metric)
            if not unsynced or key.training != stage.training or not self.is_open(key):
                continue
            shares = [totals[key.id].total for totals in stage.by_rank if key.id in totals]
            if len(shares) > 1 or not key.on_epoch:
                # Equal values from an epoch-level hook may be a total that the user has gathered.
                sure = key.per_batch or len(set(shares)) > 1
                correct = _over_all_ranks(stage, key) if shares and sure else None
                message = f"{key.tag!r} is {'likely ' * (not sure)}one rank's share of a sum over all ranks."
                fix = log_line(key, arguments="sync_dist=True")
                self.report(key, message, fix, self.audit.published(stage).get(key), correct)


class RankZeroMonitor(Rule):
    """A monitor watches a key that is logged with `rank_zero_only=True`.

    Monitors run on every rank. The other ranks lack the key and raise, while rank 0 waits for them.
    """

    name = "rank-zero-monitor"
    bad = 'if self.trainer.is_global_zero:\n    self.log("score", score, rank_zero_only=True)'
    good = (
        'if self.trainer.is_global_zero:\n    self.log("score", score, sync_dist=True)  # LogFix hands it to all ranks'
    )

    def value_logged(self, key: Key, value: Any) -> None:
        if key.rank_zero_only and self.run.ranks.size > 1 and self.is_open(key):
            for monitor in self.audit.monitors_of(key):
                message = f"{monitor.label} runs on every rank, but {key.tag!r} is logged for rank 0 only."
                self.report(key, message, f"{log_line(key, arguments='sync_dist=True')}  # without rank_zero_only")

    def metric_logged(self, key: Key, metric: Metric, has_step_value: bool) -> None:
        self.value_logged(key, metric)


class PaddedSamples(Rule):
    """Some evaluation samples count twice.

    `DistributedSampler` repeats samples so that all ranks get the same number. The repeats are in every
    mean, sum and Metric of that dataloader, so the result depends on the number of ranks. There is one
    finding per dataloader.
    """

    name = "padded-samples"
    bad = "Trainer(devices=2, callbacks=[LogFix()])  # with 7 validation samples"
    good = "Trainer(devices=2, callbacks=[LogFix(drop_padding=True)])"

    def start(self) -> None:
        self._told: set[int] = set()

    def value_logged(self, key: Key, value: Any) -> None:
        evaluation = self.run.evaluation
        if (
            key.training
            or not key.hook.endswith("epoch_end")
            or evaluation.sanity
            or not evaluation.repeats.whole_batches
        ):
            return
        if key.name != AXIS and not any(span.was_updated for span in self.audit.metrics.loops[False].values()):
            message = (
                f"{key.tag!r} likely counts a sample twice: a batch of only padding runs, and outputs you keep have it."
            )
            self.report(key, message, log_line(key, "self.metric") + "  # or another batch size, or one device")

    def epoch_ended(self, stage: "Stage") -> None:
        if stage.training or self.in_sanity_check(stage) or self.run.ranks.rank != 0:
            return
        for loader, padding in self.run.evaluation.repeats.counted_twice.items():
            keys = [
                key
                for key in self.run.table
                if not key.training and key.on_epoch and key.loader in (None, loader) and self.is_open(key)
                if key.metric or key.reduction not in ("min", "max", "last")
            ]
            if keys and loader not in self._told:
                self._told.add(loader)
                key = min(keys, key=lambda key: (not self.audit.monitors_of(key), key.loader != loader))
                samples = "1 sample counts" if padding.repeats == 1 else f"{padding.repeats} samples count"
                message = f"{samples} twice in {key.tag!r} and its dataloader's other keys: DistributedSampler pads it."
                fix = f"Trainer(devices=1)  # {padding.obstacle}" if padding.obstacle else "LogFix(drop_padding=True)"
                self.report(key, message, fix, self.audit.published(stage).get(key))


class RankLocalValue(Rule):
    """A value covers one rank's data only.

    Each rank then has its own number, so the best checkpoint and the early stop follow a part of the
    data. LogFix pools means, minima and maxima from batch-level hooks. It cannot know whether a value
    from an epoch-level hook is already global, so it reports a monitored one that differs by rank.
    """

    name = "rank-local-value"
    bad = 'def on_validation_epoch_end(self):\n    self.log("val_loss", torch.stack(self.losses).mean())'
    good = (
        'def on_validation_epoch_end(self):\n    self.log("val_loss", torch.stack(self.losses).mean(), sync_dist=True)'
    )

    def epoch_ended(self, stage: "Stage") -> None:
        for key in stage.values if self.run.ranks.size > 1 and not self.in_sanity_check(stage) else ():
            if key.pools or key.metric or key.rank_zero_only or key.reduction == "sum":
                continue
            own = [REDUCTIONS[key.reduction].result(totals[key.id]) for totals in stage.by_rank if key.id in totals]
            if any(differs(own[0], other) for other in own) and (watching := self.audit.monitors_of(key)):
                message = f"{watching[0].label} judges {key.tag!r}, which differs from rank to rank."
                # The mean of the ranks' scores, or of their means, need not be that of all the data.
                correct = _over_all_ranks(stage, key) if key.per_batch or key.reduction in ("min", "max") else None
                self.report(key, message, log_line(key, arguments="sync_dist=True"), own[0], correct)

    def difference(self, difference: "Difference") -> bool:
        key = difference.key
        if difference.per_step or difference.rounded or self.run.ranks.size == 1 or key.sync_dist or not key.pools:
            return False
        message = f"{key.tag!r} covers one rank's data, not that of all {self.run.ranks.size}."
        self.report(key, message, log_line(key, arguments="sync_dist=True"), difference.stock, difference.right)
        return True


class MixedKeys(Rule):
    """Ranks log synced keys in different orders, and stock mixes their values.

    Stock matches keys across ranks by position. One rank's loss is averaged with another's accuracy.
    """

    name = "mixed-keys"
    bad = "for name in set_of_names:\n    self.log(name, values[name], sync_dist=True)"
    good = "for name in sorted(set_of_names):\n    self.log(name, values[name], sync_dist=True)"
    audit_only = True

    def difference(self, difference: "Difference") -> bool:
        key, table = difference.key, self.run.table
        alike = {k.id for k in table if k.sync_dist and k.training == key.training}
        orders = [[key_id for key_id in order if key_id in alike] for order in table.orders.values()]
        if not key.sync_dist or len({order.index(key.id) if key.id in order else None for order in orders}) < 2:
            return False
        message = f"{key.tag!r} is merged with another key's value, because the ranks log in different orders."
        self.report(key, message, self.FIX_MODE, difference.stock, difference.right)
        return True


class WrongRankMean(Rule):
    """A value with `sync_dist=True` is merged wrongly over the ranks.

    Stock averages the sums and the weights separately, and rounds the weights down, so ranks with
    unequal numbers of samples give a wrong mean. Its minimum and maximum can drop another rank's NaN.
    """

    name = "wrong-rank-mean"
    bad = 'self.log("acc", acc, sync_dist=True)  # with 4 samples on one rank and 3 on the other'
    good = "Trainer(callbacks=[LogFix()])"
    audit_only = True

    def difference(self, difference: "Difference") -> bool:
        key = difference.key
        if not key.sync_dist or difference.rounded:
            return False
        message = f"{key.tag!r} is not what one process would get from the same samples."
        self.report(key, message, self.FIX_MODE, difference.stock, difference.right)
        return True
