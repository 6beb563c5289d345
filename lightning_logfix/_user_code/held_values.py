"""Walks through what a module or a callback holds, where its hooks may collect outputs or keep totals."""

from collections import deque
from collections.abc import Iterable, Iterator

from torch.nn import Module

from lightning_logfix._user_code.user_or_library import is_helper
from lightning_logfix._utils.access_paths import Field, Path

# A longer list is taken for outputs, and a larger dict for data. Neither is a place to keep more of them in.
_MAX_DEPTH, MAX_LIST, _MAX_DICT = 4, 100, 1000
_OF_ANY_MODULE = frozenset(vars(Module())) | {"_hparams", "_hparams_initial", "_trainer", "_param_requires_grad_state"}


def held_by(owner: object) -> Iterator[tuple[Path, object]]:
    """Yield the owner's attributes and buffers, and what is inside their dicts, lists, tuples and helper objects.

    Each comes with its path, the shorter paths first. Submodules are not looked into.
    """
    own = vars(owner) | (owner._buffers if isinstance(owner, Module) else {})
    waiting = deque(((Field(name),), value) for name, value in own.items() if name not in _OF_ANY_MODULE)
    seen = {id(owner)}
    while waiting:
        path, value = waiting.popleft()
        yield path, value
        if len(path) < _MAX_DEPTH and id(value) not in seen:
            seen.add(id(value))
            waiting.extend(((*path, step), child) for step, child in _children(value))  # type: ignore[misc]


def _children(value: object) -> Iterable[tuple[object, object]]:
    if isinstance(value, dict):
        return list(value.items()) if len(value) <= _MAX_DICT else ()
    if isinstance(value, list | tuple):
        return enumerate(value) if len(value) <= MAX_LIST else ()
    return [(Field(name), child) for name, child in vars(value).items()] if is_helper(value) else ()
