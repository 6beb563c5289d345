"""Keeps the hooks in `verify`'s runs from changing files, and its callbacks from reaching anything outside."""

import builtins
import csv
import io
import logging
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from pathlib import Path
from typing import Any

import torch

from lightning_logfix._lightning.interruptions import current_frames, module_of
from lightning_logfix._lightning.overriding import replace

_CSV_WRITER = type(csv.writer(io.StringIO()))
_WITH_CACHES = ("torch.utils.data", "torch._inductor", "multiprocessing.util")  # they remember their files
_CHANGES = {
    os: ("remove", "unlink", "rmdir", "mkdir", "makedirs"),
    shutil: ("rmtree",),
    Path: ("unlink", "rmdir", "mkdir", "touch", "symlink_to"),
}
_MOVES = {os: ("rename", "replace", "symlink", "link"), shutil: ("move", "copy", "copy2"), Path: ("rename", "replace")}
_UPLOADS = {
    "wandb": ("log", "save", "log_artifact", "alert", "finish"),
    "wandb.sdk.wandb_run.Run": ("log", "save", "log_artifact", "alert", "finish"),
    "mlflow": ("log_metric", "log_metrics", "log_artifact", "log_artifacts", "log_figure", "log_image", "log_text"),
}


class Outside(BaseException):
    """Breaks a callback's hook off. A client's own `except Exception` must not make it try again."""


@contextmanager
def harmless(folder: Path, owners: Iterable[object]) -> Iterator[None]:
    """What this thread writes goes into the folder, and what it deletes stays. A dataset may still fill its cache.

    So it is with the open files that `owners` hold.
    """
    guard = _Guard(folder)
    owner: object
    with ExitStack() as undo:

        def stand_in(owner: object, name: str, around: Callable[..., object]) -> None:
            stock = getattr(owner, name)
            replace(owner, name, wraps(stock)(lambda *args, **kwargs: around(stock, *args, **kwargs)), undo)

        for attributes in map(vars, owners):
            for name, held in list(attributes.items()):
                if type(held) is _CSV_WRITER or (isinstance(held, io.IOBase) and not held.closed and held.writable()):
                    undo.callback(attributes.__setitem__, name, held)
                    attributes[name] = _idle_twin(held, undo)
                elif isinstance(held, csv.DictWriter):
                    undo.callback(setattr, held, "writer", held.writer)
                    held.writer = csv.writer(io.StringIO())
        undo.callback(logging.disable, logging.root.manager.disable)
        logging.disable()  # a handler may have a file
        stand_in(tempfile, "gettempdir", guard.temporary_folder)
        for owner in (builtins, io, Path):
            stand_in(owner, "open", guard.open)
        stand_in(torch, "save", guard.save)
        for table, around in ((_CHANGES, guard.change), (_MOVES, guard.move)):
            for owner, names in table.items():
                for name in names:
                    stand_in(owner, name, around)
        for path, names in _UPLOADS.items():
            owner = sys.modules.get(path) or getattr(sys.modules.get(path.rpartition(".")[0]), "Run", None)
            for name in filter(partial(hasattr, owner), names):
                stand_in(owner, name, guard.upload)
        stand_in(subprocess.Popen, "__init__", guard.reach_out)
        stand_in(os, "system", guard.reach_out)
        for name in ("connect", "sendall"):
            stand_in(socket.socket, name, guard.reach_out)
        yield


def _idle_twin(file: object, undo: ExitStack) -> object:
    if type(file) is _CSV_WRITER:
        return csv.writer(io.StringIO())
    return undo.enter_context(tempfile.TemporaryFile("w+" if isinstance(file, io.TextIOBase) else "w+b"))


class _Guard:
    """Each method gets the function that it stands in for, and then that one's arguments."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._thread = os.path.realpath(folder), threading.get_ident()
        self._copies: dict[str, str] = {}  # by the path that a hook has written

    def _is_hook(self) -> bool:
        is_cache = (module_of(frame).startswith(_WITH_CACHES) for frame in current_frames())
        return threading.get_ident() == self._thread and not any(is_cache)

    def temporary_folder(self, stock: Callable[..., object]) -> object:
        return self._folder if self._is_hook() else stock()

    def _users(self, path: object) -> str | None:
        """The full path, if a hook must not change it."""
        if not isinstance(path, str | bytes | os.PathLike):
            return None
        full = os.path.realpath(os.fsdecode(path))
        return None if full.startswith((self._folder, "/dev/")) or not self._is_hook() else full

    def _copy_of(self, full: str) -> str:
        return self._copies.setdefault(
            full, os.path.join(self._folder, f"{len(self._copies)}-{os.path.basename(full)}")
        )

    def open(self, stock: Callable[..., object], file: Any, mode: str = "r", *args: object, **kwargs: object) -> object:
        writes = not set(mode).isdisjoint("wax+")
        if (writes or self._copies) and (full := self._users(file)) and (writes or full in self._copies):
            if "+" in mode and full not in self._copies and os.path.isfile(full):
                content = Path(full).read_bytes()
                Path(self._copy_of(full)).write_bytes(content)
            file, mode = Path(self._copy_of(full)), mode.replace("x", "w")
        return stock(file, mode, *args, **kwargs)

    def save(self, stock: Callable[..., object], obj: object, f: object, *args: object, **kwargs: object) -> object:
        return stock(obj, self._copy_of(full) if (full := self._users(f)) else f, *args, **kwargs)

    def change(self, stock: Callable[..., object], *args: object, **kwargs: object) -> object:
        """A path that goes with a folder's descriptor comes from `rmtree`, which has been let through."""
        path = args[0] if args else kwargs.get("path", kwargs.get("name"))
        return None if kwargs.get("dir_fd") is None and self._users(path) else stock(*args, **kwargs)

    def move(self, stock: Callable[..., object], *args: Any, **kwargs: Any) -> object:
        source, target = (*args, *kwargs.values())[:2]
        from_users, to_users = self._users(source), self._users(target)
        if not (from_users or to_users):
            return stock(*args, **kwargs)
        if to_users and from_users in self._copies:
            self._copies[to_users] = self._copies[from_users]
        return target

    def upload(self, stock: Callable[..., object], *args: object, **kwargs: object) -> object:
        return None if self._is_hook() else stock(*args, **kwargs)

    def reach_out(self, stock: Callable[..., object], *args: object, **kwargs: object) -> object:
        """The module's own hooks may, as a score can come from a server or a program."""
        if self._is_hook() and any(frame.f_code.co_name == "_call_callback_hooks" for frame in current_frames()):
            raise Outside
        return stock(*args, **kwargs)
