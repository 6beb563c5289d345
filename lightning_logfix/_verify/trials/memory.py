"""Measures how much memory there is, and how much a run takes. Running out of the host's kills the process."""

import ctypes
import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

BUDGET = 2 * 2**30  # others may share the machine, and not every limit can be seen
_NOISE = 2**24  # the allocator hides less than this
_CGROUPS = Path("/sys/fs/cgroup")


def available() -> int:
    """Return the bytes of host memory that are free, within any container's limit."""
    return min([psutil.virtual_memory().available, *_left_in_cgroups()])


def _left_in_cgroups() -> Iterator[int]:
    """Yield the bytes left under a container's or a SLURM job's limits, in either version of cgroups."""
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers in ("", "memory"):
                limit, used = ("memory.limit_in_bytes", "total_rss") if controllers else ("memory.max", "anon")
                for group in (Path(path), *Path(path).parents):
                    folder = _CGROUPS / controllers / str(group).lstrip("/")
                    with suppress(OSError, ValueError, KeyError):  # it is not mounted here, or has no limit
                        stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                        yield int((folder / limit).read_text()) - int(stats[used])


def is_out_of_memory(error: object) -> bool:
    texts = ("out of memory", "can't allocate memory", "cannot allocate memory")
    return isinstance(error, MemoryError) or (
        isinstance(error, Exception) and any(t in str(error).lower() for t in texts)
    )


def release(device: torch.device) -> None:
    """Free the memory of a batch that did not fit. Its Trainer's reference cycles still hold tensors."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()


class MemoryWatch:
    """Tracks this process's peak memory as the batches grow. The first run has a batch that the user runs anyway."""

    def __init__(self) -> None:
        with suppress(AttributeError, OSError, TypeError):  # only glibc has it
            ctypes.CDLL(None).malloc_trim(0)  # a batch that reuses freed memory would seem to need none
        self._process = psutil.Process()
        self._start = self._peak = self._process.memory_info().rss
        self._most = available() // 2
        self._budget = 0

    @contextmanager
    def watching(self) -> Iterator[None]:
        done = threading.Event()

        def sample() -> None:
            while not done.wait(0.002):
                self._peak = max(self._peak, self._process.memory_info().rss)

        thread = threading.Thread(target=sample, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
        self._budget = self._budget or min(self._most, max(BUDGET, 4 * self._used))

    @property
    def _used(self) -> int:
        return max(self._peak - self._start, _NOISE)

    def safe_growth(self) -> float:
        """Return the factor by which the batch may grow, even if its memory grows with the square, as for pairs."""
        return min(4, (max(self._budget, 0) / self._used) ** 0.5)
