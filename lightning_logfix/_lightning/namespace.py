"""Lightning ships twice, as `lightning.pytorch` and `pytorch_lightning`, with unrelated classes."""

from functools import cache
from importlib import import_module
from typing import Any

from packaging.version import Version

from lightning_logfix._model.errors import LogFixError

NAMES = ("lightning.pytorch", "pytorch_lightning")


class Namespace:
    """One of the two packages."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.root: Any = import_module(name)
        self.release = Version(self.root.__version__).release[:2]

    def module(self, path: str) -> Any:
        return import_module(f"{self.name}.{path}")


@cache
def installed() -> dict[str, Namespace]:
    found, failures = {}, []
    for name in NAMES:
        try:
            found[name] = Namespace(name)
        except Exception as error:  # a broken copy, such as `lightning` 2.0 without its app, must not block the other
            failures.append(f"{name}: {error!r}")
    if not found:
        raise ImportError(f"LogFix needs Lightning 2.0 or later: pip install lightning ({'; '.join(failures)})")
    return found


def preferred() -> Namespace:
    return next(iter(installed().values()))


def of(trainer: object) -> Namespace:
    for namespace in installed().values():
        if isinstance(trainer, namespace.root.Trainer):
            return namespace
    raise LogFixError(f"LogFix needs a Trainer from {' or '.join(NAMES)}, but got a {type(trainer).__qualname__}.")


def callback_base() -> type:
    """A `Callback` that both namespaces accept."""
    bases = dict.fromkeys(namespace.root.Callback for namespace in installed().values())
    return type("Callback", tuple(bases), {"__module__": __name__})
