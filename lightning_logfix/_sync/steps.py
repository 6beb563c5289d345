"""Step values with `sync_dist=True`: one collective a step, whatever the number of keys."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_logfix._model.key_table import KeyTable
from lightning_logfix._model.keys import Key
from lightning_logfix._model.values import StepValue
from lightning_logfix._reduce.device import Device
from lightning_logfix._reduce.reductions import REDUCTIONS
from lightning_logfix._reduce.step_values import merge_step_values
from lightning_logfix._reduce.steps import Selection, Steps, newest, rank_scale, reduce_rows, to_tensors
from lightning_logfix._sync.exchange import Exchange


@dataclass
class Round:
    """Each rank's newest value of each key: [rank, (value, weight, step + 1, epoch), key]."""

    keys: list[Key]
    gathered: Tensor
    serial: int
    in_dicts: bool = False
    on_bar: bool = False


class SyncedSteps:
    """Gathers the values, so that a later read needs no collective. Merging waits for that read."""

    def __init__(self, exchange: Exchange, known: KeyTable, device: Device, skip: bool, keep_all: bool) -> None:
        self._exchange = exchange
        self._known = known
        self._device = device
        self._skip = skip
        self._keep_all = keep_all
        self._agreed_count = 0
        self.keys: list[Key] = []
        self.rounds: list[Round] = []  # since the last write, or only the newest

    def adopt_agreed_keys(self) -> bool:
        """True if there are new ones."""
        known = len(self.keys)
        if len(self._known.agreed) != self._agreed_count:
            self._agreed_count = len(self._known.agreed)
            self.keys = [key for key in self._known.agreed.values() if key.training and key.shares_steps]
        return len(self.keys) > known

    def share(self, steps: Steps, totals: Callable[[list[Key]], Tensor], step: int, epoch: int) -> None:
        """`totals` gives this rank's part of `cumsum` keys, which counts even if this step has not added to it."""
        device = self._device
        columns = {key.id: column for column, key in enumerate(self.keys)}
        local = device.zeros(4, len(columns))
        if selection := newest(steps.recent, lambda key: key.id in columns and key.reduction != "cumsum"):
            keys, values = to_tensors(selection, device, self._skip)
            facts = [(rank_scale(calls), at.x + 1, at.epoch) for at, calls in map(selection.__getitem__, keys)]
            rows = torch.cat((values[:1], device.upload(facts).T))
            rows[1] *= values[1]
            local[:, device.index([columns[key.id] for key in keys])] = rows
        if counted := [key for key in self.keys if key.reduction == "cumsum"]:
            rows = torch.cat((totals(counted)[None], device.upload([(1, step + 1, epoch)] * len(counted)).T))
            local[:, device.index([columns[key.id] for key in counted])] = rows
        if not self._keep_all:
            self.rounds.clear()
        self.rounds.append(Round(self.keys, self._exchange.gather(local), steps.serial))

    def written(self) -> None:
        del self.rounds[:-1]

    def without_synced(self, selection: Selection) -> Selection:
        """The part of a selection that has no value from all ranks."""
        if not self.rounds:
            return selection
        ids, serial = {key.id for key in self.rounds[-1].keys}, self.rounds[-1].serial
        return {
            key: (step, samples)
            for key, (step, samples) in selection.items()
            if key.id not in ids or (samples[-1][0].serial > serial and key.reduction != "cumsum")
        }

    def rank_totals(self) -> Iterator[tuple[Key, int, list[float]]]:
        """Each `cumsum` key and step that was gathered, with each rank's total."""
        for each in list(self.rounds):
            for column, key in enumerate(each.keys):
                if key.reduction == "cumsum":
                    *totals, step = self._device.read([each.gathered[:, 0, column], each.gathered[0, 2, column]])
                    yield key, int(step) - 1, totals

    def tensors(self) -> tuple[list[Key], Tensor]:
        """The newest round's merged values, with no host read."""
        keys, gathered = self.rounds[-1].keys, self.rounds[-1].gathered
        alike: dict[tuple[str, tuple[int, ...]], list[int]] = {}
        for column, key in enumerate(keys):
            members = self._known.members(key, self._exchange.size)
            if any(key.id in self._known.orders.get(rank, ()) for rank in members) if key.group else True:
                alike.setdefault((key.reduction, tuple(members)), []).append(column)
        parts = [gathered.new_empty(0)]
        for (name, ranks), columns in alike.items():
            values, weights, steps, _ = gathered[self._device.index(ranks)][..., self._device.index(columns)].unbind(1)
            # A rank whose value is older stands aside as an empty batch.
            stale = (steps < steps.amax(0)) | (steps == 0)
            values, weights = values.masked_fill(stale, torch.nan), weights.masked_fill(stale, 0)
            parts.append(reduce_rows(REDUCTIONS[name], values, weights, self._skip)[0])
        return [self._known[keys[c].id] for columns in alike.values() for c in columns], torch.cat(parts)

    def points(self, rounds: list[Round]) -> list[StepValue]:
        """The merged values on the host, oldest first."""
        found: dict[tuple[str, int], StepValue] = {}
        numbers = iter(self._device.read([each.gathered.permute(2, 0, 1) for each in rounds]))
        for each in rounds:
            for key in each.keys:
                by_rank = [[next(numbers) for _ in range(4)] for _ in range(self._exchange.size)]
                rows = [by_rank[rank] for rank in self._known.members(key, self._exchange.size)]
                last = max(step for _, _, step, _ in rows)
                parts = [StepValue(key.id, int(s) - 1, int(e), 0, v, w) for v, w, s, e in rows if s == last and s]
                if parts:
                    found[key.id, parts[0].step] = merge_step_values(key, parts, self._skip)
        return list(found.values())
