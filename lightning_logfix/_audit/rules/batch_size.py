"""The rule about Lightning's guess of the batch size."""

from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass, replace
from typing import TYPE_CHECKING, Any

from torch import Tensor

from lightning_logfix._audit.rule import Rule, differs, log_line, words
from lightning_logfix._model.batches import BatchValues
from lightning_logfix._reduce.device import fetch
from lightning_logfix._reduce.reductions import REDUCTIONS
from lightning_logfix._reduce.totals import Totals

if TYPE_CHECKING:
    from lightning_logfix._run.stage import Stage

_TARGETS = {"y", "label", "labels", "target", "targets"}
_BY_LOADER = "the number of samples in the batch"


def _parts(batch: Any, path: str = "batch", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """The batch and what is in it, each with the expression that reaches it."""
    yield path, batch
    if isinstance(batch, Mapping):
        children = [(f"{path}[{name!r}]", child) for name, child in batch.items()]
    elif isinstance(batch, list | tuple):
        children = [(f"{path}[{i}]", child) for i, child in enumerate(batch[:8])]
    elif is_dataclass(batch):
        children = [(f"{path}.{field.name}", getattr(batch, field.name)) for field in fields(batch)]
    else:
        return
    for child_path, child in children if depth < 3 else ():
        yield from _parts(child, child_path, depth + 1)


def leading_size(batch: Any) -> int:
    return next((len(part) for _, part in _parts(batch) if isinstance(part, Tensor) and part.ndim), 1)


def _counts(batch: Any) -> dict[str, tuple[int, bool]]:
    """Numbers that could be the batch size, by expression, and whether the structure alone suggests it."""
    counts: dict[str, tuple[int, bool]] = {}
    parts = list(_parts(batch))
    first = next((part for _, part in parts if isinstance(part, Tensor)), None)
    second_axis = first.shape[1] if first is not None and first.ndim > 1 else None
    for path, part in parts:
        if isinstance(part, Tensor):
            if path.endswith("['ptr']"):
                counts[f"len({path}) - 1"] = len(part) - 1, True
            elif part.ndim and part is not first:
                counts[f"len({path})"] = len(part), part.ndim == 1 and len(part) == second_axis
        elif isinstance(graphs := getattr(part, "num_graphs", None), int):
            counts[f"{path}.num_graphs"] = graphs, True
        elif isinstance(part, int) and path.endswith("['num_graphs']"):
            counts[path] = part, True
        elif isinstance(part, list | tuple) and part and len({(type(p), getattr(p, "ndim", 0)) for p in part}) == 1:
            counts[f"len({path})"] = len(part), getattr(part[0], "ndim", 0) == 3
    if second_axis is not None:
        counts[f"{next(path for path, part in parts if part is first)}.size(1)"] = second_axis, False
    return counts


def _targets_agree(batch: Any, guess: float) -> bool:
    """There is one target per guessed sample, as with packed tokens or the labels of nodes."""
    tensors = [(path, part) for path, part in _parts(batch) if isinstance(part, Tensor) and part.ndim]
    named = [part for path, part in tensors if _TARGETS & set(words(path))]
    is_graph = any("edge" in path for path, _ in tensors)
    targets = named or ([] if is_graph else [part for _, part in tensors[1:]])
    return any(len(part) == guess and (part.ndim == 1 or is_graph) for part in targets)


class BatchSizeGuess(Rule):
    """A mean is weighted by a batch size that Lightning guessed wrongly.

    Without `batch_size`, Lightning takes the length of the first tensor in the batch. That is the
    sequence length in time-major data, the channels in a list of images, and the nodes in a batch of
    graphs. LogFix compares the guess with the dataloader's batch size and the batch's structure, and
    reports only if the right weights give another mean.
    """

    name = "batch-size-guess"
    bad = 'self.log("loss", loss)  # x is (time, batch, features)'
    good = 'self.log("loss", loss, batch_size=x.size(1))'

    def start(self) -> None:
        self._guesses: dict[bool, _Guesses] = {}
        self._ended: list[_Guesses] = []

    def batches_started(self, stage: "Stage") -> None:
        if stage.training:
            loaders = self.view.train_loaders
        else:
            loaders = [loader for loader, _ in self.view.evaluation_loaders]
            loaders = loaders if stage.loader is None else loaders[stage.loader : stage.loader + 1]
        self._guesses.pop(stage.training, None)
        if len(loaders) == 1 and not self.in_sanity_check(stage) and not (stage.training and stage.index):
            self._guesses[stage.training] = _Guesses(self, stage, loaders[0])
        self.audit.watch_batches(self, bool(self._guesses))

    def batch(self, stage: "Stage", records: list[BatchValues]) -> None:
        guesses = self._guesses.get(stage.training)
        if guesses is not None and not guesses.check(records):
            del self._guesses[stage.training]
            self.audit.watch_batches(self, bool(self._guesses))

    def batches_ended(self, stage: "Stage") -> None:
        guesses = self._guesses.pop(stage.training, None)
        if guesses is not None and guesses.is_credible:
            self._ended.append(guesses)

    def epoch_ended(self, stage: "Stage") -> None:
        ended = [guesses for guesses in self._ended if guesses.stage is stage]
        self._ended = [guesses for guesses in self._ended if guesses.stage is not stage]
        for guesses in ended:
            for key, change in guesses.corrections().items():
                reduction, own = REDUCTIONS[key.reduction], stage.own_total(key.id)
                right = reduction.result(
                    own._replace(total=own.total + change.total, weight=own.weight + change.weight)
                )
                if differs(reduction.result(own), right, tolerance=1e-3):
                    message = (
                        f"{key.tag!r} is likely weighted wrongly: Lightning took {guesses.example[0]} for the size"
                        f" of a batch of {guesses.example[1]} samples."
                    )
                    size = "num_samples" if guesses.reader == _BY_LOADER else guesses.reader
                    logged = self.audit.published(stage).get(key)
                    self.report(
                        key,
                        message,
                        log_line(key, arguments=f"batch_size={size}"),
                        logged,
                        self.audit.metrics.if_alone(right),
                    )


class _Guesses:
    """Follows one dataloader's batches, and sums what the right weights would change."""

    def __init__(self, rule: Rule, stage: "Stage", loader: Any) -> None:
        self.stage = stage
        self._rule = rule
        nominal = getattr(loader, "batch_size", None)
        # With batch_size=1 the data set often yields whole batches.
        self._nominal = nominal if isinstance(nominal, int) and nominal > 1 else None
        try:
            self._samples = len(loader.sampler) if self._nominal else None
        except (AttributeError, TypeError):
            self._samples = None
        self.reader: str | None = None
        self.example = (0, 0)
        self._sizes: set[int] = set()
        self._changes: list[BatchValues] = []
        self._totals: Totals | None = None

    @property
    def is_credible(self) -> bool:
        # A count that never varies may be anything, and would weigh all batches alike.
        return self.reader is not None and len(self._sizes) > 1

    def check(self, records: list[BatchValues]) -> bool:
        """False once there is nothing more to learn."""
        stage = self.stage
        guess = stage.capture.size
        if guess is None:
            return stage.index < 8 or self.reader is not None
        expected = self._nominal
        if expected and self._samples is not None:
            expected = min(expected, self._samples - stage.index * expected)
        if self.reader is None:
            if guess == expected:
                self._sizes = {expected}
                return True
            if stage.index and not (self._samples and guess == self._nominal):
                return False
            self.reader = self._find_reader(stage.capture.batch, guess, expected)
            if self.reader is None:
                return False
        size = expected if self.reader == _BY_LOADER else _counts(stage.capture.batch).get(self.reader, (None,))[0]
        if size is None or (self._samples is not None and size != expected):
            return False
        if len(self._sizes) < 2:
            self._sizes.add(size)
        if size != guess:
            self.example = int(guess), size
            self._changes += [replace(record, size=size - guess) for record in records]
            if len(self._changes) >= 64:
                self._fold()
        return True

    def _find_reader(self, batch: Any, guess: float, expected: int | None) -> str | None:
        if _targets_agree(batch, guess):
            return None
        counts = _counts(batch).items()
        if expected is None:
            return next((path for path, (count, telling) in counts if telling and count != guess), None)
        is_graph = self._samples is not None and any("edge" in path for path, _ in _parts(batch))
        fitting = sorted(
            ((not telling, path) for path, (count, telling) in counts if count == expected), key=lambda c: c[0]
        )
        if is_graph and (not fitting or fitting[0][0]):
            return _BY_LOADER
        # A tuple's length can equal the batch size by chance, so the top-level length comes last.
        return min(fitting, key=lambda c: (c[0], c[1] == "len(batch)"))[1] if fitting else None

    def _fold(self) -> Totals:
        if self._totals is None:
            run = self._rule.run
            self._totals = Totals(
                run.device,
                lambda s: REDUCTIONS[s.key.reduction] if s.infers_size and s.key.on_epoch else None,
                self.stage.skip,
            )
        self._totals.add(self._changes)
        self._changes = []
        return self._totals

    def corrections(self) -> dict[Any, Any]:
        totals = self._fold()
        totals.fold()
        fetch([totals])
        return totals.take()
