"""Seeds and restores the global random generators: Python's, NumPy's and torch's."""

import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch


@contextmanager
def random_state_kept(device: torch.device) -> Iterator[None]:
    """Restore the random generators of Python, NumPy, the CPU and this device when the block ends."""
    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        if (numpy := sys.modules.get("numpy")) is not None:
            undo.callback(numpy.random.set_state, numpy.random.get_state())
        if device.type == "mps":
            undo.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield


def seed_all(seed: int, device: torch.device) -> None:
    """Seed the generators that `random_state_kept` restores. `torch.manual_seed` would seed other devices too."""
    random.seed(seed)
    if (numpy := sys.modules.get("numpy")) is not None:
        numpy.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index or 0].manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)
