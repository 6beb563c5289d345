"""Splits a Metric's vector or dict result into named entries."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_logfix._types.keys import OVER_EPOCH, Key

MAX_ENTRIES = 25_000  # ImageNet-21k has 21,843 classes


class Block(NamedTuple):
    """Entries that share one tensor. `whole` marks a tensor that is published unsplit."""

    keys: list[Key]
    tensor: Tensor
    whole: bool = False


def expand(key: Key, result: object) -> list[Block]:
    """Split a Metric's result into blocks with a key for each entry, such as "acc/0". Refuse what cannot be logged."""
    # Stock puts any tensor into `callback_metrics`, as long as no logger or bar must show it.
    blocks = []
    if isinstance(result, Tensor) and result.numel() != 1 and not (key.logger or key.prog_bar):
        blocks.append(Block([key], result.detach(), whole=True))
        if result.ndim > 1 or result.numel() > MAX_ENTRIES:
            return blocks
    leaves = _leaves(key, "", result)
    count = sum(tensor.numel() for _, tensor in leaves)
    if count > MAX_ENTRIES:
        raise _refusal(key, f"has {count:,} entries, and at most {MAX_ENTRIES:,} become keys")
    for part, tensor in leaves:
        parent = key.child(part)
        keys = [parent] if tensor.numel() == 1 else [parent.child(str(i)) for i in range(tensor.numel())]
        blocks.append(Block(keys, tensor.detach().reshape(-1)))
    return blocks


def _leaves(key: Key, part: str, result: object) -> list[tuple[str, Tensor]]:
    if isinstance(result, Mapping):
        prefix = f"{part}/" if part else ""
        return [leaf for name, entry in result.items() for leaf in _leaves(key, f"{prefix}{name}", entry)]
    if part and isinstance(result, int | float):
        result = torch.tensor(result)
    entry = f" at {part!r}" if part else ""
    if not isinstance(result, Tensor):
        raise _refusal(key, f"is a {type(result).__name__}{entry}, but must be a tensor or a dict of tensors")
    if result.squeeze().ndim > 1:
        raise _refusal(key, f"is a matrix of shape {tuple(result.shape)}{entry}; only scalars and vectors become keys")
    return [(part, result)]


def _refusal(key: Key, cause: str) -> ValueError:
    if key.metric == OVER_EPOCH:
        return ValueError(f"the function's result {cause}. Return a summary of it.")
    place = f" ({key.location})" if key.location else ""
    return ValueError(
        f"The result of the Metric logged as {key.name!r} in `{key.hook}`{place} {cause}."
        " Log a summary of it, or call `compute()` yourself and hand the result to `self.logger.experiment`."
    )
