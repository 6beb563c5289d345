"""Fix mode: weighs a stage's batches by their samples, and corrects the epoch values that come from Metrics."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torchmetrics import Metric

from lightning_logfix._batches.sizes import BatchSizes
from lightning_logfix._checkpoint.arrays import to_plain
from lightning_logfix._checkpoint.state import SavedResult
from lightning_logfix._engine.stages.base import Stage
from lightning_logfix._engine.stages.epoch_state import Phase
from lightning_logfix._engine.stages.interfaces import Outputs
from lightning_logfix._torchmetrics import resume_best_so_far
from lightning_logfix._torchmetrics import state as metric_state
from lightning_logfix._torchmetrics.calls import MetricCalls
from lightning_logfix._torchmetrics.duplicate_states import DuplicateRankFilter
from lightning_logfix._torchmetrics.epoch_result_from_forward import (
    ComputedResults,
    MergedBatchResults,
    RankResult,
    Source,
    own_numbers,
    rank_results_of,
)
from lightning_logfix._torchmetrics.mean_weights import MeanWeights, is_plain_mean
from lightning_logfix._torchmetrics.shared_by_stages import StageSeparator
from lightning_logfix._types.changes import SHARED_BATCHES, Kind
from lightning_logfix._types.events import Changed
from lightning_logfix._types.keys import Key
from lightning_logfix._types.mesh import Mesh
from lightning_logfix._types.values import Number
from lightning_logfix._utils.compare_numbers import is_close

_BY_SAMPLES = "each batch weighs as much as its samples"
_BY_STAGE = "its Metric is kept apart from the other stage"
_UNCHECKED = "its Metric leaves the sanity check out"


@dataclass(frozen=True)
class RankCorrections:
    """What one rank tells the others: the keys that can get their Metric's own result, and what it has corrected."""

    offers: dict[str, RankResult] = field(default_factory=dict)
    changes: dict[tuple[str, Kind], str] = field(default_factory=dict)  # only some ranks may have a short batch


class _Computed(NamedTuple):
    """A logged value that a Metric's `compute()` has returned.

    If `source` has a state, the key gets that state's result instead.
    """

    source: Source
    needs_reset: bool  # or training's data may be meant to be in it


class RunMetrics:
    """What the training and evaluation stages both know about the run's Metrics."""

    def __init__(self, calls: MetricCalls, mesh: Mesh) -> None:
        self.calls, self.sharing, self.copies = calls, StageSeparator(calls), DuplicateRankFilter(mesh)
        self.logged: dict[int, None] = {}  # those whose result is an epoch value, after which they are reset
        self.resumed: set[int] = set()  # each best-so-far that has its record back from a checkpoint


