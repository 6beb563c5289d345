"""Keeps the collectives of signal handlers apart from LogFix's.

A handler that saves a checkpoint, as SLURM's requeue does, starts a barrier. In stock that works if all ranks are
between the same two backward passes. LogFix's collectives at a step's end would split that stretch in two, so a
signal that arrives from the backward pass on is handled after them.
"""

import dis
import os
import signal
import sys
import threading
from collections.abc import Callable
from functools import lru_cache, partial
from traceback import walk_stack
from types import CodeType, FrameType

Handler = Callable[[int, FrameType | None], object]
# Not the timers, which must be able to end a hook that hangs.
_NAMES = ("SIGUSR1", "SIGUSR2", "SIGTERM", "SIGHUP", "SIGINT", "SIGXCPU")
_HARMLESS = {"print", "write", "debug", "info", "warning", "error", "set", "setattr", "append", "put", "update"}


def _only_takes_note(handler: object) -> bool:
    """It sets a flag or prints. Holding it would gain nothing, and let the ranks see the flag in different steps."""
    function = handler.func if isinstance(handler, partial) else handler
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    return code is not None and _makes_only_harmless_calls(code)


@lru_cache(maxsize=32)
def _makes_only_harmless_calls(code: CodeType) -> bool:
    steps = list(dis.get_instructions(code))
    calls = sum(step.opname.startswith("CALL") and "INTRINSIC" not in step.opname for step in steps)
    names = [step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_METHOD", "LOAD_ATTR")]
    return calls <= sum(name in _HARMLESS for name in names)


class HeldSignals:
    """`also` is the cluster's requeue signal, if it has one."""

    def __init__(self, also: int | None) -> None:
        self._numbers = {number for number in (also, *(getattr(signal, name, None) for name in _NAMES)) if number}
        self._replaced: dict[int, tuple[Handler, Handler]] = {}
        self._arrived: dict[int, Handler] = {}
        self._pid = os.getpid()
        self.holding = False

    def hold(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        self.holding = True
        for number in self._numbers - self._replaced.keys():
            handler = signal.getsignal(number)
            if callable(handler) and handler is not signal.default_int_handler and not _only_takes_note(handler):
                self._replaced[number] = handler, partial(self._note, handler)
                signal.signal(number, self._replaced[number][1])

    def _note(self, handler: Handler, number: int, frame: FrameType | None) -> None:
        # `hold` comes with the callbacks' `on_before_backward`, but that hook is still ahead of DDP's collective.
        too_early = any(outer.f_code.co_name == "pre_backward" for outer, _ in walk_stack(frame))
        if self.holding and not too_early and number not in self._arrived and os.getpid() == self._pid:
            self._arrived[number] = handler
        else:  # or someone insists, has kept this function, or is a forked worker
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
