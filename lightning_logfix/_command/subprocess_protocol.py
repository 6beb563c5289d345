"""What the command and the script's process tell each other."""

import hashlib
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from lightning_logfix._types.findings import Finding
from lightning_logfix._types.keys import Location

REQUEST, RESULT, CREATED = "request.pickle", "result.pickle", "created"  # files in the run's temporary folder


@dataclass(frozen=True)
class Request:
    """Which script to run, and what to do with its Trainer."""

    command: Literal["verify", "rescore"]
    script: str
    arguments: list[str]
    is_module: bool = False  # as with `python -m`
    samples: dict[str, int] = field(default_factory=dict)  # by stage. Without one, as many as time allows.
    ranks: int = 1
    checkpoint: str | None = None
    weights: str | None = None  # a file through which several runs measure the same weights: the first one writes it
    checkpoints: dict[str, str] = field(default_factory=dict)  # to rescore: each as it is shown, and its full path
    stage: str = "validate"


class Measured(NamedTuple):
    """What `verify` has found for one key."""

    verdict: str
    reason: str
    value: float | None  # in the user's batches
    right: float | None  # as one batch, if that is the right way
    is_checked: bool


class Places(NamedTuple):
    """Where `LogFix()` could be added."""

    trainer: Location | None = None  # the user's line that made the Trainer
    callbacks: Literal["none", "one", "list"] = "none"  # what that was given
    module: tuple[str, str] | None = None  # the file and the name of the user's class, if it can take the method


class Scored(NamedTuple):
    """One checkpoint's scores today, and the one that it was saved with."""

    path: str
    scores: dict[str, float]
    monitor: str | None = None
    mode: str = "min"
    stored: float | None = None


@dataclass
class Result:
    """What the script's process has found. With an `error`, it could do nothing."""

    error: str | None = None
    notes: list[str] = field(default_factory=list)
    mode: str = "audit"
    has_logfix: bool = False  # in the script's own code
    findings: list[Finding] = field(default_factory=list)
    keys: dict[tuple[str, str], Measured] = field(default_factory=dict)  # by stage and name
    tables: list[str] = field(default_factory=list)
    samples: dict[str, int] = field(default_factory=dict)
    callbacks: list[str] = field(default_factory=list)  # their classes
    places: Places = field(default_factory=Places)
    digests: dict[str, str] = field(default_factory=dict)  # of the user's files, as they were imported
    scored: list[Scored] = field(default_factory=list)


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
