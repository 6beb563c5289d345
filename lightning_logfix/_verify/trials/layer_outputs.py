"""Records each layer's outputs by sample, to measure rounding, and to see whether a batch's samples get mixed."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torchmetrics import Metric

_ENTRIES, _MOST_CALLS = 32, 256  # of each sample's output, and of the calls in a batch
_MOST_ROUNDING = 0.01  # relative to an output's size. TF32 keeps 10 bits.


@dataclass
class LayerOutputs:
    """A part of each layer's output in a run's first batch.

    `dtypes` covers all batches, as autocast shows nowhere else.
    """

    samples: Sequence[object] = ()
    dtypes: set[torch.dtype] = field(default_factory=set)
    rows: dict[tuple[int, int], tuple[torch.Size, Tensor]] = field(default_factory=dict)  # by layer and call
    is_open: bool = True
    _calls: Counter[int] = field(default_factory=Counter)

    def note(self, layer: object, inputs: object, output: object) -> None:
        """Record a layer's output. This is a forward hook."""
        if type(output) is not Tensor or isinstance(layer, Metric):
            return
        self.dtypes.add(output.dtype)
        self._calls[id(layer)] += 1
        has_rows = output.is_floating_point() and output.layout is torch.strided and not output.is_nested
        if self.is_open and has_rows and output.shape[:1] == (len(self.samples),) and len(self.rows) < _MOST_CALLS:
            rows = output.detach().reshape(len(output), -1) if output.numel() else output.new_zeros(len(output), 0)
            kept = rows[:, :: max(1, rows.shape[1] // _ENTRIES)].to("cpu", torch.float64, copy=True)
            self.rows[id(layer), self._calls[id(layer)]] = output.shape[1:], kept


class LayerComparison:
    """Compares the layers' outputs for the same samples in one large batch and in smaller ones.

    `repeat` is the same batches with two seeds.
    """

    def __init__(
        self, one: LayerOutputs, others: Sequence[LayerOutputs], repeat: Sequence[LayerOutputs], tolerance: float
    ) -> None:
        random = {call for call, error in _errors(*repeat) if error > _MOST_ROUNDING / 10}  # as a VAE's decoder is
        worst = max((error for other in others for call, error in _errors(one, other) if call not in random), default=0)
        self.mixes_samples = worst > max(_MOST_ROUNDING, tolerance)
        self.rounding = 0.0 if self.mixes_samples else worst


def _errors(one: LayerOutputs, other: LayerOutputs) -> Iterator[tuple[tuple[int, int], float]]:
    """Yield, for each call of a layer, how far the other's outputs are from those of the same samples in `one`."""
    places = {repr(sample): place for place, sample in enumerate(one.samples)}
    chosen = [places.get(repr(sample), -1) for sample in other.samples]
    for call, (shape, rows) in other.rows.items() if -1 not in chosen else ():
        if call in one.rows and one.rows[call][0] == shape and rows.numel():
            whole = one.rows[call][1].nan_to_num(0, 0, 0)
            error = (rows.nan_to_num(0, 0, 0) - whole[chosen]).square().mean() / whole.square().mean()
            yield call, float(error.sqrt().nan_to_num(0))
