"""`writes="background"` on one rank: a write that the training thread only packs."""

from collections.abc import Mapping

from lightning_logfix._engine.publish.running_totals import Counters
from lightning_logfix._engine.publish.x_axis import XAxis
from lightning_logfix._engine.stages.training import TrainingStage
from lightning_logfix._model.events import Event, StepsWritten
from lightning_logfix._output.writer import CallbackRows, RowWriter
from lightning_logfix._reduce.transfer import Transfer


class BackgroundWrite:
    """`write` runs in the writer's thread, on parts that the training thread no longer changes."""

    def __init__(
        self, stage: TrainingStage, counters: Counters, writer: RowWriter, beside: Mapping[int, CallbackRows]
    ) -> None:
        self._stage, self._live, self._writer, self._beside = stage, counters, writer, beside
        self._at, self._step = stage.at, stage.step
        parts, self._points = stage.unwritten.hand_over(stage.wanted_steps())
        self._counters, self._nonfinite = counters.copy(), stage.hand_over_nonfinite()
        self._transfer = Transfer([*parts, self._counters.own, self._nonfinite])

    def write(self) -> list[Event]:
        """Returns what the audit is to hear."""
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
        """Back in the training thread."""
        stage = self._stage
        with stage.capture.lock:
            self._live.own.adopt(self._counters.own)
            stage.take_back_nonfinite(self._nonfinite)
        stage.report_nonfinite(stage.take_nonfinite())
        for event in events:
            stage.audit.emit(event)
