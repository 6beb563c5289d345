"""Saves the state of objects, and later puts it back in place.

A deep copy of the module would not do: many cannot be copied, and closures and hooks would still reach the original.
"""

import math
import random
import sys
from argparse import Namespace
from collections import UserDict, UserList, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, Sampler
from torchmetrics import Metric

from lightning_logfix._torchmetrics.state import modules
from lightning_logfix._user_code.user_or_library import is_installed_module
from lightning_logfix._utils.access_paths import attributes_of

_PLAIN = {type(None), bool, int, float, complex, str, bytes}
_CODE = (type, ModuleType, FunctionType, MethodType)
_DATA = (Dataset, DataLoader, Sampler)
_FEW, _SMALL = 100, 2**22  # a container, and a tensor, of the data with more entries holds samples
_UNUSED_SEEDS = 987_654_321
_RESOURCES = {"_thread", "threading", "_io", "socket", "queue", "multiprocessing", "asyncio", "concurrent"}


class Snapshot:
    """The saved state of all that `roots` hold, except objects of `foreign` types, and of the bookkeeping of `data`.

    `copy_values` must follow, once the caller has seen that `size` bytes are to be had.
    """

    def __init__(self, roots: Iterable[object], data: Iterable[object], foreign: tuple[type, ...]) -> None:
        self._foreign = foreign
        self._seen: dict[int, object] = {}
        self._undo: list[Callable[[], object]] = []
        self._arrays: list[Any] = []
        self._reseeders: list[Callable[[int], object]] = []
        self.copies: dict[int, Any] = {}
        self.tensors: list[Tensor] = []
        self._walk(roots, self._note, self._seen)
        owners = [owner for owner in data if attributes_of(owner) is not None]
        self._datasets = {id(owner.dataset) for owner in owners if isinstance(owner, DataLoader)}
        # What the roots hold of the data was passed over.
        seen = {number: thing for number, thing in self._seen.items() if not isinstance(thing, _DATA)}
        self._walk([part for owner in owners for part in self._note_attributes(owner)], self._note_data, seen)

    @staticmethod
    def _walk(roots: Iterable[object], note: Callable[[object], Iterable[object]], seen: dict[int, object]) -> None:
        waiting = list(roots)
        while waiting:
            if type(thing := waiting.pop()) not in _PLAIN and id(thing) not in seen:
                seen[id(thing)] = thing
                waiting += note(thing)

    @property
    def size(self) -> int:
        """The bytes that `copy_values` needs."""
        return sum(t.numel() * t.element_size() for t in self.tensors) + sum(array.nbytes for array in self._arrays)

    def copy_values(self, earlier: "Snapshot | None" = None) -> None:
        """Copy the values of the tensors and arrays. A tensor that is as `earlier` has it shares that copy."""
        for tensor in self.tensors:
            known = None if earlier is None else earlier.copies.get(id(tensor))
            shared = known is not None and _equal(tensor, known)
            self.copies[id(tensor)] = known if shared else tensor.detach().to("cpu", copy=True)
        self.copies |= {id(array): array.copy() for array in self._arrays}

    def restore(self) -> None:
        for undo in self._undo:
            undo()
        for tensor in self.tensors:
            if not _equal(tensor, saved := self.copies[id(tensor)]):
                # Through `data`, so that a backward pass that is still to come does not see a change.
                with torch.inference_mode(tensor.is_inference()), suppress(RuntimeError):  # an expanded tensor
                    tensor.data.copy_(saved)
        for array in self._arrays:
            array[...] = self.copies[id(array)]

    def metrics(self) -> list[Metric]:
        return [thing for thing in self._seen.values() if isinstance(thing, Metric)]

    def has_changed(self, tensors: Iterable[Tensor]) -> bool:
        """Tell whether one of these tensors has other values than were saved, or is new."""
        return any(not is_lazy(t) and (id(t) not in self.copies or not _equal(t, self.copies[id(t)])) for t in tensors)

    def reseed(self, seed: int) -> None:
        """Seed the generators that the objects hold. `restore` would otherwise make each run draw the same numbers."""
        for number, reseed in enumerate(self._reseeders):
            reseed(seed * len(self._reseeders) + number + _UNUSED_SEEDS)

    def _note_data(self, thing: Any) -> Iterable[object]:
        """Save an object as `_note` does, but not the samples, nor the insides of a library's tables and files."""
        if isinstance(thing, Tensor) or _package(thing) == "numpy":
            is_large = math.prod(getattr(thing, "shape", ())) > _SMALL
            return () if is_large else self._note(thing)
        if self._note_generator(thing) or isinstance(thing, _CODE + self._foreign):
            return ()
        if isinstance(thing, Dataset) or id(thing) in self._datasets:
            return self._note_dataset(thing)
        held = entries if len(entries := self._note_entries(thing)) <= _FEW else []
        if isinstance(thing, _DATA) or (_has_own_state(thing) and not _is_installed(thing)):
            return [*held, *self._note_attributes(thing)]
        for part in list((attributes_of(thing) or {}).values()):  # a transform may have its own
            self._note_generator(part)
        return held

    def _note_dataset(self, dataset: object) -> list[object]:
        """Save a data set's generators, and return the data sets inside it.

        Its caches are left alone: their flags could be put back, but not the samples that belong to them.
        """
        attributes = dict(attributes_of(dataset) or {})
        self._undo.append(partial(_close_again, dataset, attributes))
        parts = [p for a in attributes.values() for p in (a if type(a) is list and len(a) <= _FEW else [a])]
        for part in parts:
            for held in (part, *(attributes_of(part) or {}).values()):  # a transform may have one
                if id(held) not in self._seen and self._note_generator(held):
                    self._seen[id(held)] = held
        return [part for part in parts if isinstance(part, Dataset)]

    def _note(self, thing: Any) -> Iterable[object]:
        """Save an object's state, and return the objects that it holds."""
        if isinstance(thing, Tensor):
            self._note_tensor(thing)
            return ()
        if isinstance(thing, Optimizer):  # its state is twice the weights, and only `step` changes it
            self._seen |= {id(part): part for state in thing.state.values() for part in _tensors_in(state)}
        if type(thing) is getattr(sys.modules.get("numpy"), "ndarray", None):
            self._arrays += [thing] if thing.flags.writeable else []
            return ()
        if self._note_generator(thing) or isinstance(thing, (*_CODE, Dataset, DataLoader, *self._foreign)):
            return ()
        held = self._note_entries(thing)
        return [*held, *self._note_attributes(thing)] if _has_own_state(thing) else held

    def _note_tensor(self, tensor: Tensor) -> None:
        self._undo.append(partial(_rebind, tensor, type(tensor), tensor.data, tensor.requires_grad))
        if is_lazy(tensor):
            return
        if tensor.is_leaf:
            if (grad := tensor.grad) is not None:
                self._undo.append(partial(_rebind, grad, type(grad), grad.data, grad.requires_grad))
            self._undo.append(partial(setattr, tensor, "grad", grad))
        if tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested):
            self.tensors.append(tensor)

    def _note_generator(self, thing: Any) -> bool:
        numpy = getattr(sys.modules.get("numpy"), "random", None)
        if isinstance(thing, torch.Generator) or (numpy and isinstance(thing, numpy.RandomState)):
            self._undo.append(partial(thing.set_state, thing.get_state()))
            self._reseeders.append(thing.manual_seed if isinstance(thing, torch.Generator) else thing.seed)
        elif numpy and isinstance(thing, numpy.Generator):
            self._undo.append(partial(setattr, thing.bit_generator, "state", thing.bit_generator.state))
            self._reseeders.append(partial(_reseed_bits, thing.bit_generator))
        elif type(thing) is random.Random:
            self._undo.append(partial(thing.setstate, thing.getstate()))
            self._reseeders.append(thing.seed)
        else:
            return False
        return True

    def _note_entries(self, thing: object) -> list[object]:
        if isinstance(thing, dict):
            entries = dict(thing.items())
            self._undo.append(partial(_refill_dict, thing, entries))
            return list(entries.values())
        if isinstance(thing, list | deque | set):
            self._undo.append(partial(_refill, thing, list(thing)))
        return list(thing) if isinstance(thing, list | deque | tuple) else []

    def _note_attributes(self, thing: object) -> list[object]:
        attributes = dict(attributes_of(thing) or {})
        if attributes_of(thing) is not None:
            self._undo.append(partial(_refill_dict, vars(thing), attributes))
        members = (member for base in type(thing).__mro__ for member in vars(base).values())
        slots = [m for m in members if type(m).__name__ == "member_descriptor" and "__slots__" in vars(m.__objclass__)]
        held = list(attributes.values())
        for slot in slots:
            with suppress(AttributeError):  # it is not set
                held.append(slot.__get__(thing))
                self._undo.append(partial(slot.__set__, thing, held[-1]))
        if isinstance(thing, Module):  # a lazy one changes its class, and a scripted one keeps its state in C++
            self._undo.append(partial(object.__setattr__, thing, "__class__", type(thing)))
            self._undo.append(partial(setattr, thing, "training", thing.training))
            held += [*thing.parameters(recurse=False), *thing.buffers(recurse=False)]
        return held


