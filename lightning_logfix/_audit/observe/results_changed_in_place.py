"""Tells whether a step changes in place what a Metric returns to it, as with `accuracy *= 100`."""

from collections.abc import Callable
from contextlib import ExitStack

from torch import Tensor
from torchmetrics import Metric

from lightning_logfix._patch_tools.apply import StandIn
from lightning_logfix._patch_tools.inventory import Patch
from lightning_logfix._torchmetrics.value_in_result import tensors_in
from lightning_logfix._types.keys import Key
from lightning_logfix._utils.compile_tracing import is_tracing

_MOST_ELEMENTS = 2**16
_MOST_TENSORS = 64  # of one result


class InPlaceChanges:
    """Watches the Metrics whose batch results are logged. `in_hooks` tells whether the epoch-end hooks are running."""

    def __init__(self, in_hooks: Callable[[], bool]) -> None:
        self._in_hooks, self._undo = in_hooks, ExitStack()
        self._copies: dict[int, _ResultCopies] = {}
        self._keys: dict[Key, tuple[_ResultCopies, Tensor, Tensor]] = {}  # with each one's first value, and a copy

    def watch(self, key: Key, metric: Metric, value: Tensor) -> None:
        """Start to watch a key, at its first value."""
        if id(metric) not in self._copies:
            self._copies[id(metric)] = _ResultCopies(metric, self._in_hooks, self._undo)
        self._keys[key] = self._copies[id(metric)], value.detach(), value.detach().clone()

    def is_changed_before_logging(self, key: Key) -> bool:
        """Tell whether the key gets changed results. Reads the device."""
        copies, first, as_logged = self._keys[key]
        # If the first value has changed since it was logged, the step does that after the call.
        return copies.were_changed() and not _has_changed(first, as_logged)

    def close(self) -> None:
        self._undo.close()


class _ResultCopies(StandIn):
    """Keeps some of a Metric's results, each beside a copy.

    They get rarer as the run goes on. The first alone would not do, because a score of 0 hides a factor.
    """

    def __init__(self, metric: Metric, in_hooks: Callable[[], bool], undo: ExitStack) -> None:
        self._in_hooks, self._calls, self._is_changed = in_hooks, 0, False
        self._kept: list[tuple[Tensor, Tensor]] = []
        super().__init__(Patch.METRIC_CALLS, metric, "compute", undo)

    def __call__(self, *args: object, **kwargs: object) -> object:
        result = self.method(*args, **kwargs)
        if not (is_tracing() or self._in_hooks()):
            self._calls += 1
            if self._calls.bit_count() <= 2:
                small = [tensor.detach() for _, tensor in tensors_in(result) if tensor.numel() <= _MOST_ELEMENTS]
                self._kept += [(tensor, tensor.clone()) for tensor in small[:_MOST_TENSORS]]
        return result

    def were_changed(self) -> bool:
        """Tell whether any result so far differs from its copy. Reads the device."""
        kept, self._kept = self._kept, []
        self._is_changed = self._is_changed or any(_has_changed(*pair) for pair in kept)
        return self._is_changed


def _has_changed(tensor: Tensor, copy: Tensor) -> bool:
    """Tell whether a tensor differs from its copy, apart from NaNs. Reads the device."""
    return bool(((tensor != copy) & (copy == copy)).any())
