"""The rule about Lightning's guess of the batch size."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from lightning_logfix._audit.batch_parts import attribute_or_none, batch_parts
from lightning_logfix._audit.rule import Rule
from lightning_logfix._audit.watcher import Findings, differs, words
from lightning_logfix._model import events
from lightning_logfix._model.batches import CallSignature
from lightning_logfix._reduce.reductions import REDUCTIONS, Reduction
from lightning_logfix._reduce.totals import Totals

_TARGETS = {"y", "label", "labels", "target", "targets"}
_BY_LOADER = "the number of samples in the batch"


def leading_size(batch: object) -> int:
    return next((len(part) for _, part in batch_parts(batch) if isinstance(part, Tensor) and part.ndim), 1)


def _counts(batch: object) -> dict[str, tuple[int, bool]]:
    """Numbers that could be the batch size, by expression, and whether the structure alone suggests it."""
    counts: dict[str, tuple[int, bool]] = {}
    parts = list(batch_parts(batch))
    first = next((part for _, part in parts if isinstance(part, Tensor)), None)
    second_axis = first.shape[1] if first is not None and first.ndim > 1 else None
    for path, part in parts:
        if isinstance(part, Tensor):
            if path.endswith("['ptr']"):
                counts[f"len({path}) - 1"] = len(part) - 1, True
            elif part.ndim and part is not first:
                counts[f"len({path})"] = len(part), part.ndim == 1 and len(part) == second_axis
        elif isinstance(graphs := attribute_or_none(part, "num_graphs"), int):
            counts[f"{path}.num_graphs"] = graphs, True
        elif isinstance(part, int) and path.endswith("['num_graphs']"):
            counts[path] = part, True
        elif (
            isinstance(part, list | tuple)
            and part
            and len({(type(p), attribute_or_none(p, "ndim")) for p in part}) == 1
        ):
            counts[f"len({path})"] = len(part), attribute_or_none(part[0], "ndim") == 3
    if second_axis is not None:
        counts[f"{next(path for path, part in parts if part is first)}.size(1)"] = second_axis, False
    return counts


def _targets_agree(batch: object, guess: float) -> bool:
    """There is one target per guessed sample, as with packed tokens or the labels of nodes."""
    tensors = [(path, part) for path, part in batch_parts(batch) if isinstance(part, Tensor) and part.ndim]
    named = [part for path, part in tensors if _TARGETS & set(words(path))]
    is_graph = any("edge" in path for path, _ in tensors)
    targets = named or ([] if is_graph else [part for _, part in tensors[1:]])
    return any(len(part) == guess and (part.ndim == 1 or is_graph) for part in targets)


class BatchSizeGuess(Rule):
    """A mean is weighted by a batch size that Lightning guessed wrongly.

    Without `batch_size`, Lightning takes the length of the first tensor in the batch. That is the
    sequence length in time-major data, the channels in a list of images, and the nodes in a batch of
    graphs. Fix mode mends a guess that never changes. One that varies may be the weight that you want, so
    LogFix compares it with the dataloader's batch size and the batch's structure, and reports it if the
    numbers of samples give another mean.
    """

    name = "batch-size-guess"
    varies_with = "batches"
    bad = 'self.log("loss", loss)  # x is (time, batch, features)'
    good = 'self.log("loss", loss, batch_size=x.size(1))'

    def start(self) -> None:
        self._guesses: dict[bool, _Guesses] = {}
        self._ended: dict[bool, list[_Guesses]] = {}

    def on_batches_start(self, event: events.BatchesStarted) -> None:
        training, loaders = event.at.training, self.trainer.dataloaders(event.at.training)
        loaders = loaders if event.loader is None else loaders[event.loader : event.loader + 1]
        self._guesses.pop(training, None)
        if len(loaders) == 1 and not event.at.sanity and (event.from_start or not training):
            changes = Totals(self.trainer.device, _weighted_by_guess, self.options.nonfinite == "skip")
            self._guesses[training] = _Guesses(loaders[0], changes)
        self.watches_batches = bool(self._guesses)

    def on_batch(self, event: events.BatchEnded) -> None:
        guesses = self._guesses.get(event.training)
        if guesses is not None and not guesses.check(event):
            del self._guesses[event.training]
            self.watches_batches = bool(self._guesses)

    def on_batches_end(self, event: events.BatchesEnded) -> None:
        guesses = self._guesses.pop(event.at.training, None)
        if guesses is not None and guesses.is_credible:
            self._ended.setdefault(event.at.training, []).append(guesses)

    def on_epoch_end(self, event: events.EpochEnded) -> Findings:
        for guesses in self._ended.pop(event.at.training, ()):
            for key, change in guesses.changes.take_all().items():
                reduction, own = REDUCTIONS[key.reduction], event.totals[key]
                right = reduction.result(
                    own._replace(total=own.total + change.total, weight=own.weight + change.weight)
                )
                if differs(reduction.result(own), right, tolerance=1e-3) and self.is_open(key):
                    message = (
                        f"{key.tag!r} is likely weighted wrongly: Lightning took {guesses.example[0]} for the size"
                        f" of a batch of {guesses.example[1]} samples. That is right only if the value is a mean over"
                        f" those {guesses.example[0]} entries, such as atoms or tokens."
                    )
                    if guesses.reader in (None, _BY_LOADER):
                        fix = self.advice.in_words(key, f"log {key.name!r} with a `batch_size` that is {_BY_LOADER}")
                    else:
                        fix = self.advice.with_batch_size(key, guesses.reader or "", whole_call=True)
                    finding = self.finding(key, message, fix, event.published.get(key), self.if_alone(right))
                    yield self.for_counters(key, finding)


def _weighted_by_guess(signature: CallSignature) -> Reduction | None:
    return REDUCTIONS[signature.key.reduction] if signature.infers_size and signature.key.on_epoch else None


class _Guesses:
    """Follows one dataloader's batches, and sums what the right weights would change."""

    def __init__(self, loader: Any, changes: Totals) -> None:
        self.changes = changes
        nominal = attribute_or_none(loader, "batch_size")
        # With batch_size=1 the data set often yields whole batches.
        self._nominal = nominal if isinstance(nominal, int) and nominal > 1 else None
        try:
            self._samples = len(loader.sampler) if self._nominal else None
        except Exception:  # an iterable has no length, and says so in its own way
            self._samples = None
        self.reader: str | None = None
        self.example = (0, 0)
        self._sizes: set[int] = set()

    @property
    def is_credible(self) -> bool:
        # A count that never varies may be anything, and would weigh all batches alike.
        return self.reader is not None and len(self._sizes) > 1

    def check(self, event: events.BatchEnded) -> bool:
        """False once there is nothing more to learn."""
        guess = event.inferred_size
        if guess is None:
            return event.batch_idx < 8 or self.reader is not None
        expected = self._nominal
        if expected and self._samples is not None:
            expected = min(expected, self._samples - event.batch_idx * expected)
        if self.reader is None:
            if guess == expected:
                self._sizes = {expected}
                return True
            if event.batch_idx and not (self._samples and guess == self._nominal):
                return False
            self.reader = self._find_reader(event.batch, guess, expected)
            if self.reader is None:
                return False
        size = expected if self.reader == _BY_LOADER else _counts(event.batch).get(self.reader, (None,))[0]
        if size is None or (self._samples is not None and size != expected):
            return False
        if len(self._sizes) < 2:
            self._sizes.add(size)
        if size != guess:
            self.example = int(guess), size
            self.changes.add([replace(values, size=size - guess) for values in event.values])
        return True

    def _find_reader(self, batch: object, guess: float, expected: int | None) -> str | None:
        if _targets_agree(batch, guess):
            return None
        counts = _counts(batch).items()
        if expected is None:
            return next((path for path, (count, telling) in counts if telling and count != guess), None)
        is_graph = self._samples is not None and any("edge" in path for path, _ in batch_parts(batch))
        fitting = sorted(
            ((not telling, path) for path, (count, telling) in counts if count == expected), key=lambda c: c[0]
        )
        if is_graph and (not fitting or fitting[0][0]):
            return _BY_LOADER
        # A tuple's length can equal the batch size by chance, so the top-level length comes last.
        return min(fitting, key=lambda c: (c[0], c[1] == "len(batch)"))[1] if fitting else None
