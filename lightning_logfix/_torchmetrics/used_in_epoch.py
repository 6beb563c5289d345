"""Tells by update counts which Metric objects a training epoch has used, however they are logged."""

from torchmetrics import Metric

from lightning_logfix._torchmetrics.state import updates


class MetricUsage:
    """Records which Metrics one training epoch has updated, for checkpoints. Metrics go by their attribute path."""

    def __init__(self) -> None:
        self.metrics: dict[str, Metric] = {}
        self.trained: set[str] = set()  # up to the last validation
        self._counts: dict[str, int] = {}  # when training last took over
        self._counts_at_batch: dict[str, int] = {}
        self._around_last_batch: tuple[dict[str, int], dict[str, int]] = {}, {}  # the counts before and after it
        self._empty_before_validation: list[str] = []

    def watch(self, metrics: dict[str, Metric]) -> None:
        """Start counting these Metrics' updates, as training starts or continues after a validation."""
        self.trained = self.all_trained()
        self.metrics, self._empty_before_validation = metrics, []
        self._counts, self._counts_at_batch = self._count(), {}

    def start_batch(self) -> None:
        before, self._counts_at_batch = self._counts_at_batch, self._count()
        if before:
            self._around_last_batch = before, self._counts_at_batch

    def pause_for_validation(self) -> None:
        self.trained, self._counts = self.all_trained(), {}
        self._empty_before_validation = [path for path, count in self._count().items() if not count]

    def all_trained(self) -> set[str]:
        return self.trained | {path for path, count in self._counts.items() if updates(self.metrics[path]) != count}

    def updated_in_batch(self) -> set[str]:
        return {path for path, added in self._in_batch().items() if added}

    def unfinished(self) -> set[str]:
        """Return the Metrics that this batch has not updated as often as the last one did."""
        before, after = self._around_last_batch
        last = {path: count - before.get(path, 0) for path, count in after.items()}
        return {path for path, added in self._in_batch().items() if added != last.get(path, added)}

    def _in_batch(self) -> dict[str, int]:
        return {path: count - self._counts_at_batch.get(path, 0) for path, count in self._count().items()}

    def filled_by_validation(self) -> set[str]:
        return {path for path in self._empty_before_validation if updates(self.metrics[path])}

    def _count(self) -> dict[str, int]:
        return {path: updates(metric) for path, metric in self.metrics.items()}
