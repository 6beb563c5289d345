"""A rule about monitored keys whose name depends on the number of validation dataloaders."""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from lightning_logfix._audit.observe.base import Findings
from lightning_logfix._audit.rule import Rule
from lightning_logfix._types import events
from lightning_logfix._types.edits import Fix
from lightning_logfix._types.keys import Key
from lightning_logfix._types.trainer_records import Monitor
from lightning_logfix._types.values import Number
from lightning_logfix._utils.compare_numbers import differs

Score = tuple[Number, int]  # and its epoch


@dataclass
class _Watched:
    """A monitored name, as of the last validation that logged it."""

    monitor: Monitor
    key: Key
    loaders: int
    data: Callable[[], object]  # a weak reference to the data set behind the key
    last: Number | None = None
    best_seen: Score | None = None
    # What has happened since:
    loaders_now: int | None = None
    successor: Key | None = None
    current: Number | None = None
    best: Score | None = None  # under either name

    def better(self, known: Score | None, new: Score) -> Score:
        choose = max if self.monitor.mode == "max" else min
        return new if known is None or known[0] != known[0] else choose(known, new, key=lambda score: score[0])


class RenamedMonitor(Rule):
    """The number of validation dataloaders changes, and with it the name of a monitored key.

    With several dataloaders Lightning adds `/dataloader_idx_N` to each name, and with one it does not.
    `callback_metrics` keeps the old name's last value, so the monitor judges that for the rest of the run.
    """

    name = "renamed-monitor"
    revises = True
    bad = 'self.log("val_loss", loss)  # with one dataloader at first, and two later'
    good = 'self.log("val_loss", loss, add_dataloader_idx=dataloader_idx != 0)  # in fix mode'

    def start(self) -> None:
        self._watched: dict[str, _Watched] = {}
        self._passed_on: events.EpochHooksEnded | None = None

    def on_hooks_end(self, event: events.EpochHooksEnded) -> Iterator[events.EpochHooksEnded]:
        if event is self._passed_on or event.at.stage != "validation" or not (monitors := self.trainer.monitors()):
            return
        data = [getattr(loader, "dataset", loader) for loader in self.trainer.dataloaders(training=False)]
        names = list(self.trainer.loader_names().values()) if self.options.loader_names else []
        renamed = []
        for name, monitor in {monitor.name: monitor for monitor in reversed(monitors)}.items():
            watched = self._watched.get(name)
            key = next((key for key in event.keys if name in key.tags), None)
            if key is not None and key.per_batch:
                watched = self._watched.setdefault(name, _Watched(monitor, key, 0, _nothing))
                watched.key, watched.loaders, watched.loaders_now = key, len(data), None
                watched.data = _reference(data[key.loader or 0]) if (key.loader or 0) < len(data) else _nothing
            elif key is not None:
                self._watched.pop(name, None)
            elif watched and (alike := _under_other_names(watched, len(data), names, event)):
                same = [index for index, dataset in enumerate(data) if dataset is watched.data()]
                index = same[0] if same else None if watched.key.loader else 0
                watched.successor = next((other for other in alike if (other.loader or 0) == index), None)
                watched.loaders_now = len(data)
                renamed.append(watched.key)
            elif watched:
                watched.loaders_now = None
        if renamed:  # they do have new values, so `stale-monitor` must not advise to log them more often
            self._passed_on = events.EpochHooksEnded(event.at, renamed)
            yield self._passed_on

    def on_epoch_end(self, event: events.EpochEnded) -> Findings:
        if event.at.training:
            yield from self._report(lambda monitor: True)
            return
        for watched in self._watched.values():
            key = watched.key if watched.loaders_now is None else watched.successor
            watched.current = None if key is None else event.published.get(key)
            if watched.current is not None:
                watched.best = watched.better(watched.best, (watched.current, event.at.epoch))
                if watched.loaders_now is None:
                    watched.last = watched.current
                    watched.best_seen = watched.better(watched.best_seen, (watched.current, event.at.epoch))

    def on_evaluation_end(self, event: events.EvaluationEnded) -> Findings:
        yield from self._report(lambda monitor: monitor.when != "epoch")

    def _report(self, has_judged: Callable[[Monitor], bool]) -> Findings:
        for name, watched in self._watched.items():
            if watched.loaders_now is None or watched.last is None or not has_judged(watched.monitor):
                continue
            held = self.trainer.read_callback_metrics([name]).get(name)
            if held is None or differs(held, watched.last) or any(k.training and name in k.tags for k in self.keys):
                continue  # someone else renews the name
            now = f"is now {watched.successor.tag!r}" if watched.successor else "is no longer logged"
            cause = f"number of validation dataloaders went from {watched.loaders} to {watched.loaders_now}"
            if watched.loaders == watched.loaders_now:
                cause = "names of the validation dataloaders changed"
            message = f"The {cause}, so {name!r} {now}, and {watched.monitor.label} keeps judging its last value."
            logged, correct = watched.last, watched.current
            if watched.best and watched.best_seen and watched.best != watched.best_seen:
                (logged, seen), (correct, right) = watched.best_seen, watched.best
                message += f" It takes epoch {seen} for the best, not epoch {right}." * (seen != right)
            yield self.finding(watched.key, message, self._fix(name, watched), logged, correct)

    def _fix(self, name: str, watched: _Watched) -> Fix:
        what = "names" if watched.key.loader_name else "number"
        advice = f"Keep the {what} of validation dataloaders fixed, or monitor a key other than {name!r}."
        return Fix(
            advice=f"{advice}\nIn fix mode, add_dataloader_idx=dataloader_idx != 0 keeps the first one's name plain."
        )


def _under_other_names(watched: _Watched, loaders: int, names: list[str], event: events.EpochHooksEnded) -> list[Key]:
    """Return the keys that the watched call logs now. Empty if these dataloaders could still give the old name."""
    key = watched.key
    if key.loader_name is not None:
        is_possible = loaders > 1 and key.loader_name in names
    else:
        is_possible = loaders == 1 if key.loader is None else loaders > max(key.loader, 1) and len(names) < loaders
    if is_possible:
        return []
    return [other for other in event.keys if (other.name, other.hook) == (key.name, key.hook)]


def _nothing() -> object:
    return None


def _reference(data: object) -> Callable[[], object]:
    try:
        return weakref.ref(data)
    except TypeError:  # a list
        return _nothing
