"""One contract for every reduction, on the host, on the device, and on a device without float64."""

import math
import pickle

import numpy as np
import pytest
import torch

from lightning_logfix._reduce.device_transfers import Device
from lightning_logfix._reduce.reductions import REDUCTIONS
from lightning_logfix._reduce.totals import Totals
from lightning_logfix._types.keys import Key
from lightning_logfix._types.packed_log_calls import BatchValues, CallSignature, Layout
from lightning_logfix._types.values import Total

FORMULAS = {
    "mean": lambda x, w: np.average(x, weights=w),
    "sum": lambda x, w: np.sum(x),
    "cumsum": lambda x, w: np.sum(x),
    "min": lambda x, w: np.min(x),
    "max": lambda x, w: np.max(x),
    "last": lambda x, w: x[-1],
    "rms": lambda x, w: np.sqrt(np.average(np.square(x), weights=w)),
    "geomean": lambda x, w: np.exp(np.average(np.log(x), weights=w)),
}
PLACES = {"host": None, "float64": torch.float64, "float32": torch.float32}
every_reduction = pytest.mark.parametrize("name", REDUCTIONS)
every_place = pytest.mark.parametrize("place", PLACES)


def total(name, place, values, sizes, skip=False, chunk=7, first=1):
    dtype = PLACES[place]
    key = Key("k", "training_step", True, None, name, *[False] * 7, None, None, None)
    layout = Layout([CallSignature(key, dtype is not None, "number", False, False, False)])
    totals = Totals(Device(torch.device("cpu"), dtype), lambda signature: REDUCTIONS[name], skip)
    records = [
        BatchValues(
            layout, dtype and torch.tensor([value], dtype=dtype), [] if dtype else [value], [size], 1, order=order
        )
        for order, (value, size) in enumerate(zip(values, sizes, strict=True), first)
    ]
    for start in range(0, len(records), chunk):
        totals.add(records[start : start + chunk])
        totals.fold()
    return totals.take_all().get(key, Total())


@every_reduction
@every_place
def test_parts_merge_to_the_formula(name, place):
    random = np.random.default_rng(0)
    values, sizes = random.uniform(0.5, 9, 40).tolist(), random.integers(1, 9, 40).tolist()
    parts = [total(name, place, values[a:b], sizes[a:b], first=a + 1) for a, b in ((25, 40), (0, 25), (0, 0))]
    merged = REDUCTIONS[name].merge(pickle.loads(pickle.dumps(parts)))
    tolerance = 1e-6 if place == "float32" else 1e-13
    assert REDUCTIONS[name].result(merged) == pytest.approx(FORMULAS[name](values, sizes), rel=tolerance)


@every_reduction
@every_place
def test_nan_is_kept_unless_skipped_or_from_an_empty_batch(name, place):
    def result(sizes, skip):
        return REDUCTIONS[name].result(total(name, place, [2.0, 8.0, math.nan], sizes, skip))

    clean = pytest.approx(FORMULAS[name]([2, 8], [1, 3]))
    assert math.isnan(result([1, 3, 1], skip=False))
    assert result([1, 3, 0], skip=False) == clean
    assert result([1, 3, 1], skip=True) == clean


@every_reduction
@every_place
def test_nothing_left_is_nan(name, place):
    assert math.isnan(REDUCTIONS[name].result(total(name, place, [math.inf], [1], skip=True)))


@pytest.mark.parametrize("chunk", [1, 64])
def test_float32_sums_are_compensated(chunk):
    assert total("sum", "float32", [2.0**24] + [1.0] * 301, [1] * 302, chunk=chunk).total == 2**24 + 301


def test_float32_sum_of_infinity_is_infinite():
    assert total("sum", "float32", [1.0, math.inf, 1.0], [1, 1, 1]).total == math.inf
