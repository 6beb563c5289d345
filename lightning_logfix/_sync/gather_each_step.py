"""Gathers the `sync_dist=True` step values in one collective a step, so that a read of them needs none."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor

from lightning_logfix._reduce.batches_to_steps import Selection, Steps, newest, rank_scale, to_tensors
from lightning_logfix._reduce.device_transfers import Device
from lightning_logfix._sync.device_merge import MergePlan
from lightning_logfix._sync.exchange import Exchange
from lightning_logfix._types.keys import Key
from lightning_logfix._types.keys_across_ranks import KeyTable
from lightning_logfix._types.values import StepValue


@dataclass
class GatheredStep:
    """One gather of each rank's newest value of each key: [rank, (value, weight, step + 1, epoch), key]."""

    keys: list[Key]
    gathered: Tensor
    serial: int
    in_dicts: bool = False
    on_bar: bool = False
    merged: tuple[MergePlan, Tensor] | None = None


class SyncedSteps:
    """Gathers the `sync_dist` step values, so that a later read needs no collective. Merging waits for that read."""

    def __init__(self, exchange: Exchange, known: KeyTable, device: Device, skip: bool, keep_all: bool) -> None:
        self._exchange = exchange
        self._known = known
        self._device = device
        self._skip = skip
        self._keep_all = keep_all
        self._agreed_count = 0
        self._planned: tuple[list[Key], int, MergePlan | None] = [], 0, None
        self.keys: list[Key] = []
        self.rounds: list[GatheredStep] = []  # since the last write, or only the newest

    def adopt_agreed_keys(self) -> bool:
        """Take on the synced training keys that all ranks now know, and tell whether any is new."""
        known = len(self.keys)
        if len(self._known.agreed) != self._agreed_count:
            self._agreed_count = len(self._known.agreed)
            self.keys = [key for key in self._known.agreed.values() if key.training and key.shares_steps]
        return len(self.keys) > known

    def share(self, steps: Steps, totals: Callable[[list[Key]], Tensor], step: int, epoch: int) -> None:
        """Gather each rank's newest values, in one collective.

        `totals` gives this rank's part of `cumsum` keys, which counts even if this step has not added to it.
        """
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
        self.rounds.append(GatheredStep(self.keys, self._exchange.gather(local), steps.serial))

    def written(self) -> None:
        """Drop all rounds but the newest, after a write."""
        del self.rounds[:-1]

    def without_synced(self, selection: Selection) -> Selection:
        """Return the part of a selection that the newest round does not cover."""
        if not self.rounds:
            return selection
        ids, serial = {key.id for key in self.rounds[-1].keys}, self.rounds[-1].serial
        return {
            key: (step, samples)
            for key, (step, samples) in selection.items()
            if key.id not in ids or (samples[-1][0].serial > serial and key.reduction != "cumsum")
        }

    def rank_totals(self) -> Iterator[tuple[Key, int, list[float]]]:
        """Yield each `cumsum` key and step that was gathered, with each rank's total."""
        for each in list(self.rounds):
            for column, key in enumerate(each.keys):
                if key.reduction == "cumsum":
                    *totals, step = self._device.read([each.gathered[:, 0, column], each.gathered[0, 2, column]])
                    yield key, int(step) - 1, totals

    def tensors(self) -> tuple[list[Key], Tensor]:
        """Return the newest round's keys and merged values, without reading the device."""
        latest = self.rounds[-1]
        plan = self._plan(latest.keys)
        return [self._known[key.id] for key in plan.logged_keys], self._merged(latest)[0, plan.logged_columns]

    def points(self, rounds: list[GatheredStep]) -> list[StepValue]:
        """Return these rounds' merged values on the host, oldest first. The read does not grow with the ranks."""
        found: dict[tuple[str, int], StepValue] = {}
        numbers = iter(self._device.read([self._merged(each)[1:].T for each in rounds]))
        for each in rounds:
            by_id = {key.id: list(islice(numbers, 4)) for key in self._plan(each.keys).keys}
            for key in each.keys:
                value, weight, step, epoch = by_id[key.id]
                if step:
                    found[key.id, int(step) - 1] = StepValue(key.id, int(step) - 1, int(epoch), 0, value, weight)
        return list(found.values())

    def _plan(self, keys: list[Key]) -> MergePlan:
        made_for, agreements, plan = self._planned
        if plan is None or made_for is not keys or agreements != self._known.agreements:
            plan = MergePlan(keys, self._known, self._exchange.size, self._device)
            self._planned = keys, self._known.agreements, plan
        return plan

    def _merged(self, each: GatheredStep) -> Tensor:
        plan = self._plan(each.keys)
        if each.merged is None or each.merged[0] is not plan:
            each.merged = plan, plan.merge(each.gathered, self._skip)
        return each.merged[1]
