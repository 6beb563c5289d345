"""A run without a logger, whose callbacks a library replaces or wraps, is no trial of the Tuner."""

import math

import pytest
from support import EPOCH_ONLY, L, fit, logs

from lightning_logfix import LogFixError


class Wrapper(L.Callback):
    def __init__(self, inner):
        self.inner = inner

    def teardown(self, *arguments, **named):
        self.inner.teardown(*arguments, **named)


def remove_callbacks(self):
    self.trainer.callbacks = []


def wrap_callbacks(self):
    self.trainer.callbacks = [Wrapper(callback) for callback in self.trainer.callbacks]


@pytest.fixture(params=[remove_callbacks, wrap_callbacks])
def arguments(request):
    return {"module": {"on_fit_start": request.param}, "logger": False}


def test_history_has_the_values_that_stock_publishes(lab, arguments):
    stock = fit(lab, logs(**EPOCH_ONLY), [1, 2, 6], logfix=False, **arguments)
    fit(lab, logs(**EPOCH_ONLY), [1, 2, 6], max_epochs=2, **arguments)
    assert stock.callback_metrics["t"] == 3
    assert lab.logfix.history == {"t": [(0, 2, 3), (1, 5, 3)]}


def test_a_nan_still_stops_the_run(lab, arguments):
    with pytest.raises(LogFixError, match="'t' was NaN or inf, first in epoch 0, batch 1"):
        fit(lab, logs(), [1, math.nan, 6], logfix={"nonfinite": "raise"}, **arguments)
