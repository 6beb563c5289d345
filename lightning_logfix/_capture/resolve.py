"""Checks a `self.log` call and resolves it to a `Key`. Runs once per call site."""

from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from torchmetrics import Metric

from lightning_logfix._capture import location
from lightning_logfix._compat.view import TrainerView
from lightning_logfix._model.errors import nearest, warn
from lightning_logfix._model.key_table import KeyTable
from lightning_logfix._model.keys import Key, Location, is_batch_hook
from lightning_logfix._options import Options
from lightning_logfix._reduce.reductions import REDUCTIONS, reduction_name

_POOLED_UNASKED = ("mean", "min", "max", "rms", "geomean")
_FIXED = ("reduction", "on_step", "on_epoch", "prog_bar", "logger", "sync_dist", "rank_zero_only", "group", "metric")


class Arguments(NamedTuple):
    """A call without its value and `batch_size`. The hot path passes a plain tuple in this order."""

    hook: str
    name: str
    prog_bar: bool
    logger: bool | None
    on_step: bool | None
    on_epoch: bool | None
    reduce_fx: Any
    enable_graph: bool
    sync_dist: bool
    sync_dist_group: Any
    add_dataloader_idx: bool
    metric_attribute: str | None
    rank_zero_only: bool


class Resolver:
    def __init__(self, view: TrainerView, options: Options, table: KeyTable) -> None:
        self._view = view
        self._options = options
        self._table = table
        self._overrides: dict[str, dict[str, Any]] = {}
        self._attributes: dict[int, str] = {}
        self.traced = False  # the call ran inside a compiled graph, so no frame leads to it

    def overrides(self, name: str) -> dict[str, Any]:
        """What `keys=` sets for this name; later patterns win."""
        if name not in self._overrides:
            matches = [given for pattern, given in self._options.keys.items() if fnmatchcase(name, pattern)]
            self._overrides[name] = {argument: value for given in matches for argument, value in given.items()}
        return self._overrides[name]

    def warn_of_unused_patterns(self) -> None:
        names = {key.name for key in self._table if key.root == key.id}
        for pattern in self._options.keys:
            if not any(fnmatchcase(name, pattern) for name in names):
                hint = f"The nearest names are {nearest(pattern.strip('*'), names, 3)}." if names else ""
                warn(f"LogFix(keys=...): the pattern {pattern!r} matched no name logged in this fit. {hint}".strip())

    def key(self, call: Arguments, metric: Metric | None, training: bool, loader: int | None) -> Key:
        view = self._view
        overrides = {name: value for name, value in self.overrides(call.name).items() if name != "batch_size"}
        call = call._replace(**overrides)
        on_step, on_epoch = self._levels(call)
        reduction = reduction_name(call.reduce_fx)
        if reduction is None:
            choices = ", ".join(map(repr, REDUCTIONS))
            raise self.misuse(
                call, f"reduce_fx={call.reduce_fx!r} is unknown. Choose one of {choices}, or log a Metric."
            )
        if "/dataloader_idx_" in call.name and call.add_dataloader_idx:
            raise self.misuse(
                call, "Lightning adds `/dataloader_idx_` itself. Drop it, or pass add_dataloader_idx=False."
            )
        sync_dist = bool(call.sync_dist) and view.world_size > 1
        unasked = self._options.sync == "auto" and is_batch_hook(call.hook) and reduction in _POOLED_UNASKED
        key = Key(
            name=str.__str__(call.name),
            hook=call.hook,
            training=training,
            loader=loader if call.add_dataloader_idx else None,
            reduction=reduction,
            on_step=bool(on_step),
            on_epoch=bool(on_epoch),
            prog_bar=bool(call.prog_bar),
            logger=call.logger is None or bool(call.logger),
            sync_dist=sync_dist,
            rank_zero_only=bool(call.rank_zero_only),
            pools=bool(on_epoch) and metric is None and not call.rank_zero_only and (sync_dist or unasked),
            group=view.group_ranks(call.sync_dist_group),
            metric=None if metric is None else call.metric_attribute or self._attribute(call, metric),
            location=self.locate(call),
        )
        known = self._table.local.get(key.id)
        if known is None:
            if call.logger and not view.trainer.loggers and self._options.fixes:
                warn(f"`self.log({key.name!r}, ..., logger=True)` was called, but the Trainer has no logger.")
            self._table.add(key)
            return key
        if changed := [
            f"{name}: {getattr(known, name)!r}, then {getattr(key, name)!r}"
            for name in _FIXED
            if getattr(known, name) != getattr(key, name)
        ]:
            problem = f"it was called twice with different arguments ({'; '.join(changed)})."
            raise self.misuse(call, f"{problem} Use the same ones, or two names.")
        return known

    def adopt(self, children: list[Key]) -> None:
        """Enter the keys of an expanded Metric result."""
        for key in children:
            if key.id not in self._table.local:
                self._table.add(key)

    def _levels(self, call: Arguments) -> tuple[bool, bool]:
        if self._view.trainer.predicting:
            raise self.misuse(call, "`predict` hooks cannot log. Return the value, or write to `self.logger` directly.")
        if call.hook is None:
            raise self.misuse(call, "it is not managed by the `Trainer` control flow. Log from the top module's hooks.")
        try:
            on_step, on_epoch = self._view.logging_levels(call.hook, call.on_step, call.on_epoch)
        except (self._view.misconfiguration, RuntimeError) as error:
            raise self.refusal(type(error), call, str(error)) from None
        if not on_step and not on_epoch:
            raise self.misuse(call, "on_step=False with on_epoch=False is not useful: it logs nothing. Turn one on.")
        return on_step, on_epoch

    def _attribute(self, call: Arguments, metric: Metric) -> str:
        if id(metric) not in self._attributes:
            self._attributes = {id(found): name for name, found in self._view.metrics().items()}
        if id(metric) not in self._attributes:
            raise self.misuse(
                call,
                "the Metric is not an attribute of the LightningModule. Assign it in `__init__`"
                " (inside an `nn.ModuleDict`, not a plain dict), or pass metric_attribute=.",
            )
        return self._attributes[id(metric)]

    def locate(self, call: Arguments) -> Location | None:
        if self.traced:
            return location.search(self._view.module, call.hook or "", f'"{call.name}"', f"'{call.name}'", ".log")
        return location.caller(self._view.module)

    def misuse(self, call: Arguments, problem: str) -> Exception:
        return self.refusal(self._view.misconfiguration, call, problem)

    def refusal(self, kind: type[Exception], call: Arguments, problem: str) -> Exception:
        hook = f" in `{call.hook}`" if call.hook else ""
        place = self.locate(call)
        return kind(f"`self.log({call.name!r}, ...)`{hook}{f' ({place})' if place else ''}: {problem}")


def note_dtype(key: Key, dtype: torch.dtype | None) -> None:
    """BatchValues the dtypes that stock would publish for a value of this dtype; None is a Python number."""
    default = torch.float64 if torch.get_default_dtype() == torch.float64 else torch.float32
    step = dtype if key.metric is not None or dtype in (torch.float32, torch.float64) else default
    key.step_dtype = str(step).removeprefix("torch.")
    if torch.float64 in (step, default):
        key.epoch_dtype = "float64"


def not_scalar(shape: torch.Size, example: str) -> str:
    if 0 in shape:
        return f"the tensor of shape {tuple(shape)} is empty, but must have a single element. Skip an empty selection."
    return (
        f"the tensor has shape {tuple(shape)}, but must have a single element."
        f' The likely cause is a loss or metric with reduction="none". Reduce it first: `{example}`.'
    )


def check_loss(module: Any, loss: Any) -> None:
    """Refuse a non-scalar loss before autograd does, with the user's line."""
    if isinstance(loss, torch.Tensor) and loss.numel() != 1:
        place = location.search(module, "training_step", "return ")
        where = f" ({place})" if place else ""
        raise ValueError(
            f"The loss returned from `training_step`{where}: {not_scalar(loss.shape, 'return loss.mean()')}"
        )
