"""Weighs each batch of a `MeanMetric` by its samples, where it gets one value a batch and no weight."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torchmetrics import MeanMetric, Metric

from lightning_logfix._torchmetrics import state as metric_state
from lightning_logfix._types.metric_state import MetricState


def is_plain_mean(metric: Metric) -> bool:
    """Tell whether it is a `MeanMetric` whose `update` and `compute` are not overridden."""
    return type(metric).update is MeanMetric.update and type(metric).compute is MeanMetric.compute


def _names(metric: Metric) -> tuple[str, str]:
    return "mean_value" if "mean_value" in metric._defaults else "value", "weight"


def sum_of_values(metric: Metric) -> Tensor:
    """Return a `MeanMetric`'s running sum. It is the Metric's own tensor, which its next `update` changes."""
    return getattr(metric, _names(metric)[0])


def sum_of_weights(metric: Metric) -> Tensor:
    return vars(metric)["weight"]


@dataclass
class _Weights:
    """What turns one `MeanMetric`'s two sums into sums weighed by samples: `unit * sums + extra`.

    So a batch of the usual size costs no work.
    """

    metric: Metric
    updates: int
    unit: int | None  # None until a batch tells, after a checkpoint that has no weights
    extra: Tensor | None = None
    batch: int = -1  # of the last update
    is_uneven: bool = False


class MeanWeights:
    """Tracks the batch sizes behind one stage's `MeanMetric`s. The Metrics stay as they are until `apply`."""

    def __init__(self) -> None:
        self._weights: dict[int, _Weights] = {}

    def add_batch(
        self, values: Sequence[tuple[Metric, object]], batch: int, samples: int | None, usual: int | None
    ) -> None:
        """Note the size of a batch for each Metric that it has updated.

        `values` are those of `MetricCalls.means`. `usual` is the dataloader's batch size.
        """
        for metric, value in values:
            count, weights = metric._update_count, self._weights.pop(id(metric), None)
            if count == 1:
                weights = _Weights(metric, 0, None)
            # After a resume, a batch that runs again may be in the state already.
            if weights is None or weights.batch == batch or count - weights.updates not in (0, 1):
                continue
            if value is None or samples is None:
                continue
            weights.updates, weights.batch, weights.unit = count, batch, weights.unit or usual or samples
            weights.is_uneven |= samples != (usual or weights.unit)
            if samples != weights.unit:
                extra = _sums_of(metric, value) * (samples - weights.unit)
                weights.extra = extra if weights.extra is None else weights.extra + extra
            self._weights[id(metric)] = weights

    def known(self) -> list[int]:
        """Return the ids of the Metrics that have got one value a batch."""
        return list(self._weights)

    def is_uneven(self, metric: Metric) -> bool:
        """Tell whether the Metric's batches had different sizes."""
        return (weights := self._weights.get(id(metric))) is not None and weights.is_uneven

    def weighted(self, metric: Metric, state: MetricState | None = None) -> MetricState | None:
        """Return the Metric's state, or `state`, with each batch weighed by its samples. None if that is not known."""
        weights, count = self._weights.get(id(metric)), state[""]["count"] if state else metric._update_count
        # A checkpoint may come between a batch's update and its end.
        if weights is None or weights.unit is None or count - weights.updates not in ((0, 1) if state else (0,)):
            return None
        part = (state or metric_state.snapshot(metric))[""]
        sums = torch.stack([part["states"][name] for name in _names(metric)]) * weights.unit
        sums = sums if weights.extra is None else sums + weights.extra.to(sums.device)
        return {"": {**part, "states": dict(zip(_names(metric), (entry.clone() for entry in sums), strict=True))}}

    def apply(self, logged: Iterable[int], always: bool) -> None:
        """Put the weights into the Metrics with these ids.

        With `always`, do so even if the batches were equal, because other ranks' or dataloaders' sums will join them.
        """
        done: set[int] = set()
        for weights in [self._weights[known] for known in logged if known in self._weights]:
            metric, is_due = weights.metric, weights.extra is not None or (always and weights.unit != 1)
            if is_due and (state := self.weighted(metric)) is not None:
                # In place and once, because the members of a compute group share these tensors.
                if id(sum_of_weights(metric)) not in done:
                    done.add(id(sum_of_weights(metric)))
                    with torch.inference_mode(sum_of_weights(metric).is_inference()):
                        for name, total in state[""]["states"].items():
                            getattr(metric, name).copy_(total)
                metric_state.forget_result(metric)
                weights.unit, weights.extra = 1, None

    def resume(self, metric: Metric, saved: Sequence[Sequence[float]]) -> None:
        """Continue with a Metric whose state a checkpoint has restored.

        `saved` has the sums, weighed by samples, of each rank that went into it, if they are known.
        """
        weights = self._weights[id(metric)] = _Weights(metric, metric._update_count, None)
        if saved:
            own = torch.stack([getattr(metric, name) for name in _names(metric)])
            weights.unit, weights.extra = 1, own.new_tensor(saved).sum(0) - own


def _sums_of(metric: Metric, value: object) -> Tensor:
    """Return what an update with this value has added to the two sums."""
    like = sum_of_weights(metric)
    number = value.to(like) if isinstance(value, Tensor) else torch.full_like(like, float(value))  # type: ignore[arg-type]
    sums, strategy = torch.stack((number, torch.ones_like(number))), vars(metric)["nan_strategy"]
    if isinstance(strategy, float):
        return sums.nan_to_num(strategy, math.inf, -math.inf)
    return sums.masked_fill(number.isnan(), 0) if strategy in ("warn", "ignore") else sums
