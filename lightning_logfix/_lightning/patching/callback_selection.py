"""Leaves some callbacks out when Lightning calls a hook, or replaces them, without changing any of them."""

import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(slots=True)
class IdleCallbacks:
    """The callbacks that have nothing to do in one batch hook, by id, as `call_with` wants them."""

    always: dict[int, None] = field(default_factory=dict)
    bar: Callable[..., object] | None = None  # gets the hook's arguments, and returns the bar if it is to sit out

    def for_call(self, *arguments: object) -> dict[int, None]:
        bar = None if self.bar is None else self.bar(*arguments)
        return self.always if bar is None else {**self.always, id(bar): None}


class _ChosenCallbacks(list[object]):
    """Stands in for `trainer.callbacks`, and gives only the chosen ones to Lightning's next call of a hook.

    Anyone else sees all the callbacks.
    """

    __slots__ = ("chosen", "real", "trainer")
    chosen: list[object]
    real: list[object]
    trainer: Any

    def __iter__(self) -> Iterator[object]:
        if sys._getframe(1).f_code.co_name != "_call_callback_hooks":
            return iter(self.real)
        self.trainer.callbacks = self.real
        return iter(self.chosen)


def call_with(trainer: Any, stand_ins: Mapping[int, object], call: Callable[..., None], *args: object) -> None:
    """Run Lightning's call of a hook with some callbacks replaced. `stand_ins` goes by id; None leaves one out.

    This is `Patch.CALLBACK_LIST`. It runs in every step, where the helpers of `_patch_tools` would cost too much.
    """
    real = offered = trainer.callbacks
    if isinstance(real, _ChosenCallbacks):  # an outer choice for the same call, which this one narrows
        offered, real = real.chosen, real.real
    once = _ChosenCallbacks(real)
    once.chosen = [chosen for cb in offered if (chosen := stand_ins.get(id(cb), cb)) is not None]
    once.trainer, once.real = trainer, real
    try:
        if once.chosen:
            trainer.callbacks = once
            call(*args)
    finally:
        if trainer.callbacks is once:
            trainer.callbacks = real
