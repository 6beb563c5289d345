"""Keeps `torch.compile` out of LogFix's own code."""

from collections.abc import Callable
from typing import TypeVar, cast

import torch
import torch._dynamo
from torch._dynamo import eval_frame
from torch._guards import TracingContext

from lightning_logfix._model.tracing import is_tracing as is_tracing

F = TypeVar("F", bound=Callable[..., object])

set_grad_enabled = torch._C._set_grad_enabled  # the public one builds a context manager, at the cost of a copy


def with_changing_ints(function: F) -> F:
    """While the function is traced, an int from a module, such as `global_step`, may turn dynamic.

    Otherwise each of its values is a new graph. Older releases of torch have no such switch.
    """
    patch = getattr(torch._dynamo, "patch_dynamo_config", None)
    if patch is None:
        return function

    def traced(*args: object) -> object:
        with patch(allow_unspec_int_on_nn_module=True):
            return function(*args)

    return cast(F, traced)


def never_compiled(function: F) -> F:
    """Dynamo may inline the function, but after a graph break it runs as plain Python, at no cost per call."""
    eval_frame.skip_code(function.__code__)  # type: ignore[attr-defined, unused-ignore]
    return function


def eager(function: F) -> F:
    """Neither the function nor anything it calls is compiled."""
    return torch._dynamo.disable(function)


@torch._dynamo.assume_constant_result  # type: ignore[untyped-decorator]
def is_first_in_graph() -> bool:
    """True for the first call in each graph. It runs while tracing, and its answer is compiled in."""
    context: object = TracingContext.get()
    if context is None:  # torch 2.0
        return True
    first = not hasattr(context, "logfix_has_logged")
    vars(context)["logfix_has_logged"] = True
    return first
