"""Tells the user's own helper objects, in which hooks keep outputs or open files, from all else that a module holds."""

from types import SimpleNamespace

from torch.nn import Module
from torch.utils.data import DataLoader, Dataset

from lightning_logfix._source.libraries import is_users_module


def is_helper(value: object) -> bool:
    """Tell whether it is a plain object of the user's own class, such as a meter."""
    if not hasattr(value, "__dict__") or isinstance(value, list | dict | type | Module | Dataset | DataLoader):
        return False
    return isinstance(value, SimpleNamespace) or is_users_module(type(value).__module__)
