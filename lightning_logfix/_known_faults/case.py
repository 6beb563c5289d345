"""Defines a case of the `check` command: a Lightning program, and the answer it must give."""

import math
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec

from lightning_logfix._known_faults.lab import Lab

Program = Callable[[Lab], object]


class CannotRun(Exception):
    """Raised by a program that finds it cannot run here, for a reason other than logging."""


@dataclass(frozen=True)
class Case:
    """A program, its right answer, and what it takes to run it."""

    name: str
    program: Program
    right: object
    ranks: int
    needs: str | None
    patience: float  # seconds that stock gets in one collective

    @property
    def description(self) -> str:
        return (self.program.__doc__ or "").strip()

    def obstacle(self) -> str | None:
        """Return the reason why the case cannot run here, or None if it can."""
        if self.ranks > 1:
            import torch.distributed as dist

            if not (dist.is_available() and dist.is_gloo_available()):
                return "torch has no gloo backend"
        if self.needs == "compiler":
            return None if shutil.which(os.environ.get("CXX", "g++")) else "no C++ compiler"
        return f"{self.needs} is not installed" if self.needs and find_spec(self.needs) is None else None


CASES: dict[str, Case] = {}


def case(
    name: str, right: object, ranks: int = 1, needs: str | None = None, patience: float = 60
) -> Callable[[Program], Program]:
    """Register a program. Its docstring says what it does; `needs` is a module, or "compiler"."""

    def register(program: Program) -> Program:
        CASES[name] = Case(name, program, right, ranks, needs, patience)
        return program

    return register


def matches(value: object, right: object) -> bool:
    """Tell whether a program's answer is the right one. An int must be exact, and a float good to float32."""
    if isinstance(right, list):
        return isinstance(value, list) and len(value) == len(right) and all(map(matches, value, right))
    if isinstance(right, float) and isinstance(value, int | float):
        return math.isclose(value, right, rel_tol=1e-6)
    return value == right
