"""The state of a `MeanMetric`."""

from torch import Tensor
from torchmetrics import MeanMetric, Metric


def is_plain_mean(metric: Metric) -> bool:
    return type(metric).update is MeanMetric.update and type(metric).compute is MeanMetric.compute


def sum_of_values(metric: Metric) -> Tensor:
    """The Metric's own tensor, which its next `update` changes."""
    return getattr(metric, "mean_value" if "mean_value" in metric._defaults else "value")


def sum_of_weights(metric: Metric) -> Tensor:
    return vars(metric)["weight"]
