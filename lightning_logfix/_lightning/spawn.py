"""Carries results from rank 0 of `ddp_spawn` or `ddp_fork` back to the parent process.

No callback hook runs in the parent. So a parcel joins the results that the launcher sends back, and
unpickling it there makes the delivery.
"""

from collections.abc import Callable
from typing import Any


class _Parcel:
    def __init__(self, deliver: Callable[..., None], contents: tuple[object, ...]) -> None:
        self._call = deliver, contents

    def __reduce__(self) -> tuple[object, ...]:
        return self._call


def send_home(trainer: Any, deliver: Callable[..., None], *contents: object) -> None:
    """Have the parent call `deliver(*contents)` when this worker is done. Does nothing without a parent."""
    launcher = trainer.strategy.launcher
    collect = getattr(launcher, "get_extra_results", None)
    if collect is not None:
        launcher.get_extra_results = lambda trainer: {**collect(trainer), "logfix": _Parcel(deliver, contents)}
