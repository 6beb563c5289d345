"""Notes whether a logged tensor is running state, such as a buffer or a Metric's result, or has a gradient.

Under gradient accumulation, `_reduce` uses this to choose between the micro-batches' mean and the last value.
"""

import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor
from torch.nn import Parameter

from lightning_logfix._capture import torch_compile_helpers
from lightning_logfix._types.packed_log_calls import CallSignature


class StateHolder(NamedTuple):
    """A buffer or a Metric: something that keeps a value from one batch to the next."""

    value: Callable[[], object]  # what it holds now, or has last computed
    updates: Callable[[], int] = int  # a Metric's number of updates since its last reset; 0 for a buffer


class _Site:
    """One call site, and the tensor that it logged last."""

    def __init__(self, signature: CallSignature, holder: StateHolder | None) -> None:
        self.holder = holder
        self.held, self.repeated = replace(signature, state="held"), replace(signature, state="repeated")
        self.restarted = replace(signature, state="restarted")
        self.with_gradient = replace(signature, has_gradient=True)
        self.batch = -1
        self.updates = self.updates_before = 0
        self.last: weakref.ref[Tensor] | None = None  # weak, or a loss would keep its graph alive
        self.before: weakref.ref[Tensor] | None = None  # what `last` was when this batch began
        self.version = 0


class RunningStateDetector:
    """Recognizes logged tensors that are running state. It goes by their identity, and never reads their values."""

    def __init__(self, holders: Callable[[], list[StateHolder]]) -> None:
        self._holders = holders
        self._sites: dict[CallSignature, _Site] = {}
        self.batch = 0  # counts the training batches

    @torch_compile_helpers.eager
    def signature_for(self, signature: CallSignature, value: object) -> CallSignature:
        """Return the call's signature, or a variant that marks the value as state or as having a gradient."""
        if not (signature.key.on_step and isinstance(value, Tensor)):
            return signature
        site = self._sites.get(signature)
        if site is None:
            holders = self._holders() if value.grad_fn is None else ()
            site = self._sites[signature] = _Site(
                signature, next((h for h in holders if _holds(h.value(), value)), None)
            )
        if site.batch != self.batch:
            site.batch, site.before, site.updates_before = self.batch, site.last, site.updates
        if isinstance(value, Parameter):
            return site.held
        if site.holder is not None and _holds(site.holder.value(), value):
            site.updates = site.holder.updates()
            return site.restarted if 0 < site.updates <= site.updates_before else site.held
        site.last = weakref.ref(value)
        repeated = site.before is not None and site.before() is value
        if value.is_cuda and not value.is_inference():
            # A CUDA graph returns each step's loss in one tensor object too, but leaves its version alone.
            repeated, site.version = repeated and value._version != site.version, value._version
        return site.repeated if repeated else site.with_gradient if value.requires_grad else signature


def _holds(held: object, value: Tensor) -> bool:
    if isinstance(held, Mapping | tuple):
        return any(_holds(entry, value) for entry in (held.values() if isinstance(held, Mapping) else held))
    if held is value or (held is not None and value._base is held):  # the latter is one entry of it
        return True
    # `detach()` makes another object on the same memory.
    if type(held) is not Tensor or type(value) is not Tensor or held.device.type not in ("cpu", "cuda", "mps"):
        return False
    return held.numel() == 1 and not held.is_sparse and held.data_ptr() == value.data_ptr()
