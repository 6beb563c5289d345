"""The numbers in a batch that could be the right `batch_size`, each with its expression."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import is_dataclass
from itertools import islice

import torch
from torch import Tensor

from lightning_logfix._batches.contents import attribute_or_none, parts_of
from lightning_logfix._utils.access_paths import attributes_of, code_for


def possible_sizes(batch: object, padding: Iterable[int]) -> dict[str, float]:
    """Return the numbers in a batch that could be its `batch_size`, by their code, the simplest first."""
    parts = [(code_for(path), part) for path, part in islice(parts_of(batch), 32)]
    attributes = [(f"{path}.{name}", value) for path, part in parts for name, value in _attributes(part)]
    parts += attributes
    tensors = [(path, t) for path, t in parts if isinstance(t, Tensor) and t.ndim and t.layout == torch.strided]
    sizes: dict[str, float] = {path: count for path, count in attributes if type(count) is int}
    sizes |= {f"len({path})": len(part) for path, part in tensors}
    sizes |= {f"len({path})": len(part) for path, part in parts if isinstance(part, list | tuple)}
    sizes |= {f"{path}.size(1)": part.size(1) for path, part in tensors if part.ndim > 1}
    sizes |= {f"{path}.numel()": part.numel() for path, part in tensors}
    shifted = [(f"{path}[:, 1:]", part[:, 1:]) for path, part in tensors if part.ndim == 2]  # next tokens
    # Lengths and masks are sure to count. A real number may be 0 without being padding.
    for path, part in sorted((*tensors, *shifted), key=lambda pair: pair[1].is_floating_point()):
        sizes |= {expression: float(count) for expression, count in _counts(path, part, padding)}
    return sizes


def entries(sizes: Mapping[str, float]) -> dict[str, float]:
    """Return each tensor's number of elements, by its path, from the result of `possible_sizes`."""
    return {name.removesuffix(".numel()"): count for name, count in sizes.items() if name.endswith(".numel()")}


def is_padded(batches: Sequence[tuple[int, Mapping[str, float]]]) -> bool:
    """Tell whether some tensor's width for one sample differs between the batches.

    Each batch is given as its number of samples and its `possible_sizes`.
    """
    return any(
        len({sizes[f"{path}.numel()"] / count for count, sizes in batches}) > 1
        for path in entries(batches[0][1])
        for side in (f"len({path})", f"{path}.size(1)")
        if all(sizes.get(side) == count for count, sizes in batches)
    )


def _attributes(part: object) -> Iterator[tuple[str, object]]:
    """Yield the counts and tensors of a batch that is an object, as a batch of graphs is."""
    if isinstance(part, Tensor | Mapping | list | tuple | str) or is_dataclass(part) or attributes_of(part) is None:
        return
    stored = part.to_dict() if hasattr(part, "num_graphs") and hasattr(part, "to_dict") else vars(part)
    counts = [name for name in dir(part) if name.startswith(("num_", "n_")) or name == "batch_size"]
    for name in dict.fromkeys([*sorted(counts, key=lambda name: name != "num_graphs"), *islice(stored, 16)]):
        if str(name).isidentifier() and not name.startswith("_"):
            yield name, attribute_or_none(part, name)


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
