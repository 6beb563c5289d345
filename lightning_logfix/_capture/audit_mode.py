"""Audit mode: records a copy of each `self.log` call that stock Lightning has accepted."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torchmetrics import Metric

from lightning_logfix._capture import torch_compile_helpers
from lightning_logfix._capture.capture import Capture
from lightning_logfix._capture.cuda_graphs import RawCall
from lightning_logfix._over_epoch import OverEpoch
from lightning_logfix._types.keys import Key


class AuditCapture(Capture):
    """Records a copy of each call that stock has accepted, for audit mode. It refuses no call, as stock decides."""

    replaces_stock = False
    is_on = True
    # Makes stock's call for a value of `over_epoch`, and returns the call and the Metric to take a copy of.
    log_score: Callable[[Callable[[RawCall, object], None], RawCall, OverEpoch], tuple[RawCall, Metric]]

    @torch_compile_helpers.never_compiled
    def log(self, call: RawCall, value: Any, batch_size: Any) -> None:
        # Reading a DTensor is a collective.
        if self.is_on and not hasattr(type(value), "full_tensor"):
            try:  # noqa: SIM105 - `suppress` would cost as much as the call
                Capture.log(self, call, value, batch_size)
            except Exception:
                pass

    @torch_compile_helpers.eager
    def _search_size(self, key: Key) -> None:
        with suppress(Exception):
            super()._search_size(key)

    @torch_compile_helpers.eager
    def _log_slowly(self, raw: RawCall, value: object, batch_size: object, step_value: object = ...) -> None:
        with suppress(Exception):
            super()._log_slowly(raw, value, batch_size, step_value)
