"""Lets pickles from 0.1.0 find their classes: a history, findings or a callback that a user has stored."""

from functools import partial
from importlib import import_module
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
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
}


def _find(homes: dict[str, str], name: str) -> object:
    if name not in homes:
        raise AttributeError(name)
    module, _, new_name = homes[name].partition(":")
    return getattr(import_module(f"{_PACKAGE}.{module}"), new_name)


class _Loader(Loader):
    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = partial(_find, _HOMES[module.__name__.partition(".")[2]])


def find_spec(name: str) -> ModuleSpec | None:
    return ModuleSpec(name, _Loader(), is_package=True) if name.partition(".")[2] in _HOMES else None
