"""The options of `LogFix(...)`, checked and in plain types."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from lightning_logfix._types.keys import Key

CHOICES: dict[str, tuple[object, ...]] = {
    "mode": ("fix", "audit"),
    "epoch_axis": ("auto", "epoch", "step"),
    "step_values": ("latest", "mean", "all"),
    "nonfinite": ("keep", "skip", "raise"),
    "sync": ("auto", "explicit"),
    "drop_padding": (False, True),
    "strict": (False, True),
    "verify": (False, True),
    "loader_names": (False, True),
    "writes": ("inline", "background"),
}


@dataclass(frozen=True)
class Options:
    """The arguments of `LogFix`, whose docstring describes each."""

    mode: str = "fix"
    epoch_axis: str = "auto"
    step_values: str = "latest"
    nonfinite: str = "keep"
    sync: str = "auto"
    drop_padding: bool = True
    strict: bool = False
    keys: dict[str, dict[str, object]] = field(default_factory=dict)
    ignore: tuple[str, ...] = ()
    verify: bool | None = None  # None follows `strict`; `with_environment` settles it
    x_axis: str = "step"
    loader_names: bool = False
    writes: str = "inline"
    mends: bool = True  # not the user's: `verify` turns it off to weigh batches and compute Metrics as stock does

    def __post_init__(self) -> None:
        for option, choices in CHOICES.items():
            value = getattr(self, option)
            if (option, value) != ("verify", None) and not (isinstance(value, type(choices[0])) and value in choices):
                raise ValueError(f"LogFix({option}={value!r}): choose one of {', '.join(map(repr, choices))}.")
        if not isinstance(self.x_axis, str) or not self.x_axis.strip():
            raise ValueError(f"LogFix(x_axis={self.x_axis!r}): pass 'step', 'samples' or the name of a logged key.")

    def with_environment(self, words: Mapping[str, object]) -> "Options":
        """Return a run's options, with `strict` and `verify` settled from these and the `LOGFIX` variable.

        `words` is the parsed variable. Its `strict` and `verify` also hold for a LogFix in the code.
        """
        strict = self.strict or bool(words.get("strict"))
        said = [bool(verify) for verify in (self.verify, words.get("verify")) if verify is not None]
        return replace(self, strict=strict, verify=any(said) if said else strict)

    @property
    def fixes(self) -> bool:
        return self.mode == "fix"

    @property
    def epoch_values_axis(self) -> str:
        """`epoch_axis`, with "auto" giving way to an `x_axis` of the user's choice."""
        return "step" if self.epoch_axis == "auto" and self.x_axis != "step" else self.epoch_axis

    def is_x_axis(self, key: Key) -> bool:
        """Tell whether this is the training key that `x_axis` names."""
        return key.training and self.x_axis in key.tags and self.x_axis not in ("step", "samples")
