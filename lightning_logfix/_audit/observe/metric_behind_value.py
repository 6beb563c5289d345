"""Finds the Metric whose `compute()` gave a value that an epoch-end hook has logged."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import cast

from torch import Tensor
from torchmetrics import Metric

from lightning_logfix._patch_tools.apply import wrap
from lightning_logfix._patch_tools.inventory import Patch
from lightning_logfix._torchmetrics.state import is_in_forward
from lightning_logfix._torchmetrics.value_in_result import Entry, ResultIndex, entry_in, is_altered, tensors_in
from lightning_logfix._utils.compile_tracing import is_tracing

_MOST_ENTRIES = 200  # among more, one matches by chance
_CLOSE = 2e-6


@dataclass(eq=False)
class Result:
    """A tensor that `compute()` has returned, and a copy of it. `labels` lead to it in a dict or a tuple."""

    metric: Metric
    labels: Entry
    tensor: Tensor
    copy: Tensor
    is_logged: bool = False

    def entry(self, index: int) -> Entry:
        """Return the place of one of the tensor's numbers in the Metric's result. It is empty for all of that."""
        return (*self.labels, index) if self.labels or self.tensor.numel() > 1 else ()


Match = tuple[Result, Entry | None]  # the entry is None for a value that was worked out from the result


class HookResults:
    """Collects what `compute()` returns in the epoch-end hooks, to trace a logged value back to its Metric.

    The cost of a look-up does not grow with the number of results.
    """

    def __init__(self) -> None:
        self._undo, self._is_paused = ExitStack(), False
        self.close()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Record nothing inside this block, which is for the audit's own calls of `compute`."""
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def listen(self, metrics: Mapping[str, Metric]) -> None:
        """Start to record the results of these Metrics, and forget the earlier ones."""
        self.close()
        self.is_listening = True
        for metric in metrics.values():
            if "compute" in vars(metric):
                wrap(Patch.METRIC_CALLS, metric, "compute", partial(self._around_compute, metric), self._undo)

    def _around_compute(
        self, metric: Metric, compute: Callable[..., object], /, *args: object, **kwargs: object
    ) -> object:
        result = compute(*args, **kwargs)
        if not (is_tracing() or is_in_forward(metric) or self._is_paused):
            self._add(metric, result)
        return result

    def close(self) -> None:
        self._undo.close()
        self.is_listening = False
        self.all: list[Result] = []
        self._index: ResultIndex[Result] = ResultIndex()
        self._by_number: dict[str, deque[tuple[float, bool, Result]]] = {}
        self._numbered = 0

    def _add(self, metric: Metric, result: object) -> None:
        for labels, tensor in tensors_in(result):
            found = Result(metric, labels, tensor, tensor.detach().clone())
            self.all += [found] if tensor.numel() and self._index.add(tensor, found) else []

    def by_identity(self, value: object) -> Match | None:
        """Find the result whose memory the value shares. Reads the device."""
        if (found := self._index.find(value)) is None:
            return None
        entry = entry_in(found.tensor, value)
        is_same = entry is not None and not is_altered(cast(Tensor, value), found.copy, entry)
        return found, found.entry(entry[-1]) if entry and is_same else None

    def by_number(self, number: float) -> Match | None:
        """Find the result that has this number, or that plain arithmetic turns into it. Reads the device."""
        for result in self.all[self._numbered :]:
            for derived, is_same in _derived_numbers(result.copy):
                for label in {_rounded(derived * (1 + side * _CLOSE)) for side in (-1, 1)}:
                    self._by_number.setdefault(label, deque()).append((derived, is_same, result))
        self._numbered = len(self.all)
        alike = self._by_number.get(_rounded(number), deque())
        while len(alike) > 1 and alike[0][2].is_logged:  # of equal results, each key takes the next
            alike.popleft()
        for derived, is_same, result in alike:
            if math.isclose(number, derived, rel_tol=_CLOSE):
                return result, result.entry(0) if is_same else None
        return None


def _rounded(number: float) -> str:
    return f"{number:.4e}"


def _derived_numbers(result: Tensor) -> Iterator[tuple[float, bool]]:
    """Yield the numbers that a user may log from a result, each with whether it is the result itself.

    The others are its entries, their mean, and forms of those such as a root or a percentage.
    """
    entries = result.flatten().tolist() if result.numel() <= _MOST_ENTRIES else [result.float().mean().item()]
    if not (entries := [entry for entry in entries if math.isfinite(entry)]):
        return
    if result.numel() == 1:
        yield entries[0], True
    roots = [math.sqrt(abs(entry)) for entry in entries]
    parts = (entries, roots, entries[1:] or entries)  # the first class is often the background
    for n in dict.fromkeys([*entries, *(sum(part) / count for part in parts for count in (1, len(part)))]):
        forms = (n, -n, 1 - n, math.sqrt(abs(n)), math.exp(min(n, 80))) if n not in (0, 1) else ()
        yield from ((scale * form, False) for form in forms for scale in (1, 100))
