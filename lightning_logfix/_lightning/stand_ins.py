"""Chooses which callbacks get one call of a hook, without changing any of them."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any


class _Once(list[object]):
    """Stands in for `trainer.callbacks`. The real list is back as soon as Lightning starts to walk this one."""

    __slots__ = ("real", "trainer")
    real: list[object]
    trainer: Any

    def __iter__(self) -> Iterator[object]:
        self.trainer.callbacks = self.real
        return list.__iter__(self)


def call_with(trainer: Any, stand_ins: Mapping[int, object], call: Callable[..., None], *args: object) -> None:
    """Make a call of all callbacks with some replaced, by their id. None leaves a callback out."""
    once = _Once([chosen for cb in trainer.callbacks if (chosen := stand_ins.get(id(cb), cb)) is not None])
    if not once:
        return
    once.trainer, once.real, trainer.callbacks = trainer, trainer.callbacks, once
    try:
        call(*args)
    finally:
        if trainer.callbacks is once:
            trainer.callbacks = once.real
