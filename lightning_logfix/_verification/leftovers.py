"""What earlier evaluations have left in the module's lists and sums, such as outputs that are never cleared."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import reduce
from typing import Any

from lightning_logfix._audit.tallies import Path, Step, lists_and_numbers, source_of


class Leftovers:
    """Those that were not empty at the start, and to which an evaluation adds."""

    def __init__(self, module: object) -> None:
        self._module = module
        self._start = {path: size for path, size in self._sizes().items() if size > 0}
        self._grown: dict[Path, None] = {}

    def note(self) -> None:
        """After an evaluation, before the module is put back."""
        if self._start:
            sizes = self._sizes()
            self._grown |= {path: None for path, size in self._start.items() if sizes.get(path, 0) > size}

    def names(self) -> list[str]:
        return list(map(source_of, self._grown))

    @contextmanager
    def emptied(self) -> Iterator[None]:
        with ExitStack() as undo:
            for *way, last in self._grown:
                owner = reduce(_entry, way, self._module)
                held = _entry(owner, last)
                with suppress(AttributeError, TypeError):  # a tuple, or a frozen dataclass
                    _put(owner, last, held * 0)
                    undo.callback(_put, owner, last, held)
            yield

    def _sizes(self) -> dict[Path, float]:
        found: dict[Path, Any] = lists_and_numbers(self._module)
        return {path: len(held) if isinstance(held, list) else abs(float(held)) for path, held in found.items()}


def _entry(owner: Any, step: Step) -> Any:
    return getattr(owner, step.name) if step.is_attribute else owner[step.name]


def _put(owner: Any, step: Step, value: object) -> None:
    if step.is_attribute:
        setattr(owner, step.name, value)
    else:
        owner[step.name] = value
