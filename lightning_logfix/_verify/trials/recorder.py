"""Notes what one run of `verify` logs."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from torch import Tensor

from lightning_logfix._audit.observe.base import Context, Watcher
from lightning_logfix._reduce.device_transfers import fetch
from lightning_logfix._reduce.reductions import REDUCTIONS
from lightning_logfix._types import events
from lightning_logfix._types.findings import Finding
from lightning_logfix._types.keys import Key
from lightning_logfix._types.values import Number
from lightning_logfix._verify.data.batch_size_candidates import entries
from lightning_logfix._verify.data.batching import Batches
from lightning_logfix._verify.trials.layer_outputs import LayerOutputs


class BatchValue(NamedTuple):
    """The value and the weight of one `self.log` call in a batch-level hook."""

    value: Number
    weight: Number
    batch: int  # its place in `Measurement.sizes`


@dataclass
class Measurement:
    """What one trial run has logged, by key id, and what else was seen in it."""

    keys: dict[str, Key] = field(default_factory=dict)
    values: dict[str, float] = field(default_factory=dict)
    calls: dict[str, list[BatchValue]] = field(default_factory=dict)
    by_rank: dict[str, list[Number]] = field(default_factory=dict)  # each rank's value of its own share
    sizes: list[dict[str, float]] = field(default_factory=list)  # for each batch, what `batch_size` could be
    by_loader: dict[int, list[dict[str, float]]] = field(default_factory=partial(defaultdict, list))  # the same
    layers: LayerOutputs = field(default_factory=LayerOutputs)
    changes_weights: bool = False  # or buffers
    was_cut_short: bool = False  # a callback's hook was broken off
    findings: list[Finding] = field(default_factory=list)  # the audit's
    error: Exception | None = None

    def widths(self, loader: int, batches: Batches) -> list[float]:
        """Return each batch's entries for one sample, in its largest tensor. They differ where `collate_fn` pads."""
        pairs = zip(batches, self.by_loader[loader], strict=False)
        return [max(entries(sizes).values(), default=0) / len(batch) for batch, sizes in pairs]


class Recorder(Watcher):
    """Writes a trial run's keys and values into a `Measurement`.

    `measure` gives a batch's possible sizes. Unlike a rule, it reads the device after each batch.
    """

    name = "verify's recorder"
    watches_batches = True

    def __init__(self, context: Context, into: Measurement, measure: Callable[[object], dict[str, float]]) -> None:
        super().__init__(context)
        self._into, self._measure, self._loader = into, measure, 0

    def on_batches_start(self, event: events.BatchesStarted) -> None:
        self._loader = event.loader or 0

    def on_value(self, event: events.ValueLogged | events.MetricLogged) -> None:
        self._into.keys[event.key.id] = event.key
        if isinstance(event, events.ValueLogged) and isinstance(event.value, Tensor):
            self._into.layers.dtypes.add(event.value.dtype)

    def on_batch(self, event: events.BatchEnded) -> None:
        into = self._into
        into.layers.is_open = False
        fetch(event.values)
        for values in event.values:
            for call in values.layout.calls:
                if (key := call.signature.key).on_epoch and key.metric is None:
                    weight = values.size if call.signature.sizing == "implicit" else values.step_weight(call)
                    into.calls.setdefault(key.id, []).append(BatchValue(values.value(call), weight, len(into.sizes)))
        into.sizes.append(sizes := self._measure(event.batch))
        into.by_loader[self._loader].append(sizes)

    def on_epoch_end(self, event: events.EpochEnded) -> None:
        into = self._into
        into.values = {key.id: float(number) for key, number in event.published.items()}
        expanded = {key.root for key in event.published if key.root != key.id}
        known = {**into.keys, **{key.id: key for key in event.published}}
        into.keys = {key_id: key for key_id, key in known.items() if key_id not in expanded}

    def on_ranks(self, event: events.RankTotals) -> None:
        for key in event.published:
            self._into.by_rank[key.id] = list(map(REDUCTIONS[key.reduction].result, event.of(key)))
