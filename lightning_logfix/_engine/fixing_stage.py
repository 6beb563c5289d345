"""What fix mode's two stages have in common."""

from torchmetrics import Metric

from lightning_logfix._engine.mending import Mending
from lightning_logfix._engine.stage import Stage
from lightning_logfix._model.keys import Key


class FixingStage(Stage):
    """Passes its calls and batches on to a `Mending`."""

    mending: Mending

    def follows(self, key: Key, value: object, original: object) -> bool:
        return self.mending.follows(key, value, original)

    def value_logged(self, key: Key, value: object) -> None:
        if not key.per_batch:
            self.mending.hook_value_logged(key, value)
        super().value_logged(key, value)

    def metric_logged(self, key: Key, metric: Metric, has_step_value: bool) -> None:
        self.mending.metric_logged(key, metric)
        super().metric_logged(key, metric, has_step_value)
        if not key.per_batch and key.on_epoch and self.mending.is_on:  # the next line may reset it
            self.metrics.entries[key.id].keep_state()

    def commit_batch(self) -> None:
        self.mending.commit_batch()
        super().commit_batch()

    def forget_batch(self) -> None:
        self.mending.end_batch()
