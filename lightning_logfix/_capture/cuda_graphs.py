"""`self.log` calls that were recorded into a CUDA graph. A replay of the graph runs no Python."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_logfix._capture import dynamo
from lightning_logfix._model.errors import warn

RawCall = tuple[Any, ...]  # the fields of `Arguments`, as the user passed them


@dynamo.eager
def is_recording() -> bool:
    return torch.cuda.is_current_stream_capturing()


class RecordedCalls:
    """Each replay fills the copies that were made while recording. They are logged after each batch, as stock's are."""

    def __init__(self) -> None:
        self.calls: dict[tuple[str, str], tuple[RawCall, object, object]] = {}  # by hook and name

    def record(self, call: RawCall, value: object, batch_size: object) -> None:
        hook, name = call[:2]
        if (hook, name) not in self.calls and not isinstance(value, Tensor):
            warn(
                f"`self.log({name!r}, ...)` in `{hook}` was recorded into a CUDA graph, but its value is not a tensor,"
                " so no replay updates it. Log a tensor, or log it outside the graph.",
                never_raise=True,
            )
        value, batch_size = (
            part.detach().clone() if isinstance(part, Tensor) else part for part in (value, batch_size)
        )
        self.calls[hook, name] = call, value, batch_size

    def log_again(self, log: Callable[[RawCall, object, object], None], logged: set[tuple[str, str]]) -> None:
        """`logged` has the hook and name of the calls that Python has made in this batch."""
        for site, arguments in self.calls.items():
            if site not in logged:
                log(*arguments)
