"""Keeps the samples that `DistributedSampler` repeats out of an evaluation's numbers."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from torchmetrics import Metric

from lightning_logfix._compat import metric_state
from lightning_logfix._compat.sampler import Padding, find_padding, trim_last_sample
from lightning_logfix._model.errors import warn

if TYPE_CHECKING:
    from lightning_logfix._run.run import Run


class Repeats:
    """A repeat is left out of its batch. A batch of only the repeat still runs, because the model may
    use collectives, but nothing it logs or adds to a Metric stays.
    """

    def __init__(self, run: "Run") -> None:
        self._run = run
        self.counted_twice: dict[int, Padding] = {}  # by dataloader
        self.whole_batches = False  # some rank runs a batch that is all padding
        self._muted: dict[int, int] = {}
        self._undo: list[Callable[[], None]] = []
        self._before: list[tuple[Metric, metric_state.State]] = []
        self._warned: set[int] = set()

    def prepare(self) -> None:
        self.restore()
        self.counted_twice, self._muted, self.whole_batches = {}, {}, False
        run, view = self._run, self._run.view
        trimmed = set()
        for index, (loader, limit) in enumerate(view.evaluation_loaders if run.ranks.size > 1 else ()):
            padding = find_padding(loader, limit, view.namespace)
            if padding is None:
                continue
            if not view.evaluates_in_sequence:
                padding = padding._replace(obstacle="a CombinedLoader mixes it with other loaders")
            if not run.options.drop_padding or padding.obstacle:
                self.counted_twice[index] = padding
                self._warn(index, padding)
            elif padding.last_batch_size == 1:
                self.whole_batches = True
                if padding.mine:
                    self._muted[index] = padding.batches - 1
            elif padding.mine and id(loader) not in trimmed:
                trimmed.add(id(loader))
                self._undo.append(trim_last_sample(loader))

    def _warn(self, index: int, padding: Padding) -> None:
        if self._run.options.drop_padding and index not in self._warned and self._run.ranks.rank == 0:
            self._warned.add(index)
            warn(
                f"LogFix(drop_padding=True) cannot drop the padding of dataloader {index}: {padding.obstacle}."
                f" {padding.repeats} repeated sample(s) count twice. Use a plain DistributedSampler with"
                " `batch_size=`, or evaluate on one device."
            )

    def restore(self) -> None:
        while self._undo:
            self._undo.pop()()

    def start_batch(self, loader: int, index: int) -> bool:
        """True if the batch is all padding."""
        if self._muted.get(loader) != index:
            return False
        logged = (entry.metric for entry in self._run.evaluation.metrics.entries.values())
        metrics = {id(metric): metric for metric in (*self._run.view.all_metrics().values(), *logged)}
        self._before = [(metric, metric_state.snapshot(metric)) for metric in metrics.values()]
        return True

    def end_batch(self) -> None:
        while self._before:
            metric_state.load(*self._before.pop())
