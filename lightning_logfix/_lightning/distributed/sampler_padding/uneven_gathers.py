"""Evens out the tensors in a user's gather, so that it returns stock's shapes although some ranks lack a repeat.

The ranks first tell each other their shapes. A short rank's missing rows then become the first rows of the rank whose
sample it would have repeated, which is what stock would have gathered.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from lightning_logfix._lightning.distributed.collectives import keep_alive
from lightning_logfix._types.mesh import Mesh

_MAX_DIMENSIONS = 16
_Path = tuple[object, ...]


class UnevenGathers:
    """Gathers tensors and lists, and fills in the sample that a short rank has left out.

    Each gather is a collective. The `into_*` methods return the finished work, or None if stock's gather is still to
    run.
    """

    def __init__(self) -> None:
        self.left_out: dict[int, int] = {}  # by the number of samples that remain on this rank, all ranks' repeats
        self.fills = 0  # the gathers that have got a repeat back
        self.mesh = Mesh()

    def is_one_replica(self, group: Any) -> bool:
        """Tell whether all the group's ranks get the same batches. This is no collective."""
        return self.mesh.shares_batches and len(set(self._replicas(group))) == 1

    def _replicas(self, group: Any) -> list[int]:
        if not self.mesh.shares_batches:
            return list(range(group.size()))
        return [self.mesh.replicas[rank] for rank in dist.get_process_group_ranks(group)]

    def into_list(self, group: Any, outputs: Sequence[Tensor], tensor: Tensor) -> object:
        is_prepared = len({output.shape for output in outputs}) > 1  # NCCL takes parts of known, unequal sizes
        work, parts = self.gather(group, tensor, is_prepared)
        for output, part in zip(outputs, parts, strict=False):
            _deliver(output, part, _corner(part, tensor.shape))
        return work

    def into_lists(self, group: Any, outputs: Sequence[Sequence[Tensor]], tensors: Sequence[Tensor]) -> object:
        work = None
        for index, tensor in enumerate(tensors):
            parts = [by_rank[index] for by_rank in outputs]
            work = self.into_list(group, parts, tensor) or _gather(group, tensor, parts)[0]
        return work

    def into_one(self, group: Any, output: Tensor, tensor: Tensor) -> object:
        work, parts = self.gather(group, tensor)
        if parts:
            whole = torch.stack(parts)
            if output.ndim <= tensor.ndim:
                whole = whole.flatten(0, whole.ndim - output.ndim)
            _deliver(output, whole, torch.stack([_corner(part, tensor.shape) for part in parts]))
        return work

    def gather(self, group: Any, tensor: Tensor, is_prepared: bool = False) -> tuple[object, list[Tensor]]:
        """Return the finished work and each rank's filled part; nothing if no rank is short or stock would fail too."""
        own = [is_prepared, self._source(group, tensor.shape), tensor.ndim, *tensor.shape, *[0] * _MAX_DIMENSIONS]
        told = torch.stack(_gather(group, torch.tensor(own[: 3 + _MAX_DIMENSIONS], device=tensor.device))[1]).tolist()
        sources, shapes = [row[1] for row in told], [row[3 : 3 + row[2]] for row in told]
        full = [max(sizes) for sizes in zip(*shapes, strict=False)]
        short = [rank for rank, shape in enumerate(shapes) if shape != full]
        if not short or any(row[0] or row[2] != len(full) for row in told) or any(sources[r] < 0 for r in short):
            return None, []
        padded = tensor.new_zeros(full)
        _corner(padded, tensor.shape).copy_(tensor.detach())
        work, parts = _gather(group, padded)
        for rank in short:  # in order, as a source may be short itself
            own_part = _corner(parts[rank], shapes[rank])
            parts[rank] = parts[sources[rank]].roll(shapes[rank], list(range(len(full))))
            _corner(parts[rank], shapes[rank]).copy_(own_part)
        self.fills += 1
        return work, parts

    def lengthened(self, group: Any, data: object, is_object: bool) -> object:
        """Return the data with its short lists filled up.

        Objects may differ in length by design, so there only what has one entry for each sample is filled.
        """
        found = dict(_sequences(data, is_object))
        sources = {
            path: self._source(group, [len(entries)]) if not is_object or len(entries) in self.left_out else -1
            for path, entries in found.items()
        }
        told = _gather_objects(group, {path: (len(entries), sources[path]) for path, entries in found.items()})
        full: dict[_Path, int] = {}
        for path in told[0]:
            if all(path in own for own in told) and not any(path[:end] in full for end in range(len(path))):
                longest = max(own[path][0] for own in told)
                short = [own[path] for own in told if own[path][0] < longest]
                if short and all(source >= 0 and (length + 1 == longest or not is_object) for length, source in short):
                    full[path] = longest
        if not full:
            return data
        self.fills += 1
        most = {path: length - min(own[path][0] for own in told) for path, length in full.items()}
        first = _gather_objects(group, {path: placed(found[path][: most[path]], None) for path in full})
        missing = {path: length - len(found[path]) for path, length in full.items() if length > len(found[path])}
        return _extended(data, {path: first[sources[path]][path][:count] for path, count in missing.items()})

    def _source(self, group: Any, sizes: Sequence[int]) -> int:
        """Return the group's rank whose first sample this one would have repeated, or -1 if it has left none out."""
        known = [self.left_out[size] for size in sizes if size in self.left_out] or [*self.left_out.values()][::-1]
        if not known:
            return -1
        replicas = self._replicas(group)
        order = sorted(set(replicas))
        own = order.index(replicas[group.rank()])
        return replicas.index(order[max(own + known[0] - len(order), 0) % (own or 1)])


