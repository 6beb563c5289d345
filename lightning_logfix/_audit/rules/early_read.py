"""A rule about the order of the hooks at a training epoch's end."""

from lightning_logfix._audit.observe.base import Findings
from lightning_logfix._audit.report.text import some
from lightning_logfix._audit.rule import Rule
from lightning_logfix._types import events
from lightning_logfix._types.edits import Fix
from lightning_logfix._types.keys import Key
from lightning_logfix._types.trainer_records import MetricRead
from lightning_logfix._utils.compare_numbers import differs

_HOOK = "on_train_epoch_end"


class EarlyRead(Rule):
    """A callback's `on_train_epoch_end` reads a key that the module's hook logs afterwards.

    Lightning runs that hook on the callbacks first, then on the module, and last on checkpoints and early
    stopping. So the callback finds nothing in the first epoch, and the previous epoch's value in each
    later one. LogFix sees a callback use or keep that old value, so it reports from the second epoch on. A callback
    that goes through all the values is not reported.
    """

    name = "early-read"
    bad = 'def on_train_epoch_end(self, trainer, pl_module):\n    print(trainer.callback_metrics.get("score"))'
    good = 'def on_train_epoch_start(self, trainer, pl_module):\n    print(trainer.callback_metrics.get("score"))'

    def start(self) -> None:
        self._reads: dict[str, list[MetricRead]] = {}  # while the module's hook runs
        self._early: dict[Key, list[MetricRead]] = {}
        self._reported: set[str] = set()  # the readers

    def on_reads(self, event: events.MetricsRead) -> None:
        self._reads, self._early = {}, {}
        for read in event.reads:
            self._reads.setdefault(read.name, []).append(read)

    def on_value(self, event: events.ValueLogged | events.MetricLogged) -> None:
        key = event.key
        was_read = key.hook == _HOOK and key.tag in self._reads
        if was_read and not any(key.tag in other.tags and other.hook != _HOOK for other in self.keys):
            self._early[key] = self._reads[key.tag]

    def on_monitors(self, event: events.MonitorsRun) -> None:
        self._reads = {}

    def on_epoch_end(self, event: events.EpochEnded) -> Findings:
        early, self._early = (self._early, {}) if event.at.training else ({}, self._early)
        for key, read in ((key, read) for key, reads in early.items() for read in reads):
            if read.reader in self._reported or key not in event.published or not self.is_open(key):
                continue
            seen, correct = self.trainer.device.read([read.value])[0], event.published[key]
            if differs(seen, correct, tolerance=1e-6):
                self._reported.add(read.reader)
                tags = [repr(other.tag) for other in early if any(r.reader == read.reader for r in early[other])]
                message = (
                    f"{read.reader}.{_HOOK} reads {some(tags)} ({read.line}) before the module's hook has logged,"
                    " so it gets nothing at first, and then the previous epoch's value."
                )
                advice = f"Read {key.tag!r} one hook later: in the next `on_train_epoch_start`, and in `on_train_end`."
                yield self.finding(key, message, Fix(advice=advice), seen, correct)
