"""Tells whether `torch.compile` is tracing the code that asks."""

from collections.abc import Callable

import torch
import torch._dynamo

# True only in code that Dynamo is tracing, and not in eager code that runs during a compilation.
is_tracing: Callable[[], bool] = getattr(
    getattr(torch, "compiler", None), "is_dynamo_compiling", torch._dynamo.is_compiling
)
