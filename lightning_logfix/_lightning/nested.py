"""Finds where the trained module holds another LightningModule."""

import weakref
from typing import Any

from lightning_logfix._metrics.state import modules


class NestedModules:
    """Looks a module up when it first logs, so it may be added at any time. Nothing is put on the modules."""

    def __init__(self, outer: Any) -> None:
        self._outer = outer
        # By id: the path, and the modules along it that a Trainer could run. The last is the module itself.
        self._found: dict[int, tuple[str, list[weakref.ref[Any]]]] = {}

    def path_of(self, module: object) -> str | None:
        """None if it is not held, or is part of a module that another Trainer is running."""
        path, line = self._found.get(id(module), ("", []))
        if not line or line[-1]() is not module:
            held = modules(self._outer)
            if not (full := next((path for path, found in held.items() if found is module), None)):
                return None
            holders = (found for start, found in held.items() if start and f"{full}.".startswith(f"{start}."))
            path, line = plain_path(full), [weakref.ref(found) for found in holders if hasattr(found, "_trainer")]
            self._found[id(module)] = path, line
        return None if any(self._runs_apart(holder()) for holder in line) else path

    def _runs_apart(self, module: Any) -> bool:
        return module is not None and module._trainer not in (None, self._outer._trainer) and module._current_fx_name

    def at(self, path: str) -> object:
        return next((line[-1]() for known, line in reversed(self._found.values()) if known == path), None)


def plain_path(path: str) -> str:
    """Without the wrappers of compile and FSDP."""
    return ".".join(part for part in path.split(".") if part not in ("_orig_mod", "_fsdp_wrapped_module"))
