"""Keeps the hooks in `verify`'s runs from changing files, and its callbacks from reaching anything outside."""

import builtins
import io
import logging
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from lightning_logfix._lightning.call_stack import current_frames, module_of
from lightning_logfix._patch_tools.apply import replace
from lightning_logfix._patch_tools.inventory import Patch
from lightning_logfix._verify.isolation.open_files import set_aside

_WITH_CACHES = ("torch.utils.data", "torch._inductor", "multiprocessing.util")  # they remember their files
_CHANGES = {
    os: ("remove", "unlink", "rmdir", "mkdir", "makedirs"),
    shutil: ("rmtree",),
    Path: ("unlink", "rmdir", "mkdir", "touch", "symlink_to"),
}
_MOVES = {os: ("rename", "replace", "symlink", "link"), shutil: ("move", "copy", "copy2"), Path: ("rename", "replace")}
# They open the file in C, past `open`. Each has the path's position and name, and whether it keeps what the file has.
_WRITERS = {
    "torch": ("save", 1, "f", False),
    "sqlite3": ("connect", 0, "database", True),
    "sqlite3.dbapi2": ("connect", 0, "database", True),
    "h5py.File": ("__init__", 1, "name", True),
    "cv2": ("imwrite", 0, "filename", False),
    "pyarrow.parquet.ParquetWriter": ("__init__", 1, "where", False),
    "pandas.DataFrame": ("to_parquet", 1, "path", False),
    "safetensors.torch": ("serialize_file", 1, "filename", False),
    "soundfile": ("write", 0, "file", False),
}
_WAYS_OUT = (subprocess.Popen, "__init__"), (os, "system"), (socket.socket, "connect"), (socket.socket, "sendall")
_UPLOADS = {
    "wandb": ("log", "save", "log_artifact", "alert", "finish"),
    "wandb.sdk.wandb_run.Run": ("log", "save", "log_artifact", "alert", "finish"),
    "mlflow": ("log_metric", "log_metrics", "log_artifact", "log_artifacts", "log_figure", "log_image", "log_text"),
}
LIBRARIES = {"h5py", "pandas", "pyarrow.parquet", "sqlite3", "cv2", "safetensors.torch", "soundfile", "wandb", "mlflow"}


class ExternalCallBlocked(BaseException):
    """Ends a callback's hook that uses the network or starts a program.

    It is no `Exception`, so that a client's own `except Exception` does not make it try again.
    """


@contextmanager
def writes_redirected(folder: Path, owners: Sequence[object]) -> Iterator[None]:
    """Redirect this thread's file writes into `folder`, and skip its deletions and uploads.

    The open files that `owners` hold are redirected too. A dataset may still fill its cache.
    """
    with ExitStack() as undo:
        set_aside(owners, undo)
        undo.callback(logging.disable, logging.root.manager.disable)
        logging.disable()  # a handler may have a file
        (guard := Guard(folder)).install(undo)
        guard.install_in_libraries(undo)
        yield


def _imported(path: str) -> object:
    """Return the module or the class of that name, if the program has imported it."""
    module, _, name = path.rpartition(".")
    return sys.modules.get(path) or getattr(sys.modules.get(module), name, None)


def full_path(path: object) -> str | None:
    """Return a path without links, or None for a descriptor or an open file."""
    return os.path.realpath(os.fsdecode(path)) if isinstance(path, str | bytes | os.PathLike) else None


