"""Sends the calls of `LightningModule.log` and `log_dict` to LogFix while a run is under way.

For that time Lightning's two functions get the code of the two below, and stay the objects that they were. So LogFix
sits under every override, wrapper and bound reference, whenever it was made, and none of them can keep hold of LogFix.
The code chooses by the module's Trainer, so that other Trainers keep stock's.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from types import FunctionType, MethodType
from typing import Any

from torch import Tensor
from torch.nn import Parameter
from torchmetrics import Metric, MetricCollection

from lightning_logfix._capture.capture import Capture, TracedCall
from lightning_logfix._capture.cuda_graphs import RawCall
from lightning_logfix._capture.dict_values import split
from lightning_logfix._capture.torch_compile_helpers import (
    eager,
    is_first_in_graph,
    is_tracing,
    never_compiled,
    with_changing_ints,
)
from lightning_logfix._lightning.namespace import installed
from lightning_logfix._lightning.patching.original_methods import original
from lightning_logfix._over_epoch import OverEpoch
from lightning_logfix._patch_tools.apply import replace
from lightning_logfix._patch_tools.inventory import Patch
from lightning_logfix._reduce.reductions import for_stock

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


# These two run with the globals of Lightning's module, so they import what they need of this one.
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
    """Stand in for `LightningModule.log`: hand the call to the run's capture, or else to `LogRouter.log`."""
    trainer, hook = self._trainer, self._current_fx_name
    capture = None if trainer is None else getattr(trainer._logger_connector, "logfix_capture", None)
    # fmt: off
    call = (
        hook, name, prog_bar, logger, on_step, on_epoch, reduce_fx, enable_graph, sync_dist,
        sync_dist_group, add_dataloader_idx, metric_attribute, rank_zero_only,
    )
    # fmt: on
    if capture is not None and hook is not None and capture.replaces_stock and not capture.compiling.is_tracing():
        capture.log(call, value, batch_size)
    else:
        from lightning_logfix._lightning.patching.log_routing import ROUTES

        ROUTES[__name__].log(self, capture, call, value, batch_size)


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
    """Stand in for `LightningModule.log_dict`: hand the call to `LogRouter.log_dict`."""
    from lightning_logfix._lightning.patching.log_routing import ROUTES

    options = prog_bar, logger, on_step, on_epoch, reduce_fx, enable_graph, sync_dist, sync_dist_group
    ROUTES[__name__].log_dict(self, dictionary, (*options, add_dataloader_idx), batch_size, rank_zero_only)


STAND_INS: dict[str, Function] = {"log": log, "log_dict": log_dict}
_OPTIONS = log_dict.__code__.co_varnames[2:11]  # from `prog_bar` to `add_dataloader_idx`


