"""Audit mode: hears of the calls through a reference to stock's `log` that was bound before the run began.

Fix mode takes these from the loops' result collections. In audit mode those stay stock's, and get only rounded values.
"""

import sys
from contextlib import suppress
from types import FrameType
from typing import Any

from lightning_logfix._capture.dynamo import never_compiled
from lightning_logfix._capture.entries import OWNER
from lightning_logfix._capture.resolve import Arguments

_DEPTH = 6  # of frames, enough to get past stock's `log` and any decorator on it


@never_compiled
def overhear(module: Any, value: object, routing: dict[str, object]) -> None:
    """Stock's `log` is about to convert this value. Unless the call came through `routing`, the audit gets it now."""
    with suppress(Exception):  # the audit never ends a run
        capture = module._trainer._logger_connector.logfix_capture
        if capture.replaces_stock:
            return
        frame: FrameType | None = sys._getframe(2)
        log = None
        for _ in range(_DEPTH):
            if frame is None:
                break
            if frame.f_globals is routing:
                return
            if log is None and frame.f_code.co_name == "log":
                log = frame
            frame = frame.f_back
        if log is not None and (given := log.f_locals)["value"] is value:
            call = module._current_fx_name, *(given[name] for name in Arguments._fields[1:OWNER])
            capture.log(call, value, given["batch_size"])
