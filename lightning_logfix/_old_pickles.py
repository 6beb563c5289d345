"""Lets the pickles of 0.1.0 and 0.2.0 find the private classes that they name. Newer ones name only public classes.

A class that such a pickle names needs an entry here when it moves. The pickles in tests/fixtures have them all.
"""

import sys
from functools import partial
from importlib import import_module
from types import ModuleType

_PACKAGE = __name__.partition(".")[0]
_HOMES: dict[str, dict[str, str]] = {
    "_audit.finding": {"Finding": "_model.findings:Finding"},
    "_errors": {"LogFixError": "_model.errors:LogFixError", "LogFixWarning": "_model.errors:LogFixWarning"},
    "_keys": {"Location": "_model.keys:Location"},
    "_options": {"Options": "_model.options:Options"},
    "_publish": {},
    "_publish.axes": {"Axes": "_model.axes:Axes"},
    "_publish.history": {"HistoryPoint": "_model.history:HistoryPoint"},
    "_run": {},
    "_run.memory": {"Memory": "_lightning.callback_state:CallbackState"},
    "_verification": {},
    "_verification.result": {"Verification": "_verify.result:Verification"},
}


def register() -> None:
    """Enter an empty module under each old name. It imports a class when a pickle asks for it."""
    for name, homes in _HOMES.items():
        module = sys.modules[f"{_PACKAGE}.{name}"] = ModuleType(f"{_PACKAGE}.{name}")
        vars(module).update(__getattr__=partial(_find, homes), __path__=[], __file__=__file__)


def _find(homes: dict[str, str], name: str) -> object:
    if name not in homes:
        raise AttributeError(name)
    module, _, new_name = homes[name].partition(":")
    return getattr(import_module(f"{_PACKAGE}.{module}"), new_name)