def _gather(group: Any, tensor: Tensor, parts: list[Tensor] | None = None) -> tuple[object, list[Tensor]]:
    parts = parts or [torch.empty_like(tensor) for _ in range(group.size())]
    work = group.allgather([parts], [tensor])
    work.wait()
    keep_alive(work, tensor, parts)
    return work, parts


def _gather_objects(group: Any, own: object) -> list[Any]:
    found: list[Any] = [None] * group.size()
    dist.distributed_c10d.all_gather_object(found, own, group)
    return found


def _corner(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    return tensor[tuple(map(slice, shape))]


@torch.no_grad()
def _deliver(output: Any, whole: Tensor, cut: Tensor) -> None:
    """Copy a gathered tensor into `output`, which grows if it is too small.

    It may be a view, whose base cannot grow and gets what fits.
    """
    if output.numel() == whole.numel():
        output.copy_(whole.reshape(output.shape))
    else:
        output.copy_(cut.reshape(output.shape))
        output.set_(whole)


def _children(data: Any) -> dict[object, Any]:
    return dict(data if isinstance(data, Mapping) else enumerate(data) if type(data) in (list, tuple) else ())


def _label(data: object, path: _Path) -> _Path:
    """Return the name by which ranks match a sequence: its path, and for an array the shape of its rows too."""
    return (*path, tuple(data.shape[1:])) if isinstance(data, Tensor | np.ndarray) else path


def _sequences(data: Any, with_arrays: bool, path: _Path = ()) -> Iterator[tuple[_Path, Any]]:
    if type(data) in (list, tuple) or (with_arrays and isinstance(data, Tensor | np.ndarray) and data.ndim):
        yield _label(data, path), data
    for name, child in _children(data).items():
        yield from _sequences(child, with_arrays, (*path, name))


def placed(data: Any, like: object) -> Any:
    """Return a copy whose tensors are on the devices of those in `like`, or else on the CPU."""
    if isinstance(data, Tensor):
        return data.detach().to(like.device if isinstance(like, Tensor) else "cpu", copy=True)
    if type(data) not in (list, tuple, dict):
        return data
    models = _children(like)
    children = {name: placed(child, models.get(name, models.get(0))) for name, child in _children(data).items()}
    return children if isinstance(data, dict) else type(data)(children.values())


def _extended(data: Any, extra: Mapping[_Path, Any], path: _Path = ()) -> object:
    """Return the data with `extra`'s entries appended at their paths. Only what changes is copied."""
    if (entries := extra.get(_label(data, path))) is not None:
        if isinstance(data, np.ndarray):
            return np.concatenate([data, entries])
        return torch.cat([data, entries.to(data)]) if isinstance(data, Tensor) else data + placed(entries, data)
    if not any(other[: len(path)] == path for other in extra):
        return data
    children = {name: _extended(child, extra, (*path, name)) for name, child in _children(data).items()}
    return children if isinstance(data, Mapping) else type(data)(children.values())
