"""Audit mode: holds stock's numbers against LogFix's, and asks the rules for the cause of each difference."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from lightning_logfix._audit.rule import Watcher, differs
from lightning_logfix._audit.rules import RULES
from lightning_logfix._model.batches import BatchValues
from lightning_logfix._model.keys import AXIS, Key
from lightning_logfix._model.values import Number, StepValue, Total
from lightning_logfix._reduce.device import fetch
from lightning_logfix._reduce.reductions import Extreme
from lightning_logfix._reduce.totals import Totals

if TYPE_CHECKING:
    from lightning_logfix._run.stage import Stage

FLOAT32_EXACT = 2**24


class Difference(NamedTuple):
    key: Key
    stock: Number
    right: Number
    per_step: bool
    rounded: bool  # too small for any cause but float32, and yet it matters
    stage: "Stage"


class _Peak(Extreme):
    """The largest finite magnitude. Rounding noise scales with it, even where the values cancel."""

    def add(self, values: Sequence[Number], sizes: Sequence[Number], stamps: Sequence[int], skip: bool) -> Total:
        return super().add([abs(value) for value in values], sizes, stamps, True)

    def terms(self, values: Tensor, sizes: Tensor, stamps: Tensor, skip: bool) -> tuple[Tensor, Tensor]:
        return super().terms(values.abs(), sizes, stamps, True)


class Comparison(Watcher):
    def start(self) -> None:
        peak = _Peak(largest=True)
        self._peaks = Totals(self.run.device, lambda signature: peak if signature.key.on_epoch else None)
        self._scales: dict[Key, float] = {}
        self._records: list[BatchValues] = []
        self._whole: set[str] = set()
        self._series: dict[Key, list[tuple[int, Number, Number]]] = {}
        self._messages: dict[tuple[str, str], str] = {}

    def batches_started(self, stage: "Stage") -> None:
        self.audit.watch_batches(self, True)

    def value_logged(self, key: Key, value: Any) -> None:
        if not value.is_floating_point() if isinstance(value, Tensor) else float(value).is_integer():
            self._whole.add(key.id)

    def batch(self, stage: "Stage", records: list[BatchValues]) -> None:
        self._records += records
        if len(self._records) >= 64:
            self._peaks.add(self._records)
            self._records = []

    def steps_written(self, stage: "Stage", points: list[StepValue]) -> None:
        right = {self.run.table[point.key]: point.value for point in points}
        claims = Counter(tag for key in self.run.table for tag in key.tags)
        stock = self.audit.read_callback_metrics({key: key.step_tag for key in right if claims[key.step_tag] == 1})
        for key, number in stock.items():
            self._compare(stage, key, number, right[key], per_step=True, scale=1e-2 if key.shares_steps else 0)

    def epoch_ended(self, stage: "Stage") -> None:
        self._peaks.add(self._records)
        self._records = []
        self._peaks.fold()
        fetch([self._peaks])
        self._scales.update({key: float(total.total) for key, total in self._peaks.take().items()})
        if self.in_sanity_check(stage):
            return
        claims = Counter(key.epoch_tag for key in stage.values)
        for key, stock in self.audit.published(stage).items():
            right = stage.values[key].number if key in stage.values else None
            if right is not None and claims[key.epoch_tag] == 1:
                self._compare(stage, key, stock, right, per_step=False, scale=self._scales.get(key, 0))
                if monitors := self.audit.monitors_of(key):
                    self._series.setdefault(key, []).append((self.view.trainer.current_epoch, stock, right))
                    self._compare_best(key, monitors[0].mode)

    def _compare(self, stage: "Stage", key: Key, stock: Number, right: Number, per_step: bool, scale: float) -> None:
        large = differs(stock, right, scale)
        if large or self._rounding_matters(key, stock, right):
            self.audit.ask("difference", Difference(key, stock, right, per_step, not large, stage))
        elif (
            key.id in self._whole and key.reduction == "sum" and abs(stock - right) >= 1 and abs(right) < FLOAT32_EXACT
        ):
            self.audit.ask("difference", Difference(key, stock, right, per_step, False, stage))

    def _rounding_matters(self, key: Key, stock: Number, right: Number) -> bool:
        if not float(right).is_integer() or stock == right:
            return False
        if key.name == AXIS:
            return int(stock) != right
        stuck = key.reduction == "sum" and float(stock).is_integer() and int(stock).bit_count() == 1
        return abs(right) > FLOAT32_EXACT and (key.id in self._whole or stuck)

    def _compare_best(self, key: Key, mode: str) -> None:
        series = [entry for entry in self._series[key] if entry[1] == entry[1] and entry[2] == entry[2]]
        if not series:
            return
        best = min if mode == "min" else max
        by_stock, by_right = best(series, key=lambda entry: entry[1]), best(series, key=lambda entry: entry[2])
        moved = by_stock[0] != by_right[0] and differs(by_stock[2], by_right[2])
        note = f" The best epoch would differ: stock picks {by_stock[0]}, the right values {by_right[0]}." * moved
        for rule in RULES.values():
            if rule.difference is not Comparison.difference and (finding := self.audit.finding(rule.name, key.tag)):
                message = self._messages.setdefault((rule.name, key.tag), finding.message)
                self.audit.add(replace(finding, message=message + note), key.name, update=True)
