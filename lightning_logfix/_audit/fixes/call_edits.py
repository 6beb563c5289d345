"""Builds fixes that edit a key's `self.log` call. Where no edit is small and safe, the fix is `keys=` or a sentence."""

import glob
import inspect
from collections.abc import Collection, Mapping

from lightning_logfix._audit import names
from lightning_logfix._capture.key_overrides import Overrides
from lightning_logfix._reduce.reductions import NEAREST_IN_STOCK
from lightning_logfix._types.edits import AddImport, Edit, Fix, OverrideKey, SetArgument, SetOption, add_logfix
from lightning_logfix._types.keys import STEP_HOOKS, Key, Location
from lightning_logfix._user_code import calls, over_epoch_candidates
from lightning_logfix._user_code.calls import Call
from lightning_logfix._user_code.user_or_library import is_installed

_NEEDS_FIX_MODE = add_logfix("this needs fix mode")


class CallEdits:
    """Builds the fix for a logged key from the source of its `self.log` call.

    `keys` are all that the run has logged, and `overrides` is its `LogFix(keys=...)`. `in_fix_mode` says that the run
    is known to be in fix mode.
    """

    def __init__(
        self, keys: Collection[Key], in_fix_mode: bool, module: object, overrides: Mapping[str, dict[str, object]]
    ) -> None:
        self._keys, self._in_fix_mode, self._module = keys, in_fix_mode, module
        self._overrides = Overrides(dict(overrides))
        self._by_location: dict[Location | None, list[Key]] = {}
        self._known: dict[str, Key] = {}

    def call(self, key: Key) -> Call | None:
        """Return the call that logs the key, if the user can edit it and its source is there."""
        if key.location is None or is_installed(key.location.file):
            return None
        return calls.logging_call(key.location, self._as_logged(key).name)

    def siblings(self, key: Key) -> list[Key]:
        """Return the keys that are logged from the same line, this one included."""
        self._look_up(key)
        return self._by_location.get(key.location, [key])

    def in_words(self, key: Key, what: str) -> Fix:
        """Return a fix that is only a sentence of advice. `what` goes on from "You need to": "reset the Metric"."""
        if key.location is not None and is_installed(key.location.file):
            return Fix(advice=f"No `keys=` override can mend it. The installed library's authors need to {what}.")
        return Fix(advice=f"{what[0].upper()}{what[1:]}.")

    def option(self, name: str, value: object) -> Fix:
        """Return a fix that sets an option of LogFix which changes a number only in fix mode."""
        return Fix((SetOption("LogFix", name, repr(value), "" if self._in_fix_mode else "in fix mode"),))

    def in_fix_mode(self, fix: Fix) -> Fix:
        """Add "use LogFix in fix mode" to a fix that stock Lightning cannot run, or would still get wrong."""
        edits_a_call = any(isinstance(edit, SetArgument) for edit in fix.edits)
        return fix._replace(edits=(*fix.edits, _NEEDS_FIX_MODE)) if edits_a_call and not self._in_fix_mode else fix

    def with_arguments(self, key: Key, **arguments: object) -> Fix:
        """Return a fix that gives the call these constant arguments, or a `keys=` override if it cannot be edited."""
        if not (edits := self.edits(key, {name: repr(value) for name, value in arguments.items()})):
            pattern, note = glob.escape(self._as_logged(key).name), "" if self._in_fix_mode else "in fix mode"
            return Fix(tuple(OverrideKey(pattern, name, value, note) for name, value in arguments.items()))
        return self.in_fix_mode(Fix(edits)) if arguments.get("reduce_fx") in NEAREST_IN_STOCK else Fix(edits)

    def value(self, key: Key) -> str | None:
        """Return the code for the key's value, if the call itself has it."""
        call = self.call(key)
        entry = None if call is None else call.entry_of(self._as_logged(key).name)
        return None if call is None or entry is None else call.file.code(call.entries[entry][1])

    def with_value(self, key: Key, code: str | None, what: str) -> Fix:
        """Return a fix that logs `code` as the key's value, or else the advice `what`."""
        return Fix(edits) if code and (edits := self.edits(key, {"value": code})) else self.in_words(key, what)

    def with_name(self, key: Key, name: str, other: Key, what: str) -> Fix:
        """Return a fix that renames the key, or else the advice `what`.

        The call must spell the key's name out, and must not log `other` too.
        """
        call, taken = self.call(key), {known.name for known in self._known.values()}
        if call is None or key.location == other.location or name in taken or call.written_name(key.name) != [key.name]:
            return self.in_words(key, what)
        return Fix(edits) if (edits := self.edits(key, {"name": repr(name)})) else self.in_words(key, what)

    def batch_size_candidates(self, key: Key, size: str, **others: object) -> list[Fix]:
        """Return the fixes that may give the key this `batch_size`. `size` is code that calls the batch `batch`."""
        if (call := self.call(key)) is None:
            return []
        found = []
        for batch in _batch_parameters(call, key):
            before, _, after = size.partition("batch")
            arguments = {"batch_size": f"{before}{batch}{after}"}
            if edits := self.edits(key, {**{name: repr(value) for name, value in others.items()}, **arguments}):
                found.append(Fix(edits))
            elif edits := self.edits(key, arguments, for_all_keys=True):
                found.append(Fix(edits + (self.with_arguments(key, **others).edits if others else ())))
        return list(map(self.in_fix_mode, found)) if others.get("reduce_fx") in NEAREST_IN_STOCK else found

    def over_epoch_candidates(self, key: Key) -> list[Fix]:
        """Return the fixes that log `over_epoch(f, ...)` in place of a value that may be `f(...)`."""
        call = None if key.metric else self.call(key)
        if call is None or (entry := call.entry_of(key.name)) is None:
            return []
        imports = () if call.file.imports("over_epoch") else (AddImport(call.file.path, over_epoch_candidates.IMPORT),)
        levels = self._levels(call, key)
        found = (
            self.edits(key, {"value": code, **levels}) for code in over_epoch_candidates.over_epoch_values(call, entry)
        )
        return [self.in_fix_mode(Fix((*imports, *edits))) for edits in found if edits]

    def _levels(self, call: Call, key: Key) -> dict[str, str]:
        """Return the arguments that keep step values, which training has by default and `over_epoch` has not."""
        given, training = call.arguments, f"{call.receiver}.trainer.training"
        if "on_step" in given or call.function_name == key.hook or not key.per_batch:
            return {"on_step": "True"} if key.on_step and "on_step" not in given else {}
        if any(keyword.arg is None for keyword in call.node.keywords):  # `**options` may have either
            return {"on_step": training} if any(other.on_step for other in self.siblings(key)) else {}
        # A helper may serve training too, which this run need not have seen.
        return {"on_step": training} | ({} if "on_epoch" in given else {"on_epoch": f"not {training}"})

    def edits(self, key: Key, arguments: Mapping[str, str], for_all_keys: bool = False) -> tuple[Edit, ...]:
        """Return the edits that give only this key these arguments. Empty if editing the call cannot do that."""
        key, call = self._as_logged(key), self.call(key)
        if call is None or not self._takes(call, key, arguments.keys() - {"name", "value"}):
            return ()
        entry, for_the_call = call.entry_of(key.name), arguments.keys().isdisjoint(("name", "value"))
        if not (for_all_keys or self._logs_one_score(call, key)) or (entry is None and not for_the_call):
            return ()
        if for_all_keys or call.method == "log" or (len(call.entries) < 2 and for_the_call):
            entry = None
        elif not (arguments.keys() <= {"name", "value"} or call.stands_alone):
            return ()
        return tuple(SetArgument(call.file.path, call.position, *given, entry) for given in arguments.items())

    def _logs_one_score(self, call: Call, key: Key) -> bool:
        """Tell whether the expression for the key's name gives no other name, except for another stage."""
        written, subject = call.written_name(key.name), names.subject(key.name)
        if len(written) == 1 or (subject and names.subject(" ".join(written)) == subject):
            return True
        is_in_hook = call.function_name == key.hook and not call.is_in_loop
        return is_in_hook and all(names.subject(other.name) == subject for other in self.siblings(key))

    def _takes(self, call: Call, key: Key, parameters: set[str]) -> bool:
        """Tell whether new arguments in this one call would take effect, and would not be refused."""
        if call.has_star or self._overrides.of(key.name).keys() & parameters:
            return False
        if any(call.written_name(key.name)) and len(calls.likeliest(call.logging_calls_nearby, key.name)) > 1:
            return False  # another branch logs it too, and one key takes one set of arguments
        for method in filter(None, (getattr(type(self._module), name, None) for name in {"log", call.method})):
            taken = inspect.signature(method).parameters
            if not (taken.keys() >= parameters or any(p.kind is p.VAR_KEYWORD for p in taken.values())):
                return False
        return True

    def _as_logged(self, key: Key) -> Key:
        """Return the key that `self.log` was called with: for an entry of a Metric's result, that of the Metric."""
        self._look_up(key)
        return self._known.get(key.root, key)

    def _look_up(self, key: Key) -> None:
        """Index the keys anew if more have been logged since the last fix."""
        if key.root not in self._known or len(self._known) != len(self._keys):
            self._known, self._by_location = {known.id: known for known in self._keys}, {}
            for known in self._known.values():
                if known.id == known.root:
                    self._by_location.setdefault(known.location, []).append(known)


def _batch_parameters(call: Call, key: Key) -> list[str]:
    """Return the parameters of the enclosing function that may be the batch, the likeliest first."""
    own = [name for name in call.parameters if name not in ("self", call.receiver)]
    if key.hook in STEP_HOOKS and call.function_name in (key.hook, None):
        return own[:1]
    return sorted(own, key=lambda name: name != "batch")[:2]
