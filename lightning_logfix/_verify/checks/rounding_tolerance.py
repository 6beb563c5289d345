"""Decides whether two values really differ, or were only rounded in another way."""

import math
import statistics
from collections.abc import Sequence

import torch

from lightning_logfix._verify.trials.layer_outputs import LayerComparison
from lightning_logfix._verify.trials.recorder import Measurement

_FLOAT32 = 1e-4
_HALF = {torch.bfloat16: 2e-2, torch.float16: 5e-3}
NEGLIGIBLE = 1e-6  # a smaller difference needs a cause, as the value may be nothing but rounding


class Rounding:
    """How far two values of a key may differ by rounding alone.

    The tolerance follows the coarsest dtype that a layer has given or a call has logged. It grows with what the layers
    are seen to round, as kernels may differ with the batch's shape. `repeat` is the same batches with two seeds.
    """

    def __init__(
        self, one: Measurement, others: Sequence[Measurement], repeat: Sequence[Measurement], precision: str
    ) -> None:
        runs = [one, *others]
        dtypes = {dtype for run in runs for dtype in run.layers.dtypes}
        if "16" in precision:
            dtypes.add(torch.bfloat16 if "bf16" in precision else torch.float16)
        self.relative = max((_HALF.get(dtype, _FLOAT32) for dtype in dtypes), default=_FLOAT32)
        self.layers = LayerComparison(
            one.layers, [r.layers for r in others], [r.layers for r in repeat], 2 * self.relative
        )
        self.relative = max(self.relative, min(5 * self.layers.rounding, max(_HALF.values())))
        # Where terms cancel, the error goes by their size, which single batches and small sets show.
        self._scales: dict[str, float] = {}
        for run in runs:
            for key_id, value in run.values.items():
                sizes = [abs(call.value) for call in run.calls.get(key_id, ()) if math.isfinite(call.value)]
                if math.isfinite(scale := statistics.median(sizes or [abs(value)])):
                    self._scales[key_id] = max(scale, self._scales.get(key_id, 0))

    @property
    def is_measured(self) -> bool:
        """Whether the layers were seen to round more than float32 explains."""
        return 5 * self.layers.rounding > _FLOAT32

    def allowed(self, key_id: str, value: float) -> float:
        """Return the largest difference from this value that counts as rounding."""
        return self.relative * self._size(key_id, value)

    def finest(self, key_id: str, value: float) -> float:
        """Return what `allowed` would be in float32.

        In half precision, a gap between the two may or may not be real.
        """
        return _FLOAT32 * self._size(key_id, value)

    def _size(self, key_id: str, value: float) -> float:
        return max(abs(value) if math.isfinite(value) else 0, self._scales.get(key_id, 0) / 10)

    def differ(self, key_id: str, first: float, second: float) -> bool:
        return gap(first, second) > self.allowed(key_id, second)


def is_half(value: float) -> bool:
    """Tell whether float16 or bfloat16 holds this number exactly."""
    return any(torch.tensor(float(value), dtype=dtype, device="cpu").item() == value for dtype in _HALF)


def gap(first: float, second: float) -> float:
    """Return the absolute difference.

    It is 0 for two NaNs or equal infinities, and inf for any other non-finite pair.
    """
    if math.isfinite(first) and math.isfinite(second):
        return abs(first - second)
    return 0 if first == second or (math.isnan(first) and math.isnan(second)) else math.inf
