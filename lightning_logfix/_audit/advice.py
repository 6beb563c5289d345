"""Writes a finding's fix: Python that gives the right number when it is applied as printed.

docs/audit.md describes the form. The parts, and the fixes of single rules, are in the other `advice_*` modules.
"""

import ast
import glob
import inspect
from collections.abc import Callable, Iterable, Mapping
from functools import wraps
from typing import ParamSpec, TypeVar

from lightning_logfix._audit import advice_hooks as hooks
from lightning_logfix._audit.advice_calls import Change, Code, Rewrite, rewritten, serves_one_score, with_code
from lightning_logfix._audit.advice_objects import ObjectLogging
from lightning_logfix._audit.advice_over_epoch import fix_for
from lightning_logfix._audit.advice_values import is_rebound
from lightning_logfix._audit.source import CallSite, call_site, expression, is_installed, placed, substituted
from lightning_logfix._capture.location import likeliest, logging_calls, written_parts
from lightning_logfix._capture.overrides import Overrides
from lightning_logfix._model.errors import contained
from lightning_logfix._model.keys import Key
from lightning_logfix._reduce.reductions import NEAREST_IN_STOCK

__all__ = ["Advice", "Change", "Code", "contained_advice", "has_code"]
P = ParamSpec("P")
R = TypeVar("R")


def contained_advice(write: Callable[P, R]) -> Callable[P, R | str]:
    """For what reads the user's source. If that fails, the finding is still reported."""

    @wraps(write)
    def written(*args: P.args, **kwargs: P.kwargs) -> R | str:
        with contained("work out a fix"):
            return write(*args, **kwargs)
        return "# See the rule's explanation."

    return written


def has_code(fix: str) -> bool:
    """It is more than a comment."""
    return bool(ast.parse(fix).body)


