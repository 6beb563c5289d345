"""Makes a Metric count each sample once where ranks share their batches.

torchmetrics adds up the states of all ranks. If the ranks of each replica have one state, all but the first are copies,
and are left out. If any differ, each rank feeds that Metric its own part, such as its share of the tokens.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import wraps
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities.distributed import gather_all_tensors

from lightning_logfix._patch_tools.apply import replace
from lightning_logfix._patch_tools.inventory import Patch
from lightning_logfix._types.mesh import SAME, Mesh
from lightning_logfix._types.metric_state import MetricState

Gather = Callable[..., list[Tensor]]


class DuplicateRankFilter:
    """Leaves out the states of ranks that only repeat another rank's.

    `left_out` has the ids of the Metrics whose sync has met such a copy.
    """

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self.are_possible = mesh.shares_batches
        self.left_out: set[int] = set()
        self._with_parts: set[int] = set()  # their states may yet be equal by chance

    def attach(self, undo: ExitStack) -> None:
        """Patch the sync of `Metric` to leave copies out. It patches the class, to cover the user's `compute()` too."""
        if not self._mesh.shares_batches:
            return
        stock = Metric._sync_dist

        @wraps(stock)
        def sync(metric: Metric, dist_sync_fn: Gather = gather_all_tensors, process_group: object = None) -> None:
            is_global = (process_group or metric.process_group) is None
            stock(metric, self._without_copies(metric, dist_sync_fn) if is_global else dist_sync_fn, process_group)

        replace(Patch.METRIC_SYNC, Metric, "_sync_dist", sync, undo)

    def originals(self, metric: Metric, by_rank: Sequence[MetricState | None]) -> list[MetricState]:
        """Return the ranks' states, without those that are copies."""
        if not self._mesh.shares_batches:
            return [state for state in by_rank if state is not None]
        values = ([v for part in (state or {}).values() for v in part["states"].values()] for state in by_rank)
        kept = self._are_originals(metric, [_digest(own, torch.device("cpu")) for own in values])
        return [state for state in compress(by_rank, kept) if state is not None]

    def _without_copies(self, metric: Metric, gather: Gather) -> Gather:
        digests = gather(_digest((getattr(metric, name) for name in metric._defaults), metric.device), group=None)
        if len(digests) != len(self._mesh.replicas) or all(kept := self._are_originals(metric, digests)):
            return gather
        self.left_out.add(id(metric))

        def gather_originals(tensor: Tensor, group: object = None) -> list[Tensor]:
            parts, senders = gather(tensor, group=group), kept
            if len(parts) < len(kept):  # this gather drops the empty ones
                sizes = gather(torch.tensor([tensor.numel()], device=metric.device), group=group)
                senders = list(compress(kept, sizes))
            return list(compress(parts, senders))

        return gather_originals

    def _are_originals(self, metric: Metric, digests: Sequence[Tensor]) -> list[bool]:
        previous = self._mesh.previous()
        if not all(_is_same(digest, digests[other]) for digest, other in zip(digests, previous, strict=True)):
            self._with_parts.add(id(metric))
        return [id(metric) in self._with_parts or other == rank for rank, other in enumerate(previous)]


def _digest(states: Iterable[Any], device: torch.device) -> Tensor:
    """Return a fingerprint of the states: each one's size, and a sum that depends on where each number stands."""
    numbers = [0.0]  # never empty
    for state in states:
        tensors = [entry for entry in (state if isinstance(state, list) else [state]) if isinstance(entry, Tensor)]
        flat = torch.cat([t.detach().flatten().cpu().double() for t in tensors]) if tensors else torch.zeros(0).double()
        numbers += [len(flat), float(flat.nan_to_num(0, 0, 0) @ torch.linspace(1, 2, len(flat), dtype=flat.dtype))]
    return torch.tensor(numbers, dtype=torch.float64, device=device)


def _is_same(digest: Tensor, other: Tensor) -> bool:
    return digest.shape == other.shape and torch.allclose(digest, other, rtol=SAME, atol=0)
