"""Decides whether a file, a module or an object is the user's own, or an installed library's."""

import os
import sys
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from types import SimpleNamespace

from torch.nn import Module
from torch.utils.data import DataLoader, Dataset

from lightning_logfix._types.errors_and_warnings import is_framework
from lightning_logfix._utils.access_paths import attributes_of

_PYTHONS = sys.stdlib_module_names - {"__main__"}


def is_users_module(name: str) -> bool:
    """Tell whether the Python module of that name is the user's, and not Python's or an installed library's."""
    # Lightning may be run from a checkout.
    return not (name.partition(".")[0] in _PYTHONS or is_framework(name) or is_installed_module(name))


def is_helper(value: object) -> bool:
    """Tell whether it is a plain object of the user's own class, such as a meter."""
    if attributes_of(value) is None or isinstance(value, list | dict | type | Module | Dataset | DataLoader):
        return False
    return isinstance(value, SimpleNamespace) or is_users_module(type(value).__module__)


def is_installed_module(name: str) -> bool:
    return is_installed(getattr(sys.modules.get(name), "__file__", None) or "")


@lru_cache(maxsize=4096)
def is_installed(path: str) -> bool:
    """Tell whether a file is a library's, or a link to one, which the user should not edit."""
    return bool(path) and any(map(_is_in_a_library, {Path(path), Path(os.path.realpath(path))}))


def _is_in_a_library(file: Path) -> bool:
    if not {"site-packages", "dist-packages"}.isdisjoint(file.parts):
        return True
    return any(file.relative_to(folder).as_posix() in _installed_in(folder) for folder in file.parents)


@lru_cache(maxsize=256)
def _installed_in(folder: Path) -> frozenset[str]:
    """Return the files that `pip install --target` has put in a folder, which may hold the user's own as well."""
    lines: list[str] = []
    with suppress(OSError):
        for record in folder.glob("*.dist-info/RECORD"):
            lines += record.read_text("utf-8", "replace").splitlines()
    return frozenset(line.partition(",")[0] for line in lines)
