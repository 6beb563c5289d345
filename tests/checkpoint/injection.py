"""Breaks into a fit at a chosen line, as a signal handler or a Ctrl-C does."""

import gc
import re
import sys
from collections import Counter
from contextlib import contextmanager
from traceback import walk_stack
from typing import NamedTuple

_TRACED = re.compile(
    r"lightning_logfix\.(?!_known_faults)|torchmetrics\.(metric|aggregation)$"
    r"|(lightning\.pytorch|pytorch_lightning)\.(loops\.|trainer\.call$)"
)


class Line(NamedTuple):
    """One passage through a line."""

    stretch: str
    module: str
    number: int
    passage: int  # within the stretch, from 1

    def __str__(self):
        return f"{self.module}:{self.number}, passage {self.passage} in {self.stretch!r}"


class Injector:
    """Calls `action(line)` just before each of the `lines`, of which a stretch has at most one.

    The program tells it when it enters a stretch. Without `lines` it lists what runs, in `seen`.
    """

    def __init__(self, lines=None, action=None, also=""):
        self.seen, self.reached = [], []
        self._lines = None if lines is None else {line.stretch: line for line in lines}
        self._action, self._also = action, also
        self._stretch = self._target = None

    @contextmanager
    def watching(self):
        before = sys.gettrace()
        # Interrupted fits leave finalizers. One that runs inside `ContextVar.set`, which W&B calls for each draw of
        # the bar, can corrupt the thread's context before Python 3.12 (CPython gh-148891).
        gc.disable()
        try:
            yield self
        finally:
            self._stretch = None
            sys.settrace(before)
            gc.enable()

    def enter(self, stretch):
        """With None, nothing is traced."""
        self._target = None if self._lines is None else self._lines.get(stretch)
        self._stretch, self._passages = stretch if self._lines is None or self._target else None, Counter()
        sys.settrace(self._on_call if self._stretch else None)
        if self._stretch:
            for frame, _ in walk_stack(sys._getframe(1)):
                frame.f_trace = self._on_call(frame)
                if frame.f_code.co_name == "_run_stage":
                    break

    def _on_call(self, frame, *_):
        module = frame.f_globals.get("__name__", "")
        wanted = module == self._target.module if self._target else module == self._also or _TRACED.match(module)
        return self._on_line if wanted else None

    def _on_line(self, frame, event, _):
        if event == "line" and self._stretch:
            place = frame.f_globals["__name__"], frame.f_lineno
            self._passages[place] += 1
            line = Line(self._stretch, *place, self._passages[place])
            if self._lines is None:
                self.seen.append(line)
            elif line == self._target:
                self.enter(None)
                self.reached.append(line)
                self._action(line)
        return self._on_line
