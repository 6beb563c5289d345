"""A rule about the order of the hooks at a training epoch's end."""

import ast
import copy
from pathlib import PurePath

from torch import Tensor

from lightning_logfix._audit.rule import Rule
from lightning_logfix._audit.source import is_installed, placed
from lightning_logfix._audit.watcher import Findings, differs, words
from lightning_logfix._capture.location import parsed
from lightning_logfix._model import events
from lightning_logfix._model.keys import Key, Location
from lightning_logfix._model.loop import MetricRead

_HOOK = "on_train_epoch_end"
_MAX_LINES = 25  # of a method that a fix prints


class EarlyRead(Rule):
    """A callback's `on_train_epoch_end` reads a key that the module's hook logs afterwards.

    Lightning runs that hook on the callbacks first, then on the module, and last on checkpoints and early
    stopping. So the callback finds nothing in the first epoch, and the previous epoch's value in each
    later one. Reads by `[]`, `get` and `in` count, of `callback_metrics` and of `logged_metrics`, in
    the function that fetches the dict from the Trainer or in a helper in its file. The name must be a
    literal, a variable or an attribute. A dict that is copied, or kept from an earlier hook, is not followed.
    """

    name = "early-read"
    revises = True
    bad = 'def on_train_epoch_end(self, trainer, pl_module):\n    print(trainer.callback_metrics.get("score"))'
    good = (
        "def report(self, trainer, pl_module):  # call it at the end of the module's on_train_epoch_end\n"
        '    print(trainer.callback_metrics["score"])'
    )

    def start(self) -> None:
        self._reads: dict[str, list[MetricRead]] = {}  # while the module's hook runs
        self._early: dict[Key, list[MetricRead]] = {}
        self._reported: dict[str, Key] = {}  # by reader
        self._measured: set[str] = set()  # the readers that have been seen to get an old number

    def on_reads(self, event: events.MetricsRead) -> None:
        self._reads, self._early = {}, {}
        for read in event.reads:
            if read.reader not in self._measured:
                self._reads.setdefault(read.name, []).append(read)

    def on_value(self, event: events.ValueLogged | events.MetricLogged) -> None:
        if self._reads and (key := event.key).hook == _HOOK:
            reads = [read for read in self._reads.get(key.tag, ()) if key.logger or read.source != "logged_metrics"]
            if reads and not any(key.tag in other.tags and other.hook != _HOOK for other in self.keys):
                self._early[key] = reads

    def on_monitors(self, event: events.MonitorsRun) -> None:
        self._reads = {}

    def on_epoch_end(self, event: events.EpochEnded) -> Findings:
        if not event.at.training:
            return
        early, self._early = self._early, {}
        for key, reads in early.items():
            for read in reads:
                is_first = read.reader not in self._reported and self.is_open(key)
                if key not in event.published or not (is_first or self._reported.get(read.reader) is key):
                    continue
                seen, correct = self._number(read.value), event.published[key]
                if read.value is not None and (seen is None or not differs(seen, correct, tolerance=1e-6)):
                    continue
                self._reported[read.reader] = key
                if seen is not None:
                    self._measured.add(read.reader)
                keys = [other for other in early if any(r.reader == read.reader for r in early[other])]
                names = ", ".join(repr(other.tag) for other in keys[:5]) + " and others" * (len(keys) > 5)
                message = (
                    f"{read.reader}.{_HOOK} reads {names} from `{read.source}` ({read.line}) before the module's hook"
                    " has logged, so it gets nothing at first, and then the previous epoch's value."
                )
                yield self.finding(key, message, self._fix(read, keys), seen, correct)

    def _number(self, value: object) -> float | None:
        if isinstance(value, Tensor):
            return self.trainer.device.read([value])[0] if value.numel() == 1 else None
        return value if isinstance(value, int | float) else None

    def _fix(self, read: MetricRead, keys: list[Key]) -> str:
        """The module calls the callback when it has logged, so `current_epoch` stays what it was."""
        hook, key = read.definition, keys[0]
        if is_installed(hook or read.line):
            return f"# Log {key.tag!r} earlier: from a step with on_epoch=True, or a callback before {read.reader}."
        # Inside the module's hook such a value is one rank's in fix mode, and reading it is a collective in stock.
        crosses = self.trainer.world_size > 1 and any(other.sync_dist or other.metric for other in keys)
        if crosses or key.location is None or is_installed(key.location):
            return f"# Read {key.tag!r} one hook later: in the next `on_train_epoch_start`, and in `on_train_end`."
        function = _function_at(hook) if hook else None
        if hook is None or function is None or (function.end_lineno or 0) - function.lineno > _MAX_LINES:
            return f"# Give {read.reader}'s `{_HOOK}` another name, and call it at the end of the module's."
        function.name = "_".join([*words(read.reader), "epoch_end"])
        file = "" if hook.file == key.location.file else f" of {PurePath(hook.file).name}"
        asks = read.source in ast.unparse(function)
        refresh = "" if asks else f"        self.trainer.{read.source}  # brings a dict that it keeps up to date\n"
        return (
            f"{placed(ast.unparse(function), f'in place of line {hook.line}{file}, and its body')}\n"
            f"for callback in self.trainer.callbacks:  # in {_HOOK} of the module, at its end\n"
            f"    if hasattr(callback, {function.name!r}):\n{refresh}"
            f"        callback.{function.name}(self.trainer, self)"
        )


def _function_at(location: Location) -> ast.FunctionDef | None:
    """A copy. None if it has a decorator, whose line this would be."""
    nodes = ast.walk(tree) if (tree := parsed(location.file)) else ()
    return copy.deepcopy(next((n for n in nodes if isinstance(n, ast.FunctionDef) and n.lineno == location.line), None))
