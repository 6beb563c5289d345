"""Reads from the call stack what is running: which modules, and which callback."""

import sys
from traceback import walk_stack
from types import FrameType


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def current_frames() -> list[FrameType]:
    """Return the caller's stack frames, innermost first."""
    return [frame for frame, _ in walk_stack(sys._getframe(1))]


def running_callback(frames: list[FrameType]) -> tuple[object, list[FrameType]]:
    """Return the callback whose hook these frames are in, and that hook's frames; else None and no frames."""
    for at, frame in enumerate(frames):
        if frame.f_code.co_name == "_call_callback_hooks":
            return frame.f_locals.get("callback"), frames[:at]
    return None, []
