"""`writes="background"`: one thread does all the writing, in the order in which it was asked for."""

import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from functools import partial
from typing import Any, TypeVar

from lightning_logfix._model.values import StepValue
from lightning_logfix._output.writer import SAVE_EVERY_SECONDS, CallbackRows, Row, RowPlace, RowWriter

MAX_QUEUED = 16  # writes; beyond that a step waits for the oldest
Result = TypeVar("Result")


class BackgroundWriter(RowWriter):
    """The thread alone moves the curves' last x. Its errors are raised by `save_if_due` and `drain`."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._executor = futures.ThreadPoolExecutor(1, "logfix-writer", self._note_thread)
        self._thread: int | None = None
        self._queued: deque[tuple[futures.Future[Any], Callable[[Any], None] | None]] = deque()
        self._follows_checkpoint = False

    def _note_thread(self) -> None:
        self._thread = threading.get_ident()

    def submit(self, work: Callable[[], Result], then: Callable[[Result], None] | None = None) -> None:
        """`then` gets the result later, in the training thread."""
        if threading.get_ident() == self._thread:
            work()
            return
        self._queued.append((self._executor.submit(work), then))
        while len(self._queued) > MAX_QUEUED:
            self._finish_oldest()

    def _finish_oldest(self) -> None:
        futures.wait([self._queued[0][0]])  # first, so that an interrupt leaves it in the queue
        future, then = self._queued.popleft()
        result = future.result()
        if then is not None:
            then(result)

    def write_training_steps(
        self, points: Sequence[StepValue], xs: Mapping[int, int], beside: Mapping[int, CallbackRows]
    ) -> None:
        if points or beside:
            self.submit(partial(super().write_training_steps, points, xs, beside))

    def write_evaluation_steps(self, points: Sequence[StepValue], starts: Mapping[int, int]) -> None:
        self.submit(partial(super().write_evaluation_steps, points, dict(starts)))

    def write_callback_rows(self, rows: CallbackRows, x: int, gap: int = 0, epoch: int | None = None) -> None:
        self.submit(partial(super().write_callback_rows, rows, x, gap, epoch))

    def write_epoch(self, row: Row, at: RowPlace, place: Callable[[str], int | None]) -> None:
        self.submit(partial(super().write_epoch, row, at, place))
        self.drain()

    def save(self) -> None:
        self._save_at = time.monotonic() + SAVE_EVERY_SECONDS
        self.submit(super().save)

    def save_soon(self) -> None:
        self._follows_checkpoint = True

    def save_if_due(self) -> None:
        if self._follows_checkpoint:  # a resume will not write the rows of the checkpoint's own batch again
            self._follows_checkpoint = False
            self.save()
            self.drain()
        while self._queued and self._queued[0][0].done():
            self._finish_oldest()
        super().save_if_due()

    def drain(self) -> None:
        self.wait()  # all of them, as an error must not cost the rows behind it
        while self._queued:
            self._finish_oldest()

    def wait(self, seconds: float | None = None) -> None:
        if threading.get_ident() != self._thread:
            futures.wait([future for future, _ in list(self._queued)], seconds)

    def close(self) -> None:
        self._executor.shutdown()
        self._queued.clear()
