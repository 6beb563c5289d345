"""Adapts each Trainer of the script to this machine, and takes over at its first `fit`, `validate` or `test`."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import wraps
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from lightning_logfix._callback import LogFix
from lightning_logfix._command.subprocess_protocol import Places
from lightning_logfix._lightning import namespace
from lightning_logfix._lightning.call_stack import current_frames, module_of
from lightning_logfix._lightning.namespace import Namespace
from lightning_logfix._lightning.trainer import private_attributes
from lightning_logfix._patch_tools.apply import replace, switch_off, wrap
from lightning_logfix._patch_tools.inventory import Patch
from lightning_logfix._types.keys import Location
from lightning_logfix._user_code.user_or_library import is_users_module
from lightning_logfix._verify.isolation.rank_processes import Cluster, connect
from lightning_logfix._verify.isolation.side_effects import ExternalCallBlocked
from lightning_logfix._verify.isolation.silent_loggers import discarding_logger
from lightning_logfix._verify.isolation.snapshot import Snapshot
from lightning_logfix._verify.trials.largest_batch import describe

_LEFT_OUT = ("ProgressBar", "ModelSummary", "Timer", "LearningRateFinder", "BatchSizeFinder", "SaveConfigCallback")
_LAST_HOOKS = ("on_train_end", "on_fit_end", "on_test_end", "teardown", "on_exception")  # they save and upload
_PREFIXES = {"train": ("training", "train"), "validate": ("validation", "val"), "test": ("test", "test")}
_FACTS = "_logfix_facts"


@dataclass
class Job:
    """The script's first call: its Trainer, its module and its data."""

    lightning: Namespace
    folder: Path
    trainer: Any
    module: Any
    stage: str  # "fit", "validate" or "test"
    datamodule: Any
    loaders: dict[str, object]  # by stage: "train", "validate" or "test"
    loading: dict[str, Any]  # the call's `weights_only`, if it has one
    checkpoint: object  # its `ckpt_path`
    places: Places
    notes: list[str] = field(default_factory=list)
    logfix: LogFix | None = None  # the script's own, which is taken out of the Trainer

    def has_step(self, stage: str) -> bool:
        return self._is_overridden(f"{_PREFIXES[stage][0]}_step", self.module)

    def can_run(self, stage: str) -> bool:
        """Tell whether the module has the stage's step, and there is data for it."""
        hook, owners = f"{_PREFIXES[stage][1]}_dataloader", (self.datamodule, self.module)
        has_data = stage in self.loaders or any(self._is_overridden(hook, o) for o in owners if o is not None)
        return has_data and self.has_step(stage)

    def _is_overridden(self, hook: str, owner: object) -> bool:
        return self.lightning.module("utilities.model_helpers").is_overridden(hook, owner)

    def snapshot(self) -> Snapshot:
        """Save the state of the module and the callbacks."""
        stock = self.lightning.root
        foreign = stock.Trainer, stock.loggers.Logger, stock.LightningDataModule, LogFix
        (saved := Snapshot([self.module, *self.trainer.callbacks], [], foreign)).copy_values()
        return saved

    def run(self, stage: str, **arguments: object) -> Any:
        """Call Lightning's own method, past any override that has already led here."""
        methods, loaders = self.lightning.root.Trainer, self.loaders
        if stage == "train":
            return methods.fit(
                self.trainer, self.module, loaders.get("train"), loaders.get("validate"), self.datamodule
            )
        data = {"dataloaders": loaders[stage]} if stage in loaders else {"datamodule": self.datamodule}
        return getattr(methods, stage)(self.trainer, self.module, verbose=False, **data, **arguments)


