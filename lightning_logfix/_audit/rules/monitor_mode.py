"""The rule about a monitor that seeks the wrong extreme."""

from torchmetrics import Metric

from lightning_logfix._audit import names
from lightning_logfix._audit.observe.base import Findings
from lightning_logfix._audit.rule import Rule
from lightning_logfix._types import events
from lightning_logfix._types.edits import Fix, SetOption
from lightning_logfix._types.findings import Finding
from lightning_logfix._types.keys import Key
from lightning_logfix._types.trainer_records import Monitor

_CLASSES = {"checkpoint": "ModelCheckpoint", "stopping": "EarlyStopping", "plateau": "ReduceLROnPlateau"}
# In torchmetrics 1.9, their `higher_is_better` is the opposite of what they measure.
_MISLABELLED = {"DaviesBouldinScore", "PerceptualPathLength", "SpectralDistortionIndex", "WordInfoPreserved"}


def _best_mode(metric: Metric) -> str | None:
    """Return "max" or "min" by `higher_is_better`. None if that is unknown, or a subclass computes something else."""
    for owner in (metric, *type(metric).__mro__):
        if "higher_is_better" in vars(owner):
            higher = metric.higher_is_better
            is_known = isinstance(higher, bool) and getattr(owner, "__name__", "") not in _MISLABELLED
            return ("max" if higher else "min") if is_known else None
        is_users = isinstance(owner, type) and not owner.__module__.startswith("torchmetrics.")
        if is_users and vars(owner).keys() & {"update", "compute"}:
            break
    return None


class WrongMonitorMode(Rule):
    """A checkpoint, an early stopping or a plateau scheduler takes the worst value for the best.

    All three have `mode="min"` by default, so with an accuracy the worst epoch is kept, and the run stops while it
    improves. LogFix goes by the `higher_is_better` of the Metric that the value comes from. For `mode="max"` on any
    other positive value that is named a loss, you get a hint. A checkpoint that keeps the worst epoch beside one
    that keeps the best is not reported.
    """

    name = "wrong-monitor-mode"
    bad = 'ModelCheckpoint(monitor="val_acc")'
    good = 'ModelCheckpoint(monitor="val_acc", mode="max")'

    def start(self) -> None:
        self._judged: set[Key] = set()

    def on_epoch_end(self, event: events.EpochEnded) -> Findings:
        if event.at.sanity or not (monitors := self.trainer.monitors()):
            return
        monitored = {monitor.name for monitor in monitors}
        results = self.metrics.results(event.at.training)
        for key in [key for key in {**event.published, **results} if key not in self._judged]:
            if key.metric is None and event.published.get(key) in (0, 0.5):
                continue  # a score's negative, or its complement, would be the same number
            self._judged.add(key)
            if monitored.isdisjoint(key.tags) or key.reduction not in ("mean", "last"):
                continue
            metric, watching = results.get(key), self.monitors_of(key)
            mode = None if metric is None else _best_mode(metric)
            if mode and (wrong := _against(mode, watching)):
                better = f"{'higher' if mode == 'max' else 'lower'} is better for {type(metric).__name__}"
                yield self._report(key, wrong, mode, f"but {better}")
            elif not mode and _is_a_loss(key, event) and (wrong := _against("min", watching)):
                message = f"{wrong[0].label} has mode='max' for {key.tag!r}, which is likely a loss."
                yield self.hint(key, message, "To check it, see whether the value falls as the model improves.")

    def _report(self, key: Key, wrong: list[Monitor], mode: str, why: str) -> Finding:
        message = f"{wrong[0].label} has mode={wrong[0].mode!r} for {key.tag!r}, {why}."
        edits = (
            SetOption(_CLASSES[m.kind], "mode", repr(mode), f"for the one that monitors {m.name!r}") for m in wrong
        )
        return self.finding(key, message, Fix(tuple(edits)))


def _against(mode: str, monitors: list[Monitor]) -> list[Monitor]:
    keeps_best = any(monitor.kind == "checkpoint" and monitor.mode == mode for monitor in monitors)
    return [m for m in monitors if m.mode != mode and not (m.kind == "checkpoint" and keeps_best)]


def _is_a_loss(key: Key, event: events.EpochEnded) -> bool:
    """Tell whether the key is named a loss, is positive, and is no copy of a score.

    Some libraries log a negated loss under that name, or whichever score they are to monitor.
    """
    parts, number = names.subject(key.name), event.published.get(key, 0)
    copies = (other for other, n in event.published.items() if n == number and "loss" not in names.subject(other.name))
    return parts[-1:] == ["loss"] and names.NEGATED.isdisjoint(parts) and number > 0 and not any(copies)