class MetricCorrections:
    """Corrects one stage's batch weights and Metric results.

    The stage tells it of each batch and `self.log` call. `Publisher.finalize` asks it for the corrected numbers.
    """

    def __init__(self, stage: Stage, outputs: Outputs, run: RunMetrics) -> None:
        self._stage, self.run, self._calls, self.is_on = stage, run, run.calls, stage.options.mends
        self._exchange, self._control = outputs.exchange, outputs.control
        self.means, self.results = MeanWeights(), MergedBatchResults(run.calls)
        self.sizes: BatchSizes | None = None
        self._batch = 0  # counts them
        self._mended: dict[tuple[str, Kind], str] = {}
        self._computed: dict[str, _Computed | None] = {}  # for the keys of epoch-level hooks
        self._sources = ComputedResults(run.calls)
        self._offered: dict[str, Source] = {}
        self.made: set[tuple[str, Kind]] = set()  # this epoch's mends by key, also those that moved no number

    def find_metrics(self) -> list[Metric]:
        """Return the module's Metrics and start watching their calls. Empty if corrections are off."""
        self._calls.watch(found := list(self._control.all_metrics().values()) if self.is_on else [])
        self._stage.capture.watches_metrics |= bool(found)  # never unset, which would compile again
        return found

    def start_batches(self, loader: int | None, index: int) -> None:
        """Look up the batch sizes of a training epoch, or of one evaluation dataloader."""
        self.sizes = self._control.batch_sizes(self._stage.training, loader, index) if self.is_on else None

    def start_batch(self) -> None:
        if (sizes := self.sizes) is not None:
            sizes.index += 1
            self._stage.capture.weight = sizes.weight
        self._batch += 1
        self._calls.in_batch, self._calls.between_batches = True, False

    def follows(self, key: Key, value: object, original: object) -> bool:
        """Note a logged value that may be a Metric's batch result. True if the key's later calls must come here too."""
        if not (key.on_epoch and key.reduction == "mean" and key.group is None and self._calls.in_batch):
            return False
        if self.sizes is not None and self.sizes.one_by_one:  # the mean over the samples may be meant
            self.results.partial.add(key.id)
        return self.results.add_call(key, value, original, self._stage.phase is Phase.BATCH)

    def commit_batch(self) -> None:
        """Add the current batch's Metric calls to the epoch. A checkpoint may ask for this before the batch ends."""
        calls, stage, sizes = self._calls, self._stage, self.sizes
        if stage.phase is Phase.BATCH and sizes is not None:
            if sizes.has_mended:
                sizes.has_mended = False
                signatures = (call.signature for values in stage.epoch.open for call in values.layout.calls)
                self._mended |= {(s.key.id, "weight"): _BY_SAMPLES for s in signatures if s.infers_size}
            if calls.means or calls.updates or calls.results:
                was_in_batch, calls.in_batch = calls.in_batch, False
                means, updates, calls.means, calls.updates = calls.means, calls.updates, [], []
                if means:
                    self.means.add_batch(means, self._batch, sizes.samples(stage.capture.batch), sizes.usual)
                self.run.sharing.add_batch(updates)
                self.results.end_batch()
                calls.in_batch = was_in_batch

    def end_batch(self) -> None:
        calls = self._calls
        calls.in_batch, calls.between_batches = False, True
        if calls.results or calls.means or calls.updates or calls.computed:
            calls.clear()

    def take_back_batch(self) -> None:
        """Forget the batch that has just ended, because it will run again."""
        self.results.drop_batch()
        if self.sizes is not None:
            self.sizes.index -= 1

    def metric_logged(self, key: Key, metric: Metric) -> None:
        if not key.on_epoch:
            return
        if id(metric) not in self.run.logged:
            self._note_logged(metric)
        if not key.training:
            self.run.sharing.take_training_out(metric)
        if not key.per_batch:
            self.weigh_means(map(id, metric_state.parts(metric).values()))

    def adopt(self, key: Key, metric: Metric) -> None:
        """Treat a Metric that only other ranks have logged as logged here, so that all weigh it in the same unit."""
        self.metric_logged(key, metric)
        self.weigh_means()

    def _note_logged(self, metric: Metric) -> None:
        parts = dict.fromkeys(map(id, metric_state.parts(metric).values()))
        self.run.logged |= parts
        self.run.sharing.per_epoch.update(parts)

    def weigh_means(self, metrics: Iterable[int] | None = None, always: bool = False) -> None:
        """Weigh these `MeanMetric`s (by id), or all, by their batches' samples.

        In training, "all" means only the logged ones, since another may steer the training.
        """
        if metrics is None:
            metrics = self.run.logged if self._stage.training else self.means.known()
        self.means.apply(metrics, always or self._exchange.size > 1)

    def hook_value_logged(self, key: Key, value: object) -> None:
        """Note whether a value from an epoch-level hook is what a Metric's `compute()` has returned.

        Such a value may lack a correction that could not be made in time.
        """
        if self.run.sharing.is_checked_record(value):
            self._mended[key.id, "sanity"] = _UNCHECKED
        found = self._sources.source_of(value) if key.reduction in ("mean", "min", "max", "last") else None
        if key.id in self._computed or found is None:  # the key's values are reduced with each other
            self._computed[key.id] = None
            return
        metric = found.metric
        state = None if key.training else self.run.sharing.without_training(metric)
        needs_reset = state is not None
        if state is None and key.training and is_plain_mean(metric) and id(metric) not in self.run.logged:
            before_reset = None if metric_state.updates(metric) else self._calls.computed_means.get(id(metric))
            state = self.means.weighted(metric, before_reset)
        is_global = self._exchange.size == 1 or (metric.sync_on_compute and metric.process_group is None)
        self._computed[key.id] = _Computed(found._replace(state=state if is_global else None), needs_reset)

    def computed_metrics(self) -> dict[str, Metric]:
        """Return, by key id, the Metrics whose `compute()` an epoch-level hook has logged."""
        return {key_id: computed.source.metric for key_id, computed in self._computed_keys().items()}

    def _computed_keys(self) -> dict[str, _Computed]:
        return {key_id: computed for key_id, computed in self._computed.items() if computed is not None}

    def own_part(self) -> RankCorrections:
        """Return this rank's corrections to send to the others, once the stage's batches or hooks are over."""
        stage, sharing = self._stage, self.run.sharing
        self.weigh_means()
        self._offered = {} if stage.at.sanity else self.results.whole()
        uses = [(key, metric) for key, metric, _ in stage.metrics.in_epoch()]
        for key_id, (source, needs_reset) in self._computed_keys().items():
            if source.state is None:
                uses.append((stage.keys[key_id], source.metric))
            elif not (stage.at.sanity or (needs_reset and metric_state.updates(source.metric))):
                self._offered[key_id] = source
        for key, metric in uses if not stage.at.sanity else ():
            for part in metric_state.parts(metric).values():
                if (id(part) in self.run.logged or not stage.training) and self.means.is_uneven(part):
                    self._mended[key.id, "weight"] = _BY_SAMPLES
                if id(part) in sharing.apart_by_stage:
                    self._mended[key.id, "sharing"] = _BY_STAGE
                elif id(part) in sharing.apart_by_loader and key.loader:
                    self._mended[key.id, "sharing"] = "its Metric is kept apart from the other dataloaders"
                if sharing.lacks_sanity_check(part):
                    self._mended[key.id, "sanity"] = _UNCHECKED
                if id(part) in self.run.resumed:
                    self._mended[key.id, "resume"] = "carried through a resume"
        for entry in stage.metrics.entries.values():
            # A training Metric that was only set aside for a validation has its data back.
            if entry.was_reset_early() and not (entry.key.per_batch and metric_state.updates(entry.metric)):
                self._mended[entry.key.id, "reset"] = "computed from what its Metric held before the reset"
        changes, self._mended = {} if stage.at.sanity else self._mended, {}
        fresh = {i: source for i, source in self._offered.items() if i in stage.epoch.changed}
        return RankCorrections(rank_results_of(fresh, stage.keys.__getitem__), changes)

    def mended(self, numbers: Mapping[Key, Number], by_rank: Sequence[RankCorrections]) -> dict[Key, Number]:
        """Return the numbers with each Metric's own result in place of the logged value. May start a collective."""
        stage, mended = self._stage, dict(numbers)
        for (key_id, kind), reason in {slot: why for part in by_rank for slot, why in part.changes.items()}.items():
            self.made.add((key_id, kind))
            self._stage.audit.emit(Changed(stage.keys[key_id].tag, kind, reason))
        offers, logged = [part.offers for part in by_rank], list(stage.epoch.rank_totals.values())
        found = own_numbers(self._offered, offers, logged, self._exchange, stage.keys.__getitem__, self.run.copies)
        for key, number in found.items():
            if key not in numbers or (stage.skip and not math.isfinite(number)):
                continue
            kind, reason = self._reason(key)
            self.made.add((key.id, kind))
            if not is_close(number, numbers[key], 1e-6):
                mended[key] = number
                self._stage.audit.emit(Changed(key.tag, kind, reason))
        return mended

    def note_copies(self) -> None:
        """Report the keys whose Metric has left out a rank that had the same batches as another."""
        stage, left_out = self._stage, self.run.copies.left_out
        if left_out and not stage.at.sanity:
            uses = [(key, metric) for key, metric, _ in stage.metrics.in_epoch()]
            uses += [(stage.keys[key_id], found.source.metric) for key_id, found in self._computed_keys().items()]
            for key, metric in uses:
                if not left_out.isdisjoint(map(id, metric_state.parts(metric).values())):
                    self._stage.audit.emit(Changed(key.tag, "ranks", SHARED_BATCHES))

    def _reason(self, key: Key) -> tuple[Kind, str]:
        if key.per_batch:
            return "result", "its Metric's result over all the data, not the mean of the batches' results"
        if (computed := self._computed[key.id]) and computed.needs_reset:
            return "sharing", _BY_STAGE
        return "weight", _BY_SAMPLES

    def end_epoch(self) -> None:
        """Clear the epoch's records, after its hooks.

        A Metric that the hooks have computed, logged and reset is from now on known to cover one epoch at a time.
        """
        by_rank = self._stage.epoch.rank_totals.values()
        for key_id, (source, _) in self._computed_keys().items():
            # All ranks must treat it alike, since it syncs.
            if not metric_state.updates(source.metric) and all(key_id in totals for totals in by_rank):
                self._note_logged(source.metric)
        self._note_unlogged_means()
        self._sources.clear()
        self.results.end_epoch()
        self._computed, self._offered, self._mended, self.made = {}, {}, {}, set()

    def _note_unlogged_means(self) -> None:
        """Report each reweighted `MeanMetric` that no key holds, as a key may have been derived from it."""
        stage = self._stage
        held = [*stage.metrics.objects(), *(found.source.metric for found in self._computed_keys().values())]
        unlogged = set(self.means.known()) - set(map(id, metric_state.holders(held)))
        if unlogged and not (stage.training or stage.at.sanity):
            for path, metric in self._control.all_metrics().items():
                if id(metric) in unlogged and self.means.is_uneven(metric):
                    self._stage.audit.emit(Changed(f"self.{path}", "weight", _BY_SAMPLES))

    def saved_results(self) -> tuple[dict[str, SavedResult], list[str]]:
        """Return, for a checkpoint, the states behind the Metrics' own results, and the keys it cannot hold."""
        saved, unsaved, states = {}, [], {}
        sources = self.results.whole()
        paths = {id(metric): path for path, metric in self._control.all_metrics().items()} if sources else {}
        for key_id, (metric, entry, state) in sources.items():
            try:
                if id(state) not in states:
                    states[id(state)] = to_plain(metric_state.copied(state or {}, "cpu"))
                saved[key_id] = paths[id(metric)], list(entry), states[id(state)]
            except (KeyError, TypeError):
                unsaved.append(key_id)
        return saved, unsaved

    def saved_records(self) -> resume_best_so_far.Records:
        """Return the best-so-far values, such as a `MaxMetric`'s, for a checkpoint."""
        return resume_best_so_far.records_of(self._control.all_metrics(), self.run.sharing.per_epoch)

    def load_records(self, saved: resume_best_so_far.Records) -> None:
        self.run.resumed = resume_best_so_far.put_back(saved, self._control.all_metrics())

    def load_results(self, saved: Mapping[str, list[SavedResult]], partial: set[str]) -> None:
        """Restore the states from `saved_results`. `saved` has the parts of the ranks that this one takes over."""
        self.results.partial |= partial
        metrics = self._control.all_metrics() if saved else {}
        for key_id, parts in saved.items():
            path, entry, _ = parts[0]
            if path in metrics and (state := metric_state.joined(metrics[path], [state for *_, state in parts])):
                with metric_state.preserved(metric := metrics[path]):  # this brings it to the Metric's device
                    metric_state.load(metric, state)
                    self.results.take_over(key_id, Source(metric, tuple(entry), metric_state.snapshot(metric)))
            else:
                self._stage.withhold(key_id, "its Metric has changed, is gone, or cannot be merged over ranks")
