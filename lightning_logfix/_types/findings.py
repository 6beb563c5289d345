"""The findings that the audit and `verify` report."""

from dataclasses import dataclass, field
from typing import Any

from lightning_logfix._types import edits as typed_edits
from lightning_logfix._types.edits import Edit
from lightning_logfix._types.keys import Location


@dataclass(frozen=True)
class Finding:
    """A logged number that is wrong, or a hint that it may be.

    Attributes:
        rule: The rule's name; `python -m lightning_logfix explain RULE` describes it.
        key: The logged name, with its dataloader suffix.
        message: What is wrong.
        fix: The code to write instead, or a comment that says what to do.
        location: The `self.log` call as "file:line", with `.file` and `.line`; None if it is not known.
        logged: The number that was published, where it was measured.
        correct: The right number, where it was measured.
        epoch: The epoch of a fit that the numbers are from, counted from 0 as in `current_epoch`.
        certain: The run or `verify` has shown it. Else it is a hint, from a name or from what a batch holds.
    """

    __module__ = "lightning_logfix"  # where a pickle finds it

    rule: str
    key: str
    message: str
    fix: str
    location: Location | None = None
    logged: float | None = None
    correct: float | None = None
    epoch: int | None = None
    certain: bool = True
    edits: tuple[Edit, ...] = field(default=(), repr=False, compare=False)  # `fix` is their text

    def __getstate__(self) -> dict[str, object]:
        location = self.location and str.__str__(self.location)
        return {**vars(self), "location": location, "edits": typed_edits.to_plain(self.edits)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Up to 0.2.0, only this word told a guess.
        vars(self).update({"certain": "likely" not in state["message"].replace(repr(state["key"]), ""), **state})
        vars(self)["location"] = state["location"] and Location(state["location"])
        vars(self)["edits"] = typed_edits.from_plain(state.get("edits", ()))


@dataclass(frozen=True)
class Revision:
    """The findings of a run that `verify` withdraws, and those that it adds."""

    withdrawn: list[Finding] = field(default_factory=list)
    added: list[Finding] = field(default_factory=list)
