"""`writes="background"`: one thread does all the writing, in the order in which it was asked for."""

import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from lightning_logfix._output.place_and_write_rows import (
    PATIENCE_SECONDS,
    SAVE_EVERY_SECONDS,
    CallbackRows,
    Row,
    RowPlace,
    RowWriter,
)
from lightning_logfix._types.errors_and_warnings import warn
from lightning_logfix._types.values import StepValue

MAX_QUEUED = 16  # writes; beyond that a step waits for the oldest
Result = TypeVar("Result")


class _Worker(threading.Thread):
    """A daemon thread that runs jobs in order.

    `ThreadPoolExecutor` would not do: it takes no work once the main thread has ended, and a stuck logger would block
    its exit.
    """

    def __init__(self) -> None:
        super().__init__(name="logfix-writer", daemon=True)
        self._jobs: SimpleQueue[tuple[futures.Future[Any], Callable[[], object]] | None] = SimpleQueue()

    def submit(self, work: Callable[[], object]) -> futures.Future[Any]:
        if self.ident is None:
            self.start()
        future: futures.Future[Any] = futures.Future()
        self._jobs.put((future, work))
        return future

    def stop(self) -> None:
        self._jobs.put(None)

    def run(self) -> None:
        for future, work in iter(self._jobs.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(work())
                except BaseException as error:
                    future.set_exception(error)


class BackgroundWriter(RowWriter):
    """A `RowWriter` that queues its writes for a thread.

    Only that thread moves the curves' last x. Its errors are raised in the training thread, by `save_if_due` and
    `drain`, or when the queue is full.
    """

    def __init__(self, prepare: Callable[[Callable[[], Any]], Callable[[], Any]], *args: Any) -> None:
        super().__init__(*args)
        self._prepare = prepare  # gives a write what it needs of the moment at which it is queued
        self._worker = _Worker()
        self._queued: deque[tuple[futures.Future[Any], Callable[[Any], None] | None]] = deque()
        self._follows_checkpoint = self._waits_are_limited = self._is_stuck = False

    def submit(self, work: Callable[[], Result], then: Callable[[Result], None] | None = None) -> None:
        """Queue `work` for the thread. `then` gets its result later, in the training thread."""
        if threading.current_thread() is self._worker:
            work()
        elif not self._is_stuck:
            self._queued.append((self._worker.submit(self._prepare(work)), then))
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
        if threading.current_thread() is self._worker:
            return
        queued = [future for future, _ in list(self._queued)]
        if not self._waits_are_limited:
            futures.wait(queued, seconds)
        elif not all(futures.wait([future], PATIENCE_SECONDS).done for future in queued):
            self._is_stuck = True
            self._queued.clear()
            for future in queued:
                future.cancel()
            warn(f"A logger has not returned for {PATIENCE_SECONDS} s, so the last rows are not written.", True)

    def limit_waits(self) -> None:
        self._waits_are_limited = True

    def close(self) -> None:
        self.wait()
        self._queued.clear()
        self._worker.stop()
        if self._is_stuck:  # Lightning is about to finalize the same logger, with Ctrl-C turned off
            with suppress(ValueError):  # not the main thread
                signal.signal(signal.SIGINT, signal.default_int_handler)
        elif self._worker.is_alive():
            self._worker.join()
