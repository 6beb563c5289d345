"""The constructor's options, checked and turned into plain types."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lightning_logfix._model.errors import nearest
from lightning_logfix._reduce.reductions import REDUCTIONS, reduction_name

_CHOICES: dict[str, tuple[Any, ...]] = {
    "mode": ("fix", "audit"),
    "epoch_axis": ("auto", "epoch", "step"),
    "step_values": ("latest", "mean", "all"),
    "nonfinite": ("keep", "skip", "raise"),
    "sync": ("auto", "explicit"),
    "drop_padding": (False, True),
    "strict": (False, True),
}
_FLAGS = ("prog_bar", "enable_graph", "sync_dist", "add_dataloader_idx", "rank_zero_only")
_OPTIONAL_FLAGS = ("logger", "on_step", "on_epoch")
_OVERRIDES = (*_FLAGS, *_OPTIONAL_FLAGS, "reduce_fx", "batch_size", "sync_dist_group", "metric_attribute")


@dataclass(frozen=True)
class Options:
    mode: str
    epoch_axis: str
    step_values: str
    nonfinite: str
    sync: str
    drop_padding: bool
    strict: bool
    keys: dict[str, dict[str, Any]]
    ignore: tuple[str, ...]

    def __post_init__(self) -> None:
        for option, choices in _CHOICES.items():
            value = getattr(self, option)
            if not isinstance(value, type(choices[0])) or value not in choices:
                raise ValueError(f"LogFix({option}={value!r}): choose one of {', '.join(map(repr, choices))}.")

    @property
    def fixes(self) -> bool:
        return self.mode == "fix"


def plain_overrides(keys: Mapping[str, Mapping[str, Any]] | None) -> dict[str, dict[str, Any]]:
    """Check `keys=` and copy it into dicts; Hydra passes its own containers."""
    if keys is None:
        return {}
    if not isinstance(keys, Mapping) or not all(isinstance(p, str) and isinstance(a, Mapping) for p, a in keys.items()):
        raise ValueError(
            f"LogFix(keys={keys!r}): expected name patterns mapped to `self.log` arguments,"
            " such as keys={'*RMSE': {'reduce_fx': 'rms'}}."
        )
    for pattern, arguments in keys.items():
        for name, value in arguments.items():
            if problem := _problem(name, value):
                raise ValueError(f"LogFix(keys={{{pattern!r}: {{{name!r}: {value!r}}}}}): {problem}.")
    return {pattern: dict(arguments) for pattern, arguments in keys.items()}


def _problem(name: str, value: Any) -> str | None:
    if name not in _OVERRIDES:
        return f"did you mean {nearest(str(name), _OVERRIDES)}? The arguments are {', '.join(_OVERRIDES)}"
    if name == "reduce_fx" and reduction_name(value) is None:
        return f"choose one of {', '.join(map(repr, REDUCTIONS))}"
    if (name in _FLAGS or (name in _OPTIONAL_FLAGS and value is not None)) and not isinstance(value, bool):
        return "choose True or False"
    if name == "batch_size" and not (isinstance(value, int | float) and value >= 0):
        return "expected a number, zero or more"
    return None
