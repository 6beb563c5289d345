"""A subclass of the Trainer's logger connector, through which the loops report their events."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any, Protocol

from lightning_logfix._output.place_and_write_rows import Row


class LoopEvents(Protocol):
    """The methods of a run that the logger connector calls."""

    def follow(self, action: Callable[..., object], *args: object) -> None: ...
    def start_batch(self, batch: object, loader: int | None) -> None: ...
    def end_batch(self) -> None: ...
    def end_step(self) -> None: ...
    def end_batches(self) -> None: ...
    def end_loaders(self) -> None: ...
    def end_epoch_hooks(self) -> None: ...
    def hook_results(self) -> Row: ...
    def write_epoch(self) -> None: ...
    def end_evaluation(self) -> None: ...
    def refresh(self, bar: bool) -> None: ...
    def note_fetch(self, entries: Mapping[str, object]) -> None: ...


class _Events:
    """LogFix's versions of the connector's methods that the loops call. Each passes its event on to the run."""

    logfix_run: LoopEvents
    logfix_loader_at: int  # 2.0 passes the batch's index first

    def on_batch_start(self, batch: object, *args: int | None, **named: int | None) -> None:
        self.logfix_run.start_batch(batch, next(iter(args[self.logfix_loader_at :]), named.get("dataloader_idx")))

    def on_batch_end(self) -> None:
        self.logfix_run.end_batch()

    def update_train_step_metrics(self) -> None:
        self.logfix_run.end_step()

    def update_eval_step_metrics(self, *args: object, **kwargs: object) -> None:
        self.logfix_run.end_step()

    def epoch_end_reached(self) -> None:
        self.logfix_run.end_batches()

    def _evaluation_epoch_end(self) -> None:
        self.logfix_run.end_loaders()

    def on_epoch_end(self) -> None:
        self.logfix_run.end_epoch_hooks()

    def update_eval_epoch_metrics(self) -> Row:
        return self.logfix_run.hook_results()

    def log_eval_end_metrics(self, *args: object, **kwargs: object) -> None:
        self.logfix_run.write_epoch()

    def update_train_epoch_metrics(self) -> None:
        self.logfix_run.write_epoch()

    def reset_results(self) -> None:
        self.logfix_run.end_evaluation()


REPLACED = {name: method for name, method in vars(_Events).items() if callable(method) and not name.startswith("__")}


@cache
def connector_class(stock: Any, replaces_stock: bool, passes_batch_idx: bool) -> type:
    """Subclass the logger connector, so that it reports to the run. In audit mode each method first runs stock's."""

    def __reduce_ex__(self: object, protocol: int) -> tuple[object, ...]:
        # A copy of the Trainer is not running, so it gets the stock connector.
        return object.__new__, (stock,), {name: v for name, v in vars(self).items() if not name.startswith("logfix_")}

    members: dict[str, object] = {"logfix_stock": stock, "logfix_loader_at": int(passes_batch_idx)}
    if replaces_stock:
        members |= {name: _refreshed(name) for name in ("callback_metrics", "logged_metrics", "progress_bar_metrics")}
        members |= {**REPLACED, "should_reset_tensors": lambda self, fx: False}
    else:
        members |= {name: _after(getattr(stock, name), method) for name, method in REPLACED.items()}
    for name in ("callback_metrics", "logged_metrics"):
        members[name] = _noted(members.get(name, getattr(stock, name)))
    return type(stock.__name__, (stock,), {**members, "__reduce_ex__": __reduce_ex__})


def _after(stock: Callable[..., object], ours: Callable[..., object]) -> Callable[..., object]:
    def both(self: _Events, *args: object, **kwargs: object) -> object:
        result = stock(self, *args, **kwargs)
        self.logfix_run.follow(partial(ours, self, *args, **kwargs))
        return result

    return both


def _noted(inner: Any) -> property:
    """Wrap a property of the connector, so that the run hears of each read of its dict."""

    def read(self: _Events) -> object:
        entries = inner.__get__(self)
        if (run := vars(self).get("logfix_run")) is not None:  # the run may end during another thread's read
            run.note_fetch(entries)
        return entries

    return property(read)


def _refreshed(name: str) -> property:
    """Build a property that has the run bring a dict up to date, and then returns it."""

    def read(self: Any) -> object:
        if (run := vars(self).get("logfix_run")) is not None:
            run.refresh(name == "progress_bar_metrics")
        return getattr(self, f"_{name}")

    return property(read)
