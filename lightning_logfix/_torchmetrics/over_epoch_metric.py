"""The Metric behind a key that is logged with `over_epoch`. It keeps each batch's arguments until the epoch ends.

It belongs to the run, so the module gets no attribute and no state. The ranks send each other their batches, one of
them calls the function, and all get its result or its error.
"""

import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_logfix._over_epoch import Arguments, OverEpoch, is_data, name_of
from lightning_logfix._patch_tools.apply import replace
from lightning_logfix._patch_tools.inventory import Patch
from lightning_logfix._reduce.device_transfers import moved
from lightning_logfix._reduce.result_entries import expand
from lightning_logfix._torchmetrics.duplicate_states import DuplicateRankFilter
from lightning_logfix._torchmetrics.over_epoch_arguments import (
    Batch,
    CannotJoin,
    FunctionFailed,
    call_joined,
    changing_setting,
    is_same,
    on_host,
)
from lightning_logfix._types.errors_and_warnings import LogFixError, warn
from lightning_logfix._types.keys import Key
from lightning_logfix._types.metric_state import MetricState
from lightning_logfix._types.rank_message_topics import Body, Topic
from lightning_logfix._utils.nested_values import mapped
from lightning_logfix._utils.random_state import random_state_kept


class Ranks(Protocol):
    """The part of `Exchange` that sends a message to all ranks."""

    rank: int
    size: int

    def send(self, topic: Topic, body: Body) -> list[Body]: ...


class Outcome(NamedTuple):
    """The function's result or problem, which all ranks get. With neither, no rank had a batch."""

    result: Any = None  # a tensor, or a dict of these
    is_spared: bool = False  # it has left out the repeated sample of a whole batch
    problem: str | None = None
    is_lenient: bool = False  # the problem is only worth a warning


class _Share(NamedTuple):
    """What one rank sends to the others: its pickled batches, and whether it can call the function."""

    batches: bytes
    has_batches: bool
    has_function: bool
    problem: str | None
    resumed: Any


class ArgumentCopies:
    """Holds one batch's copies of `over_epoch` arguments, so that keys which got the same data share one copy."""

    def __init__(self) -> None:
        self._on_cpu: list[object] = []
        self._on_device: dict[tuple[int, int], tuple[object, object]] = {}

    def of(self, call: OverEpoch) -> Arguments:
        return {slot: self._one(call, slot, copy) for slot, copy in call.arguments.items() if is_data(copy)}

    def _one(self, call: OverEpoch, slot: str, copy: object) -> object:
        if isinstance(copy, Tensor) and not copy.is_cpu:  # a comparison would wait for the device
            if slot not in call.versions:
                return copy
            original = call.given[slot]  # kept, so that its id stays its own
            return self._on_device.setdefault((id(original), call.versions[slot]), (original, copy))[1]
        if isinstance(copy, Tensor | np.ndarray):
            for known in self._on_cpu:
                if is_same(known, copy):
                    return known
            self._on_cpu.append(copy)
        return copy


