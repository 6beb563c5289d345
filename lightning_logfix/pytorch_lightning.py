"""The same names as `lightning_logfix`, for Trainers from the `pytorch_lightning` package."""

from lightning_logfix import (
    Change,
    Finding,
    HistoryPoint,
    LogFix,
    LogFixError,
    LogFixWarning,
    Verification,
    over_epoch,
    verify,
)
from lightning_logfix._lightning import namespace as _namespace
from lightning_logfix._progress.bars import bar_classes as _bar_classes

if "pytorch_lightning" not in _namespace.installed():
    raise ImportError("`pytorch_lightning` is not installed. With `lightning`, import from `lightning_logfix`.")

LogFixProgressBar, LogFixRichProgressBar = _bar_classes(_namespace.installed()["pytorch_lightning"])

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
