"""The numbers in a batch that could be the right `batch_size`, each with its expression."""

from collections.abc import Iterable, Iterator
from itertools import islice

import torch
from torch import Tensor
from torch.nn import Module

from lightning_logfix._audit.batch_parts import batch_parts
from lightning_logfix._metrics.state import modules

_USUAL_PADDING = (-100, 0, -1, 1, 255)
_PADDING_NAMES = ("ignore_index", "padding_idx", "pad_idx", "pad_id", "pad_index", "pad_token_id")


def padding_values(module: Module) -> list[int]:
    named = (vars(part).get(name) for part in modules(module).values() for name in _PADDING_NAMES)
    return list(dict.fromkeys([*(value for value in named if type(value) is int), *_USUAL_PADDING]))


def possible_sizes(batch: object, padding: Iterable[int]) -> dict[str, float]:
    """The plainest first."""
    parts = list(islice(batch_parts(batch), 32))
    tensors = [(path, t) for path, t in parts if isinstance(t, Tensor) and t.ndim and t.layout == torch.strided]
    sizes: dict[str, float] = {f"len({path})": len(part) for path, part in tensors}
    sizes |= {f"len({path})": len(part) for path, part in parts if isinstance(part, list | tuple)}
    sizes |= {f"{path}.size(1)": part.size(1) for path, part in tensors if part.ndim > 1}
    sizes |= {f"{path}.numel()": part.numel() for path, part in tensors}
    shifted = [(f"{path}[:, 1:]", part[:, 1:]) for path, part in tensors if part.ndim == 2]  # next tokens
    for path, part in (*tensors, *shifted):
        sizes |= {expression: float(count) for expression, count in _counts(path, part, padding)}
    return sizes


def _counts(path: str, tensor: Tensor, padding: Iterable[int]) -> Iterator[tuple[str, Tensor]]:
    if tensor.is_complex():
        return
    if tensor.dtype == torch.bool:
        yield f"(~{path}).sum()", (~tensor).sum()
    elif tensor.is_floating_point():
        yield f"{path}.isfinite().sum()", tensor.isfinite().sum()
        yield f"({path} != 0).sum()", tensor.count_nonzero()
    else:
        for value in padding:
            yield f"({path} != {value}).sum()", (tensor != value).sum()
    if tensor.ndim <= 2 or tensor.dtype == torch.bool:  # a mask, weights or lengths
        yield f"{path}.sum()", tensor.sum()
