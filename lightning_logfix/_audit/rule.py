"""The base of all rules, and the events they can watch."""

import inspect
import math
import re
from typing import TYPE_CHECKING, Any, ClassVar

from torchmetrics import Metric

from lightning_logfix._model.batches import BatchValues
from lightning_logfix._model.findings import Finding
from lightning_logfix._model.keys import Key
from lightning_logfix._model.values import StepValue
from lightning_logfix._reduce.steps import Step

if TYPE_CHECKING:
    from lightning_logfix._audit.auditor import Auditor
    from lightning_logfix._audit.compare import Difference
    from lightning_logfix._model.values import NonFiniteCount
    from lightning_logfix._run.stage import Stage


class Watcher:
    """Override the events you need. None may start a collective, and `batch` and `step` may not read the device."""

    def __init__(self, audit: "Auditor") -> None:
        self.audit = audit
        self.run = audit.run
        self.view = audit.run.view
        self.start()

    def start(self) -> None:
        """Set up this run's state."""

    def value_logged(self, key: Key, value: Any) -> None:
        """The first value from a batch-level call site, or any value from an epoch-level hook."""

    def metric_logged(self, key: Key, metric: Metric, has_step_value: bool) -> None:
        """Any call with a Metric object."""

    def batches_started(self, stage: "Stage") -> None:
        """A training epoch's or an evaluation dataloader's first batch is about to run."""

    def batch(self, stage: "Stage", records: list[BatchValues]) -> None:
        """A batch has ended. Runs only between `audit.watch_batches(self, True)` and `(self, False)`."""

    def step(self, step: Step) -> None:
        """An optimizer step of several micro-batches has ended."""

    def steps_written(self, stage: "Stage", points: list[StepValue]) -> None:
        """A training write."""

    def step_judged(self, checkpoints: list[Any]) -> None:
        """These step-interval checkpoints have had their `on_train_batch_end`."""

    def batches_ended(self, stage: "Stage") -> None:
        """The last batch of what `batches_started` began has ended."""

    def validation_started(self, training: "Stage") -> None:
        """Training pauses for a validation."""

    def values_settled(self, stage: "Stage") -> None:
        """`stage.values` has what the epoch-end hooks logged."""

    def judging(self, when: str) -> None:
        """The monitors are about to run, at the end of a "validation" or an "epoch"."""

    def epoch_ended(self, stage: "Stage") -> None:
        """`audit.published(stage)` is final, and nothing has been reset."""

    def evaluation_ended(self, stage: "Stage") -> None:
        """The evaluation's Metrics have been reset."""

    def nonfinite(self, key: Key, tally: "NonFiniteCount") -> None:
        """The count of a key's NaN and inf has grown."""

    def difference(self, difference: "Difference") -> bool:
        """In audit mode stock's number differs from LogFix's. Return True if this rule is the cause."""
        return False

    def in_sanity_check(self, stage: "Stage") -> bool:
        return not stage.training and self.run.evaluation.sanity


class Rule(Watcher):
    """The docstring is the rule's page: one line on what it finds, then why that matters."""

    name: ClassVar[str]
    bad: ClassVar[str]
    good: ClassVar[str]
    audit_only: ClassVar[bool] = False
    FIX_MODE = "Trainer(callbacks=[LogFix()])  # or LOGFIX=fix"

    @classmethod
    def text(cls) -> str:
        return inspect.cleandoc(cls.__doc__ or "")

    def report(
        self, key: Key, message: str, fix: str, logged: Any = None, correct: Any = None, update: bool = False
    ) -> None:
        numbers = (None if number is None else float(number) for number in (logged, correct))
        self.audit.add(Finding(self.name, key.tag, message, fix, key.location, *numbers), key.name, update)

    def is_open(self, key: Key) -> bool:
        """Neither reported nor ignored yet, so a measurement is worth its cost."""
        return self.audit.is_open(self.name, key)


def log_line(key: Key, value: str = "value", arguments: str = "") -> str:
    """The key's call as it should be: its own arguments, and `arguments` in place of those they name."""
    by_step = key.training and key.per_batch
    own: dict[str, tuple[Any, Any]] = {
        "on_step": (key.on_step, by_step),
        "on_epoch": (key.on_epoch, not by_step),
        "prog_bar": (key.prog_bar, False),
        "logger": (key.logger, True),
        "reduce_fx": (key.reduction, "mean"),
        "sync_dist": (key.sync_dist, False),
    }
    kept = [f"{name}={given!r}" for name, (given, default) in own.items() if given != default and name not in arguments]
    return f"self.log({', '.join(filter(None, (repr(key.name), value, *kept, arguments)))})"


def differs(first: float, second: float, scale: float = 0, tolerance: float = 1e-4) -> bool:
    """By more than rounding in float32 explains, for values as large as `scale`."""
    if not (math.isfinite(first) and math.isfinite(second)):
        return first != second and not (math.isnan(first) and math.isnan(second))
    return abs(first - second) > tolerance * max(abs(first), abs(second), scale) + 1e-12


def words(name: str) -> list[str]:
    """The lower-case words of a key or class name: "valRMSE/heatmap_loss" has val, rmse, heatmap, loss."""
    name = re.sub(r"mAP(?![A-Z][A-Z]|[A-Z]$|E)", "_map_", name)
    return [word.lower() for word in re.findall(r"[A-Z]+\d*(?![a-z])|[A-Z]?[a-z]+\d*|\d+", name)]
