"""Chooses which callbacks get one call of a hook, without changing any of them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


class _Once(list[Any]):
    """Stands in for `trainer.callbacks`. The real list is back as soon as Lightning starts to walk this one."""

    __slots__ = ("real", "trainer")
    real: list[Any]
    trainer: Any

    def __iter__(self) -> Iterator[Any]:
        self.trainer.callbacks = self.real
        return list.__iter__(self)


def _install(trainer: Any, chosen: list[Any]) -> _Once:
    once = _Once(chosen)
    once.trainer, once.real, trainer.callbacks = trainer, trainer.callbacks, once
    return once


@contextmanager
def standing_in(trainer: Any, stand_ins: list[tuple[Any, Any]]) -> Iterator[None]:
    """For the next call of all callbacks, put an object in a callback's place; None leaves the callback out."""
    by_id = {id(callback): stand_in for callback, stand_in in stand_ins}
    once = _install(trainer, [chosen for cb in trainer.callbacks if (chosen := by_id.get(id(cb), cb)) is not None])
    try:
        yield
    finally:
        if trainer.callbacks is once:
            trainer.callbacks = once.real


def call_without(callback: Any, stock: Callable[..., None], trainer: Any, *args: Any) -> None:
    """Call a hook on all callbacks but one."""
    if others := [other for other in trainer.callbacks if other is not callback]:
        once = _install(trainer, others)
        try:
            stock(trainer, *args)
        finally:
            if trainer.callbacks is once:
                trainer.callbacks = once.real
