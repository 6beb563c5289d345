"""The `keys=` option: `self.log` arguments that are set from outside, by a glob on the name."""

from collections.abc import Mapping
from fnmatch import fnmatchcase

from lightning_logfix._reduce.reductions import REDUCTIONS, reduction_name
from lightning_logfix._types.errors_and_warnings import nearest, warn

_FLAGS = ("prog_bar", "enable_graph", "sync_dist", "add_dataloader_idx", "rank_zero_only")
_OPTIONAL_FLAGS = ("logger", "on_step", "on_epoch")
_ARGUMENTS = (*_FLAGS, *_OPTIONAL_FLAGS, "reduce_fx", "batch_size", "sync_dist_group", "metric_attribute")


class Overrides:
    """Finds the arguments that `keys=` sets for a name."""

    def __init__(self, patterns: dict[str, dict[str, object]]) -> None:
        self._patterns = patterns
        self._by_name: dict[str, dict[str, object]] = {}

    def of(self, name: str) -> dict[str, object]:
        """Return the arguments that `keys=` sets for this name; later patterns win."""
        if name not in self._by_name:
            matches = [given for pattern, given in self._patterns.items() if fnmatchcase(name, pattern)]
            self._by_name[name] = {argument: value for given in matches for argument, value in given.items()}
        return self._by_name[name]

    def warn_of_unused(self, names: set[str]) -> None:
        """Warn of each pattern that matches none of the logged names."""
        for pattern in self._patterns:
            if names and not any(fnmatchcase(name, pattern) for name in names):
                hint = f"The nearest names are {nearest(pattern.strip('*'), names, 3)}."
                warn(f"LogFix(keys=...): the pattern {pattern!r} matched no name logged in this fit. {hint}")


def checked_overrides(keys: Mapping[str, Mapping[str, object]] | None) -> dict[str, dict[str, object]]:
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


def _problem(name: str, value: object) -> str | None:
    if name not in _ARGUMENTS:
        return f"did you mean {nearest(str(name), _ARGUMENTS)}? The arguments are {', '.join(_ARGUMENTS)}"
    if name == "reduce_fx" and reduction_name(value) is None:
        return f"did you mean {nearest(str(value), REDUCTIONS)}? Choose one of {', '.join(map(repr, REDUCTIONS))}"
    if (name in _FLAGS or (name in _OPTIONAL_FLAGS and value is not None)) and not isinstance(value, bool):
        return "choose True or False"
    if name == "batch_size" and not (isinstance(value, int | float) and value >= 0):
        return "expected a number, zero or more"
    return None
