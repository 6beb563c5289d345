"""The `log` and `log_dict` that stand in for LightningModule's while a LogFix run is under way.

They sit below any override in a subclass, and choose by the module's Trainer, so that other Trainers keep stock's.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from torch import Tensor
from torch.nn import Parameter
from torchmetrics import Metric, MetricCollection

from lightning_logfix._capture.capture import Capture, TracedCall
from lightning_logfix._capture.cuda_graphs import RawCall
from lightning_logfix._capture.dynamo import eager, is_first_in_graph, is_tracing, never_compiled, with_changing_ints
from lightning_logfix._capture.entries import split
from lightning_logfix._lightning.overhearing import overhear

Function = Callable[..., object]
running: list[Capture] = []  # of the runs in fix mode, the innermost last. A nested module has no other way to them.
_RESULTS_DEFAULTS = {
    "prog_bar": False,
    "logger": True,
    "on_step": False,
    "on_epoch": True,
    "reduce_fx": "mean",
    "enable_graph": False,
    "sync_dist": False,
    "sync_dist_group": None,
    "add_dataloader_idx": True,
    "metric_attribute": None,
    "rank_zero_only": False,
}


def trainer_of(log: object) -> Any:
    """The Trainer of the module that this `log` is bound to, or None."""
    return getattr(getattr(log, "__self__", None), "_trainer", None)


def routed_log(stock: Function) -> Function:
    @never_compiled
    def log(
        self: Any,
        name: str,
        value: object,
        prog_bar: bool = False,
        logger: bool | None = None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: object = "mean",
        enable_graph: bool = False,
        sync_dist: bool = False,
        sync_dist_group: object = None,
        add_dataloader_idx: bool = True,
        batch_size: object = None,
        metric_attribute: str | None = None,
        rank_zero_only: bool = False,
    ) -> None:
        trainer, hook, owner = self._trainer, self._current_fx_name, None
        capture = None if trainer is None else getattr(trainer._logger_connector, "logfix_capture", None)
        if (hook is None or trainer is None) and (holder := _holder_of(self)) is not None:
            capture, owner = holder
            hook = capture.outer._current_fx_name
        elif capture is None or not capture.replaces_stock:
            # fmt: off
            stock(
                self, name, value, prog_bar, logger, on_step, on_epoch, reduce_fx, enable_graph, sync_dist,
                sync_dist_group, add_dataloader_idx, batch_size, metric_attribute, rank_zero_only,
            )
            # fmt: on
            if capture is None:
                return
        # fmt: off
        call = (
            hook, name, prog_bar, logger, on_step, on_epoch, reduce_fx, enable_graph, sync_dist,
            sync_dist_group, add_dataloader_idx, metric_attribute, rank_zero_only,
        )
        # fmt: on
        if is_tracing():
            # Only copies and one assignment enter the graph. `Capture.take_traced` does the rest, outside it.
            keeps_original = capture.watches_state or capture.watches_metrics
            entries = _traced_entries(call if owner is None else (*call, owner), value, batch_size, keeps_original)
            # Each graph starts a list of its own: Dynamo would guard on the length of an older one.
            if is_first_in_graph():
                capture.traced = entries, capture.traced
            else:
                capture.traced[0].extend(entries)
        elif owner is None:
            capture.log(call, value, batch_size)
        else:
            capture.log_nested(owner, call, value, batch_size)

    return log


@never_compiled
def _holder_of(module: Any) -> tuple[Any, object] | None:
    """For a module that no Trainer is calling: the capture of the run whose module holds it, and its path there.

    Compiled code gets the module for a path, and the innermost run. One graph then serves all modules of a class.
    """
    if module.fabric is None:
        for capture in running[::-1]:
            trainer = capture.outer._trainer
            if capture.outer is module:
                break
            if trainer is not None and getattr(trainer._logger_connector, "logfix_capture", None) is capture:
                owner = module if is_tracing() else _path_in(capture, module)
                if owner is not None:
                    return capture, owner
    return None


@eager
def _path_in(capture: Capture, module: object) -> str | None:
    return capture.nested.path_of(module)


def routed_log_dict(stock: Function, log: Function) -> Function:
    @never_compiled
    def log_dict(
        self: Any,
        dictionary: Any,
        prog_bar: bool = False,
        logger: bool | None = None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: object = "mean",
        enable_graph: bool = False,
        sync_dist: bool = False,
        sync_dist_group: object = None,
        add_dataloader_idx: bool = True,
        batch_size: object = None,
        rank_zero_only: bool = False,
    ) -> None:
        trainer, hook = self._trainer, self._current_fx_name
        capture: Any = None if trainer is None else getattr(trainer._logger_connector, "logfix_capture", None)
        is_own = (hook is not None and trainer is not None) or _holder_of(self) is None
        if is_own and (capture is None or not capture.replaces_stock):
            # fmt: off
            stock(
                self, dictionary, prog_bar, logger, on_step, on_epoch, reduce_fx, enable_graph, sync_dist,
                sync_dist_group, add_dataloader_idx, batch_size, rank_zero_only,
            )
            # fmt: on
        elif (
            is_own and not is_tracing() and isinstance(dictionary, dict) and getattr(self.log, "__func__", None) is log
        ):
            # fmt: off
            options = (
                prog_bar, logger, on_step, on_epoch, reduce_fx, enable_graph, sync_dist, sync_dist_group,
                add_dataloader_idx, None, rank_zero_only,
            )
            # fmt: on
            capture.log_dict(hook, options, dictionary, batch_size)
        else:  # an override of `log` must see every entry, and so must the routing of a nested module
            # Copying a collection's states would break up its compute groups.
            uncopied = {"copy_state": False} if isinstance(dictionary, MetricCollection) else {}
            for name, value in dictionary.items(**uncopied):
                # fmt: off
                self.log(
                    name=name, value=value, prog_bar=prog_bar, logger=logger, on_step=on_step, on_epoch=on_epoch,
                    reduce_fx=reduce_fx, enable_graph=enable_graph, sync_dist=sync_dist,
                    sync_dist_group=sync_dist_group, add_dataloader_idx=add_dataloader_idx, batch_size=batch_size,
                    rank_zero_only=rank_zero_only,
                )
                # fmt: on

    return log_dict


@cache
def results_class(stock: type) -> type:
    """Catches calls through a reference to stock's `log` that was bound before the run began."""

    def log(self: Any, fx: str, name: str, value: object, batch_size: object = None, **given: object) -> None:
        given["logger"] = None if given.get("logger", True) else False  # stock has warned of a missing logger
        options = (given.get(option, default) for option, default in _RESULTS_DEFAULTS.items())
        self.logfix_capture.log((fx, name, *options), value, batch_size)

    def __reduce_ex__(self: Any, protocol: int) -> tuple[object, ...]:
        return stock, (self.training,)  # a copy of the Trainer is not running

    return type(stock.__name__, (stock,), {"log": log, "logfix_stock": stock, "__reduce_ex__": __reduce_ex__})


def unrounded(stock: Function) -> Function:
    """For the method by which stock's `log` makes a tensor, which would round a Python number to float32."""

    def to_tensor(self: Any, value: object, name: str) -> object:
        if not is_tracing():
            overhear(self, value, globals())
        results = None if self._trainer is None else self._trainer._results
        return value if hasattr(results, "logfix_capture") else stock(self, value, name)

    return to_tensor


@with_changing_ints
def _traced_entries(call: RawCall, value: object, batch_size: object, keeps_original: bool) -> list[TracedCall]:
    return [_traced_entry(part, entry, batch_size, keeps_original) for part, entry in split(call, value)]


def _traced_entry(call: RawCall, value: object, batch_size: object, keeps_original: bool) -> TracedCall:
    extra = None
    if isinstance(value, Metric):
        extra = _copy(value._forward_cache)
    elif keeps_original and isinstance(value, Tensor):
        # A tensor with a gradient would be one more output of the backward graph.
        extra = (value.detach(),) if value.requires_grad and not isinstance(value, Parameter) else value
    return call, _copy(value), _copy(batch_size), extra


def _copy(value: object) -> object:
    return value.detach().clone() if isinstance(value, Tensor) else value
