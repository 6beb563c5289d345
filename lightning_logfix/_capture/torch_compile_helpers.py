"""Keeps `torch.compile` out of LogFix's own code, and helps it to trace a `self.log` call."""

from collections.abc import Callable
from typing import TypeVar, cast

import torch
import torch._dynamo
from torch._dynamo import eval_frame
from torch._guards import TracingContext

from lightning_logfix._utils.compile_tracing import is_tracing as is_tracing

F = TypeVar("F", bound=Callable[..., object])

set_grad_enabled = torch._C._set_grad_enabled  # the public one builds a context manager, at the cost of a copy


def with_changing_ints(function: F) -> F:
    """Let Dynamo treat a module's ints, such as `global_step`, as dynamic while it traces the function.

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
    """Keep Dynamo from compiling the function on its own, at no cost per call.

    Dynamo may still inline it, but after a graph break it runs as plain Python.
    """
    eval_frame.skip_code(function.__code__)  # type: ignore[attr-defined, unused-ignore]
    return function


def eager(function: F) -> F:
    """Keep Dynamo from compiling the function and anything that it calls."""
    return torch._dynamo.disable(function)


@torch._dynamo.assume_constant_result  # type: ignore[untyped-decorator]
def is_first_in_graph() -> bool:
    """Tell whether this is the first call in the graph being traced. The answer is compiled into the graph."""
    context: object = TracingContext.get()
    if context is None:  # torch 2.0
        return True
    first = not hasattr(context, "logfix_has_logged")
    vars(context)["logfix_has_logged"] = True
    return first
