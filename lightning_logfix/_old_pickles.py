"""Lets the pickles of 0.1.0 and 0.2.0 find the private classes that they name. Newer ones name only public classes.

A class that such a pickle names needs an entry here when it moves.
"""

import sys
from functools import partial
from importlib import import_module
from types import ModuleType

_PACKAGE = __name__.partition(".")[0]
_ERRORS = "_types.errors_and_warnings", ("LogFixError", "LogFixWarning")
_OF_0_1 = {
    "_audit.finding": ("_types.findings", ("Finding",)),
    "_errors": _ERRORS,
    "_keys": ("_types.keys", ("Location",)),
    "_options": ("_types.options", ("Options",)),
    "_publish.axes": ("_types.x_per_key", ("Axes",)),
    "_publish.history": ("_types.epoch_history", ("HistoryPoint",)),
    "_run.memory": ("_lightning.state_between_runs", ("Memory",)),
}
_OF_0_2 = {
    "_lightning.callback_state": ("_lightning.state_between_runs", ("CallbackState",)),
    "_model.axes": ("_types.x_per_key", ("Axes",)),
    "_model.changes": ("_types.changes", ("Change",)),
    "_model.counters": ("_types.counters", ("Counter",)),
    "_model.errors": _ERRORS,
    "_model.findings": ("_types.findings", ("Finding",)),
    "_model.history": ("_types.epoch_history", ("HistoryPoint",)),
    "_model.keys": ("_types.keys", ("Key", "Location")),
    "_model.loop": ("_types.trainer_records", ("Weights",)),
    "_model.options": ("_types.options", ("Options",)),
    "_model.values": ("_types.values", ("NonFiniteCount", "StepValue", "Total")),
    "_verification.api": ("_verify.api", ("verify",)),
    "_verification.result": ("_verify.result", ("Verification",)),
}
HOMES: dict[str, tuple[str, tuple[str, ...]]] = {**_OF_0_1, **_OF_0_2}  # by old module: the new one, and its classes
_OLD_PACKAGES = ("_model", "_publish", "_run", "_verification")
_RENAMED = {"Memory": "CallbackState"}


def register() -> None:
    """Enter an empty module under each old name. It imports a class when a pickle asks for it."""
    for name in (*_OLD_PACKAGES, *HOMES):
        module = sys.modules[f"{_PACKAGE}.{name}"] = ModuleType(f"{_PACKAGE}.{name}")
        vars(module).update(__getattr__=partial(_find, *HOMES.get(name, ("", ()))), __path__=[], __file__=__file__)


def _find(home: str, classes: tuple[str, ...], name: str) -> object:
    if name not in classes:
        raise AttributeError(name)
    return getattr(import_module(f"{_PACKAGE}.{home}"), _RENAMED.get(name, name))
