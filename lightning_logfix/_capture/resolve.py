"""Checks a `self.log` call and resolves it to a `Key`. Runs once per call site."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_logfix._capture import location
from lightning_logfix._capture.key_overrides import Overrides
from lightning_logfix._capture.stateful_tensors import StateHolder
from lightning_logfix._over_epoch import OverEpoch, levels
from lightning_logfix._reduce.reductions import NEAREST_IN_STOCK, REDUCTIONS, reduction_name
from lightning_logfix._types.events import Changed, Emit
from lightning_logfix._types.keys import AXIS, OVER_EPOCH, Key, Location, ends_run, is_batch_hook
from lightning_logfix._types.keys_across_ranks import KeyTable
from lightning_logfix._types.options import Options
from lightning_logfix._types.packed_log_calls import CallSignature, Sizing

_FIXED = ("reduction", "on_step", "on_epoch", "prog_bar", "logger", "sync_dist", "rank_zero_only", "group", "metric")
_FOR_DISPLAY = {"prog_bar", "logger"}


class NestedModulePaths(Protocol):
    """The LightningModules that the trained one holds, by their paths in it."""

    def path_of(self, module: object) -> str | None: ...
    def at(self, path: str) -> object: ...


class LoggingModule(Protocol):
    """The LightningModule that logs, and Lightning's own rules for `self.log`."""

    module: object
    world_size: int
    misconfiguration: type[Exception]
    run: str  # "fit", "validate", "test" or "predict"
    predicting: bool

    @property
    def nested(self) -> NestedModulePaths: ...

    @property
    def steps_over_iterator(self) -> bool:
        """Whether `training_step` takes `dataloader_iter`."""

    def has_logger(self) -> bool: ...
    def logging_levels(self, hook: str, on_step: bool | None, on_epoch: bool | None) -> tuple[bool, bool]: ...
    def batch_size(self, batch: object) -> int: ...
    def metrics(self) -> dict[str, Metric]: ...
    def holders(self) -> list[StateHolder]: ...
    def step_value(self, metric: Metric) -> object: ...
    def is_last_result(self, metric: Metric, value: object) -> object: ...

    def group_ranks(self, group: object) -> list[int] | None: ...


class LogArguments(NamedTuple):
    """The arguments of a `self.log` call, but for the value and `batch_size`.

    The fast path passes a plain tuple in this order.
    """

    hook: str
    name: str
    prog_bar: bool
    logger: bool | None
    on_step: bool | None
    on_epoch: bool | None
    reduce_fx: object
    enable_graph: bool
    sync_dist: bool
    sync_dist_group: object
    add_dataloader_idx: bool
    metric_attribute: str | None
    rank_zero_only: bool
    owner: str = ""  # the path of the nested module that made the call
    whole: str | None = None  # for an entry of a dict, the name that the dict was logged under

    def for_over_epoch(self) -> "LogArguments":
        """Return a copy whose `on_step` and `on_epoch` have the defaults of `over_epoch`."""
        on_step, on_epoch = levels(self.on_step, self.on_epoch)
        return self._replace(on_step=on_step, on_epoch=on_epoch)


