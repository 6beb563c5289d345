"""The cost of one key in one step, inside a real fit: (step with the keys - step without) / keys."""

from functools import partial

import torch
from harness import Step, compared, in_turn, seconds_per_step


def values(count, device):
    """Made once, so that only the logging is timed. They require grad, as losses do."""
    leaf = torch.rand(count, device=device, requires_grad=True)
    return {f"key{n}": leaf[n] * 1 for n in range(count)}


def log(entries, prog_bar=False, sync_dist=False, batch_size=None, on_step=True):
    def work(module, batch):
        for name, value in entries.items():
            module.log(
                name,
                value,
                on_step=on_step,
                on_epoch=True,
                prog_bar=prog_bar,
                sync_dist=sync_dist,
                batch_size=batch_size,
            )

    return work


def log_dict(entries):
    return lambda module, batch: module.log_dict(entries, on_step=True, on_epoch=True)


def floor(entries):
    def work(module, batch):
        for value in entries.values():
            value.detach().clone()

    return work


def by_hand(entries):
    totals = [torch.zeros_like(value, requires_grad=False) for value in entries.values()]

    def work(module, batch):
        size = len(batch)
        for total, value in zip(totals, entries.values(), strict=True):
            total += value.detach() * size

    return work


def with_objects(entries, make, update):
    objects = [make() for _ in entries]

    def work(module, batch):
        size = len(batch)
        for thing, value in zip(objects, entries.values(), strict=True):
            update(thing, value, size)

    return work


def microseconds(settings, count, works, steps, rounds=None):
    """`works` maps a name to (work, with LogFix, share of the steps).

    Each short fit is paired with a bare stock fit right before it, because the machine's speed drifts.
    """

    def paired(work, logfix, share):
        bare = seconds_per_step(Step(), settings.device, False, steps)
        return (seconds_per_step(Step(work), settings.device, logfix, max(int(steps * share), 1)) - bare) / count * 1e6

    return in_turn({name: partial(paired, *work) for name, work in works.items()}, rounds or settings.rounds)


def cost_per_key(settings):
    tables = []
    for count in (100, 10, 1):
        entries = values(count, settings.device)
        works = {
            "stock": (log(entries), False, {100: 0.05, 10: 0.25, 1: 1}[count]),
            "LogFix": (log(entries), True, 1),
            "LogFix, log_dict": (log_dict(entries), True, 1),
            "floor": (floor(entries), False, 1),
        }
        title = f"Cost per key and step at {count} key{'s' * (count > 1)}"
        against = ["LogFix", "floor"] if count == 100 else ["LogFix"]
        tables.append(compared(title, microseconds(settings, count, works, 200), "µs", against))
    return tables


def peers(settings):
    from ignite.metrics import Average
    from torcheval.metrics import Mean
    from torchmetrics import MeanMetric

    device = torch.device(settings.device)
    entries = values(100, device)
    torchmetrics = with_objects(entries, lambda: MeanMetric().to(device), lambda m, v, n: m.update(v.detach(), n))
    torcheval = with_objects(entries, partial(Mean, device=device), lambda m, v, n: m.update(v.detach(), weight=n))
    works = {
        "LogFix": (log(entries), True, 1),
        "by hand": (by_hand(entries), False, 1),
        "Ignite Average": (
            with_objects(entries, partial(Average, device=device), lambda m, v, n: m.update(v)),
            False,
            1,
        ),
        "torcheval Mean": (torcheval, False, 0.3),
        "torchmetrics MeanMetric": (torchmetrics, False, 0.2),
    }
    return [compared("Peers at 100 keys", microseconds(settings, 100, works, 200), "µs", ["LogFix"])]


def scaling(settings):
    samples = {}
    for count, steps in ((100, 200), (1000, 200), (10_000, 200)):
        works = {f"{count:,} keys": (log(values(count, settings.device)), True, 1)}
        samples.update(microseconds(settings, count, works, steps, max(settings.rounds // 3, 1)))
    return [compared("LogFix's cost per key and step, by the number of keys", samples, "µs", ["100 keys"])]
