"""Carries results from rank 0 of `ddp_spawn` or `ddp_fork` back to the parent process.

No callback hook runs in the parent. So a parcel joins the results that the launcher sends back, and
unpickling it there makes the delivery.
"""

from collections.abc import Callable
from typing import Any

from lightning_logfix._patch_tools.apply import wrap
from lightning_logfix._patch_tools.inventory import Patch


class _Parcel:
    """Calls `deliver(*contents)` in the process that unpickles it."""

    def __init__(self, deliver: Callable[..., None], contents: tuple[object, ...]) -> None:
        self._call = deliver, contents

    def __reduce__(self) -> tuple[object, ...]:
        return self._call


def send_home(trainer: Any, deliver: Callable[..., None], *contents: object) -> None:
    """Have the parent call `deliver(*contents)` when this worker is done. Does nothing without a parent."""
    launcher = trainer.strategy.launcher
    if hasattr(launcher, "get_extra_results"):
        parcel = _Parcel(deliver, contents)
        wrap(Patch.LAUNCHER, launcher, "get_extra_results", lambda stock, *a: {**stock(*a), "logfix": parcel}, None)