class Resolver:
    """Turns a call into its key, or into an error that names the key, the hook and the user's line."""

    def __init__(
        self,
        module: LoggingModule,
        options: Options,
        keys: KeyTable,
        warn: Callable[[str], None],
        emit: Emit = lambda event: None,
    ) -> None:
        self._emit = emit
        self._module = module
        self._pools_unasked = options.sync == "auto"
        self._keys = keys
        self._warn = warn
        self._attributes: dict[int, str] = {}
        self.loader_names: dict[int, str] = {}
        self.overrides = Overrides(options.keys)
        self.has_frames = True  # False for a call from a compiled graph, to which no frame leads

    def key(
        self, call: LogArguments, metric: Metric | type[OverEpoch] | None, training: bool, loader: int | None
    ) -> Key:
        """Check a call and return its key, which is added to the key table if it is new."""
        module, written = self._module, call
        if overrides := self.overrides.of(call.name):
            call = LogArguments._make(overrides.get(name, given) for name, given in call._asdict().items())
        on_step, on_epoch = self._levels(call)
        reduction = reduction_name(call.reduce_fx)
        if reduction is None:
            choices = ", ".join(map(repr, REDUCTIONS))
            raise self.misuse(
                call, f"reduce_fx={call.reduce_fx!r} is unknown. Choose one of {choices}, or log a Metric."
            )
        if reduction == "cumsum" and metric is not None:
            raise self.misuse(call, "reduce_fx='cumsum' adds numbers, and a Metric reduces itself. Log a number.")
        if "/dataloader_idx_" in call.name and call.add_dataloader_idx:
            raise self.misuse(
                call, "Lightning adds `/dataloader_idx_` itself. Drop it, or pass add_dataloader_idx=False."
            )
        sync_dist = bool(call.sync_dist) and module.world_size > 1
        unasked = self._pools_unasked and is_batch_hook(call.hook) and REDUCTIONS[reduction].pools_unasked
        loader = loader if call.add_dataloader_idx else None
        key = Key(
            name=str.__str__(call.name),
            hook=call.hook,
            training=training,
            loader=loader,
            reduction=reduction,
            on_step=bool(on_step),
            on_epoch=bool(on_epoch),
            prog_bar=bool(call.prog_bar),
            logger=call.logger is None or bool(call.logger),
            sync_dist=sync_dist,
            rank_zero_only=bool(call.rank_zero_only),
            pools=bool(on_epoch) and metric is None and not call.rank_zero_only and (sync_dist or unasked),
            group=module.group_ranks(call.sync_dist_group),
            metric=None if metric is None else self._attribute(call, metric),
            location=self.locate(call),
            loader_name=None if loader is None else self.loader_names.get(loader),
            owner=call.owner,
        )
        key.asks_for_sync = bool(call.sync_dist)
        known = self._keys.local.get(key.id)
        if known is None:
            if key.owner and (winner := self._winner_over(key)) is not None:
                self._keys.shadow(key, winner)
                return key
            if call.logger and not module.has_logger():
                self._warn(f"`self.log({key.name!r}, ..., logger=True)` was called, but the Trainer has no logger.")
            self._keys.add(key)
            overridden = self._note_overrides(key, written, overrides)
            key.needs_fix_mode = reduction in NEAREST_IN_STOCK or not set(overridden) <= _FOR_DISPLAY
            if call.whole is not None and not key.owner:
                self._emit(Changed(key.tag, "refused", f"an entry of the dict {call.whole!r}, which stock refuses"))
            return key
        if changed := [
            f"{name}: {getattr(known, name)!r}, then {getattr(key, name)!r}"
            for name in _FIXED
            if getattr(known, name) != getattr(key, name)
        ]:
            problem = f"it was called twice with different arguments ({'; '.join(changed)})."
            raise self.misuse(call, f"{problem} Use the same ones, or two names.")
        known.move_to(loader)
        return known

    def _winner_over(self, key: Key) -> Key | None:
        """Return the key that keeps a nested module from using this name, or None if the name is free."""
        if key.root in self._keys.shadowed:
            return key
        if not {AXIS, "epoch"}.isdisjoint((key.name, key.step_tag, key.epoch_tag)):
            return replace(key, owner="", location=None)
        return self._keys.rival_of(key)

    def _note_overrides(self, key: Key, call: LogArguments, overrides: dict[str, object]) -> list[str]:
        """Report the `keys=` overrides that change what the call means, and return their names."""
        if not overrides:
            return []
        was = call._asdict() | {"reduce_fx": reduction_name(call.reduce_fx), "logger": call.logger is not False}
        with suppress(Exception):  # a call that only the override makes valid
            was["on_step"], was["on_epoch"] = self._levels(call)
        now = overrides | {"reduce_fx": key.reduction, "on_step": key.on_step, "on_epoch": key.on_epoch}
        now["logger"] = key.logger
        idle = {"enable_graph", *(("sync_dist", "sync_dist_group", "rank_zero_only") * (self._module.world_size == 1))}
        if changed := [name for name in overrides if name not in idle and was.get(name) != now[name]]:
            listed = ", ".join(f"{name}={now[name]!r}" for name in changed)
            self._emit(Changed(key.tag, "override", f"overridden by keys: {listed}"))
        return changed

    def adopt(self, children: list[Key]) -> None:
        """Add the keys for the entries of a Metric's vector or dict result to the key table."""
        for key in children:
            if key.id not in self._keys.local and key.root not in self._keys.shadowed:
                self._keys.add(key)

    def _levels(self, call: LogArguments) -> tuple[bool, bool]:
        if self._module.predicting:
            raise self.misuse(call, "`predict` hooks cannot log. Return the value, or write to `self.logger` directly.")
        if call.hook is None:
            raise self.misuse(call, "it is not managed by the `Trainer` control flow. Log from within a hook.")
        if ends_run(call.hook, self._module.run):
            if call.on_step or call.on_epoch is False:
                raise self.misuse(
                    call, "the last step is over, so it has an epoch value only. Drop on_step and on_epoch."
                )
            return False, True
        try:
            on_step, on_epoch = self._module.logging_levels(call.hook, call.on_step, call.on_epoch)
        except (self._module.misconfiguration, RuntimeError) as error:
            raise self.refusal(type(error), call, str(error)) from None
        if not on_step and not on_epoch:
            raise self.misuse(call, "on_step=False with on_epoch=False is not useful: it logs nothing. Turn one on.")
        return on_step, on_epoch

    def _attribute(self, call: LogArguments, metric: Metric | type[OverEpoch]) -> str:
        if metric is OverEpoch:
            return OVER_EPOCH
        if call.metric_attribute:
            return f"{call.owner}.{call.metric_attribute}" if call.owner else call.metric_attribute
        if id(metric) not in self._attributes:
            self._attributes = {id(found): name for name, found in self._module.metrics().items()}
        if id(metric) not in self._attributes:
            raise self.misuse(
                call,
                "the Metric is not an attribute of the LightningModule. Assign it in `__init__`"
                " (inside an `nn.ModuleDict`, not a plain dict), or pass metric_attribute=.",
            )
        return self._attributes[id(metric)]

    def as_metrics_result(self, name: str, value: object) -> str | None:
        """Return advice on what to log in place of a refused vector, if it is the result of a Metric; else None."""
        if not (isinstance(value, Tensor) and value.squeeze().ndim == 1 and value.numel()):
            return None
        for path, metric in self._module.metrics().items():
            if self._module.is_last_result(metric, value):
                return (
                    f"the value has {value.numel()} elements, and is a result of the Metric `{path}`. Log the"
                    f" Metric object itself, which gives each element a key, such as {name + '/0'!r}. Leave out"
                    " `compute()` and `reset()`, as Lightning calls them."
                )
        return None

    def locate(self, call: LogArguments) -> Location | None:
        """Find the user's line that made the call."""
        module = self._module.nested.at(call.owner) if call.owner else self._module.module
        if self.has_frames:
            return location.caller(module or self._module.module)
        name, hook = call.whole or call.name, "forward" if call.owner else call.hook or ""
        return location.search(module, hook, name)

    def misuse(self, call: LogArguments, problem: str) -> Exception:
        """Build Lightning's `MisconfigurationException` for a call; see `refusal`."""
        return self.refusal(self._module.misconfiguration, call, problem)

    def refusal(self, kind: type[Exception], call: LogArguments, problem: str) -> Exception:
        """Build an exception that names the key, the hook, the user's line and the problem."""
        hook = f" in `{call.hook}`" if call.hook else ""
        place = self.locate(call)
        return kind(f"`self.log({call.name!r}, ...)`{hook}{f' ({place})' if place else ''}: {problem}")


