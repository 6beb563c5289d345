"""Carries a best-so-far through a resume.

A best-so-far is a `MaxMetric` or `MinMetric` that lasts, or a `MinMaxMetric`'s records.
"""

import math
from collections.abc import Container, Mapping

import torch
from torch import Tensor
from torchmetrics import MaxMetric, Metric, MinMetric

from lightning_logfix._torchmetrics import state as metric_state

Records = dict[str, dict[str, float]]  # by the Metric's path: its "result", or its "min_val" and "max_val"


def records_of(metrics: Mapping[str, Metric], per_epoch: Container[int]) -> Records:
    """Return each best-so-far's value, for a checkpoint.

    It takes only what `compute` has returned. That covers all ranks, so one rank's checkpoint is enough.
    """
    records = {}
    for path, metric in metrics.items():
        found = metric_state.extras(metric)[""]
        if isinstance(metric, MaxMetric | MinMetric) and id(metric) not in per_epoch:
            found = {"result": metric_state.cached_result(metric)}
        numbers = {name: float(value) for name, value in found.items() if isinstance(value, Tensor)}
        if numbers and metric.sync_on_compute and all(map(math.isfinite, numbers.values())):
            records[path] = numbers
    return records


def put_back(records: Records, metrics: Mapping[str, Metric]) -> set[int]:
    """Restore the records, and return the ids of the Metrics that were still there to take them."""
    taken = set()
    for path in records.keys() & metrics.keys():
        metric, numbers = metrics[path], records[path]
        if isinstance(metric, MaxMetric | MinMetric) and "result" in numbers:
            metric.update(numbers["result"])
        elif numbers.keys() <= metric_state.extras(metric)[""].keys():
            vars(metric).update({name: torch.tensor(number, device=metric.device) for name, number in numbers.items()})
        else:
            continue
        taken.add(id(metric))
    return taken
