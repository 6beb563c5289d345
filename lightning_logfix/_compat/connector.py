"""A subclass of the Trainer's logger connector that reports the loops' events to the run."""

from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_logfix._run.run import Run

# Stock's methods that take no part in fix mode, or that only pass a call on, by the event they stand for.
_EVENTS: dict[str, Callable[["Run"], Any]] = {
    "on_batch_end": lambda run: run.active.end_batch(),
    "update_train_step_metrics": lambda run: run.training.end_step(),
    "update_eval_step_metrics": lambda run: run.evaluation.end_step(),
    "epoch_end_reached": lambda run: run.active.end_batches(),
    "_evaluation_epoch_end": lambda run: run.evaluation.end_loaders(),
    "on_epoch_end": lambda run: run.active.end_epoch_hooks(),
    "update_eval_epoch_metrics": lambda run: run.evaluation.hook_results(),
    "log_eval_end_metrics": lambda run: run.evaluation.write_epoch(),
    "update_train_epoch_metrics": lambda run: run.training.write_epoch(),
    "reset_results": lambda run: run.end_evaluation(),
}
REPLACED = (*_EVENTS, "on_batch_start")
_VIEWS = ("callback_metrics", "logged_metrics", "progress_bar_metrics")


@cache
def connector_class(stock: Any, fixes: bool, passes_batch_idx: bool) -> type:
    members: dict[str, Any] = {name: _event(stock, name, fixes) for name in _EVENTS}

    def on_batch_start(self: Any, batch: Any, *args: Any, **kwargs: Any) -> None:
        if not fixes:
            stock.on_batch_start(self, batch, *args, **kwargs)
        rest = args[passes_batch_idx:]
        self.logfix_run.active.start_batch(batch, rest[0] if rest else kwargs.get("dataloader_idx"))

    def __reduce_ex__(self: Any, protocol: int) -> tuple[Any, ...]:
        # A copy of the Trainer is not running, so it gets the stock connector.
        state = {name: value for name, value in vars(self).items() if not name.startswith("logfix_")}
        return object.__new__, (stock,), state

    members.update(on_batch_start=on_batch_start, __reduce_ex__=__reduce_ex__)
    if fixes:
        members.update({name: _view(name) for name in _VIEWS}, should_reset_tensors=lambda self, fx: False)
    return type(stock.__name__, (stock,), members)


def _event(stock: Any, name: str, fixes: bool) -> Callable[..., Any]:
    tell = _EVENTS[name]
    stock_method = getattr(stock, name)

    def replace(self: Any, *args: Any, **kwargs: Any) -> Any:
        return tell(self.logfix_run)

    def accompany(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = stock_method(self, *args, **kwargs)
        tell(self.logfix_run)
        return result

    return replace if fixes else accompany


def _view(name: str) -> property:
    def read(self: Any) -> dict[str, Any]:
        self.logfix_run.active.refresh(bar=name == "progress_bar_metrics")
        return getattr(self, f"_{name}")

    return property(read)
