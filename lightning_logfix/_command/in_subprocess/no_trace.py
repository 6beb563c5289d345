"""Keeps the script from changing a file that exists, and from starting a logger's run.

A new file is really made, since the script may download or prepare its data, and read that with any library. Its path
goes into a journal, by which the command removes it afterwards.
"""

import os
import re
import shutil
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from lightning_logfix._command.subprocess_protocol import CREATED, digest
from lightning_logfix._lightning import namespace
from lightning_logfix._patch_tools.apply import replace, switch_off
from lightning_logfix._patch_tools.inventory import Patch
from lightning_logfix._user_code.user_or_library import is_installed
from lightning_logfix._verify.isolation.side_effects import LIBRARIES, Guard, full_path
from lightning_logfix._verify.isolation.silent_loggers import silent_class

_CACHES = ("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME", "XDG_CACHE_HOME")
_DELETES = re.compile(r"(^|[;&|]\s*)(sudo )?(\S*/)?(rm|rmdir|mv|del)\s")


def install(folder: Path, spared: str | None, digests: dict[str, str], scripts: Iterable[str]) -> None:
    """Guard this process for good, except the file `spared`. `digests` gets each of the user's files as it is run."""
    guard, stock, for_good = _ScriptGuard(folder, spared), SourceFileLoader.exec_module, ExitStack()
    guard.install(for_good)
    guard.install_in_libraries(for_good)

    def note(path: str) -> None:
        with suppress(OSError):
            digests.setdefault(os.path.realpath(path), digest(Path(path).read_bytes()))

    def exec_module(loader: SourceFileLoader, module: ModuleType) -> None:
        stock(loader, module)
        if module.__name__ in LIBRARIES:
            guard.install_in_libraries(for_good, module.__name__)
            _keep_offline(module)

    def get_code(loader: SourceFileLoader, name: str) -> object:
        if not is_installed(loader.path):
            note(loader.path)
        return stock_code(loader, name)

    stock_code = SourceFileLoader.get_code
    replace(Patch.COMMAND, SourceFileLoader, "exec_module", exec_module, None)
    replace(Patch.COMMAND, SourceFileLoader, "get_code", get_code, None)
    for script in scripts:
        note(script)
    for module in filter(None, map(sys.modules.get, ("wandb", "mlflow"))):
        _keep_offline(module)
    for lightning in namespace.installed().values():
        _silence_loggers(lightning, folder)


def _keep_offline(module: Any) -> None:
    """Let the environment's settings win over those that the script gives W&B or MLflow."""
    if module.__name__ == "wandb":
        init = module.init
        replace(
            Patch.COMMAND, module, "init", lambda *args, **given: init(*args, **{**given, "mode": "disabled"}), None
        )
    elif module.__name__ == "mlflow":
        switch_off(Patch.COMMAND, module, ["set_tracking_uri"])


def _silence_loggers(lightning: namespace.Namespace, folder: Path) -> None:
    """Make each new logger one of a subclass that does nothing. Some start their run in `__init__`."""
    dummy = lightning.module("loggers.logger").DummyLogger

    def new(kind: type, *_: object, **__: object) -> object:
        return object.__new__(kind if issubclass(kind, dummy) else silent_class(kind, folder))

    replace(Patch.COMMAND, lightning.root.loggers.Logger, "__new__", staticmethod(new), None)


class _ScriptGuard(Guard):
    """Guards every thread, and only the paths that existed before the script ran."""

    patch = Patch.COMMAND

    def __init__(self, folder: Path, spared: str | None) -> None:
        super().__init__(folder)
        self._journal = os.open(folder / CREATED, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        self._created: set[str] = set()
        # A downloaded model is worth keeping, and its library's locks must work.
        free = "/dev", "/proc", spared, os.path.expanduser("~/.cache"), *map(os.environ.get, _CACHES)
        self._free = tuple(os.path.realpath(path) + os.sep for path in free if path)

    def _is_hook(self) -> bool:
        return True

    def _users(self, path: object) -> str | None:
        """Return the full path if it existed before the script ran. A new one is entered in the journal."""
        full = super()._users(path)
        if full is None or (full + os.sep).startswith(self._free) or self._is_created(full):
            return None
        if os.path.lexists(full):
            return full
        self._note(full)
        return None

    def _is_created(self, full: str) -> bool:
        return full in self._created or any(f"{parent}{os.sep}" in self._created for parent in Path(full).parents)

    def _note(self, entry: str) -> None:
        self._created.add(entry)
        os.write(self._journal, os.fsencode(entry) + b"\0")

    def change(self, stock: Callable[..., object], *args: object, **kwargs: object) -> object:
        path = args[0] if args else kwargs.get("path", kwargs.get("name"))
        if isinstance(path, str | os.PathLike) and os.path.islink(path) and kwargs.get("dir_fd") is None:
            return stock(*args, **kwargs) if os.path.abspath(path) in self._created else None  # not by its target
        return super().change(stock, *args, **kwargs)

    def move(self, stock: Callable[..., object], *args: Any, **kwargs: Any) -> object:
        source, target = (*args, *kwargs.values())[:2]
        if stock.__name__.startswith("copy"):  # it goes through `open`
            return stock(*args, **kwargs)
        if stock.__name__ == "move" and os.path.isdir(target):
            target = os.path.join(target, os.path.basename(os.path.normpath(source)))
        is_link = "link" in stock.__name__
        if not is_link and self._users(source):
            return target
        if existing := self._users(target):
            if not is_link and os.path.isfile(source):
                shutil.copyfile(source, self._copy_of(existing))
            return target
        if not is_link and os.path.isdir(source) and (full := full_path(target)) in self._created:
            self._note(f"{full}{os.sep}")
        return stock(*args, **kwargs)

    def reach_out(self, stock: Callable[..., object], *args: Any, **kwargs: Any) -> object:
        """Also skip a shell command that deletes or moves files, as one that clears old logs does."""
        at = int(stock.__name__ == "__init__")
        command = args[at] if len(args) > at and stock.__name__ in ("system", "__init__") else ""
        if _DELETES.search(command if isinstance(command, str) else " ".join(map(str, _words(command))) + " "):
            return 0 if not at else stock(args[0], "exit 0", *args[2:], **{**kwargs, "shell": True})
        return super().reach_out(stock, *args, **kwargs)


def _words(command: object) -> Iterable[object]:
    return command if isinstance(command, list | tuple) else [command]
