"""Loggers that take any call and write nothing."""

from pathlib import Path
from typing import Any

from lightning_logfix._lightning.namespace import Namespace
from lightning_logfix._patch_tools.apply import nothing


class _Anything(str):
    """Stands in for a logger's `experiment` and all that it holds. It is text, as a run's name goes into paths."""

    def __getattr__(self, name: str) -> Any:
        """Give any public name. Configuration libraries probe for private ones."""
        return object.__getattribute__(self, name) if name.startswith("_") else self

    def __getitem__(self, key: Any) -> str:
        return self if isinstance(key, str) else super().__getitem__(key)

    def __call__(self, *_: object, **__: object) -> "_Anything":
        return self

    __setitem__ = __enter__ = __call__

    def __exit__(self, *_: object) -> None: ...


def silent_class(kind: type, folder: Path) -> type:
    """Return a subclass of a logger's class that does nothing, even in `__init__`. Its folders are this one."""
    anything = _Anything("logfix")
    public = (name for name in dir(kind) if not name.startswith("_"))
    members: dict[str, object] = {name: nothing for name in public if callable(getattr(kind, name, None))}
    members |= dict.fromkeys(("save_dir", "root_dir", "log_dir"), str(folder))
    members |= {"__init__": nothing, "experiment": anything, "name": "", "version": 0}
    return type(kind.__name__, (kind,), {**members, "__getattr__": staticmethod(anything.__getattr__)})


def discarding_logger(namespace: Namespace, folder: Path) -> Any:
    return silent_class(namespace.module("loggers.logger").DummyLogger, folder)()
