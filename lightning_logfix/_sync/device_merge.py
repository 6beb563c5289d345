"""Merges the ranks' step values on the device, with the same few operations for any number of ranks."""

import torch
from torch import Tensor

from lightning_logfix._reduce.batches_to_steps import reduce_rows
from lightning_logfix._reduce.device_transfers import Device
from lightning_logfix._reduce.reductions import REDUCTIONS
from lightning_logfix._types.keys import Key
from lightning_logfix._types.keys_across_ranks import KeyTable
from lightning_logfix._types.mesh import SAME


class MergePlan:
    """Groups the keys that have the same reduction and the same ranks, so that each group is merged at once.

    `self.keys` is in the order of the result.
    """

    def __init__(self, keys: list[Key], known: KeyTable, size: int, device: Device) -> None:
        alike: dict[tuple[str, tuple[int, ...], bool], list[int]] = {}
        for column, key in enumerate(keys):
            kind = key.reduction, tuple(known.members(key, size)), known.leaves_copies_out(key)
            alike.setdefault(kind, []).append(column)
        self.keys = [keys[column] for columns in alike.values() for column in columns]

        def index(chosen: tuple[int, ...] | list[int], among: int) -> Tensor | slice:
            return slice(None) if len(chosen) == among else device.index(chosen)

        def is_logged_here(key: Key) -> bool:
            return not key.group or any(key.id in known.orders.get(rank, ()) for rank in known.members(key, size))

        # Without a host read, only the table can tell a key that just another group of ranks logs.
        columns = [column for column, key in enumerate(self.keys) if is_logged_here(key)]
        self.logged_keys, self.logged_columns = [self.keys[column] for column in columns], index(columns, len(keys))
        self._groups = [
            (REDUCTIONS[name], index(ranks, size), index(columns, len(keys)), has_copies)
            for (name, ranks, has_copies), columns in alike.items()
        ]
        if known.mesh.shares_batches:
            self._previous = device.index(known.mesh.previous())
            self._has_previous = (self._previous != device.index(list(range(size))))[:, None]

    def merge(self, gathered: Tensor, skip: bool) -> Tensor:
        """Reduce [rank, (value, weight, step + 1, epoch), key] over the ranks, and put one more row on top.

        That first row is the reduction's result. The value differs from it where one rank alone has the newest step: as
        in `merge_step_values`, it is then passed on untouched.
        """
        parts = [gathered.new_empty(5, 0)]
        for reduction, ranks, columns, has_copies in self._groups:
            rows = gathered[ranks][..., columns]
            values, weights, steps, _ = rows.unbind(1)
            newest, first = steps.max(0)
            # A rank whose value is older stands aside as an empty batch.
            stale = steps < newest.clamp(min=1)
            if has_copies:
                is_copy = values.isclose(values[self._previous], rtol=SAME, atol=0) & ~stale[self._previous]
                stale = stale | (is_copy & self._has_previous)
            merged = reduce_rows(reduction, values.masked_fill(stale, torch.nan), weights.masked_fill(stale, 0), skip)
            one = rows.gather(0, first.expand(1, 4, -1))[0]
            is_alone = stale.sum(0) == len(stale) - 1
            parts.append(torch.cat((merged[:1], torch.where(is_alone, one[:2], merged), one[2:])))
        return torch.cat(parts, 1)
