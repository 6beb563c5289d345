"""The rule about the compute groups of a `MetricCollection`."""

from collections import Counter
from contextlib import ExitStack
from typing import NamedTuple

from torchmetrics import MetricCollection

from lightning_logfix._audit.observe.base import Findings
from lightning_logfix._audit.rule import Rule
from lightning_logfix._reduce.reductions import REDUCTIONS
from lightning_logfix._torchmetrics import compute_groups
from lightning_logfix._torchmetrics.compute_groups import Follower, ParallelCopy
from lightning_logfix._torchmetrics.state import updates
from lightning_logfix._types import events
from lightning_logfix._types.keys import Key
from lightning_logfix._utils.access_paths import attributes_of
from lightning_logfix._utils.compare_numbers import differs

_TRIES = 3  # epochs in which to measure; each batch costs one more `update`


class _Suspect(NamedTuple):
    """A Metric that uses the state of its group's leader, and the path of its collection."""

    path: str
    follower: Follower
    copy: ParallelCopy | None
    undo: ExitStack
    start: int  # the leader's updates before the batches


class _Wrong(NamedTuple):
    """A suspect's result from the shared state, and from its own.

    The numbers are this rank's, where the result is one number.
    """

    suspect: _Suspect
    shared: float | None
    own: float | None
    is_measured: bool


