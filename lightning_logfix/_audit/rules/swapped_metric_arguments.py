"""The rule about a Metric that gets its predictions and targets the wrong way round."""

import inspect
import warnings
from collections import Counter
from typing import NamedTuple, TypeGuard

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_logfix._audit import names
from lightning_logfix._audit.fixes import add_reset_or_swap_arguments
from lightning_logfix._audit.observe.base import Findings
from lightning_logfix._audit.observe.first_update import FirstUpdate, Update
from lightning_logfix._audit.rule import Rule
from lightning_logfix._batches.contents import parts_of
from lightning_logfix._torchmetrics import state as metric_state
from lightning_logfix._torchmetrics.value_in_result import memory_of
from lightning_logfix._types import events
from lightning_logfix._types.keys import Key, Location
from lightning_logfix._utils.access_paths import code_for
from lightning_logfix._utils.random_state import random_state_kept


class _Pair(NamedTuple):
    """Copies of the arguments of an update that may be swapped."""

    metric: Metric
    first: Tensor
    second: Tensor
    is_swapped: Tensor  # the first is a part of the batch, and the second is not
    stack: list[Location]


class SwappedArguments(Rule):
    """A Metric is given the targets first, and the predictions second.

    That is scikit-learn's order, and torchmetrics has the other. It turns precision into recall, and gives another
    R2. LogFix looks at an epoch's first update. It reports one whose `preds` are a part of the batch and whose
    `target` is not, if exchanging them changes the result.
    """

    name = "swapped-arguments"
    bad = "self.r2.update(y, preds)"
    good = "self.r2.update(preds, y)"
    _TRIES = 3  # on one batch, both orders may give the same result by chance
    _MOST_ELEMENTS = 10_000_000

    def start(self) -> None:
        self._listening: list[FirstUpdate] = []
        self._pairs: dict[bool, list[_Pair]] = {True: [], False: []}
        self._tries: Counter[tuple[bool, int | None, int]] = Counter()  # by stage, dataloader and Metric
        self._loader: int | None = None

    def on_batches_start(self, event: events.BatchesStarted) -> None:
        self.close()
        self._loader = event.loader
        for metric in self.metrics.metrics.values() if not event.at.sanity else ():
            slot = event.at.training, event.loader, id(metric)
            if self._tries[slot] < self._TRIES and self.name not in self.options.ignore:
                self._tries[slot] += self._TRIES  # only a suspect gets another try
                if _takes_preds_first(metric):
                    self._listening.append(FirstUpdate(metric))
        self.watches_batches = bool(self._listening)

    def on_batch(self, event: events.BatchEnded) -> None:
        listening, self._listening, self.watches_batches = self._listening, [], False
        updates = [(listener.metric, listener.take()) for listener in listening]
        parts = {code_for(path): part for path, part in parts_of(event.batch) if _is_plain(part)}
        for metric, update in updates:
            if update and (pair := self._pair(metric, update, parts)):
                self._pairs[event.training].append(pair)
                self._tries[event.training, self._loader, id(metric)] -= self._TRIES - 1

    def _pair(self, metric: Metric, update: Update, parts: dict[str, Tensor]) -> _Pair | None:
        """Copy an update's arguments, or return None if it is seen to be right. Reads nothing from the device."""
        given = dict(zip(("preds", "target"), update.arguments, strict=False)) | update.keywords
        first, second = given.get("preds"), given.get("target")
        if len(given) != 2 or not (_is_plain(first) and _is_plain(second)) or first.requires_grad:
            return None
        if max(first.numel(), second.numel()) > self._MOST_ELEMENTS or any(_is_in(second, p) for p in parts.values()):
            return None
        ours, others = [], []
        for path, part in parts.items():
            if (is_first := _equal(first, part)) is not None:
                # A baseline takes its predictions from the inputs, and may work its target out from a later part.
                rivals = (p for name, p in parts.items() if p.dtype != torch.bool and _follows(name, path, parts))
                if second.requires_grad or all(p.numel() not in (first.numel(), second.numel()) for p in rivals):
                    ours.append(is_first)
            others += [] if (is_second := _equal(second, part)) is None or second.requires_grad else [is_second]
        if not ours:
            return None
        is_swapped = torch.stack([torch.stack(ours).any(), *(~other.to(first.device) for other in others)]).all()
        return _Pair(metric, first.clone(), second.detach().clone(), is_swapped, update.stack)

    def on_epoch_end(self, event: events.EpochEnded) -> Findings:
        pairs, self._pairs[event.at.training] = self._pairs[event.at.training], []
        uses = {use.key: use.origin.metric for use in self.metrics.uses(event.at.training)}
        by_metric: dict[int, list[Key]] = {}
        for key, metric in (uses | self.metrics.results(event.at.training)).items() if pairs else ():
            by_metric.setdefault(id(metric), []).append(key)
        for pair in pairs:
            keys = list(filter(self.is_open, by_metric.get(id(pair.metric), ())))
            if keys and pair.is_swapped and _order_matters(pair):
                path = self.metrics.unit(pair.metric, keys[0])[0]
                message = (
                    f"{keys[0].tag!r} has predictions and targets swapped:"
                    f" `self.{path}` gets a part of the batch as `preds`, and something else as `target`."
                )
                fix = add_reset_or_swap_arguments.with_arguments_swapped(self.fixes, keys[0], path, pair.stack)
                yield self.finding(keys[0], message, fix, event.published.get(keys[0]))

    def close(self) -> None:
        while self._listening:
            self._listening.pop().take()


def _takes_preds_first(metric: Metric) -> bool:
    """Tell whether the Metric is torchmetrics' own, and its `update` takes `preds, target`.

    Its arguments then mean what they are called, and a copy is safe to compute.
    """
    if metric_state.has_users_code(metric) or not metric_state.is_single(metric):
        return False
    return list(inspect.signature(type(metric).update).parameters)[1:3] == ["preds", "target"]


def _is_plain(value: object) -> TypeGuard[Tensor]:
    return type(value) is Tensor and value.layout == torch.strided and not value.is_nested and value.numel() > 1


def _is_in(value: Tensor, part: Tensor) -> bool:
    """Tell whether the value is this part of the batch, or a view of it."""
    return value.device == part.device and memory_of(value) == memory_of(part)


def _equal(value: Tensor, part: Tensor) -> Tensor | None:
    """Tell, as a tensor, whether the value is the part, a view of it, or a copy in another type.

    None if it cannot be.
    """
    if _is_in(value, part):
        return value.new_ones((), dtype=torch.bool)
    if value.numel() != part.numel() or value.device != part.device:
        return None
    return (value.reshape(-1) == part.reshape(-1)).all()


def _follows(path: str, other: str, parts: dict[str, Tensor]) -> bool:
    """Tell whether a part is likelier than the other to hold the targets: by its name, or else as the later one."""
    own, theirs = ((names.has(p, names.TARGETS), list(parts).index(p)) for p in (path, other))
    return own > theirs


def _order_matters(pair: _Pair) -> bool:
    results = []
    with random_state_kept(pair.first.device), warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        try:
            for arguments in ((pair.first, pair.second), (pair.second, pair.first)):
                alone = metric_state.emptied_copy(pair.metric)
                alone.update(*arguments)
                results.append(metric_state.compute_aside(alone))
            torch.testing.assert_close(*results, rtol=1e-3, atol=1e-6, equal_nan=True)
        except Exception:  # with fewer results, the Metric takes only the order that it got
            return len(results) == 2
    return False
