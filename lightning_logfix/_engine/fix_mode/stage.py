"""What fix mode's two stages have in common."""

from torchmetrics import Metric

from lightning_logfix._engine.correct_weights_and_metrics import MetricCorrections
from lightning_logfix._engine.stages.base import Stage
from lightning_logfix._engine.stages.epoch_state import Phase
from lightning_logfix._over_epoch import OverEpoch
from lightning_logfix._torchmetrics.over_epoch_metric import ArgumentCopies
from lightning_logfix._types.keys import Key


class FixingStage(Stage):
    """The base of fix mode's stages. It passes calls and batches on to a `MetricCorrections`."""

    corrections: MetricCorrections

    def follows(self, key: Key, value: object, original: object) -> bool:
        return self.corrections.follows(key, value, original)

    def value_logged(self, key: Key, value: object) -> None:
        if not key.per_batch:
            self.corrections.hook_value_logged(key, value)
        super().value_logged(key, value)

    def metric_logged(self, key: Key, metric: Metric, has_step_value: bool) -> None:
        self.corrections.metric_logged(key, metric)
        super().metric_logged(key, metric, has_step_value)
        if not key.per_batch and key.on_epoch and self.corrections.is_on:  # the next line may reset it
            self.metrics.entries[key.id].keep_state()

    def score_logged(self, key: Key, call: OverEpoch) -> object:
        """Keep an `over_epoch` call's arguments, and return its step value, if any.

        A batch's arguments count when its plain values do.
        """
        score, epoch, step_value = self.metrics.score(key, self.device.device), self.epoch, None
        score.note(call)
        if self.phase is not Phase.SKIPPED_BATCH:
            arguments = (epoch.copies if key.on_epoch and self.phase is Phase.BATCH else ArgumentCopies()).of(call)
            if key.on_step:
                step_value = score.step_value(arguments, self.at.sanity, len(self.keys.mesh.replicas) == 1)
            if key.on_epoch and self.phase is Phase.BATCH:
                epoch.open_scores.append((score, (arguments, epoch.repeat)))
            elif key.on_epoch:
                score.update((arguments, 0))
        super().metric_logged(key, score, step_value is not None)
        return step_value

    def commit_batch(self) -> None:
        self.corrections.commit_batch()
        if scored := self.epoch.open_scores:
            self.epoch.open_scores, self.epoch.copies = [], ArgumentCopies()
            for score, batch in scored if self.phase is Phase.BATCH else ():
                score.update(batch)
        super().commit_batch()

    def forget_batch(self) -> None:
        self.corrections.end_batch()
        self.epoch.repeat = 0
