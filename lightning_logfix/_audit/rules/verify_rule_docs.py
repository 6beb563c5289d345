"""The rules that only `verify` can check. These classes hold their names and pages; `_verify` measures."""

from lightning_logfix._audit.rule import Rule


class BatchDependentValue(Rule):
    """`verify` gets another value from the same samples in other batches.

    A data set's score must not depend on how its samples were batched. The mean of per-batch scores
    does, as does a mean with the wrong weights. Where another rule knows the cause, the finding has
    that rule's name. A value that is meant to depend on its batch, such as a contrastive loss, can be
    compared only between runs with the same batch size.
    """

    name = "batch-dependent-value"
    varies_with = "batches"
    bad = 'self.log("error", (preds - y).square().mean().sqrt())'
    good = 'self.log("error", (preds - y).square().mean().sqrt(), reduce_fx="rms")'


class CarriedOverValue(Rule):
    """`verify` gets another value from the same samples after an earlier evaluation.

    A list that is never cleared, or a Metric that is never reset, makes each value one of all the evaluations
    so far, with their older weights. A best-so-far is not reported.
    """

    name = "carried-over-value"
    varies_with = "evaluations"
    bad = 'def on_validation_epoch_end(self):\n    self.log("error", torch.cat(self.errors).mean())'
    good = f"{bad}\n    self.errors.clear()"


class DroppedSamples(Rule):
    """`verify` finds a validation or test dataloader with `drop_last=True` that leaves samples out.

    The scores are then those of a part of the data set, which changes with the batch size and the number of
    ranks. There is one finding per dataloader.
    """

    name = "dropped-samples"
    bad = "DataLoader(validation_set, batch_size=32, drop_last=True)"
    good = "DataLoader(validation_set, batch_size=32)"


class RankDependentValue(Rule):
    """`verify(ranks=2)` gets another value on several ranks than in one process.

    The value is one rank's share, or a mean of the ranks' scores, which is not the score of all their
    samples. Where another rule knows the cause, the finding has that rule's name.
    """

    name = "rank-dependent-value"
    varies_with = "ranks"
    bad = 'def on_validation_epoch_end(self):\n    self.log("top", max(self.errors), sync_dist=True)'
    good = 'def on_validation_epoch_end(self):\n    self.log("top", max(self.errors), sync_dist=True, reduce_fx="max")'


class RankHang(Rule):
    """`verify(ranks=2)` finds an evaluation that ends in one process, and hangs or fails on several ranks.

    All ranks must start the same collectives in the same order. `all_gather`, `barrier`, a Metric's
    `compute()` and `trainer.log_dir` each start one. The finding's key is empty.
    """

    name = "rank-hang"
    bad = "if self.trainer.is_global_zero:\n    print(self.acc.compute())"
    good = "acc = self.acc.compute()\nif self.trainer.is_global_zero:\n    print(acc)"