class LogRouter:
    """Sends one Lightning package's `log` and `log_dict` calls to stock's code, to a LogFix run, or to both."""

    def __init__(self, module_class: type) -> None:
        self._class = module_class
        self.originals = {name: found for name in STAND_INS if (found := original(module_class, name))}
        self._stock: dict[str, Function] = {}

    def open(self, undo: ExitStack) -> None:
        """Give Lightning's functions LogFix's code, until `undo` closes."""
        for name, function in self.originals.items():
            stock: Function = FunctionType(function.__code__, function.__globals__)
            outer = vars(self._class)[name]
            if _bars_compiling(outer, function):  # as Lightning does after 2.6. It need hold only for stock's code.
                stock = eager(stock)
                replace(Patch.LOG, self._class, name, function, undo)
            self._stock[name] = stock
            replace(Patch.LOG, function, "__code__", STAND_INS[name].__code__, undo)

    @never_compiled
    def log(self, module: Any, capture: Any, call: RawCall, value: object, batch_size: object) -> None:
        """Handle any `log` call but the usual one, which is an uncompiled call by the trained module in fix mode."""
        owner = None
        if (call[0] is None or module._trainer is None) and (holder := _holder_of(module)) is not None:
            capture, owner = holder
            call = (capture.outer._current_fx_name, *call[1:])
        elif capture is None or not capture.replaces_stock:
            if type(value) is OverEpoch:
                self._log_score(module, capture, call, value, batch_size)
                return
            reduce_fx = call[6] if capture is None else for_stock(call[6])
            self._stock["log"](module, call[1], value, *call[2:6], reduce_fx, *call[7:-2], batch_size, *call[-2:])
            if capture is None:
                return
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

    @eager
    def _log_score(self, module: Any, capture: Any, call: RawCall, value: OverEpoch, batch_size: object) -> None:
        """Log a value of `over_epoch` where stock does the logging: in audit mode, or without LogFix."""

        def stock(call: RawCall, value: object) -> None:
            self._stock["log"](module, call[1], value, *call[2:-2], batch_size, *call[-2:])

        if capture is not None:
            capture.log(*capture.log_score(stock, call, value), batch_size)
        else:  # where stock drops any value, it must not refuse this one
            stock(call, 0.0 if module._trainer is None or module._trainer.barebones else value)

    @never_compiled
    def log_dict(
        self, module: Any, dictionary: Any, options: RawCall, batch_size: object, rank_zero_only: bool
    ) -> None:
        """Handle a `log_dict` call.

        The capture takes all entries at once, unless an override, a wrapper, compiled code or a nested module's routing
        has to see each.
        """
        trainer, hook = module._trainer, module._current_fx_name
        capture: Any = None if trainer is None else getattr(trainer._logger_connector, "logfix_capture", None)
        is_own = (hook is not None and trainer is not None) or _holder_of(module) is None
        if is_own and (capture is None or not capture.replaces_stock):
            self._stock["log_dict"](module, dictionary, *options, batch_size, rank_zero_only)
        elif is_own and not is_tracing() and isinstance(dictionary, dict) and self._is_bare(module.log):
            capture.log_dict(hook, (*options, None, rank_zero_only), dictionary, batch_size)
        else:
            named = {name: options[at] for at, name in enumerate(_OPTIONS)}
            # Copying a collection's states would break up its compute groups.
            uncopied = {"copy_state": False} if isinstance(dictionary, MetricCollection) else {}
            for name, value in dictionary.items(**uncopied):
                module.log(name=name, value=value, **named, batch_size=batch_size, rank_zero_only=rank_zero_only)

    def _is_bare(self, method: object) -> bool:
        return type(method) is MethodType and method.__func__ is self.originals.get("log")  # a proxy has it too


def _bars_compiling(outer: object, function: FunctionType) -> bool:
    attributes = vars(outer) if type(outer) is FunctionType else {}
    return "_torchdynamo_disable" in attributes and attributes.get("__wrapped__") is function


# By the name of Lightning's module. Made on import, while the functions are least likely to be hidden.
ROUTES = {
    space.root.LightningModule.__module__: LogRouter(space.root.LightningModule) for space in installed().values()
}


@never_compiled
def _holder_of(module: Any) -> tuple[Any, object] | None:
    """Find the run whose module holds this nested one, and return that run's capture and the module's path.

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


@cache
def results_class(stock: type) -> type:
    """Subclass a loop's result collection, so that its `log` goes to LogFix.

    This catches the calls of a `self.log` that does not go through Lightning's, such as an edited copy of it.
    """

    def log(self: Any, fx: str, name: str, value: object, batch_size: object = None, **given: object) -> None:
        given["logger"] = None if given.get("logger", True) else False  # stock has warned of a missing logger
        options = (given.get(option, default) for option, default in _RESULTS_DEFAULTS.items())
        self.logfix_capture.log((fx, name, *options), value, batch_size)

    def __reduce_ex__(self: Any, protocol: int) -> tuple[object, ...]:
        return stock, (self.training,)  # a copy of the Trainer is not running

    return type(stock.__name__, (stock,), {"log": log, "logfix_stock": stock, "__reduce_ex__": __reduce_ex__})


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
