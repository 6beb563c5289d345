"""Writes a finding's fix: Python that gives the right number when it is applied as printed."""

import ast
import glob
from collections.abc import Iterable

from lightning_logfix._audit.source import call_site, is_installed
from lightning_logfix._model.keys import Key

_PARAMETERS = ("name", "value", "prog_bar", "logger", "on_step", "on_epoch", "reduce_fx", "enable_graph", "sync_dist")


class Code(str):
    """An argument that is an expression, such as `len(y)`, which `keys=` cannot set."""

    __repr__ = str.__str__


class Advice:
    """`keys` are all that the run has logged. `fixes` says that it is known to be in fix mode."""

    def __init__(self, keys: Iterable[Key], fixes: bool) -> None:
        self._keys, self._fixes = keys, fixes

    def with_arguments(self, key: Key, **arguments: object) -> str:
        """The user's own call with these arguments, or a `keys=` override where that line is not the one to edit."""
        site = call_site(key.location)
        alike = {other.name for other in self._keys if (other.location, other.hook) == (key.location, key.hook)}
        if site is None or key.location is None or is_installed(key.location) or len(alike) > 1:
            if any(isinstance(value, Code) for value in arguments.values()):
                wanted = ", ".join(f"{name}={value!r}" for name, value in arguments.items())
                return f"# No `keys=` override can mend it. The call that logs {key.name!r} needs {wanted}"
            return f"LogFix(keys={ {glob.escape(key.name): arguments}!r})" + "  # in fix mode" * (not self._fixes)
        call = site.call
        names = _PARAMETERS[1:] if getattr(call.func, "attr", "") == "log_dict" else _PARAMETERS
        for name, value in arguments.items():
            node = ast.parse(repr(value), mode="eval").body
            if name in names[: len(call.args)]:
                call.args[names.index(name)] = node
            else:
                call.keywords = [*(given for given in call.keywords if given.arg != name), ast.keyword(name, node)]
        needs_logfix = arguments.get("reduce_fx") in ("rms", "geomean", "last") and not self._fixes
        return ast.unparse(call) + "  # needs fix mode: Trainer(callbacks=[LogFix()])" * needs_logfix

    def with_own_metric(self, key: Key) -> str:
        """For a score that is averaged over batches: a Metric object that serves this key alone."""
        attribute = "".join(letter if letter.isalnum() else "_" for letter in key.name) + "_metric"
        return f"# Update a torchmetrics object here, and log it: self.log({key.name!r}, self.{attribute})"
