"""Keeps the collectives of signal handlers apart from LogFix's.

A handler that saves a checkpoint, as SLURM's requeue does, starts a barrier. In stock that works if all ranks are
between the same two backward passes. LogFix's collectives at a step's end would split that stretch in two, so a
signal that arrives between the backward pass and those collectives is handled after them.
"""

import os
import signal
import sys
import threading
from collections.abc import Callable
from functools import partial
from types import FrameType

Handler = Callable[[int, FrameType | None], object]
# Not the timers, which must be able to end a hook that hangs.
_NAMES = ("SIGUSR1", "SIGUSR2", "SIGTERM", "SIGHUP", "SIGINT", "SIGXCPU")


class HeldSignals:
    """`also` is the cluster's requeue signal, if it has one."""

    def __init__(self, also: int | None) -> None:
        self._numbers = {number for number in (also, *(getattr(signal, name, None) for name in _NAMES)) if number}
        self._replaced: dict[int, tuple[Handler, Handler]] = {}
        self._arrived: dict[int, Handler] = {}
        self._pid = os.getpid()
        self.holding = False

    def hold(self) -> None:
        if self.holding or threading.current_thread() is not threading.main_thread():
            return
        self.holding = True
        for number in self._numbers:
            handler = signal.getsignal(number)
            if callable(handler) and handler is not signal.default_int_handler:
                self._replaced[number] = handler, partial(self._note, handler)
                signal.signal(number, self._replaced[number][1])

    def _note(self, handler: Handler, number: int, frame: FrameType | None) -> None:
        if self.holding and number not in self._arrived and os.getpid() == self._pid:
            self._arrived[number] = handler
        else:  # someone insists, has kept this function, or is a forked worker
            handler(number, frame)

    def release(self) -> None:
        if not self.holding:
            return
        self.holding = False
        while self._replaced:
            number, (handler, stand_in) = self._replaced.popitem()
            if signal.getsignal(number) is stand_in:
                signal.signal(number, handler)
        while self._arrived:
            number = next(iter(self._arrived))
            self._arrived.pop(number)(number, sys._getframe())
