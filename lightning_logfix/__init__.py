"""Reduces `self.log` values rightly, and reports logging mistakes: `Trainer(callbacks=[LogFix()])`.

A value travels `_lightning` -> `_capture` -> `_reduce` -> `_sync` -> `_output`, driven by `_engine`.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from lightning_logfix import _old_pickles

if TYPE_CHECKING:
    from lightning_logfix._callback import LogFix
    from lightning_logfix._over_epoch import over_epoch
    from lightning_logfix._progress import LogFixProgressBar, LogFixRichProgressBar
    from lightning_logfix._types.changes import Change
    from lightning_logfix._types.epoch_history import HistoryPoint
    from lightning_logfix._types.errors_and_warnings import LogFixError, LogFixWarning
    from lightning_logfix._types.findings import Finding
    from lightning_logfix._verify.api import verify
    from lightning_logfix._verify.result import Verification

__all__ = [
    "Change",
    "Finding",
    "HistoryPoint",
    "LogFix",
    "LogFixError",
    "LogFixProgressBar",
    "LogFixRichProgressBar",
    "LogFixWarning",
    "Verification",
    "over_epoch",
    "verify",
]

# Loaded on first use, because Lightning imports this package for every Trainer through the entry point.
_HOMES = {
    "Change": "_types.changes",
    "Finding": "_types.findings",
    "HistoryPoint": "_types.epoch_history",
    "LogFix": "_callback",
    "LogFixError": "_types.errors_and_warnings",
    "LogFixProgressBar": "_progress",
    "LogFixRichProgressBar": "_progress",
    "LogFixWarning": "_types.errors_and_warnings",
    "Verification": "_verify.result",
    "over_epoch": "_over_epoch",
    "verify": "_verify.api",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__


_old_pickles.register()
