"""Sends messages through the process group's key-value store, where they need no place in the order of collectives."""

import time
from contextlib import suppress
from typing import Any

import torch.distributed as dist

_MAX_BYTES = 2**22  # of each rank; a TCPStore refuses more than 8 MiB
_SECONDS = 5  # that a checkpoint waits for the other ranks' parts


class RankStore:
    """Shares counters and bytes between the ranks.

    It uses only `set`, `get`, `add` and `delete_key`, which each store of each torch release has.
    """

    def __init__(self, rank: int, size: int) -> None:
        self._rank, self._size = rank, size
        self._last_key: str | None = None

    def count(self, name: str, amount: int) -> int:
        """Add to a number that all ranks share, and return it. Without a store it is always 0."""
        with suppress(RuntimeError):  # its host has ended
            if (store := _store()) is not None:
                return store.add(f"logfix/{name}", amount)
        return 0

    def share(self, label: str, payload: bytes, reads: bool) -> list[bytes] | None:
        """Store this rank's payload under a label.

        A rank that `reads` gets those of all ranks, or None if one is late or too large.
        """
        if (store := _store()) is None:
            return None
        keys = [f"logfix/{label}/{rank}" for rank in range(self._size)]
        if self._last_key not in (None, own := keys[self._rank]):  # only now, as no rank knows when all have read it
            store.delete_key(self._last_key)
            store.delete_key(f"{self._last_key}/is_set")
        self._last_key = own
        store.set(own, payload if len(payload) <= _MAX_BYTES else b"")
        store.add(f"{own}/is_set", 1)
        if not reads:
            return None
        deadline = time.monotonic() + _SECONDS
        for key in keys:
            while not store.add(f"{key}/is_set", 0):
                if time.monotonic() > deadline:
                    return None
                time.sleep(0.02)
        payloads = [payload if key == own else store.get(key) for key in keys]
        return payloads if all(payloads) else None


def _store() -> Any:
    return dist.distributed_c10d._get_default_store() if dist.is_available() and dist.is_initialized() else None
