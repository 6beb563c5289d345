"""Tells from a dataloader's first batches whether its targets are sequences whose numbers of tokens vary."""

from torch import Tensor
from torch.nn import Module

from lightning_logfix._audit import names
from lightning_logfix._audit.observe.watcher import Watcher
from lightning_logfix._batches import masks
from lightning_logfix._batches.contents import code_for, parts_of
from lightning_logfix._metrics.state import modules
from lightning_logfix._model import events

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
        counts = [masks.tokens_in(batch[code], padding, "mask" in names.words(code)) for batch in batches]
        each = {count / len(batch[code]) for count, batch in zip(counts, batches, strict=True) if count is not None}
        if None not in counts and len(each) > 1 and _is_as_wide_as_the_targets(code, batches):
            return code
    return None


def _is_as_wide_as_the_targets(code: str, batches: list[Tensors]) -> bool:
    """Tell whether the targets are sequences as long as this part. Those of a classifier of padded inputs are not."""
    targets = [other for other in batches[0] if names.has(other, names.TARGETS)]
    if not targets and not code.endswith("']"):  # in a tuple they come last, or ahead of the lengths
        rows = [other for other, part in batches[0].items() if not _are_lengths(part, batches[0][code])]
        targets = rows[-1:]
    widths = (
        [(batch[code].shape[1], batch[other].shape[1:]) for batch in batches if other in batch] for other in targets
    )
    return not targets or any(all(rest and abs(rest[0] - own) <= 1 for own, rest in pairs) for pairs in widths)


def _are_lengths(part: Tensor, sequences: Tensor) -> bool:
    are_counts = part.ndim == 1 and not part.is_floating_point()
    return are_counts and int(part.min()) > 0 and int(part.max()) == sequences.shape[1]
