"""Tells from a dataloader's first batches whether its targets are sequences whose numbers of tokens vary."""

from torch import Tensor
from torch.nn import Module

from lightning_logfix._audit import names
from lightning_logfix._audit.observe.base import Watcher
from lightning_logfix._batches import masks
from lightning_logfix._batches.contents import parts_of
from lightning_logfix._torchmetrics.state import modules
from lightning_logfix._types import events
from lightning_logfix._utils.access_paths import code_for

_SHORTEST = 4  # fewer columns are features
_BATCHES, _MOST_ELEMENTS = 8, 2**18

Place = tuple[bool, int | None]  # whether it is training, and the dataloader
Tensors = dict[str, Tensor]  # by the code that reaches each in the batch


class TokenCounts(Watcher):
    """Copies the small tensors of each dataloader's first batches, and reads them once, when a rule asks."""

    name = "sequences in the batches"

    def start(self) -> None:
        self._copies: dict[Place, list[Tensors]] = {}
        self._open: dict[bool, list[Tensors]] = {}
        self._found: dict[Place, str | None] = {}

    def on_batches_start(self, event: events.BatchesStarted) -> None:
        training = event.at.training
        self._open.pop(training, None)
        if not event.at.sanity and (training, event.loader) not in self._copies:
            self._open[training] = self._copies[training, event.loader] = []
        self.watches_batches = bool(self._open)

    def on_batch(self, event: events.BatchEnded) -> None:
        if (copies := self._open.get(event.training)) is None:
            return
        tensors = {code_for(path): part for path, part in parts_of(event.batch) if _is_small(part)}
        has_rows = any(part.ndim == 2 and part.shape[1] > 1 for part in tensors.values())
        copies += [{code: part.detach().clone() for code, part in tensors.items()}] * has_rows
        if not has_rows or len(copies) == _BATCHES:
            del self._open[event.training]
        self.watches_batches = bool(self._open)

    def varying(self, training: bool, loader: int | None) -> str | None:
        """Return the code for a part of the batch whose tokens per sequence vary from batch to batch, or None."""
        if (training, loader) not in self._found and len(copies := self._copies.get((training, loader), [])) > 1:
            module = self.trainer.module
            padding = masks.padding_values(modules(module).values() if isinstance(module, Module) else ())
            batches = [{code: part.cpu() for code, part in tensors.items()} for tensors in copies]
            self._found[training, loader] = _varying(batches, padding)
            copies.clear()
            self._open.pop(training, None)
        return self._found.get((training, loader))


def _is_small(part: object) -> bool:
    if type(part) is not Tensor or part.is_nested or part.is_sparse or part.is_complex():
        return False
    return part.ndim in (1, 2) and 0 < part.numel() <= _MOST_ELEMENTS


def _varying(batches: list[Tensors], padding: list[int]) -> str | None:
    for code in batches[0]:
        # A graph's edges are two rows of integers, whose length varies.
        if names.has(code, {"edge", "edges"}) or not all(code in b and b[code].ndim == 2 for b in batches):
            continue
        parts = [batch[code] for batch in batches]
        counts = [masks.tokens_in(part, padding, "mask" in names.words(code)) for part in parts]
        each = {count / len(part) for count, part in zip(counts, parts, strict=True) if count is not None}
        is_long = max(part.shape[1] for part in parts) >= _SHORTEST
        if (
            None not in counts
            and len(each) > 1
            and is_long
            and _has_sequences_as_targets(code, batches, sum(filter(None, counts)))
        ):
            return code
    return None


def _has_sequences_as_targets(code: str, batches: list[Tensors], tokens: int) -> bool:
    """Tell whether there is a target for each token of this part. A classifier has one for each sequence."""
    columns = {name: [b[name] for b in batches] for name in batches[0] if all(name in b for b in batches)}
    alike = {name for name, parts in columns.items() if _is_as_wide(parts, columns[code])}
    data = [columns[name][0] for name in alike if not all(map(_is_binary, columns[name]))]
    is_mask = names.has(code, {"mask"}) or len(data) > 1 or not all(part.is_floating_point() for part in data)
    if not (data and is_mask):
        return False  # several labels for each sample, and no mask of anything
    if targets := {name for name in columns if names.has(name, names.TARGETS)}:
        return not targets.isdisjoint(alike)
    return not any(_may_be_labels(columns[name], columns[code], tokens) for name in columns.keys() - alike)


def _is_as_wide(parts: list[Tensor], sequences: list[Tensor]) -> bool:
    """Tell whether each has about as many columns, as shifted targets have."""
    return all(
        a.ndim == 2 and a.shape[1] > 1 and abs(a.shape[1] - b.shape[1]) <= 1
        for a, b in zip(parts, sequences, strict=True)
    )


def _is_binary(part: Tensor) -> bool:
    return bool(((part == 0) | (part == 1)).all())


def _may_be_labels(parts: list[Tensor], sequences: list[Tensor], tokens: int) -> bool:
    """Tell whether a part is neither the sequences' lengths or ids, nor other sequences, as in a translation."""
    if parts[0].is_floating_point() or all(map(_is_binary, parts)):
        return parts[0].ndim == 1 or not any(part.shape[1:] != parts[0].shape[1:] for part in parts)
    if parts[0].ndim == 2 and parts[0].shape[1] >= _SHORTEST:
        return False
    values = [value for part in parts for value in part.flatten().tolist()]
    fill_their_rows = all(part.max() == rows.shape[1] for part, rows in zip(parts, sequences, strict=True))
    return not (fill_their_rows or sum(values) == tokens or len(set(values)) == len(values))