def install(folder: Path, on_cpu: bool, take_over: Callable[[Job], NoReturn]) -> None:
    """Patch the Trainers of both of Lightning's packages, until one is called."""
    undo = ExitStack()

    def patch(lightning: Namespace, name: str, ours: Callable[..., object]) -> None:
        stock = getattr(lightning.root.Trainer, name)
        helpers = f"{lightning.name}.tuner.", "lightning_logfix._verify."

        @wraps(stock)
        def around(*args: object, **kwargs: object) -> object:
            if any(module_of(frame).startswith(helpers) for frame in current_frames()):
                return stock(*args, **kwargs)  # `lr_find` and `verify` are parts of the script's set-up
            return ours(lightning, stock, *args, **kwargs)

        replace(Patch.COMMAND, lightning.root.Trainer, name, around, undo)

    def init(lightning: Namespace, stock: Callable[..., None], trainer: Any, **given: Any) -> None:
        arguments, notes = _for_this_machine(given, on_cpu)
        if not given.get("barebones") and (logger := given.get("logger")) not in (False, [], ()):
            count = len(logger) if isinstance(logger, list | tuple) else 1
            arguments["logger"] = [discarding_logger(lightning, folder) for _ in range(count)]
        places = _where_made(given.get("callbacks"))
        stock(trainer, **arguments)
        vars(trainer)[_FACTS] = notes, places, _is_distributed(given)

    def call(lightning: Namespace, stock: Callable[..., object], *args: Any, **kwargs: Any) -> NoReturn:
        undo.close()
        take_over(_job(lightning, folder, stock.__name__, inspect.signature(stock).bind(*args, **kwargs).arguments))

    for lightning in namespace.installed().values():
        patch(lightning, "__init__", init)
        for name in ("fit", "validate", "test"):
            patch(lightning, name, call)
        replace(Patch.COMMAND, lightning.module("tuner.tuning").Tuner, "scale_batch_size", _own_batch_size, undo)


def _own_batch_size(
    tuner: object, model: object, *args: object, batch_arg_name: str = "batch_size", **given: object
) -> object:
    """Stand in for `Tuner.scale_batch_size`, which would fill this machine's memory. The size stays as it is."""
    owners = [model, *args, *given.values()]
    sizes = (getattr(o, batch_arg_name, None) or getattr(o, "hparams", {}).get(batch_arg_name) for o in owners)
    return next(filter(None, sizes), None)


def _for_this_machine(given: dict[str, Any], on_cpu: bool) -> tuple[dict[str, Any], list[str]]:
    """Return a Trainer's arguments for one device that is here, and a note if it has asked for more."""
    asked = {
        name: given[name] for name in ("accelerator", "devices", "num_nodes", "strategy", "precision") if name in given
    }
    wants_cpu = given.get("accelerator") == "cpu"
    accelerator = "cuda" if torch.cuda.is_available() and not (wants_cpu or on_cpu) else "cpu"
    ours = {"accelerator": accelerator, "devices": 1, "num_nodes": 1, "strategy": "auto"}
    if accelerator == "cpu" and not wants_cpu and "16" in str(given.get("precision")):
        ours["precision"] = "32-true"  # most CPUs are slow in half precision, or cannot do it
    same = {"accelerator": ("auto", "gpu" * (accelerator == "cuda")), "devices": ("auto", "1", [0])}
    differing = [
        f"{name}={value if isinstance(value, str | int | list) else type(value).__name__}"
        for name, value in asked.items()
        if value not in (None, ours.get(name, value), *same.get(name, ()))
    ]
    where = "the CPU" if accelerator == "cpu" else "one GPU"
    note = f"The script asks for {', '.join(differing)}. It was checked on {where}, in one process."
    dropped = {"plugins": None, "sync_batchnorm": False, "profiler": None, "fast_dev_run": False, "max_time": None}
    return {**given, **ours, **dropped}, [note] if differing else []


def _is_distributed(given: dict[str, Any]) -> bool:
    """Tell whether a Trainer with these arguments may have a process group: it does not ask for just one device."""
    is_one_device = str(given.get("devices") or "auto") in ("auto", "1", "[0]") and given.get("num_nodes", 1) == 1
    return not (is_one_device and given.get("strategy") in (None, "auto"))


def _where_made(callbacks: object) -> Places:
    frames = (f for f in current_frames() if is_users_module(module_of(f)) and f.f_code.co_name != "__init__")
    line = next((Location(f"{frame.f_code.co_filename}:{frame.f_lineno}") for frame in frames), None)
    return Places(line, "none" if callbacks is None else "list" if hasattr(callbacks, "__len__") else "one")


