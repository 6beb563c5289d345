"""Fix mode: draws Lightning's own progress bar on a timer. A draw is slow, and in training it reads the device."""

import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

from lightning_logfix._lightning.trainer.view import TrainerView
from lightning_logfix._patch_tools.apply import is_untouched

SECONDS_BETWEEN_DRAWS = 0.1
Loop = Literal["train", "val", "test"]  # as the bars name their parts
Place = Sequence[int]  # a batch's index, and its dataloader's if there are several
_HOOKS: dict[Loop, str] = {"train": "on_train_batch_end", "val": "on_validation_batch_end", "test": "on_test_batch_end"}


class _Owed(NamedTuple):
    """The draws in a row that stock would have made, and the batch of the last."""

    draws: int
    loop: Loop
    place: Place


def stock_bar(view: TrainerView) -> Any:
    """Return the Trainer's bar if it is exactly one of Lightning's two, with no method replaced; else None."""
    bar, stock = view.trainer.progress_bar_callback, view.namespace.root.callbacks
    if type(bar) not in (stock.TQDMProgressBar, stock.RichProgressBar):
        return None
    methods = [name for name in dir(type(bar)) if not name.startswith("__") and callable(getattr(type(bar), name))]
    return bar if all(name not in vars(bar) and is_untouched(getattr(bar, name)) for name in methods) else None


class TimedBar:
    """Says which of the bar's batch hooks to leave out, and makes up for the last draw that it has left out."""

    def __init__(self, view: TrainerView, call_hook: Callable[..., None]) -> None:
        self._view, self._call_hook = view, call_hook
        # By hook: each gets the hook's arguments, and returns the bar if it is to be left out of that call.
        self.skips: dict[str, Callable[..., object]] = {
            hook: partial(self._skips_end, loop) for loop, hook in _HOOKS.items()
        }
        self.skips |= dict.fromkeys(("on_validation_batch_start", "on_test_batch_start"), self._skips_start)
        self.start_epoch()

    def start_epoch(self) -> None:
        self.bar = bar = stock_bar(self._view)
        self._is_tqdm = hasattr(bar, "init_train_tqdm")
        self._batches, self._seconds = 1, SECONDS_BETWEEN_DRAWS
        if bar is not None and bar.refresh_rate > 0:
            if hasattr(bar, "_should_update"):
                self._batches = bar.refresh_rate
            else:  # from 2.6 on, the Rich bar's rate is in draws a second
                self._seconds = max(self._seconds, 1 / bar.refresh_rate)
        self.start_loop()

    def start_loop(self) -> None:
        self._owed: _Owed | None = None
        self._due_at = dict.fromkeys(_HOOKS, -math.inf)
        self._loader: object = None

    def _skips_start(self, batch: object, index: int, loader: int = 0) -> object:
        """Return the bar, except at a dataloader's first batch: only there does its start hook act."""
        is_same, self._loader = loader == self._loader, loader
        return self.bar if is_same else None

    def _skips_end(self, loop: Loop, outputs: object, batch: object, *place: int) -> object:
        """Return the bar, unless it is to draw at the end of this batch."""
        if self.bar is None or (loop == "val" and self._view.trainer.sanity_checking):
            return None
        done, skipped = place[0] + 1, self._owed.draws if self._owed else 0
        if done % self._batches and done != self._total(loop):
            return self.bar  # stock would not draw either
        if (now := time.monotonic()) < self._due_at[loop]:
            self._owed = _Owed(skipped + 1, loop, place)
            if loop == "train" and self._is_tqdm and self.bar.is_enabled:
                self.bar.train_progress_bar.n = done
            return self.bar
        self._due_at[loop] = now + self._seconds
        self._count(loop, skipped)
        return None

    def catch_up(self) -> None:
        """Make up for the last skipped draw, as training pauses or a dataloader ends."""
        if self._owed is not None:
            draws, loop, place = self._owed
            self._count(loop, draws - 1)
            self._call_hook(self.bar, _HOOKS[loop], None, None, *place)

    def _total(self, loop: Loop) -> object:
        """Return the bar's own total, which `max_steps` may shorten, and which it may lack after a resume."""
        if self._is_tqdm:
            return getattr(self.bar, f"{loop}_progress_bar").total
        task = self._task(loop)
        return None if task is None else self.bar.progress.tasks[task].total

    def _task(self, loop: Loop) -> int | None:
        return None if self.bar.progress is None else getattr(self.bar, f"{loop}_progress_bar_id")

    def _count(self, loop: Loop, draws: int) -> None:
        """Add skipped draws to the Rich bar's count. Before 2.6, a draw only adds the batches of one refresh."""
        self._owed = None
        is_behind = draws and not self._is_tqdm and hasattr(self.bar, "_should_update")
        if is_behind and (task := self._task(loop)) is not None:
            self.bar.progress.update(task, advance=draws * self._batches)
