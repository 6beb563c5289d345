"""Makes every `self.log` number right: `Trainer(callbacks=[LogFix()])`.

A value travels `_lightning` -> `_capture` -> `_reduce` -> `_sync` -> `_output`, driven by `_engine`.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec

    from lightning_logfix._callback import LogFix
    from lightning_logfix._model.errors import LogFixError, LogFixWarning
    from lightning_logfix._model.findings import Finding
    from lightning_logfix._model.over_epoch import over_epoch
    from lightning_logfix._progress import LogFixProgressBar, LogFixRichProgressBar
    from lightning_logfix._verification.api import verify

__all__ = [
    "Finding",
    "LogFix",
    "LogFixError",
    "LogFixProgressBar",
    "LogFixRichProgressBar",
    "LogFixWarning",
    "over_epoch",
    "verify",
]

# Loaded on first use, because Lightning imports this package for every Trainer through the entry point.
_HOMES = {
    "Finding": "_model.findings",
    "LogFix": "_callback",
    "LogFixError": "_model.errors",
    "LogFixProgressBar": "_progress",
    "LogFixRichProgressBar": "_progress",
    "LogFixWarning": "_model.errors",
    "over_epoch": "_model.over_epoch",
    "verify": "_verification.api",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__


class _MovedModules:
    """Python asks it last, for a module that has no file."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> "ModuleSpec | None":
        is_ours = name.startswith(f"{__name__}._") and name != f"{__name__}._moved"
        return import_module(f"{__name__}._moved").find_spec(name) if is_ours else None


sys.meta_path.append(_MovedModules())
