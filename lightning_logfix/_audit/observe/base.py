"""The base class of everything that listens to a run's events, such as a rule."""

from collections.abc import Iterator
from typing import ClassVar, NamedTuple

from lightning_logfix._audit.observe.trainer_facts import TrainerFacts
from lightning_logfix._audit.report.finding_log import FindingLog
from lightning_logfix._types.findings import Finding
from lightning_logfix._types.keys import Key
from lightning_logfix._types.keys_across_ranks import KeyTable
from lightning_logfix._types.options import Options
from lightning_logfix._types.trainer_records import Monitor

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
