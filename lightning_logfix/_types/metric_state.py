"""The type of a copy of a Metric's state."""

from typing import Any, TypedDict

from torch import Tensor


class MetricPart(TypedDict):
    """The state of one Metric, without that of the Metrics inside it."""

    count: int  # of updates
    states: dict[str, Any]  # tensors, or lists of what the user's Metric appends
    extras: dict[str, Tensor | int]


MetricState = dict[str, MetricPart]  # by the path of each Metric inside, and "" for the Metric itself
