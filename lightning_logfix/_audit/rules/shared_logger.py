"""A rule about what several Trainers of one process write."""

import math
import weakref
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

from lightning_logfix._audit.observe.base import Findings
from lightning_logfix._audit.rule import Rule
from lightning_logfix._types import events
from lightning_logfix._types.edits import Fix
from lightning_logfix._types.keys import AXIS
from lightning_logfix._types.trainer_records import LoopPosition

_MAX_FITS, _MAX_TAGS = 32, 256
_NEW_LOGGER = Fix(advice="Make a new logger, with a run or a version of its own, for each Trainer.")
Span = tuple[float, float]  # the first and the last x


class _Fit(NamedTuple):
    """What one fit has written through one logger."""

    trainer: object  # a weak reference
    settings: str
    spans: dict[str, Span]


_fits: dict[int, deque[_Fit]] = {}  # by the id of a logger, while it lives


def _fits_of(logger: object) -> deque[_Fit]:
    if id(logger) not in _fits:
        weakref.finalize(logger, _fits.pop, id(logger), None)
    return _fits.setdefault(id(logger), deque(maxlen=_MAX_FITS))


class SharedLogger(Rule):
    """Several Trainers write the same key over the same steps through one logger object.

    Each new Trainer starts at step 0, and a logger object stays with one run. So the folds of a
    cross-validation, or the trials of a sweep, land on one curve. A resume from a checkpoint is exempt.
    """

    name = "shared-logger"
    bad = 'logger = CSVLogger("logs")\nfor fold in folds:\n    Trainer(logger=logger).fit(Model(), fold)'
    good = 'for fold in folds:\n    Trainer(logger=CSVLogger("logs")).fit(Model(), fold)'

    def start(self) -> None:
        self._first_step: int | None = None
        self._unnoted: events.StepsWritten | None = None
        self._own: dict[tuple[int, str], _Fit] = {}
        self._has_written = self._reported = False

    def on_batches_start(self, event: events.BatchesStarted) -> None:
        if event.at.training and self._first_step is None and self.trainer.rank == 0:
            self._first_step = event.at.step

    def on_write(self, event: events.StepsWritten) -> Findings:
        """Note which steps are written. The first write and each epoch's last are enough to span the steps."""
        if event.values and (event.on_schedule or self.options.fixes):
            self._unnoted = event
            if not (self._has_written and event.on_schedule):
                self._has_written = True
                yield from self._note_steps()

    def on_epoch_end(self, event: events.EpochEnded) -> Findings:
        if self._first_step is not None:
            yield from self._note_steps()
            row = {key: number for key, number in event.published.items() if key.logger}
            x = next((number for key, number in row.items() if key.epoch_tag == AXIS), None)
            span = (self._first_step, event.at.step - 1) if x is None else (x, x)
            yield from self._note(event.at, {key.id: (key.epoch_tag, span) for key in row})

    def _note_steps(self) -> Findings:
        write, self._unnoted = self._unnoted, None
        if write is not None and self._first_step is not None:
            spans: dict[str, tuple[str, Span]] = {
                point.key: (key.step_tag, (self._first_step, point.step) if point.x is None else (point.x, point.x))
                for point in write.values
                if (key := self.keys[point.key]).logger
            }
            yield from self._note(write.at, spans)

    def _note(self, at: LoopPosition, written: Mapping[str, tuple[str, Span]]) -> Findings:
        """Record what was written, and report an overlap with another Trainer.

        `written` has each key's tag and span, by the key's id.
        """
        destinations, me = self.trainer.destinations(), self.trainer.identity()
        for logger, settings in destinations:
            fits = _fits_of(logger)
            if (id(logger), settings) not in self._own and len(self._own) < _MAX_FITS:
                fits.append(self._own.setdefault((id(logger), settings), _Fit(me, settings, {})))
            if (own := self._own.get((id(logger), settings))) is None:
                continue
            others = [fit for fit in fits if fit.settings == settings and fit.trainer != me]
            for key_id, (tag, (first, last)) in written.items():
                if tag in (AXIS, "epoch") or (tag not in own.spans and len(own.spans) >= _MAX_TAGS):
                    continue
                known = own.spans.get(tag, (math.inf, -math.inf))
                first, last = own.spans[tag] = min(first, known[0]), max(last, known[1])
                earlier = (fit.spans[tag] for fit in others if tag in fit.spans)
                if self._reported or at.from_checkpoint or not any(a <= last and first <= b for a, b in earlier):
                    continue
                if self.is_open(key := self.keys[key_id]):
                    self._reported = True
                    message = (
                        f"Another Trainer has written {tag!r} over the same steps through this"
                        f" {type(logger).__name__} object, so their values share one curve."
                    )
                    yield self.finding(key, message, _NEW_LOGGER)