class OverEpochMetric(Metric):
    """The Metric behind one `over_epoch` key.

    `note` is told of each call, `update` keeps a batch that counts, and `finish` gives the epoch's result.
    """

    full_state_update = False
    batches: list[Batch]
    _computed: Any  # the `Outcome`, until the next batch

    def __init__(self, key: Key, device: torch.device) -> None:
        super().__init__(sync_on_compute=False)
        self.add_state("batches", [])
        self.key, self._target = key, device
        self.reset()

    __hash__ = object.__hash__  # a Metric hashes its lists' entries

    def reset(self) -> None:
        super().reset()
        self._call: tuple[Callable[..., object], Arguments] | None = None  # the function, and what is not data
        self._problem: str | None = None  # it waits for the epoch's end, where all ranks hear of it
        self._cause: BaseException | None = None
        self.resumed: Any = None  # a checkpoint's result for all the batches, as it cannot hold the function

    @property
    def is_spared(self) -> bool:
        """Whether the result leaves out the samples that `DistributedSampler` repeated."""
        return self._computed is not None and self._computed.is_spared

    def note(self, call: OverEpoch) -> None:
        """Remember a call's function and settings, and note a problem if a setting has changed."""
        others = {slot: value for slot, value in call.arguments.items() if not is_data(value)}
        for slot, before in self._call[1].items() if self._call else ():
            # A lambda or a loss module may be made anew in each step.
            if not (callable(before) or is_same(before, others.get(slot, before))):
                self._problem = self._problem or changing_setting(slot, before)
        self._call = call.function, others

    def update(self, batch: Batch) -> None:
        self.batches.append(batch)
        self.resumed = None

    def step_value(self, arguments: Arguments, is_sanity_check: bool, is_alone: bool) -> object:
        """Return the function's result for one batch. Reads the device."""
        outcome = self._outcome([(on_host(arguments), 0)], is_sanity_check)
        if outcome.problem and not outcome.is_lenient and not is_alone and self.key.on_epoch:
            self._problem = self._problem or outcome.problem
            return None
        return self._result(outcome)

    def compute(self) -> object:
        return self.alone()

    def alone(self) -> object:
        """Return this rank's result so far, or None. It serves reads of the Trainer's dicts, so it never raises."""
        return self._result(Outcome(self._outcome(self._on_host()).result))

    def finish(self, ranks: Ranks | None, copies: DuplicateRankFilter, is_sanity_check: bool, again: bool) -> object:
        """Return the result over all ranks, or this rank's without `ranks`. None if there is none.

        Unless `again`, the last outcome holds. All ranks raise alike.
        """
        if again:
            if ranks is None or ranks.size == 1:
                outcome = Outcome(problem=self._problem) if self._problem else Outcome(self.resumed)
                if outcome.problem is None and outcome.result is None:
                    outcome = self._outcome(self._on_host(), is_sanity_check)
            else:
                outcome = self._over(ranks, copies, is_sanity_check)
            self._computed = outcome
        return self._result(self._computed, warns=again and (ranks is None or ranks.rank == 0))

    def _over(self, ranks: Ranks, copies: DuplicateRankFilter, is_sanity_check: bool) -> Outcome:
        try:
            packed = pickle.dumps(self._on_host())
            own = _Share(packed, bool(self.batches), self._call is not None, self._problem, self.resumed)
        except Exception as error:
            problem = f"its arguments cannot be sent to the other ranks: {error!r}. Put only plain data into lists."
            own = _Share(b"", False, False, problem, None)
        shares = ranks.send(Topic.METRIC, own)
        if problems := [f"on rank {rank}, {share.problem}" for rank, share in enumerate(shares) if share.problem]:
            return Outcome(problem=problems[0])
        resumed = [share.resumed for share in shares if share.has_batches]
        if resumed and all(result is not None for result in resumed):
            return Outcome(resumed[0])
        caller, outcome = next((rank for rank, share in enumerate(shares) if share.has_function), 0), None
        if caller == ranks.rank:
            try:
                by_rank = [pickle.loads(share.batches) for share in shares]
                outcome = self._outcome(_each_once(self, by_rank, copies), is_sanity_check)
            except Exception as error:
                outcome = Outcome(problem=f"the ranks' arguments could not be read: {error!r}")
        return next(filter(None, ranks.send(Topic.METRIC, outcome)), Outcome())

    def _on_host(self) -> list[Batch]:
        return [(on_host(arguments), repeat) for arguments, repeat in self.batches]

    def _outcome(self, batches: Sequence[Batch], is_sanity_check: bool = False) -> Outcome:
        if not batches:
            return Outcome()
        if self._call is None:
            problem = "it was not logged again after the resume, and a checkpoint cannot hold its function."
            return Outcome(problem=problem, is_lenient=True)
        function, others = self._call
        try:
            with _apart(self._target):
                returned, is_spared = call_joined(function, batches, others)
            result = _as_tensors(returned, name_of(function))
            expand(self.key, result)
        except FunctionFailed as error:
            self._cause = error.__cause__
            # The sanity check's few batches may lack a class that the function needs.
            return Outcome(problem=str(error), is_lenient=is_sanity_check)
        except Exception as error:
            return Outcome(problem=str(error) if isinstance(error, CannotJoin | ValueError) else repr(error))
        return Outcome(result, is_spared)

    def _result(self, outcome: Outcome, warns: bool = True) -> object:
        if outcome.problem is None:
            return None if outcome.result is None else mapped(outcome.result, lambda t: moved(t, self._target))
        key = self.key
        call = f"`self.log({key.name!r}, over_epoch(...))` in `{key.hook}`" + f" ({key.location})" * bool(key.location)
        call += f", for dataloader {key.loader}" * (key.loader is not None)
        if not outcome.is_lenient:
            raise LogFixError(f"{call}: {outcome.problem}") from self._cause
        if warns:
            warn(f"{call} has no value this time: {outcome.problem}", never_raise=True, at=key.location)
        return None

    def saved(self) -> MetricState | None:
        """Return the state for a checkpoint, or None if the batches cannot be joined."""
        if self._problem:
            return None
        extras = {} if self.resumed is None else {"resumed": self.resumed}
        return {"": {"count": self._update_count, "states": {"batches": self._on_host()}, "extras": extras}}

    def result_for_checkpoint(self, by_rank: Sequence[MetricState | None], copies: DuplicateRankFilter) -> Any:
        """Return the result of all ranks' saved states, after the epoch's last batch.

        None if there is none. It starts no collective.
        """
        if self._computed is not None or self.resumed is not None:
            return self.resumed if self._computed is None else self._computed.result
        outcome = self._outcome(_each_once(self, [s[""]["states"]["batches"] if s else [] for s in by_rank], copies))
        if len(by_rank) == 1 and outcome.result is not None:
            self._computed = outcome
        return outcome.result


