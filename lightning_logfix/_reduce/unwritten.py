"""Holds step values until they are written to the loggers."""

from collections.abc import Callable, Iterable

from lightning_logfix._reduce.batches_to_steps import Selection, Step, Steps, newest, parts_of, to_step_values
from lightning_logfix._reduce.device_transfers import Readable
from lightning_logfix._reduce.merge_steps_on_host import window
from lightning_logfix._types.keys import Key
from lightning_logfix._types.values import StepValue

MAX_STEPS = 1024  # on the device; beyond that they move to the host


class UnwrittenSteps:
    """Collects the step values between two writes: by `mode`, each key's "latest", its "mean", or "all" of them."""

    def __init__(self, steps: Steps, mode: str, skip: bool, lookup: Callable[[str], Key]) -> None:
        self._steps = steps
        self._mode = mode
        self._skip = skip
        self._lookup = lookup
        self._sealed: list[Step] = []
        self._since = -1
        self.points: list[StepValue] = []

    def add(self, step: Step, wanted: Callable[[Key], bool] | None) -> None:
        """Note a finished step for the next write. `wanted` is as in `read`."""
        if not step.ran:
            return
        if self._mode != "latest" and step.batches and wanted is not None:
            self._sealed.append(step)
            if len(self._sealed) >= MAX_STEPS:
                self.read(wanted)
        # A key that was logged only before the resume still has a value for this step.
        if step.earlier:
            logged = {key.id for key in step.samples()}
            self.points += [point for point in step.earlier.values() if point.key not in logged]

    def read(self, wanted: Callable[[Key], bool] | None, also: Iterable[Readable] = ()) -> None:
        """Move the finished steps' values of the `wanted` keys into `points`. With None, discard them."""
        selections = self._select(wanted)
        if wanted is not None:
            self.points = self.condensed(self.points + to_step_values(selections, self._skip, also))

    def hand_over(self, wanted: Callable[[Key], bool] | None) -> tuple[list[Readable], Callable[[], list[StepValue]]]:
        """Prepare `read` and `take` for another thread.

        Return what has to be fetched from the device, and a function that then gives the points.
        """
        selections, earlier = self._select(wanted), self.take()
        parts = parts_of({step: None for selection in selections for step, _ in selection.values()})
        return parts, lambda: self.condensed(earlier + to_step_values(selections, self._skip))

    def _select(self, wanted: Callable[[Key], bool] | None) -> list[Selection]:
        finished = self._steps.recent
        if finished and finished[-1] is self._steps.open:
            finished = finished[:-1]
        sealed, self._sealed = self._sealed, []
        since, self._since = self._since, max(self._since, finished[-1].batches[-1].serial if finished else -1)
        if wanted is None:
            return []
        if self._mode == "latest":
            return [newest([step for step in finished if step.ran], wanted, since)]
        return [{key: (step, calls) for key, calls in step.samples().items() if wanted(key)} for step in sealed]

    def take(self, wanted: Callable[[Key], bool] | None = None) -> list[StepValue]:
        """Remove and return the points of the `wanted` keys, or all points."""
        points = self.points
        if wanted is None:
            self.points = []
            return points
        ids = {key_id for key_id in {point.key for point in points} if wanted(self._lookup(key_id))}
        self.points = [point for point in points if point.key not in ids]
        return [point for point in points if point.key in ids]

    def drop(self) -> None:
        """Forget all step values, the open step's too."""
        self._steps.seal()
        self._steps.recent, self._sealed, self.points = [], [], []

    def condensed(self, points: list[StepValue]) -> list[StepValue]:
        """Reduce the points to one per key, unless `mode` is "all". They must come oldest first."""
        if self._mode == "all":
            return points
        if self._mode == "latest":
            return list({point.key: point for point in points}.values())
        by_key: dict[str, list[StepValue]] = {}
        for point in points:
            by_key.setdefault(point.key, []).append(point)
        return [window(self._lookup(key), same, self._skip) for key, same in by_key.items()]