class Advice:
    """`keys` are all that the run has logged. `fixes` says that it is known to be in fix mode.

    `module` is the LightningModule, and `overrides` is the run's `keys=`.
    """

    def __init__(
        self,
        keys: Iterable[Key],
        fixes: bool,
        module: object = None,
        overrides: Mapping[str, dict[str, object]] | None = None,
    ) -> None:
        self._keys, self._fixes, self._module = keys, fixes, module
        self._overrides = Overrides(dict(overrides or {}))

    def site(self, key: Key) -> CallSite | None:
        """The key's call, if the user can edit it and its source is there."""
        if key.location is None or is_installed(key.location):
            return None
        return call_site(key.location, self._as_logged(key).name)

    def siblings(self, key: Key) -> list[Key]:
        """The keys that come from the same line, this one included."""
        return [key, *(k for k in self._keys if k.location == key.location and k.id == k.root != key.id)]

    def in_words(self, key: Key, what: str) -> str:
        """A comment, where no code can be derived. `what` goes on from "You need to": "reset the Metric"."""
        if key.location is not None and is_installed(key.location):
            return f"# No `keys=` override can mend it. The installed library's authors need to {what}."
        return f"# {what[0].upper()}{what[1:]}."

    def in_fix_mode(self, fix: str) -> str:
        """For a fix that stock Lightning cannot run, or would still get wrong."""
        if self._fixes or "fix mode" in fix or not has_code(fix):
            return fix
        return f"{fix}\nTrainer(callbacks=[LogFix()])  # this needs fix mode"

    @contained_advice
    def with_arguments(self, key: Key, **arguments: object) -> str:
        """The user's own call with these arguments, or a `keys=` override where that line is not the one to edit."""
        key = self._as_logged(key)
        needs_logfix = arguments.get("reduce_fx") in NEAREST_IN_STOCK
        is_constant = not any(isinstance(value, Code) for value in arguments.values())
        site = self.site(key)
        # Taking one key out of a loop or a dict takes several lines, where an override takes one.
        is_plain = site is not None and serves_one_score(site, key, self.siblings(key))
        edits = is_plain or not (is_constant and (self._fixes or needs_logfix))
        if edits and (fix := self.changed(key, Change(arguments))):
            return self.in_fix_mode(fix) if needs_logfix else fix
        if is_constant:
            return self.setting(f"keys={ {glob.escape(key.name): arguments}!r}")
        wanted = ", ".join(f"{name}={value!r}" for name, value in arguments.items())
        return self.in_words(key, f"log {key.name!r} with {wanted}")

    def setting(self, arguments: str) -> str:
        """Options of LogFix that change a number only in fix mode."""
        return f"LogFix({arguments})" + "  # in fix mode" * (not self._fixes)

    @contained_advice
    def with_value(self, key: Key, value: Rewrite, what: str, imports: str | None = None) -> str:
        """The call with other code for its value, which is made from the old expression. Else `what`, in words."""
        site, fix = self.site(key), self.changed(key, Change(value=value))
        if site is None or fix is None:
            return self.in_words(key, what)
        return "\n".join([*(site.importing(imports) if imports else ()), fix])

    def changed(self, key: Key, change: Change) -> str | None:
        """The statements that replace the key's call, or None if editing it would not do."""
        key = self._as_logged(key)
        site = self._site_for(key, change.arguments)
        return rewritten(site, key, change, serves_one_score(site, key, self.siblings(key))) if site else None

    @contained_advice
    def with_batch_size(self, key: Key, size: str, whole_call: bool = False, **others: object) -> str:
        """`size` is code in which the batch is called `batch`. With `whole_call` it is for all keys of the call."""
        site = self._site_for(key, ["batch_size", *others])
        found = site and self._from_batch(site, key, expression(size))
        if site and found:
            code, lines = found
            change = Change({**others, "batch_size": Code(code)})
            if fix := with_code(site, batch_size=code) if whole_call else self.changed(key, change):
                fix = "\n".join([*lines, fix])
                return self.in_fix_mode(fix) if others.get("reduce_fx") in NEAREST_IN_STOCK else fix
        also = "".join(f"{name}={value!r} and " for name, value in others.items())
        return self.in_words(key, f"log {key.name!r} with {also}a `batch_size` that is {size} of the step's batch")

    @staticmethod
    def _from_batch(site: CallSite, key: Key, size: ast.expr) -> tuple[str, list[str]] | None:
        """The code for it at the call, and the lines that it needs elsewhere."""
        function = site.function
        if function and (batch := hooks.parameter_at(site, function, key.hook, "batch")):
            code = substituted(size, "batch", batch)
            if not is_rebound(function, ast.Name(batch), 0, site.call.lineno - 1):
                return code, []
            kept = site.unused("num_samples")
            return kept, [placed(f"{kept} = {code}", f"before line {hooks.first_line(function)}")]
        # The call is in a method that does not get the batch, so each hook that leads there notes the size.
        kept, lines = f"self.{site.unused('num_samples', attribute=True)}", {}
        for hook in hooks.callers(site, function):
            if batch := hooks.hook_parameter(hook, "batch", site.in_callback):
                code = substituted(size, "batch", batch)
                lines[hook.name] = placed(f"{kept} = {code}", f"before line {hooks.first_line(hook)}")
            elif hook.name.startswith("on_"):
                return None
        return (kept, list(lines.values())) if key.hook in lines else None

    def with_own_metric(self, key: Key) -> str:
        """For a score that is averaged over batches or ranks: `over_epoch`, as code if it can be, or else in words."""
        what = f"compute {key.name!r} by one function of the samples, and log over_epoch(function, *arguments)"
        return self.with_over_epoch(key) or self.in_words(key, what)

    def with_over_epoch(self, key: Key) -> str | None:
        """The call with `over_epoch(f, ...)` for its value `f(...)`, and the import. None if it is not one call."""
        with contained("work out a fix"):
            if key.metric is None and (site := self._site_for(key, ())) is not None:
                return fix_for(site, key, self.siblings(key), self._module, needs_note=not self._fixes)
        return None

    def objects(self, key: Key) -> ObjectLogging | None:
        site = self._site_for(key, ())
        return ObjectLogging(site, key, self.siblings(key), self._module) if site else None

    def with_name(self, key: Key, prefix: str, other: Key, better: str | None = None) -> str | None:
        """The call with a prefix to this key's name, or with the `better` name. `other` keeps their common one."""
        site, taken = self.site(key), {known.name for known in self._keys}
        is_shared = key.location == other.location
        if site is None or (is_shared and key.training == other.training):
            return None
        while prefix + key.name in taken:
            prefix += "_"
        label = repr(prefix)
        if is_shared:
            in_training, otherwise = (label, "''") if key.training else ("''", label)
            label = f"({in_training} if {hooks.IN_STAGE['train'].format(site.receiver)} else {otherwise})"

        def name(old: ast.expr) -> str:
            if len(written_parts(old)) == 1 and not is_shared:
                return repr(better if better and better not in taken else prefix + key.name)
            return ast.unparse(ast.BinOp(expression(label), ast.Add(), old))

        return self.changed(key, Change(name=name))

    def _as_logged(self, key: Key) -> Key:
        """For an entry of a Metric's result, the key of the Metric."""
        return key if key.id == key.root else next((known for known in self._keys if known.id == key.root), key)

    def _site_for(self, key: Key, arguments: Iterable[str]) -> CallSite | None:
        """None also where new arguments in this one call would have no effect, or would be refused."""
        site = self.site(key)
        if site is None or key.location is None or self._overrides.of(key.name).keys() & arguments:
            return None
        first, last = (site.function.lineno, site.function.end_lineno or 0) if site.function else (0, 0)
        nearby = [call for call in logging_calls(key.location.file) if first <= call.lineno <= last]
        entry = site.entry(key.name)
        if entry and any(written_parts(entry[0])) and len(likeliest(nearby, key.name)) > 1:
            return None  # another branch logs it too, and one key takes one set of arguments
        for method in {"log", site.method}:
            if (own := getattr(type(self._module), method, None)) is not None:
                taken = inspect.signature(own).parameters
                if not (taken.keys() >= set(arguments) or any(p.kind is p.VAR_KEYWORD for p in taken.values())):
                    return None
        return site
