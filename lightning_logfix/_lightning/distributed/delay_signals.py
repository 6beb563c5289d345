"""Keeps the collectives of signal handlers apart from LogFix's.

A handler that saves a checkpoint, as SLURM's requeue does, starts a barrier. In stock that works if all ranks are
between the same two backward passes. LogFix's collectives at a step's end would split that stretch in two, so a signal
that arrives from the backward pass on waits for them, whatever its handler does.

It does not wait if another rank has handled it earlier in the step. That handler has let the rank go on, and a flag
that it sets must not be seen a step later on one rank than on another.

This is `Patch.SIGNALS`. A handler is no attribute, so the helpers of `_patch_tools` cannot set it.
"""

import os
import signal
import sys
import threading
from collections.abc import Callable
from functools import partial
from traceback import walk_stack
from types import FrameType

Handler = Callable[[int, FrameType | None], object]
# Not the timers, which must be able to end a hook that hangs.
_NAMES = ("SIGUSR1", "SIGUSR2", "SIGTERM", "SIGHUP", "SIGINT", "SIGXCPU")


class HeldSignals:
    """Delays signal handlers from a step's backward pass until LogFix's collective is over.

    `also` is the cluster's requeue signal. `count` adds to a named number that all ranks share, and returns it.
    """

    def __init__(self, also: int | None, count: Callable[[str, int], int]) -> None:
        self._numbers = {number for number in (also, *(getattr(signal, name, None) for name in _NAMES)) if number}
        self._count = count
        self._replaced: dict[int, tuple[Handler, Handler]] = {}
        self._handled: set[int] = set()  # in this step, ahead of its backward pass
        self._arrived: list[tuple[Handler, int]] = []
        self._pid = os.getpid()
        self.is_watching = self._is_holding = False

    def watch(self) -> None:
        """Wrap the signal handlers, at the start of a step in which LogFix has a collective."""
        if threading.current_thread() is not threading.main_thread():
            return
        self.is_watching = True
        for number in self._numbers:
            handler = signal.getsignal(number)
            is_ours = handler is self._replaced.get(number, (None, None))[1]
            if callable(handler) and not is_ours and handler is not signal.default_int_handler:
                self._replaced[number] = handler, partial(self._note, handler)
                signal.signal(number, self._replaced[number][1])

    def hold(self) -> None:
        """Delay the signals that arrive from now on, as the step's backward pass starts."""
        self.watch()  # the step may have installed a handler
        self._is_holding = self.is_watching

    def _note(self, handler: Handler, number: int, frame: FrameType | None) -> None:
        if self.is_watching and os.getpid() == self._pid:  # else someone has kept this function, or has forked
            # `hold` comes with the callbacks' `on_before_backward`, but that hook is still ahead of DDP's collective.
            if not self._is_holding or any(outer.f_code.co_name == "pre_backward" for outer, _ in walk_stack(frame)):
                self._tell_others(number)
            elif (handler, number) not in self._arrived and not self._was_handled_elsewhere(number):
                self._arrived.append((handler, number))
                return
        handler(number, frame)

    def _tell_others(self, number: int) -> None:
        if number not in self._handled:
            self._handled.add(number)
            self._count(f"signal{number:d}", 1)

    def _was_handled_elsewhere(self, number: int) -> bool:
        return number not in self._handled and self._count(f"signal{number:d}", 0) > 0

    def release(self) -> None:
        """Put the handlers back, and run those whose signals have waited."""
        if not self.is_watching:
            return
        self.is_watching = self._is_holding = False
        while self._replaced:
            number, (handler, stand_in) = self._replaced.popitem()
            if signal.getsignal(number) is stand_in:
                signal.signal(number, handler)
        while self._handled:
            self._count(f"signal{self._handled.pop():d}", -1)
        while self._arrived:
            handler, number = self._arrived.pop(0)
            handler(number, sys._getframe())