class MergedComputeGroup(Rule):
    """A `MetricCollection` has merged Metrics that agreed on the first batch only.

    After its first `update`, a collection groups the Metrics whose states are equal, and from then on
    updates one per group. Two accuracies with different thresholds can agree on one batch, and then give
    the same number for good. LogFix updates a private copy of each doubtful Metric for a few epochs, and
    reports if that gives another result. For a class of your own, or under `torch.compile`, you get a hint
    if their settings differ.
    """

    name = "merged-compute-group"
    varies_with = "batches"
    bad = 'MetricCollection({"low": BinaryAccuracy(0.3), "high": BinaryAccuracy(0.8)})'
    good = 'MetricCollection({"low": BinaryAccuracy(0.3), "high": BinaryAccuracy(0.8)}, compute_groups=False)'

    def start(self) -> None:
        self._suspects: dict[bool, list[_Suspect]] = {True: [], False: []}  # by whether it is training
        self._wrong: dict[int, _Wrong] = {}  # by Metric
        self._tries: Counter[str] = Counter()  # by collection
        self._ungrouped: dict[bool, dict[str, MetricCollection]] = {}  # until the first batch has ended

    def on_batches_start(self, event: events.BatchesStarted) -> None:
        training = event.at.training
        found = {} if event.at.sanity else compute_groups.collections(self.trainer.module)
        found = {path: collection for path, collection in found.items() if self._tries[path] < _TRIES}
        self._ungrouped[training] = {path: c for path, c in found.items() if not compute_groups.has_formed_groups(c)}
        self._follow(training, found, are_new=False)

    def on_batch(self, event: events.BatchEnded) -> None:
        self._follow(event.training, self._ungrouped.pop(event.training, {}), are_new=True)

    def _follow(self, training: bool, collections: dict[str, MetricCollection], are_new: bool) -> None:
        self.watches_batches = any(self._ungrouped.values())
        followed = {suspect.path for suspects in self._suspects.values() for suspect in suspects}
        for path, collection in collections.items():
            if path in followed or not compute_groups.has_formed_groups(collection):
                continue
            if not (followers := compute_groups.followers(collection)):
                self._tries[path] = _TRIES
            for follower in followers:
                count = updates(follower.leader)
                # The `update` that forms the groups still reaches each Metric. A copy would be compiled into a step.
                can = (
                    count <= are_new
                    and compute_groups.can_copy(follower.metric)
                    and not _is_compiled(self.trainer.module)
                )
                undo = ExitStack()
                copy = ParallelCopy(follower.metric, follower.leader, undo) if can else None
                self._suspects[training].append(_Suspect(path, follower, copy, undo, 0 if are_new else count))

    def _let_go(self, training: bool, used_too: bool) -> None:
        suspects = self._suspects[training]
        for suspect in suspects:
            if used_too or not _is_used(suspect):
                suspect.undo.close()
        self._suspects[training] = [] if used_too else list(filter(_is_used, suspects))

    def close(self) -> None:
        for training in (True, False):
            self._let_go(training, used_too=True)

    def on_validation_start(self, event: events.ValidationStarted) -> None:
        """Stop following the collections that training has not used, and leave them to the validation."""
        self._let_go(True, used_too=False)

    def on_batches_end(self, event: events.BatchesEnded) -> None:
        used = list(filter(_is_used, self._suspects[event.at.training]))
        self._tries.update({suspect.path for suspect in used})
        for suspect in used:
            follower, own = suspect.follower, suspect.copy.metric if suspect.copy else None
            if own is None or updates(own) != updates(follower.leader):
                if follower.settings and updates(follower.leader) > 1 and compute_groups.has_leaders_state(follower):
                    shared = self.metrics.result(follower.metric, None)
                    self._wrong[id(follower.metric)] = _Wrong(suspect, shared, None, is_measured=False)
            elif not compute_groups.have_equal_states(own, follower.metric):
                shared, result = self.metrics.result(follower.metric, None), self.metrics.result(own, None)
                if shared is None or result is None or differs(shared, result):
                    self._wrong[id(follower.metric)] = _Wrong(suspect, shared, result, is_measured=True)

    def on_epoch_end(self, event: events.EpochEnded) -> Findings:
        self._let_go(event.at.training, used_too=True)
        for wrong in self._wrong.values():
            path, follower, *_ = wrong.suspect
            for key in self._keys_of(wrong, event)[:1]:
                self._tries[path] = _TRIES
                difference = f"another {' and '.join(follower.settings) or '`update`'}"
                message = (
                    f"{key.tag!r} is {'' if wrong.is_measured else 'likely '}computed from the state of"
                    f" {follower.leader_name!r}, which has {difference}: `self.{path}` has merged the two,"
                    " because they agreed on the first batch."
                )
                numbers = event.published.get(key), self.if_alone(wrong.own)
                if wrong.is_measured:
                    fix = self.fixes.in_words(key, f"make `self.{path}` with compute_groups=False")
                    yield self.finding(key, message, fix, *numbers)
                else:
                    yield self.hint(key, message, "To measure it, compare with a run that has compute_groups=False.")
        if event.at.training or not event.at.fitting:  # its hook may log the validation's results
            self._wrong = {}

    def _keys_of(self, wrong: _Wrong, event: events.EpochEnded) -> list[Key]:
        follower, uses = wrong.suspect.follower, self.metrics.uses(event.at.training)
        keys = [logged.key for logged in event.metrics if logged.metric is follower.metric]
        keys += [use.key for use in uses if use.origin.metric is follower.metric and use.origin.entry is not None]
        # The leader's number is often the same, so one that was logged as a Python float must have the name too.
        named = [key for key in event.totals if key.hook.endswith("epoch_end") and follower.name in key.name]
        own = {key: REDUCTIONS[key.reduction].result(event.totals[key]) for key in named}
        equal = [key for key in named if wrong.shared is not None and not differs(own[key], wrong.shared)]
        return sorted(keys + equal, key=lambda key: follower.name not in key.name)


def _is_used(suspect: _Suspect) -> bool:
    return updates(suspect.follower.leader) not in (0, suspect.start)


def _is_compiled(module: object) -> bool:
    """Tell whether one of the module's methods is compiled with `torch.compile`."""
    owners = [module, *(owner for owner in type(module).__mro__ if not owner.__module__.startswith("torch."))]
    attributes = [value for owner in owners for value in vars(owner).values() if callable(value)]
    return any("_torchdynamo_orig_callable" in (attributes_of(value) or {}) for value in attributes)
