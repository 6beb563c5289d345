"""Keeps `torch.compile` out of LogFix's own code."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch._dynamo
from torch._dynamo import eval_frame

F = TypeVar("F", bound=Callable[..., Any])

# True only in code that Dynamo is tracing, and not in eager code that runs during a compilation.
is_tracing: Callable[[], bool] = getattr(
    getattr(torch, "compiler", None), "is_dynamo_compiling", torch._dynamo.is_compiling
)


def never_compiled(function: F) -> F:
    """Dynamo may inline the function, but after a graph break it runs as plain Python, at no cost per call."""
    eval_frame.skip_code(function.__code__)  # type: ignore[attr-defined, unused-ignore]
    return function


def eager(function: F) -> F:
    """Neither the function nor anything it calls is compiled."""
    return torch._dynamo.disable(function)