def _each_once(score: Metric, by_rank: Sequence[list[Batch]], copies: DuplicateRankFilter) -> list[Batch]:
    """Return all ranks' batches, without those of a rank that has the same as another of its replica."""
    states: list[MetricState | None] = []
    for batches in by_rank:
        leaves: list[object] = []
        if copies.are_possible:
            mapped(batches, leaves.append)
        states.append({"": {"count": len(batches), "states": {"leaves": leaves, "batches": batches}, "extras": {}}})
    return [batch for state in copies.originals(score, states) for batch in state[""]["states"]["batches"]]


@contextmanager
def _apart(device: torch.device) -> Iterator[None]:
    """Run the user's function without gradients, CPU autocast, Metric syncs or a change to the random state.

    It has all ranks' samples and runs on one rank, so a Metric inside it must not sync.
    """
    with ExitStack() as undo, random_state_kept(device), torch.autocast("cpu", enabled=False), torch.no_grad():
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            replace(Patch.METRIC_SYNC, Metric, "sync", lambda *_, **__: None, undo)
        yield


def _as_tensors(result: Any, name: str) -> Any:
    """Convert the function's result to a tensor, or a dict of tensors. Entries that are None are left out."""
    if isinstance(result, tuple) and hasattr(result, "_fields"):  # as SciPy's results are
        result = {field: getattr(result, field) for field in result._fields}
    elif isinstance(result, list | tuple):
        result = dict(enumerate(result))
    if isinstance(result, Mapping):
        return {str(label): _as_tensors(entry, name) for label, entry in result.items() if entry is not None}
    with torch.inference_mode(False):
        if isinstance(result, Tensor):
            return result.detach().cpu().clone()
        if (numbers := np.array(result)).dtype.kind in "biuf":
            return torch.from_numpy(numbers)
    raise ValueError(f"`{name}` returned a {type(result).__name__}. Return a number, a vector or a dict of these.")
