"""Fix mode: draws Lightning's own progress bar on a timer, since each draw reads the device."""

import math
import time
from collections.abc import Callable
from typing import Any

from lightning_logfix._lightning.trainer.view import TrainerView
from lightning_logfix._patching.apply import is_untouched

SECONDS_BETWEEN_DRAWS = 0.1


def stock_bar(view: TrainerView) -> Any:
    """Return the Trainer's bar if it is exactly one of Lightning's two, with no method replaced; else None."""
    bar, stock = view.trainer.progress_bar_callback, view.namespace.root.callbacks
    if type(bar) not in (stock.TQDMProgressBar, stock.RichProgressBar):
        return None
    methods = [name for name in dir(type(bar)) if not name.startswith("__") and callable(getattr(type(bar), name))]
    return bar if all(name not in vars(bar) and is_untouched(getattr(bar, name)) for name in methods) else None


class TimedBar:
    """Says which of the bar's `on_train_batch_end` calls to leave out, and makes up for the last of them."""

    def __init__(self, view: TrainerView, call_hook: Callable[..., None]) -> None:
        self._view, self._call_hook = view, call_hook
        self.start_epoch()

    def start_epoch(self) -> None:
        self.bar = bar = stock_bar(self._view)
        self._owed: int | None = None  # the last batch at which stock would have drawn, if this has not
        self._due_at = -math.inf
        self._is_tqdm = hasattr(bar, "init_train_tqdm")
        self._batches, self._seconds = 1, SECONDS_BETWEEN_DRAWS
        if bar is not None and bar.refresh_rate > 0:
            if hasattr(bar, "_should_update"):
                self._batches = bar.refresh_rate
            else:  # from 2.6 on, the Rich bar's rate is in draws a second
                self._seconds = max(self._seconds, 1 / bar.refresh_rate)

    def skips(self, batch_idx: int) -> bool:
        """Tell whether to leave out the bar's `on_train_batch_end` for this batch."""
        if self.bar is None:
            return False
        if (batch_idx + 1) % self._batches and batch_idx + 1 != self._total():
            return True  # stock would not draw either
        if (now := time.monotonic()) < self._due_at:
            self._owed = batch_idx
            if self._is_tqdm and self.bar.is_enabled:
                self.bar.train_progress_bar.n = batch_idx + 1
            return True
        self._due_at = now + self._seconds
        self._count_up_to(batch_idx)
        return False

    def catch_up(self) -> None:
        """Make up for the last skipped draw, as training pauses or ends."""
        if (batch_idx := self._owed) is not None:
            self._count_up_to(batch_idx)
            self._call_hook(self.bar, "on_train_batch_end", None, None, batch_idx)

    def _total(self) -> object:
        """Return the bar's own total, which `max_steps` may shorten, and which it may lack after a resume."""
        bar = self.bar
        is_shown = self._is_tqdm or (bar.progress is not None and bar.train_progress_bar_id is not None)
        return bar.train_progress_bar.total if is_shown else None

    def _count_up_to(self, batch_idx: int) -> None:
        """Move the Rich bar's count past the skipped draws. Before 2.6, a draw only adds the batches of one refresh."""
        bar, owed, self._owed = self.bar, self._owed, None
        if owed is not None and not self._is_tqdm and hasattr(bar, "_should_update") and bar.progress is not None:
            bar.progress.update(bar.train_progress_bar_id, completed=batch_idx - batch_idx % self._batches)
