"""Reported mistakes."""

from dataclasses import dataclass, field

from lightning_logfix._model.keys import Location


@dataclass(frozen=True)
class Finding:
    """A logged number that is wrong, or likely to be.

    Attributes:
        rule: The rule's name; `python -m lightning_logfix explain RULE` describes it.
        key: The logged name, with its dataloader suffix.
        message: What is wrong.
        fix: The line to write instead.
        location: The `self.log` call as "file:line", with `.file` and `.line`; None if it is not known.
        logged: The number that was published, where it was measured.
        correct: The right number, where it was measured.
        epoch: The epoch of a fit that the numbers are from, counted from 0 as in `current_epoch`.
    """

    rule: str
    key: str
    message: str
    fix: str
    location: Location | None = None
    logged: float | None = None
    correct: float | None = None
    epoch: int | None = None


@dataclass(frozen=True)
class Revision:
    """What a measurement changes in a run's findings."""

    withdrawn: list[Finding] = field(default_factory=list)
    added: list[Finding] = field(default_factory=list)
