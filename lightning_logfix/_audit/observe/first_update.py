"""Notes the arguments of a Metric's next `update`, for the rules about what a Metric is given."""

import sys
from contextlib import ExitStack
from traceback import walk_stack
from typing import NamedTuple

from torchmetrics import Metric

from lightning_logfix._patch_tools.apply import StandIn
from lightning_logfix._patch_tools.inventory import Patch
from lightning_logfix._types.keys import Location
from lightning_logfix._utils.compile_tracing import is_tracing


class Update(NamedTuple):
    """One call of `update`."""

    arguments: tuple[object, ...]
    keywords: dict[str, object]
    stack: list[Location]  # the innermost line first


class FirstUpdate(StandIn):
    """Notes what a Metric's `update` is first given, until `take`."""

    def __init__(self, metric: Metric) -> None:
        self.metric, self._undo = metric, ExitStack()
        self._update: Update | None = None
        super().__init__(Patch.METRIC_CALLS, metric, "update", self._undo)

    def __call__(self, *args: object, **kwargs: object) -> object:
        if not is_tracing() and self._update is None:
            stack = [Location(f"{frame.f_code.co_filename}:{line}") for frame, line in walk_stack(sys._getframe(1))]
            self._update = Update(args, kwargs, stack)
        return self.method(*args, **kwargs)

    def take(self) -> Update | None:
        """Stop listening, and return the first call if there was one."""
        self._undo.close()
        return self._update