def _close_again(dataset: object, before: dict[str, object]) -> None:
    """Drop the files that a data set has opened at its first read, so that workers forked later do not share them."""
    now = attributes_of(dataset) or {}
    changed = {name: value for name, value in now.items() if value is not before.get(name)}
    is_data = (type(v) in (*_PLAIN, list, dict, set) or hasattr(v, "dtype") for v in changed.values())
    if not any(is_data) and all(before.get(name) is None for name in changed):
        for name in changed:
            if name in before:
                now[name] = None
            else:
                del now[name]


def _tensors_in(state: object) -> list[Tensor]:
    return [part for part in state.values() if isinstance(part, Tensor)] if isinstance(state, dict) else []


def _package(thing: object) -> str:
    return str(type(thing).__module__).partition(".")[0]


def _has_own_state(thing: object) -> bool:
    """Tell whether an object's attributes should be saved and put back.

    A client or a writer follows something outside the process, which going back would only confuse.
    """
    if isinstance(thing, Module | SimpleNamespace | Namespace | UserDict | UserList):
        return True
    if _package(thing) in sys.stdlib_module_names:
        return False
    parts = (attributes_of(thing) or {}).values()
    return not (_is_installed(thing) and any(_package(part) in _RESOURCES for part in parts))


def _is_installed(thing: object) -> bool:
    return is_installed_module(type(thing).__module__)


