"""Finds where the trained module holds another LightningModule."""

import weakref
from typing import Any

from lightning_logfix._torchmetrics.state import modules


class NestedModules:
    """Finds the attribute paths of the LightningModules inside the trained one.

    A module is looked up when it first logs, so it may be added at any time. Nothing is put on the modules.
    """

    def __init__(self, outer: Any) -> None:
        self._outer = outer
        # By id: the path, and the modules along it that a Trainer could run. The last is the module itself.
        self._found: dict[int, tuple[str, list[weakref.ref[Any]]]] = {}
        self._by_path: dict[str, weakref.ref[Any]] = {}

    def path_of(self, module: object) -> str | None:
        """Return a module's attribute path, or None if it is not held, or is part of one that another Trainer runs."""
        if not self._knows(module):
            self._look_again()
        if not self._knows(module):
            return None
        path, line = self._found[id(module)]
        return None if any(self._runs_apart(holder()) for holder in line) else path

    def _knows(self, module: object) -> bool:
        return id(module) in self._found and self._found[id(module)][1][-1]() is module

    def _look_again(self) -> None:
        """Find all nested modules in one pass, so that the first step's cost does not grow with their square."""
        held = {path: found for path, found in modules(self._outer).items() if path and hasattr(found, "_trainer")}
        for path, module in held.items():
            if not self._knows(module):
                starts = [*(path[:at] for at, letter in enumerate(path) if letter == "."), path]
                self._found[id(module)] = plain_path(path), [weakref.ref(held[at]) for at in starts if at in held]
                self._by_path[plain_path(path)] = weakref.ref(module)

    def _runs_apart(self, module: Any) -> bool:
        return module is not None and module._trainer not in (None, self._outer._trainer) and module._current_fx_name

    def at(self, path: str) -> object:
        """Return the module that was found at this path, or None."""
        return self._by_path[path]() if path in self._by_path else None


def plain_path(path: str) -> str:
    """Return an attribute path without the parts that `torch.compile` and FSDP add."""
    return ".".join(part for part in path.split(".") if part not in ("_orig_mod", "_fsdp_wrapped_module"))
