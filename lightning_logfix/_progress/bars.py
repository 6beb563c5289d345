"""Progress bars that read the device only when they draw."""

import math
import time
from functools import cache
from typing import TYPE_CHECKING, Any

from lightning_logfix._lightning import namespace
from lightning_logfix._progress.resuming import ResumingBar

if TYPE_CHECKING:
    from lightning.pytorch.callbacks import RichProgressBar as _RichBase
    from lightning.pytorch.callbacks import TQDMProgressBar as _TQDMBase
else:
    _RichBase = _TQDMBase = object  # `bar_classes` adds the namespace's own class


class _Throttle:
    """Lets an action happen at most once in `interval` seconds."""

    def __init__(self, interval: float) -> None:
        if not isinstance(interval, int | float) or not interval >= 0:
            raise ValueError(f"min_interval={interval!r}: expected a number of seconds, zero or more.")
        self._interval = interval
        self._last = -math.inf

    def passes(self) -> bool:
        now = time.monotonic()
        if now - self._last < self._interval:
            return False
        self._last = now
        return True


class _Small(float):
    """A float too small for three decimals, which prints with three significant digits.

    It is still a number, for a subclass that overrides `get_metrics`.
    """

    def __format__(self, spec: str) -> str:
        return super().__format__(".3g" if spec in ("", ".3f") else spec)

    def __round__(self, digits: Any = None) -> Any:
        return self if digits == 3 else super().__round__(digits)  # Lightning 2.0 rounds, and has no `metrics_format`


def _readable(value: object) -> object:
    return _Small(value) if isinstance(value, float) and 0 < abs(value) < 1e-3 else value


class TQDMBar(ResumingBar, _TQDMBase):
    """A `TQDMProgressBar` whose finished epochs show that epoch's values, and which goes on after a resume.

    Args:
        refresh_rate: Draw at most every this many batches; 0 turns the bar off.
        process_position: Lines to offset the bar by.
        leave: Keep each finished epoch's line.
        min_interval: Seconds between draws. A draw is the only time that the bar reads the device.
    """

    def __init__(
        self, refresh_rate: int = 1, process_position: int = 0, leave: bool = False, *, min_interval: float = 0.1
    ) -> None:
        super().__init__(refresh_rate=refresh_rate, process_position=process_position)
        self._keeps_epochs = leave  # the base class has no `leave` before Lightning 2.4
        self._line_is_kept = False
        self._throttle = _Throttle(min_interval)

    def on_train_start(self, *args: Any) -> None:
        self._line_is_kept = False
        super().on_train_start(*args)

    def on_train_epoch_start(self, trainer: Any, *args: Any) -> None:
        if self._line_is_kept:
            self._line_is_kept = False
            self.train_progress_bar = self.init_train_tqdm()
        super().on_train_epoch_start(trainer, *args)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self.is_disabled:
            return
        bar, done = self.train_progress_bar, batch_idx + 1
        bar.n = done
        if done == bar.total or (done % self.refresh_rate == 0 and self._throttle.passes()):
            bar.set_postfix(self.get_metrics(trainer, pl_module))

    def on_validation_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._advance(self.val_progress_bar, batch_idx + 1)

    def on_test_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._advance(self.test_progress_bar, batch_idx + 1)

    def _advance(self, bar: Any, done: int) -> None:
        if self.is_enabled:
            bar.n = done
            if done == bar.total or (done % self.refresh_rate == 0 and self._throttle.passes()):
                bar.refresh()

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        super().on_train_epoch_end(trainer, pl_module)
        if self._keeps_epochs:
            self._line_is_kept = True
            self.train_progress_bar.close()

    def _count_from(self, done: int) -> None:
        bar = self.train_progress_bar
        bar.reset()
        bar.n = bar.initial = done  # tqdm leaves `initial` out of the rate
        bar.refresh()


class RichBar(ResumingBar, _RichBase):
    """A `RichProgressBar` whose finished epochs show that epoch's values, and which goes on after a resume.

    A value below 0.001 is shown with three significant digits, unless the theme has another `metrics_format`.

    Args:
        min_interval: Seconds between reads of the metrics. The other arguments are `RichProgressBar`'s.
    """

    def __init__(self, *args: Any, min_interval: float = 0.1, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._throttle = _Throttle(min_interval)
        self._in_batch_end = False
        self._last_metrics: dict[str, Any] = {}

    def on_train_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self._in_batch_end = True
        try:
            super().on_train_batch_end(*args, **kwargs)
        finally:
            self._in_batch_end = False

    def get_metrics(self, trainer: Any, pl_module: Any) -> dict[str, Any]:
        if trainer.sanity_checking:
            shown = super().get_metrics(trainer, pl_module)
            return {name: value for name, value in shown.items() if name not in trainer.progress_bar_metrics}
        if not self._in_batch_end or self._throttle.passes():
            self._last_metrics = super().get_metrics(trainer, pl_module)
        return {name: _readable(value) for name, value in self._last_metrics.items()}

    def _count_from(self, done: int) -> None:
        if self.progress is None or self.train_progress_bar_id is None:
            return
        # Before Lightning 2.6 `refresh_rate` is a number of batches, and each draw adds that many.
        if hasattr(self, "_should_update") and done != self.train_progress_bar.total:
            done -= done % int(self.refresh_rate)
        self.progress.reset(self.train_progress_bar_id, completed=done)


@cache
def bar_classes(lightning: namespace.Namespace) -> tuple[type[TQDMBar], type[RichBar]]:
    """Build the tqdm and the Rich bar class for `lightning.pytorch` or `pytorch_lightning`.

    Lightning finds its bar by `isinstance`, so each of the two needs classes of its own.
    """
    module = "lightning_logfix" if lightning is namespace.preferred() else "lightning_logfix.pytorch_lightning"
    stock = lightning.root.callbacks

    def build(name: str, ours: type, base: type) -> Any:
        return type(name, (ours, base), {"__module__": module, "__doc__": ours.__doc__})

    return (
        build("LogFixProgressBar", TQDMBar, stock.TQDMProgressBar),
        build("LogFixRichProgressBar", RichBar, stock.RichProgressBar),
    )
