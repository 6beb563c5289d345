"""All rules. Where several could explain one difference from stock, the first listed gets it."""

from collections.abc import Iterable

from lightning_logfix._audit.rule import Rule
from lightning_logfix._audit.rules import batch_size, metrics, monitors, ranks, stock, values
from lightning_logfix._model.errors import nearest

_ALL: tuple[type[Rule], ...] = (
    values.BatchAveragedMetric,
    metrics.MetricNeverReset,
    metrics.MetricResetEarly,
    metrics.MetricWithoutStepValue,
    metrics.SharedMetric,
    batch_size.BatchSizeGuess,
    values.KeyCollision,
    monitors.LastBatchMonitor,
    monitors.StaleMonitor,
    monitors.StaleCheckpointScore,
    values.NonFiniteValue,
    ranks.UnsyncedSum,
    ranks.RankZeroMonitor,
    ranks.PaddedSamples,
    stock.PartialEpoch,
    stock.EmptyBatchValue,
    ranks.MixedKeys,
    values.LastMicroBatch,
    ranks.RankLocalValue,
    ranks.WrongRankMean,
    stock.LostPrecision,
    stock.DroppedValues,
    stock.RepeatedStepValue,
    monitors.StaleTrainingValue,
)
RULES = {rule.name: rule for rule in _ALL}


def unknown_rule(name: str) -> str:
    return f"there is no rule {name!r}. Did you mean {nearest(name, RULES)}? The rules are {', '.join(sorted(RULES))}."


def checked_ignores(ignore: Iterable[str] | None) -> tuple[str, ...]:
    if ignore is not None and not isinstance(ignore, Iterable):
        raise ValueError(f"LogFix(ignore={ignore!r}): expected a list of 'rule' or 'rule:key-glob'.")
    entries = (ignore,) if isinstance(ignore, str) else tuple(map(str, ignore or ()))
    for entry in entries:
        if (name := entry.partition(":")[0]) not in RULES:
            raise ValueError(f"LogFix(ignore=...): {unknown_rule(name)}")
    return entries