class Guard:
    """The stand-ins for functions that change files or reach outside.

    Each method gets the function that it stands in for, and then that one's arguments.
    """

    patch = Patch.TRIALS

    def __init__(self, folder: Path) -> None:
        self._folder, self._thread = os.path.realpath(folder), threading.get_ident()
        self._own = tempfile.mkdtemp(dir=self._folder)  # a run must not find the files of the one before
        self._copies: dict[str, str] = {}  # by the path that a hook has written

    def install(self, undo: ExitStack) -> None:
        """Stand in for Python's own functions."""
        owner: object
        self._stand_in(tempfile, "gettempdir", self.temporary_folder, undo)
        for owner in (builtins, io, Path):
            self._stand_in(owner, "open", self.open, undo)
        self._stand_in(os, "open", self.open_descriptor, undo)
        for table, around in ((_CHANGES, self.change), (_MOVES, self.move)):
            for owner, names in table.items():
                for name in names:
                    self._stand_in(owner, name, around, undo)
        for owner, name in _WAYS_OUT:
            self._stand_in(owner, name, self.reach_out, undo)

    def install_in_libraries(self, undo: ExitStack, package: str = "") -> None:
        """Stand in for the functions of the libraries that have been imported, or of one of them."""
        for path, (name, position, parameter, reads_first) in _WRITERS.items():
            if path.startswith(package) and (owner := _imported(path)) is not None and hasattr(owner, name):
                self._stand_in(owner, name, partial(self.write, position, parameter, reads_first), undo)
        for path, names in _UPLOADS.items():
            for name in filter(partial(hasattr, owner := _imported(path)), names * path.startswith(package)):
                self._stand_in(owner, name, self.upload, undo)

    def _stand_in(self, owner: object, name: str, around: Callable[..., object], undo: ExitStack) -> None:
        stock = getattr(owner, name)
        replace(self.patch, owner, name, wraps(stock)(lambda *args, **kwargs: around(stock, *args, **kwargs)), undo)

    def _is_hook(self) -> bool:
        is_cache = (module_of(frame).startswith(_WITH_CACHES) for frame in current_frames())
        return threading.get_ident() == self._thread and not any(is_cache)

    def temporary_folder(self, stock: Callable[..., object]) -> object:
        return self._folder if self._is_hook() else stock()

    def _users(self, path: object) -> str | None:
        """Return the full path if it is one of the user's, which a hook must not change. Else None."""
        full = full_path(path)
        return None if full is None or full.startswith((self._folder, "/dev/")) or not self._is_hook() else full

    def _written(self, path: object) -> str | None:
        """Return the full path if a hook has written it, so that a read must get the copy."""
        return full if self._copies and (full := full_path(path)) in self._copies and self._is_hook() else None

    def _copy_of(self, full: str, with_content: bool = False) -> str:
        """Return the file in the folder that takes the place of this one."""
        if full not in self._copies:
            copy = os.path.join(self._own, f"{len(self._copies)}-{os.path.basename(full)}")
            if with_content and os.path.isfile(full):
                shutil.copyfile(full, copy)
            self._copies[full] = copy
        return self._copies[full]

    def open(self, stock: Callable[..., object], file: Any, mode: str = "r", *args: object, **kwargs: object) -> object:
        writes = not set(mode).isdisjoint("wax+")
        if full := (self._users if writes else self._written)(file):
            file, mode = Path(self._copy_of(full, with_content="+" in mode and "w" not in mode)), mode.replace("x", "w")
        return stock(file, mode, *args, **kwargs)

    def open_descriptor(self, stock: Callable[..., object], path: Any, flags: int, *args: Any, **kwargs: Any) -> object:
        if flags & (os.O_WRONLY | os.O_RDWR) and kwargs.get("dir_fd") is None and (full := self._users(path)):
            path = self._folder if os.path.isdir(full) else self._copy_of(full, with_content=bool(flags & os.O_RDWR))
        return stock(path, flags, *args, **kwargs)

    def write(
        self, position: int, parameter: str, reads_first: bool, stock: Callable[..., object], *args: Any, **kwargs: Any
    ) -> object:
        """Give one of `_WRITERS` the copy's path."""
        path: Any = args[position] if len(args) > position else kwargs.get(parameter)
        only_reads = parameter == "name" and (*args[2:3], kwargs.get("mode", "r"))[0] == "r"  # h5py's default
        if parameter == "database" and str(path).startswith("file:"):
            only_reads, path = "mode=ro" in path, "" if "memory" in path else unquote(urlsplit(path).path)
        is_file = not (isinstance(path, str) and path in ("", ":memory:"))  # sqlite's names for none
        if is_file and (full := (self._written if only_reads else self._users)(path)):
            copy = self._copy_of(full, reads_first)
            if len(args) > position:
                return stock(*args[:position], copy, *args[position + 1 :], **kwargs)
            kwargs[parameter] = copy
        return stock(*args, **kwargs)

    def change(self, stock: Callable[..., object], *args: object, **kwargs: object) -> object:
        """Skip deleting or creating a path of the user's.

        A path that goes with a folder's descriptor comes from `rmtree`, which has been let through.
        """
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
        """Stop a callback from using the network or starting a program.

        The module's own hooks may, as a score can come from a server or a program.
        """
        if self._is_hook() and any(frame.f_code.co_name == "_call_callback_hooks" for frame in current_frames()):
            raise ExternalCallBlocked
        return stock(*args, **kwargs)
