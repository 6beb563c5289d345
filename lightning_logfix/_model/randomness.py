"""The random generators that all code shares: Python's, NumPy's and torch's."""

import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch


@contextmanager
def random_state_kept(device: torch.device) -> Iterator[None]:
    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        if (numpy := sys.modules.get("numpy")) is not None:
            undo.callback(numpy.random.set_state, numpy.random.get_state())
        if device.type == "mps":
            undo.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield


def seed_all(seed: int, device: torch.device) -> None:
    """`torch.manual_seed` would also seed the devices that `random_state_kept` does not put back."""
    random.seed(seed)
    if (numpy := sys.modules.get("numpy")) is not None:
        numpy.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index or 0].manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)
