"""Tells the files and modules of installed libraries from the user's own."""

import sys
from functools import lru_cache
from importlib.metadata import distributions
from pathlib import PurePath

from lightning_logfix._model.errors import FRAMEWORKS

_NOT_USERS = {*sys.stdlib_module_names, *FRAMEWORKS} - {"__main__"}  # Lightning may be run from a checkout


def is_users_module(name: str) -> bool:
    """Tell whether the Python module of that name is the user's, and not Python's or an installed library's."""
    return name.partition(".")[0] not in _NOT_USERS and not is_installed_module(name)


def is_installed_module(name: str) -> bool:
    return is_installed(getattr(sys.modules.get(name), "__file__", None) or "")


@lru_cache(maxsize=4096)
def is_installed(path: str) -> bool:
    """Tell whether a file is a library's, which the user should not edit."""
    file = PurePath(path)
    if not {"site-packages", "dist-packages"}.isdisjoint(file.parts):
        return True
    return any(file.relative_to(folder).as_posix() in _installed_in(folder) for folder in file.parents)


@lru_cache(maxsize=256)
def _installed_in(folder: PurePath) -> frozenset[str]:
    """Return the files that `pip install --target` has put in a folder, which may hold the user's own as well."""
    records = (found.read_text("RECORD") or "" for found in distributions(path=[str(folder)]))
    return frozenset(line.partition(",")[0] for record in records for line in record.splitlines())
