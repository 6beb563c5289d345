"""Fix mode: works out the x at which a training step is plotted, by the `x_axis` option."""

from collections.abc import Callable, Iterable

from lightning_logfix._checkpoint.state import Progress
from lightning_logfix._engine.publish.cumsum_over_ranks import Counters
from lightning_logfix._reduce.rank_counters import members, merged
from lightning_logfix._types.counters import SAMPLES, Counter
from lightning_logfix._types.events import AxisFault
from lightning_logfix._types.mesh import Mesh
from lightning_logfix._types.values import Number, StepValue

_MAX_X = 2**63 - 2**32  # loggers store an int64, and a repeated x needs room to move on


def axis_names(x_axis: str) -> list[str]:
    """Return the names of the counters that `x_axis` may mean.

    Users also know a key by its `_step` and `_epoch` names.
    """
    if x_axis == "samples":
        return [SAMPLES]
    return [f"train:{name}" for name in (x_axis, x_axis.removesuffix("_step"), x_axis.removesuffix("_epoch"))]


def _as_x(value: Number) -> int | None:
    return round(value) if abs(value) < _MAX_X else None


def saved_x(x_axis: str, saved: Progress, now: Mesh) -> int | None:
    """Return a checkpoint's x on that axis, or None if it has none."""
    names = [] if x_axis == "step" else axis_names(x_axis)
    values = (merged(members(saved.counters, 0, name, saved.mesh(now))) for name in names)
    return next((_as_x(value) for value in values if value is not None), None)


class XAxis:
    """Turns a step into its x.

    Without a usable value the x is the step, so that no row is lost, and the audit is told.
    """

    def __init__(self, x_axis: str, counters: Counters, report: Callable[[AxisFault], None]) -> None:
        self._is_step, self._names = x_axis == "step", axis_names(x_axis)
        self._counters, self._report = counters, report

    def of_steps(self, points: Iterable[StepValue], others: Iterable[int]) -> dict[int, int]:
        """Return the x of each step in `points` and `others`.

        An x includes what its own step added. On several ranks, they have just exchanged their counters.
        """
        return {step: self._of_step(step) for step in sorted({point.step for point in points}.union(others))}

    def _of_step(self, step: int) -> int:
        if self._is_step:
            return step
        values = (self._counters.value(name, (0, step)) for name in self._names)
        if (value := next((value for value in values if value is not None), None)) is None:
            if self._own() is None and self._newest() is None:
                self._report(AxisFault("missing", step))
            return step
        return self._checked(value, step)

    def now(self, step: int) -> int:
        """Return the x for a row that is written at this step, and covers all the training so far."""
        if self._is_step:
            return step
        if (value := self._newest()) is None:
            if step > 0:
                self._report(AxisFault("missing", step))
            return step
        return self._checked(value, step)

    def check_course(self) -> None:
        """Report if this rank's x values fall, or rise by too little to move the x.

        Call it before a write drops them.
        """
        if not self._is_step and (own := self._own()) is not None:
            for before, after, (_, step) in zip([own.start, *own.values], own.values, own.places, strict=False):
                if before is not None and after < before:
                    self._report(AxisFault("falls", step, before, after))
                    return
                if before is not None and 0 < after - before < 1 and _as_x(after) == _as_x(before):
                    self._report(AxisFault("fraction", step, before, after))
                    return

    def _own(self) -> Counter | None:
        own = self._counters.own.fetch()
        return next((own[name] for name in self._names if name in own), None)

    def _newest(self) -> Number | None:
        return next((value for value in map(self._counters.value, self._names) if value is not None), None)

    def _checked(self, value: Number, step: int) -> int:
        if (x := _as_x(value)) is None:
            self._report(AxisFault("unusable", step, value, value))
        return step if x is None else x
