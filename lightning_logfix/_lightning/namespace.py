"""Finds the installed Lightning, which ships as `lightning.pytorch` and `pytorch_lightning`, with unrelated classes."""

import logging
import sys
from functools import cache
from importlib import import_module
from traceback import walk_stack
from typing import Any

from lightning_utilities.core import rank_zero
from packaging.version import Version

from lightning_logfix._patch_tools.apply import replace
from lightning_logfix._patch_tools.inventory import Patch
from lightning_logfix._types.errors_and_warnings import LogFixError

NAMES = ("lightning.pytorch", "pytorch_lightning")
_PACKAGES = {"lightning": NAMES[0], "pytorch_lightning": NAMES[1], "lightning_fabric": NAMES[1]}


class Namespace:
    """One of Lightning's two packages, with its release number and its modules."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.root: Any = import_module(name)
        self.release = Version(self.root.__version__).release[:2]

    def module(self, path: str) -> Any:
        """Import a submodule of this package, such as `trainer.call`."""
        return import_module(f"{self.name}.{path}")


class _CallersLogger:
    """Sends each `rank_zero` message to the Python logger of the Lightning package that it comes from.

    Both packages print through one global logger, which is that of the one imported last. LogFix imports both, and must
    not take the messages away from the logger that the user has set up.
    """

    def __init__(self, default: str) -> None:
        self._default = default  # for the user's own messages

    def __getattr__(self, name: str) -> object:
        packages = (str(frame.f_globals.get("__name__")).partition(".")[0] for frame, _ in walk_stack(sys._getframe()))
        caller = next((_PACKAGES[package] for package in packages if package in _PACKAGES), self._default)
        return getattr(logging.getLogger(f"{caller}.utilities.rank_zero"), name)


@cache
def installed() -> dict[str, Namespace]:
    """Return the Lightning packages that can be imported, by name. Raise `ImportError` if there is none."""
    found, failures, unused = {}, [], [name for name in NAMES if name not in sys.modules]
    for name in NAMES:
        try:
            found[name] = Namespace(name)
        except Exception as error:  # a broken copy, such as `lightning` 2.0 without its app, must not block the other
            failures.append(f"{name}: {error!r}")
    if not found:
        raise ImportError(f"LogFix needs Lightning 2.0 or later: pip install lightning ({'; '.join(failures)})")
    if unused and len(found) > 1:
        replace(Patch.RANK_ZERO_LOG, rank_zero, "log", _CallersLogger(min(found, key=unused.__contains__)), None)
    return found


def preferred() -> Namespace:
    """Return `lightning.pytorch` if it is installed, else `pytorch_lightning`."""
    return next(iter(installed().values()))


def of(trainer: object) -> Namespace:
    """Return the Lightning package that this Trainer comes from."""
    for namespace in installed().values():
        if isinstance(trainer, namespace.root.Trainer):
            return namespace
    raise LogFixError(f"LogFix needs a Trainer from {' or '.join(NAMES)}, but got a {type(trainer).__qualname__}.")


def callback_base() -> type:
    """Build a `Callback` base class that the Trainers of both packages accept."""
    bases = dict.fromkeys(namespace.root.Callback for namespace in installed().values())
    return type("Callback", tuple(bases), {"__module__": __name__})
