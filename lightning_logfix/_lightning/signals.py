"""Keeps the collectives of signal handlers apart from LogFix's.

A handler that saves a checkpoint, as SLURM's requeue does, starts a barrier. In stock that works if all ranks are
between the same two backward passes. LogFix's collectives at a step's end would split that stretch in two, so such a
handler waits for them if its signal arrives from the backward pass on. Any other handler runs at once: a flag that it
sets must not be seen a step later on one rank than on another.
"""

import copy
import inspect
import os
import re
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
_COLLECTIVE = re.compile(r"save_checkpoint|barrier|broadcast|all_gather|all_reduce")


class HeldSignals:
    """`also` is the cluster's requeue signal, if it has one."""

    def __init__(self, also: int | None) -> None:
        self._numbers = {number for number in (also, *(getattr(signal, name, None) for name in _NAMES)) if number}
        self._stand_ins: dict[int, tuple[object, Handler | None]] = {}  # for the handler that each signal had last
        self._replaced: dict[int, tuple[Handler, Handler]] = {}
        self._arrived: list[tuple[Handler, int]] = []
        self._pid = os.getpid()
        self.holding = False

    def hold(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        self.holding = True
        for number in self._numbers - self._replaced.keys():
            if callable(handler := signal.getsignal(number)):
                if self._stand_ins.get(number, (None,))[0] is not handler:
                    self._stand_ins[number] = handler, self._stand_in(handler)
                if (stand_in := self._stand_ins[number][1]) is not None:
                    self._replaced[number] = handler, stand_in
                    signal.signal(number, stand_in)

    def _stand_in(self, handler: Handler) -> Handler | None:
        if type(handler).__module__.endswith(".signal_connector"):  # Lightning's chain, which may hold the user's
            chain = copy.copy(handler)
            handlers = vars(handler).get("signal_handlers", ())
            vars(chain)["signal_handlers"] = [(callable(each) and self._stand_in(each)) or each for each in handlers]
            return chain if handlers else None
        return partial(self._note, handler) if _may_start_collective(handler) else None

    def _note(self, handler: Handler, number: int, frame: FrameType | None) -> None:
        # `hold` comes with the callbacks' `on_before_backward`, but that hook is still ahead of DDP's collective.
        too_early = any(outer.f_code.co_name == "pre_backward" for outer, _ in walk_stack(frame))
        if self.holding and not too_early and (handler, number) not in self._arrived and os.getpid() == self._pid:
            self._arrived.append((handler, number))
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
            handler, number = self._arrived.pop(0)
            handler(number, sys._getframe())


def _may_start_collective(function: object, depth: int = 3) -> bool:
    """By the names in its code, and in that of the functions and methods that it names."""
    if isinstance(function, partial):
        return _may_start_collective(function.func, depth)
    if callable(function) and not inspect.isroutine(function) and not isinstance(function, type):
        function = function.__call__
    plain = getattr(function, "__func__", function)
    if not inspect.isfunction(plain):
        return False
    names = plain.__code__.co_names
    if any(map(_COLLECTIVE.search, (plain.__name__, *names))):
        return True
    try:
        reached = [getattr(function, "__self__", None), *inspect.getclosurevars(plain).nonlocals.values()]
    except ValueError:  # a variable that has no value yet
        reached = []
    reached += [plain.__globals__.get(name) for name in names]
    reached += [inspect.getattr_static(owner, name, None) for owner in reached for name in names]
    return depth > 0 and any(
        _may_start_collective(inner, depth - 1)
        for inner in reached
        if inspect.isfunction(inner) or inspect.ismethod(inner) or isinstance(inner, partial)
    )
