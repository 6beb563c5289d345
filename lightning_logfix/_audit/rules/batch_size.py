"""The rule about Lightning's guess of the batch size."""

from collections import Counter
from dataclasses import dataclass, field, replace

from torch import Tensor

from lightning_logfix._audit import names
from lightning_logfix._audit.observe.base import Findings
from lightning_logfix._audit.rule import Rule
from lightning_logfix._batches.contents import parts_of
from lightning_logfix._batches.sizes import BatchSizes, likely_samples
from lightning_logfix._reduce.reductions import REDUCTIONS, Reduction
from lightning_logfix._reduce.totals import Totals
from lightning_logfix._types import events
from lightning_logfix._types.edits import FIX_MODE
from lightning_logfix._types.packed_log_calls import CallSignature
from lightning_logfix._types.values import Number, Total
from lightning_logfix._utils.access_paths import code_for
from lightning_logfix._utils.compare_numbers import differs

_TRIES = 3  # epochs in which to look
_PATIENCE = 8  # batches without a key that needs the guess


@dataclass
class _Pass:
    """One pass over a dataloader, with what the numbers of samples would change in each key's total."""

    sizes: BatchSizes
    changes: Totals
    example: tuple[Number, int] | None = None  # a wrong guess, and the number of samples
    counts: set[int] = field(default_factory=set)
    guesses: set[Number] = field(default_factory=set)


class BatchSizeGuess(Rule):
    """A mean is weighted by a batch size that Lightning guessed wrongly.

    Without `batch_size`, Lightning takes the length of the first tensor in the batch. That is the
    sequence length in time-major data, the channels in a list of images, and the nodes in a batch of
    graphs. Fix mode mends a guess that never changes, and audit mode reports it. One that varies may be
    the weight that you want, so you get a hint if the numbers of samples give another mean.
    """

    name = "batch-size-guess"
    varies_with = "batches"
    bad = 'self.log("loss", loss)  # x is (time, batch, features)'
    good = 'self.log("loss", loss, batch_size=x.size(1))'

    def start(self) -> None:
        self._open: dict[bool, _Pass] = {}
        self._ended: dict[bool, list[_Pass]] = {}
        self._tries: Counter[tuple[bool, int | None]] = Counter()

    def on_batches_start(self, event: events.BatchesStarted) -> None:
        place = training, loader = event.at.training, event.loader
        self._open.pop(training, None)
        if not event.at.sanity and (event.from_start or not training) and self._tries[place] < _TRIES:
            self._tries[place] += 1
            if not (sizes := self.trainer.batch_sizes(training, loader, 0)).stacks and not sizes.is_mixed:
                changes = Totals(self.trainer.device, _weighted_by_guess, self.options.nonfinite == "skip")
                self._open[training] = _Pass(sizes, changes)
        self.watches_batches = bool(self._open)

    def on_batch(self, event: events.BatchEnded) -> None:
        if (now := self._open.get(event.training)) is not None and not _follow(now, event):
            del self._open[event.training]
            self.watches_batches = bool(self._open)

    def on_batches_end(self, event: events.BatchesEnded) -> None:
        now = self._open.pop(event.at.training, None)
        # A count that never varies may be anything, and would weigh all batches alike.
        if now is not None and now.example and len(now.counts) > 1:
            self._ended.setdefault(event.at.training, []).append(now)

    def on_epoch_end(self, event: events.EpochEnded) -> Findings:
        for now in self._ended.pop(event.at.training, ()):
            guess, samples = now.example or (0, 0)
            cause = f"Lightning took {guess:g} for the size of a batch of {samples} samples"
            for key, change in now.changes.take_all().items():
                reduction, own = REDUCTIONS[key.reduction], event.totals[key]
                right = reduction.result(Total(own.total + change.total, own.weight + change.weight))
                if not differs(reduction.result(own), right, tolerance=1e-3) or event.has_mended(
                    key, "weight", "result"
                ):
                    continue
                if len(now.guesses) == 1 and now.sizes.usual:
                    message = f"{key.tag!r} is weighted wrongly: {cause}."
                    yield self.finding(key, message, FIX_MODE, event.published.get(key), self.if_alone(right))
                else:
                    yield self.hint(key, f"{key.tag!r} is likely weighted wrongly: {cause}.")


def _weighted_by_guess(signature: CallSignature) -> Reduction | None:
    return REDUCTIONS[signature.key.reduction] if signature.infers_size and signature.key.on_epoch else None


def _follow(now: _Pass, event: events.BatchEnded) -> bool:
    """Compare a batch's guessed size with its samples. Return False once there is nothing more to learn."""
    now.sizes.index += 1
    if (guess := event.inferred_size) is None:
        return event.batch_idx < _PATIENCE or bool(now.guesses)
    samples = now.sizes.samples(event.batch) if now.sizes.usual else likely_samples(event.batch)
    if samples is None or (not now.guesses and guess != samples and _has_a_target_for_each(event.batch, guess)):
        return False
    now.counts.add(samples)
    now.guesses.add(guess)
    if samples != guess:
        now.example = guess, samples
        now.changes.add([replace(values, size=samples - guess) for values in event.values])
    return True


def _has_a_target_for_each(batch: object, guess: Number) -> bool:
    """Tell whether there is one target for each guessed sample, as with packed tokens or the labels of nodes."""
    tensors = {code_for(path): part for path, part in parts_of(batch) if isinstance(part, Tensor) and part.ndim}
    named = [part for code, part in tensors.items() if names.has(code, names.TARGETS)]
    is_graph = any("edge" in code for code in tensors)
    targets = named or ([] if is_graph else list(tensors.values())[1:])
    return any(len(part) == guess and (part.ndim == 1 or is_graph) for part in targets)