def _reseed_bits(bits: Any, seed: int) -> None:
    bits.state = type(bits)(seed).state


def _rebind(tensor: Tensor, kind: type, data: Tensor, requires_grad: bool) -> None:
    """Give a tensor its old memory, class and `requires_grad`.

    Moving or converting a module gives its weights other memory.
    """
    with torch.inference_mode(data.is_inference()), suppress(RuntimeError):  # a subclass without storage of its own
        tensor.data = data
    if type(tensor) is not kind:
        tensor.__class__ = kind
    if not is_lazy(tensor) and tensor.is_leaf and tensor.requires_grad != requires_grad:
        tensor.requires_grad_(requires_grad)


def _refill_dict(target: dict[Any, Any], entries: dict[Any, Any]) -> None:
    if list(target) != list(entries) or any(now is not entries[name] for name, now in target.items()):
        target.clear()
        for name, value in entries.items():  # `Counter.update` would add
            target[name] = value


def _refill(target: list[object] | deque[object] | set[object], entries: list[object]) -> None:
    if len(target) != len(entries) or any(now is not then for now, then in zip(target, entries, strict=True)):
        target.clear()
        (target.update if isinstance(target, set) else target.extend)(entries)


def _equal(tensor: Tensor, saved: Tensor) -> bool:
    return tensor.dtype == saved.dtype and torch.equal(tensor.detach().cpu(), saved)


def weights_of(module: Module) -> list[Tensor]:
    """Return the module's parameters and buffers, without those of Metrics."""
    owners = [owner for owner in modules(module).values() if not isinstance(owner, Metric)]
    return [tensor for owner in owners for tensor in (*owner.parameters(False), *owner.buffers(False))]
