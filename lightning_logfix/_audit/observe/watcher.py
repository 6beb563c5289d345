"""The base class of everything that listens to a run's events, and the comparison of numbers that rules share."""

from collections.abc import Iterator
from typing import ClassVar, NamedTuple

from lightning_logfix._audit.observe.trainer_facts import TrainerFacts
from lightning_logfix._audit.report.finding_log import FindingLog
from lightning_logfix._model.findings import Finding
from lightning_logfix._model.key_table import KeyTable
from lightning_logfix._model.keys import Key
from lightning_logfix._model.loop import Monitor
from lightning_logfix._model.options import Options
from lightning_logfix._model.values import is_close

Findings = Iterator[Finding]


class Context(NamedTuple):
    """What every watcher is given."""

    trainer: TrainerFacts
    keys: KeyTable
    options: Options
    findings: FindingLog


class Watcher:
    """Listens to events: each method named `on_...` gets those of the type that its `event` is annotated with.

    It may yield findings, and events for other watchers. `BatchEnded` comes only while `watches_batches` is set,
    because it is the audit's only cost per step.
    """

    name: ClassVar[str]
    watches_batches = False
    revises: ClassVar[bool] = False  # a later finding for a key replaces the earlier one

    def __init__(self, context: Context) -> None:
        self.trainer, self.keys, self.options, self.findings = context
        self.start()

    def start(self) -> None:
        """Set up this run's state."""

    def close(self) -> None:
        """Clean up when the run has ended, perhaps with an exception."""

    def monitors_of(self, key: Key) -> list[Monitor]:
        """Return the checkpoints, early stoppings and plateau schedulers that monitor this key."""
        return [monitor for monitor in self.trainer.monitors() if monitor.name in key.tags]

    def if_alone(self, number: float | None) -> float | None:
        """Return this rank's number, or None if other ranks have other batches, so that it is not the right one."""
        return number if self.keys.mesh.count == 1 else None


def differs(first: float, second: float, scale: float = 0, tolerance: float = 1e-4) -> bool:
    """Tell whether two numbers differ by more than rounding in float32 explains, for values as large as `scale`."""
    return not is_close(first, second, tolerance, tolerance * max(scale, 0) + 1e-12)
