"""`writes="background"` on one rank: the training thread packs a write, and the writer's thread does the rest."""

from collections.abc import Mapping

from lightning_logfix._engine.publish.cumsum_over_ranks import Counters
from lightning_logfix._engine.publish.x_axis import XAxis
from lightning_logfix._engine.stages.training import TrainingStage
from lightning_logfix._output.place_and_write_rows import CallbackRows, RowWriter
from lightning_logfix._reduce.device_transfers import Transfer
from lightning_logfix._types.events import Event, StepsWritten


class BackgroundWrite:
    """One write of step values. `write` runs in the writer's thread, on data that training no longer changes."""

    def __init__(
        self, stage: TrainingStage, counters: Counters, writer: RowWriter, beside: Mapping[int, CallbackRows]
    ) -> None:
        self._stage, self._live, self._writer, self._beside = stage, counters, writer, beside
        self._at, self._step = stage.at, stage.step
        parts, self._points = stage.unwritten.hand_over(stage.wanted_steps())
        self._counters, self._nonfinite = counters.copy(), stage.hand_over_nonfinite()
        self._transfer = Transfer([*parts, self._counters.own, self._nonfinite])

    def write(self) -> list[Event]:
        """Fetch the step values and write them. Return the events for the audit."""
        events: list[Event] = []
        self._transfer.finish()
        points, axis = (
            self._counters.in_steps(self._points()),
            XAxis(self._stage.options.x_axis, self._counters, events.append),
        )
        self._writer.write_training_steps(points, axis.of_steps(points, self._beside), self._beside)
        axis.check_course()
        self._counters.own.forget_steps(True, (0, self._step))
        return [*events, StepsWritten(self._at, points, True, self._step)]

    def finish(self, events: list[Event]) -> None:
        """Hand the counters, the counts of NaN and inf, and the events back, in the training thread."""
        stage = self._stage
        with stage.capture.lock:
            self._live.own.adopt(self._counters.own)
            stage.take_back_nonfinite(self._nonfinite)
        stage.report_nonfinite(stage.take_nonfinite())
        for event in events:
            stage.audit.emit(event)
