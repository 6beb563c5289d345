"""Tells the user's own helper objects, in which hooks keep outputs or open files, from all else that a module holds."""

import sys
from types import SimpleNamespace

from torch.nn import Module
from torch.utils.data import DataLoader, Dataset

from lightning_logfix._source.calls import is_installed

_NOT_USERS = {*sys.stdlib_module_names, "lightning_logfix"} - {"__main__"}


def is_users_module(name: str) -> bool:
    """Tell whether the Python module of that name is the user's, and not Python's or an installed library's."""
    return name.partition(".")[0] not in _NOT_USERS and not is_installed(
        getattr(sys.modules.get(name), "__file__", None) or ""
    )


def is_helper(value: object) -> bool:
    """Tell whether it is a plain object of the user's own class, such as a meter."""
    if not hasattr(value, "__dict__") or isinstance(value, list | dict | type | Module | Dataset | DataLoader):
        return False
    return isinstance(value, SimpleNamespace) or is_users_module(type(value).__module__)
