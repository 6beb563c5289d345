"""Watches the user's collectives, and passes gathers to `UnevenGathers` once a rank has left a repeated sample out.

Every function of `torch.distributed` ends in a method of `ProcessGroup` or in an operator, however it was imported, so
those are replaced. Gathers of lists and objects are caught higher up, where the entries can still be told apart.
"""

import inspect
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from lightning_logfix._capture import torch_compile_helpers
from lightning_logfix._lightning.call_stack import current_frames, module_of
from lightning_logfix._lightning.distributed import collectives
from lightning_logfix._lightning.distributed.sampler_padding.uneven_gathers import UnevenGathers
from lightning_logfix._lightning.namespace import Namespace
from lightning_logfix._patch_tools.apply import replace
from lightning_logfix._patch_tools.inventory import Patch
from lightning_logfix._types.mesh import Mesh

_COLLECTIVES = ("gather", "reduce", "scatter", "broadcast", "barrier", "alltoall", "all_to_all", "send", "recv")
_INTO_LISTS, _INTO_ONE = ("allgather", "gather"), ("all_gather_single", "_allgather_base")
_PLUMBING = ("torch.", "typing_extensions", "warnings", "_py_warnings", "contextlib", __name__)
# These send parameters, or agree on their sizes first.
_SELF_SIZED = ("torch.distributed.fsdp", "torch.distributed._composable", "deepspeed", "torchmetrics")
_LINGERING_GATHERS = 64


class Collective(NamedTuple):
    """Describes a collective that is about to start."""

    shapes: tuple[tuple[int, ...], ...]  # none if they cannot depend on a batch
    is_seen_by_all: bool  # with these shapes


