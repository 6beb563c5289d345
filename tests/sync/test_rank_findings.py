"""Findings that only several ranks can give."""

import logging
from functools import wraps
from unittest import mock

import torch
from support import fit, logs
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from lightning_logfix import LogFixError
from lightning_logfix._audit.rules.ranks import PaddedSamples
from lightning_logfix._known_faults.lab import data


def values_at_the_epochs_end(lab):
    own = [10.0, 20.0, 60.0][lab.rank]

    def epoch_end(self):
        self.log("score", own)
        self.log("equal", 7.0)
        self.log("synced", own, sync_dist=True)
        self.log("first", own, rank_zero_only=True)
        self.log_dict(dict.fromkeys(("epoch_time", "val/seconds", "peak_memory_mb"), own))

    seen = []
    for mode in ("fix", "audit"):
        module = lab.module(validation_step=lambda *_: None, on_validation_epoch_end=epoch_end)
        lab.trainer(logfix={"mode": mode}).validate(module, data(2), verbose=False)
        seen.append((lab.values("score"), [(f.rule, f.key, "sync_dist=True" in f.fix) for f in lab.logfix.findings]))
    return seen


def test_an_epoch_end_value_that_differs_by_rank_is_reported_unless_it_is_meant_to(on_ranks):
    assert on_ranks(values_at_the_epochs_end, 3)[0] == [([10], [("rank-local-value", "score", True)])] * 2


class Holds:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return iter(self.loader)


class Sized(Holds):
    def __len__(self):
        return len(self.loader)


class Forwards(Sized):
    def __getattr__(self, name):
        return getattr(self.loader, name)


class Slotted:
    __slots__ = ("_parts",)

    def __init__(self, loader):
        self._parts = {"loaders": [loader]}

    def __iter__(self):
        yield from self._parts["loaders"][0]


class Stream(Holds, IterableDataset):
    pass


class Subclass(DataLoader):
    def __init__(self, loader):
        super().__init__(range(len(loader)))
        self.inner = loader

    def __iter__(self):
        return iter(self.inner)


class Calls(Holds):
    def __iter__(self):
        return self.loader()


def generator(loader):
    yield from loader


WRAPPERS = {
    "attribute": Holds,
    "with a length": Sized,
    "forwards attributes": Forwards,
    "slots and containers": Slotted,
    "twice": lambda loader: Sized(Sized(loader)),
    "dataset of another loader": lambda loader: DataLoader(Stream(loader), batch_size=None),
    "subclass": Subclass,
    "closure": lambda loader: Calls(lambda: iter(loader)),
    "generator": generator,
    "generator expression": lambda loader: (batch for batch in loader),
    "map": lambda loader: map(torch.clone, loader),
}


def wrapped_loaders(lab):
    def validate(wrap, values, logfix):
        samples = torch.tensor(values)
        loader = wrap(DataLoader(samples, sampler=DistributedSampler(samples, shuffle=False)))
        lab.trainer(logfix=logfix).validate(
            lab.module(validation_step=logs("v", sync_dist=True)), loader, verbose=False
        )
        return round(lab.values("v")[0], 2), [finding.rule for finding in lab.logfix.findings] if logfix else None

    drop, padded, whole = True, [20.0, 10.0, 10.0, 0.0], [20.0, 10.0, 0.0]
    seen = {name: validate(wrap, padded, drop) for name, wrap in WRAPPERS.items()}
    return seen, validate(Sized, padded, False), validate(Sized, whole, drop), validate(lambda x: x, padded, drop)


def test_padding_behind_a_wrapper_is_reported(on_ranks):
    seen, stock, without_padding, unwrapped = on_ranks(wrapped_loaders, 3)[0]
    twice = round((20 + 10 + 10 + 0 + 20 + 10) / 6, 2)
    assert (stock, without_padding, unwrapped) == ((twice, None), (10, []), (10, []))
    assert seen == dict.fromkeys(WRAPPERS, (twice, ["padded-samples"]))


def rule_crashes_on_rank_one(lab):
    @wraps(PaddedSamples.on_epoch_end)
    def break_on_rank_one(self, event):
        if lab.rank == 1:
            raise ZeroDivisionError

    def outcome(**options):
        try:
            fit(lab, logs(), 2, logfix=options)
        except LogFixError as error:
            return str(error)
        return "ends"

    modes = "fix", "audit"
    sound = [outcome(mode=mode, strict=True) for mode in modes]
    expected_fault = mock.patch.object(logging.getLogger("lightning_logfix"), "handlers", [])
    with mock.patch.object(PaddedSamples, "on_epoch_end", break_on_rank_one), expected_fault:
        return sound + [outcome(mode=mode) for mode in modes], [outcome(mode=mode, strict=True) for mode in modes]


def test_a_rule_that_crashes_on_one_rank_fails_strict_on_all(on_ranks):
    refusal = "LogFix(strict=True): the run was not fully checked, as 'padded-samples' failed."
    assert on_ranks(rule_crashes_on_rank_one) == [(["ends"] * 4, [refusal] * 2)] * 2
