"""Notes what a Metric's `update` is given, for a short while."""

import sys
from traceback import walk_stack
from typing import NamedTuple

from torchmetrics import Metric

from lightning_logfix._capture.dynamo import is_tracing
from lightning_logfix._metrics.state import remove_stand_in
from lightning_logfix._model.keys import Location


class Update(NamedTuple):
    """One call."""

    arguments: tuple[object, ...]
    keywords: dict[str, object]
    stack: list[Location]  # the innermost line first


class FirstUpdate:
    """Stands in for `update` until `take`. A copy or a pickle of a Metric leaves that attribute out."""

    def __init__(self, metric: Metric) -> None:
        self.metric, self.method = metric, metric.update
        self.__wrapped__ = self.method  # for `inspect.signature`
        self._update: Update | None = None
        vars(metric)["update"] = self

    def __call__(self, *args: object, **kwargs: object) -> object:
        if not is_tracing() and self._update is None:
            stack = [Location(f"{frame.f_code.co_filename}:{line}") for frame, line in walk_stack(sys._getframe(1))]
            self._update = Update(args, kwargs, stack)
        return self.method(*args, **kwargs)

    def take(self) -> Update | None:
        """The first call, if there was one."""
        remove_stand_in(self.metric, "update", self)
        return self._update
