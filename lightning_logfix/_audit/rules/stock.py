"""Rules about faults of stock Lightning in one process."""

import math
from typing import TYPE_CHECKING

from lightning_logfix._audit.rule import Rule, differs
from lightning_logfix._model.keys import Key
from lightning_logfix._model.values import StepValue

if TYPE_CHECKING:
    from lightning_logfix._audit.compare import Difference
    from lightning_logfix._run.stage import Stage


class PartialEpoch(Rule):
    """After a resume, an epoch's value covers only a part of its batches.

    Stock's checkpoints hold no sums. LogFix's do, so in fix mode this is reported only for a mid-epoch
    checkpoint that was written without LogFix.
    """

    name = "partial-epoch"
    bad = 'trainer.fit(model, ckpt_path="saved_in_mid_epoch.ckpt")'
    good = "Trainer(callbacks=[LogFix()])  # in the run that saves the checkpoint, too"

    def start(self) -> None:
        self._validation_was_cut = False

    def batches_started(self, stage: "Stage") -> None:
        if not stage.training and stage.batches == 0:
            self._validation_was_cut = not self.run.options.fixes and self.view.validation_batches_skipped > 0

    def difference(self, difference: "Difference") -> bool:
        if difference.per_step or not difference.key.training or not self.run.resume.lost_batches:
            return False
        self._report(difference.key, difference.stock, difference.right)
        return True

    def epoch_ended(self, stage: "Stage") -> None:
        resume = self.run.resume
        if not (resume.lost_batches if stage.training else self._validation_was_cut):
            return
        for key, number in self.audit.published(stage).items():
            restored = stage.training and resume.has_sums and (self.run.options.fixes or key.metric is None)
            if key.per_batch and not restored:
                self._report(key, number, None)

    def _report(self, key: Key, logged: float, correct: float | None) -> None:
        message = f"{key.tag!r} lacks the batches from before the resume in epoch {self.view.trainer.current_epoch}."
        fix = "ModelCheckpoint(every_n_epochs=1)  # or save with LogFix" if self.run.options.fixes else self.FIX_MODE
        self.report(key, message, fix, logged, correct)


class EmptyBatchValue(Rule):
    """The NaN of an empty batch spoils an epoch's value.

    A batch with `batch_size=0` has no weight, but stock multiplies its NaN by zero, which is NaN.
    """

    name = "empty-batch-value"
    bad = 'self.log("error", errors[mask].mean(), batch_size=int(mask.sum()))'
    good = "Trainer(callbacks=[LogFix()])"
    audit_only = True

    def difference(self, difference: "Difference") -> bool:
        if math.isfinite(difference.stock) or not math.isfinite(difference.right) or abs(difference.right) > 1e30:
            return False
        message = f"{difference.key.tag!r} is spoiled by a batch with batch_size=0."
        self.report(difference.key, message, self.FIX_MODE, difference.stock, difference.right)
        return True


class LostPrecision(Rule):
    """A count or a step is rounded.

    Stock turns every number into float32, which holds whole numbers only up to 16,777,216. A sum of
    tokens stops growing there, and a `step` key can land one step short.
    """

    name = "lost-precision"
    bad = 'self.log("tokens", num_tokens, reduce_fx="sum")'
    good = "Trainer(callbacks=[LogFix()])"
    audit_only = True

    def difference(self, difference: "Difference") -> bool:
        key, stock, right = difference[:3]
        # float32 drifts over a long epoch, but is exact for small whole numbers.
        drifted = abs(right) > 2**24 or not (differs(stock, right, tolerance=1e-2) or float(right).is_integer())
        if not (difference.rounded or drifted):
            return False
        self.report(key, f"{key.tag!r} is rounded, because stock keeps it in float32.", self.FIX_MODE, stock, right)
        return True


class DroppedValues(Rule):
    """Some logged values are missing from an epoch's value.

    When two hooks log in turn inside the first batch, as they do under manual optimization, stock
    takes the change of hook for a new epoch and throws away what the first had logged.
    """

    name = "dropped-values"
    bad = 'self.log("n", 1.0, reduce_fx="sum", on_epoch=True)  # before and after a manual_backward that logs'
    good = "Trainer(callbacks=[LogFix()])"
    audit_only = True

    def difference(self, difference: "Difference") -> bool:
        if difference.per_step:
            return False
        message = f"{difference.key.tag!r} lacks some of the values that were logged for it."
        self.report(difference.key, message, self.FIX_MODE, difference.stock, difference.right)
        return True


class RepeatedStepValue(Rule):
    """A step value is written again at later steps.

    Stock writes every key's last value at every write, so a key that is logged now and then draws a
    flat line of points that were never measured. The finding's numbers count the writes of one value.
    """

    name = "repeated-step-value"
    bad = 'if batch_idx == 0:\n    self.log("sample_quality", quality)'
    good = "Trainer(callbacks=[LogFix()])"
    audit_only = True

    def start(self) -> None:
        self._writes: dict[Key, int] = {}

    def steps_written(self, stage: "Stage", points: list[StepValue]) -> None:
        if self.run.training.closed or not self.run.training.write_is_due or not self.view.trainer.loggers:
            return
        fresh = {self.run.table[point.key] for point in points if point.epoch == self.view.trainer.current_epoch}
        self._writes = {key: count + 1 for key, count in self._writes.items()} | dict.fromkeys(fresh, 1)
        for key, count in self._writes.items():
            known = self.audit.finding(self.name, key.tag)
            if count > 1 and key.logger and (known is None or count > (known.logged or 0)):
                message = f"One value of {key.tag!r} is written {count} times, at steps where it was not logged."
                self.report(key, message, self.FIX_MODE, count, 1, update=True)

    def epoch_ended(self, stage: "Stage") -> None:
        if stage.training:
            self._writes = {}
