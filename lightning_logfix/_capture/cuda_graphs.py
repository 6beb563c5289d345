"""Repeats the `self.log` calls that were recorded into a CUDA graph, since a replay of the graph runs no Python."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_logfix._capture import torch_compile_helpers
from lightning_logfix._over_epoch import OverEpoch
from lightning_logfix._types.errors_and_warnings import warn

RawCall = tuple[Any, ...]  # the fields of `Arguments`, as the user passed them


@torch_compile_helpers.eager
def is_recording() -> bool:
    """Tell whether the current CUDA stream is being captured into a graph."""
    return torch.cuda.is_current_stream_capturing()


class _Recorded(NamedTuple):
    call: RawCall
    value: object  # a copy
    batch_size: object
    original: object  # shares the logged tensor's memory, by which a buffer is recognized


class RecordedCalls:
    """The calls made while a CUDA graph was recorded, with copies of their values.

    Each replay refills the copies. They are logged after each batch, as stock's are.
    """

    def __init__(self) -> None:
        self.calls: dict[tuple[str, str], list[_Recorded]] = {}  # by hook and name
        self._in_batch: set[tuple[str, str]] = set()  # a later batch records a new graph, in place of the old one

    def record(self, call: RawCall, value: object, batch_size: object) -> None:
        hook, name = call[:2]
        if (hook, name) not in self.calls and not isinstance(value, Tensor | OverEpoch):
            warn(
                f"`self.log({name!r}, ...)` in `{hook}` was recorded into a CUDA graph, but its value is not a tensor,"
                " so no replay updates it. Log a tensor, or log it outside the graph.",
                never_raise=True,
            )
        copies = (part.detach().clone() if isinstance(part, Tensor) else part for part in (value, batch_size))
        earlier = self.calls[hook, name] if (hook, name) in self._in_batch else []
        self.calls[hook, name] = [*earlier, _Recorded(call, next(copies), next(copies), _alias(value))]
        self._in_batch.add((hook, name))

    def log_again(self, log: Callable[[RawCall, object, object, object], None], logged: set[tuple[str, str]]) -> None:
        """Pass the recorded calls to `log`, except those that Python has made in this batch.

        `logged` has the hook and name of the latter.
        """
        self._in_batch.clear()
        for site, calls in self.calls.items():
            if site not in logged:
                for call, value, batch_size, original in calls:
                    log(call, value, batch_size, _alias(original))


def _alias(value: object) -> object:
    """Return a new tensor object on the same memory, or None if the value is not a tensor.

    Each replay refills one tensor. Logged as the same object, it would be taken for running state.
    """
    return value.detach() if isinstance(value, Tensor) else None