class Gathers:
    """Patches the collectives of `torch.distributed`, to report them and to even out gathers.

    One instance serves the process. Evening out is itself a collective, so all ranks must set the flags alike.
    """

    def __init__(self) -> None:
        self.uneven = UnevenGathers()
        self.is_uneven = False  # some rank has left a sample out
        self.in_batch = False  # a step's gathers are of its own batch, and must not wait for the host
        self.in_short_batch = False  # unless that batch may be short on some rank
        self.listener: Callable[[Collective], None] | None = None  # it may raise to prevent the collective
        self._users = self._lingering = self._thread = 0
        self._world: weakref.WeakSet[Any] = weakref.WeakSet()  # which the user may destroy, and make anew
        self._replaced: set[tuple[int, str]] = set()
        self._undo = ExitStack()

    def acquire(self, namespace: Namespace, mesh: Mesh) -> None:
        """Put the patches in place, until the matching `release`."""
        if dist.group.WORLD not in self._world:
            self._close()
        self.uneven.mesh = mesh
        self._users, self._thread = self._users + 1, threading.get_ident()
        self._world.update(filter(None, [dist.group.WORLD]))
        for name in list(vars(dist.ProcessGroup)):
            if any(part in name for part in _COLLECTIVES):
                self._replace(dist.ProcessGroup, name, self._method)
        if operator := getattr(torch.ops._c10d_functional, "all_gather_into_tensor", None):
            self._replace(operator, "_op", self._operator)
            self._replace(operator.default, "_op", self._operator)  # compiled code calls this one
        for name in ("all_gather_object", "gather_object"):
            self._replace(*_place_of(name), self._of_objects)
        self._replace(namespace.root.LightningModule, "all_gather", self._of_module)

    def release(self, linger: bool) -> None:
        """Remove the patches, once no run needs them.

        With `linger` the user may yet gather outputs after the run, so the next few gathers are still looked at.
        """
        self._users -= 1
        self._lingering = _LINGERING_GATHERS if linger else self._lingering
        if self._users <= 0 and not self._lingering:
            self._close()

    def _close(self) -> None:
        self._undo.close()
        self.uneven, self._replaced, self._world = UnevenGathers(), set(), weakref.WeakSet()
        self.is_uneven, self._users, self._lingering = False, 0, 0

    def _replace(self, owner: Any, name: str, stand_in: Callable[[str, Any], object]) -> None:
        if (id(owner), name) not in self._replaced:
            self._replaced.add((id(owner), name))
            replace(Patch.COLLECTIVES, owner, name, stand_in(name, getattr(owner, name)), self._undo)

    def _method(self, name: str, stock: Callable[..., object]) -> Callable[..., object]:
        @torch_compile_helpers.eager
        def method(group: Any, *args: Any, **kwargs: object) -> object:
            work = None
            with self._noticed(group, args, "gather" in name) as evens:
                if evens and len(args) > 1 and name in _INTO_LISTS and isinstance(args[1], list):
                    work = self.uneven.into_list(group, args[0] and args[0][0], args[1][0])
                elif evens and len(args) > 1 and name in _INTO_ONE:
                    work = self.uneven.into_one(group, *args[:2])
                elif evens and len(args) > 1 and name == "allgather_coalesced":
                    work = self.uneven.into_lists(group, *args[:2])
                return stock(group, *args, **kwargs) if work is None else work

        return method

    def _operator(self, _: str, stock: Callable[..., object]) -> Callable[..., object]:
        @torch_compile_helpers.eager
        def operator(*args: Any, **kwargs: object) -> object:
            if len(args) < 3 or type(args[0]) is not Tensor:  # such as the fake ones that a compiler traces with
                return stock(*args, **kwargs)
            c10d: Any = dist.distributed_c10d
            group = c10d._resolve_process_group(args[2]) if isinstance(args[2], str) else args[2]
            with self._noticed(group, args[:1], True) as evens:
                parts = self.uneven.gather(group, args[0])[1] if evens else []
                return torch.cat(parts) if parts else stock(*args, **kwargs)

        return operator

    def _of_objects(self, _: str, stock: Callable[..., object]) -> Callable[..., object]:
        signature = inspect.signature(stock)

        @wraps(stock)
        @torch_compile_helpers.eager
        def gather(*args: object, **kwargs: object) -> object:
            call = signature.bind(*args, **kwargs)
            # A Metric has no use for the repeat, whoever wrote its gather.
            if not any(module_of(frame).startswith("torchmetrics") for frame in current_frames()):
                call.arguments["obj"] = self._lengthened(call.arguments["obj"], call.arguments.get("group"), True)
            return stock(*call.args, **call.kwargs)

        return gather

    def _of_module(self, _: str, stock: Callable[..., object]) -> Callable[..., object]:
        """Wrap `self.all_gather` to make the ranks' lists equally long, as it starts one gather for each entry."""
        lengthened = torch_compile_helpers.eager(self._lengthened)

        @wraps(stock)
        def all_gather(module: Any, data: object, group: Any = None, sync_grads: bool = False) -> object:
            # One rank may go on alone, with a Trainer of its own.
            if not (isinstance(data, Tensor) or torch_compile_helpers.is_tracing()) and module.trainer.world_size > 1:
                data = lengthened(data, group, False)
            return stock(module, data, group, sync_grads)

        return all_gather

    def _lengthened(self, data: object, group: Any, is_object: bool) -> object:
        group = group or dist.group.WORLD
        if not isinstance(group, dist.ProcessGroup):  # this rank is not in it
            return data
        with self._noticed(group, data, True, of_entries=True) as evens:
            return self.uneven.lengthened(group, data, is_object) if evens else data

    def _is_due(self, group: object) -> bool:
        is_due = self.in_short_batch or (self.is_uneven and not self.in_batch)
        # After the run only the whole world's gathers count, so that all ranks stop at the same one.
        return is_due and dist.group.WORLD in self._world and (self._users > 0 or group in self._world)

    @contextmanager
    def _noticed(self, group: Any, args: object, is_gather: bool, of_entries: bool = False) -> Iterator[bool]:
        """Tell the listener of a collective, and yield whether to even it out."""
        listener, evens = self.listener, is_gather and self._is_due(group)
        # The ranks of one replica have the same batch, short or not, and all of them would run it again.
        if threading.get_ident() != self._thread or not (listener or evens) or self.uneven.is_one_replica(group):
            yield False
            return
        is_users = _is_users()
        if listener is not None:
            shapes = tuple(_shapes(args, of_entries)) if is_users else ()
            listener(Collective(shapes, is_gather and group.size() == dist.get_world_size()))
        thread, self._thread, fills = self._thread, 0, self.uneven.fills  # what follows is not the user's
        try:
            yield evens and is_users
        finally:
            self._thread = thread
        if evens and is_users and self._users == 0 and self.uneven.fills == fills:
            self._lingering -= 1
            if self._lingering <= 0:
                self._close()


GATHERS = Gathers()


def _place_of(name: str) -> tuple[object, str]:
    """Return the place from which torch's decorator calls this function, so that an import by name is caught too."""
    function: Any = getattr(dist.distributed_c10d, name)
    names = getattr(getattr(function, "__code__", None), "co_freevars", ())
    cells = {variable: function.__closure__[at] for at, variable in enumerate(names)}
    return (cells["func"], "cell_contents") if "func" in cells else (dist, name)


def _is_users() -> bool:
    """Tell whether the collective's shapes are the user's: not LogFix's, a library's or a pickled object's."""
    for frame in current_frames():
        module = module_of(frame)
        is_pickled = module == dist.distributed_c10d.__name__ and "_object" in frame.f_code.co_name
        if is_pickled or module.startswith((*_SELF_SIZED, collectives.__name__)):
            return False
        if not module.startswith(_PLUMBING):
            break
    return True


def _shapes(value: object, with_lists: bool) -> Iterator[tuple[int, ...]]:
    if isinstance(value, Tensor | np.ndarray):
        yield tuple(value.shape)
    elif isinstance(value, list | tuple | dict):
        yield from [(len(value),)] * (with_lists and isinstance(value, list))
        for entry in value.values() if isinstance(value, dict) else value:
            yield from _shapes(entry, with_lists)