def signature_of(key: Key, dtype: torch.dtype | None, value: object, size: object) -> CallSignature:
    """Build a call's `CallSignature`, and note on the key the dtypes that stock would publish.

    A `dtype` of None stands for a Python number.
    """
    default = torch.float64 if torch.get_default_dtype() == torch.float64 else torch.float32
    step = dtype if key.metric is not None or dtype in (torch.float32, torch.float64) else default
    if key.reduction == "cumsum":  # a total soon outgrows float32
        step = torch.float64
    key.step_dtype = str(step).removeprefix("torch.")
    if torch.float64 in (step, default):
        key.epoch_dtype = "float64"
    sizing: Sizing = "implicit" if size is None else "tensor" if isinstance(size, Tensor) else "number"
    integer = isinstance(value, int) if dtype is None else not dtype.is_floating_point
    weighted = (key.on_epoch or key.shares_steps) and key.metric is None and REDUCTIONS[key.reduction].weighted
    on_device = isinstance(value, Tensor) or sizing == "tensor"
    return CallSignature(key, on_device, sizing, dtype is None, integer, infers_size=weighted and size is None)


def check_function(resolver: Resolver, call: LogArguments, value: OverEpoch) -> None:
    """Raise `TypeError` if the first argument of `over_epoch` is not callable."""
    if not callable(value.function):
        problem = f"`over_epoch` got a {type(value.function).__name__} where the function goes."
        raise resolver.refusal(TypeError, call, f"{problem} Write `over_epoch(f, y, preds)`, and do not call `f`.")
