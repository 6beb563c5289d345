"""Tells from the call stack when a checkpoint is being saved: in a hook, in a signal handler, or after an exception."""

import re
import signal
from collections.abc import Iterable
from traceback import walk_tb
from types import FrameType

from lightning_logfix._lightning.call_stack import current_frames, module_of
from lightning_logfix._types.trainer_records import SaveMoment

_LOOP_CODE = re.compile(r"(lightning\.pytorch|pytorch_lightning)\.(loops\.|trainer\.call$)")
_METRIC_CODE = ("torchmetrics.metric", "lightning_logfix._torchmetrics.state")


def present_moment() -> SaveMoment:
    """Describe this moment for a checkpoint: it is abrupt inside a signal handler, whoever installed that."""
    frames = current_frames()
    handlers = {id(getattr(signal.getsignal(number), "__code__", None)) for number in signal.valid_signals()}
    for frame in frames:
        if id(frame.f_code) in handlers or _was_given_its_caller(frame):
            return SaveMoment(abrupt=True, in_handler=True, in_metric=_has_metric_code(frames))
        if _LOOP_CODE.match(module_of(frame)):
            break  # a hook. Reading the locals of the frames beyond would keep their tensors alive.
    return SaveMoment()


def is_in_model_checkpoint() -> bool:
    return any(module_of(frame).endswith(".callbacks.model_checkpoint") for frame in current_frames())


def moment_of(exception: BaseException) -> SaveMoment:
    """Describe, for a checkpoint, the moment at which this exception was raised."""
    return SaveMoment(abrupt=True, in_metric=_has_metric_code(frame for frame, _ in walk_tb(exception.__traceback__)))


def _was_given_its_caller(frame: FrameType) -> bool:
    """Tell whether a frame has its caller's frame as an argument, as Python passes it to a signal handler."""
    code = frame.f_code
    arguments = [frame.f_locals.get(name) for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + 1]]
    arguments += [entry for argument in arguments[-1:] if type(argument) is tuple for entry in argument]  # `*args`
    return frame.f_back is not None and any(argument is frame.f_back for argument in arguments)


def _has_metric_code(frames: Iterable[FrameType]) -> bool:
    return any(module_of(frame) in _METRIC_CODE for frame in frames)