def _job(lightning: Namespace, folder: Path, stage: str, given: dict[str, Any]) -> Job:
    trainer, datamodule = given["self"], given.get("datamodule")
    module = getattr(given.get("model"), "_orig_mod", given.get("model")) or trainer.lightning_module
    if not isinstance(module, lightning.root.LightningModule):
        raise TypeError(f"`{stage}` needs a LightningModule of {lightning.name}, but got a {type(module).__name__}")
    names = {"train_dataloaders": "train", "val_dataloaders": "validate", "dataloaders": stage}
    loaders = {names[name]: given[name] for name in names if given.get(name) is not None}
    for name in [name for name in loaders if isinstance(loaders[name], lightning.root.LightningDataModule)]:
        datamodule = loaders.pop(name)
    loading = {"weights_only": given["weights_only"]} if given.get("weights_only") is not None else {}
    notes, places, is_distributed = vars(trainer).pop(_FACTS, ([], Places(), False))
    if is_distributed and dist.is_available() and not dist.is_initialized():
        connect(Cluster(1, folder, patience=60, timeout=0), rank=0)  # for the script's own collectives and samplers
    places = places._replace(module=_own_class(module, lightning))
    job = Job(
        lightning, folder, trainer, module, stage, datamodule, loaders, loading, given.get("ckpt_path"), places, notes
    )
    _tame_callbacks(job)
    return job


def _own_class(module: Any, lightning: Namespace) -> tuple[str, str] | None:
    """Return the file and name of the user's class that is nearest to LightningModule, if it can add a callback."""
    base = lightning.root.LightningModule
    own = [kind for kind in type(module).__mro__ if issubclass(kind, base) and is_users_module(kind.__module__)]
    if own and type(module).configure_callbacks is base.configure_callbacks:
        with suppress(OSError, TypeError):  # it has no file
            return inspect.getfile(own[-1]), own[-1].__name__
    return None


def _tame_callbacks(job: Job) -> None:
    """Keep the callbacks that can matter to a logged value, and stop them from saving or ending the run."""
    trainer, module = job.trainer, job.module
    trainer.strategy.connect(module)
    module.trainer = trainer
    private_attributes.attach_module_callbacks(trainer)
    switch_off(Patch.COMMAND, module, ["configure_callbacks"])
    switch_off(Patch.COMMAND, trainer, ["save_checkpoint"])
    job.logfix = next((callback for callback in trainer.callbacks if isinstance(callback, LogFix)), None)
    trainer.callbacks = [
        callback
        for callback in trainer.callbacks
        if not (isinstance(callback, LogFix) or any(base.__name__ in _LEFT_OUT for base in type(callback).__mro__))
    ]
    hooks = [name for name in dir(job.lightning.root.Callback) if name.startswith("on_") or name == "setup"]
    for callback in trainer.callbacks:
        if isinstance(callback, job.lightning.root.callbacks.ModelCheckpoint):
            callback.dirpath = str(job.folder)
        for hook in hooks:
            if getattr(type(callback), hook) is not getattr(job.lightning.root.Callback, hook):
                wrap(Patch.COMMAND, callback, hook, _contained(callback, hook, job.notes), None)
    for owner in filter(None, (module, job.datamodule, *trainer.callbacks)):
        switch_off(Patch.COMMAND, owner, [hook for hook in _LAST_HOOKS if hasattr(owner, hook)])


def _contained(callback: object, hook: str, notes: list[str]) -> Callable[..., None]:
    """A hook may need a checkpoint file, a logger or a server, which these runs do not have."""

    def around(stock: Callable[..., object], *args: object, **kwargs: object) -> None:
        try:
            stock(*args, **kwargs)
        except ExternalCallBlocked:
            pass
        except Exception as error:
            start = f"{type(callback).__name__}.{hook} was skipped"
            notes.extend(
                [f"{start}, as it fails here with {describe(error)}."] * (not any(n.startswith(start) for n in notes))
            )

    return around
