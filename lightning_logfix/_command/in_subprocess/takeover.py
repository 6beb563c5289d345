"""Patches the Trainer, to take over at the script's first `fit`, `validate` or `test`."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import wraps
from pathlib import Path
from typing import Any, NoReturn

import torch.distributed as dist

from lightning_logfix._command.in_subprocess.disarm_callbacks import disarm_callbacks
from lightning_logfix._command.in_subprocess.first_trainer_call import Job
from lightning_logfix._command.in_subprocess.one_device_arguments import for_this_machine, is_distributed
from lightning_logfix._command.subprocess_protocol import Places
from lightning_logfix._lightning import namespace
from lightning_logfix._lightning.call_stack import current_frames, module_of
from lightning_logfix._lightning.namespace import Namespace
from lightning_logfix._patch_tools.apply import replace
from lightning_logfix._patch_tools.inventory import Patch
from lightning_logfix._types.keys import Location
from lightning_logfix._user_code.user_or_library import is_users_module
from lightning_logfix._verify.isolation.rank_processes import Cluster, connect
from lightning_logfix._verify.isolation.silent_loggers import discarding_logger

_FACTS = "_logfix_facts"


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
        arguments, notes = for_this_machine(given, on_cpu)
        if not given.get("barebones") and (logger := given.get("logger")) not in (False, [], ()):
            count = len(logger) if isinstance(logger, list | tuple) else 1
            arguments["logger"] = [discarding_logger(lightning, folder) for _ in range(count)]
        places = _where_made(given.get("callbacks"))
        stock(trainer, **arguments)
        vars(trainer)[_FACTS] = notes, places, is_distributed(given)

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
    notes, places, has_group = vars(trainer).pop(_FACTS, ([], Places(), False))
    if has_group and dist.is_available() and not dist.is_initialized():
        connect(Cluster(1, folder, patience=60, timeout=0), rank=0)  # for the script's own collectives and samplers
    places = places._replace(module=_own_class(module, lightning))
    job = Job(
        lightning, folder, trainer, module, stage, datamodule, loaders, loading, given.get("ckpt_path"), places, notes
    )
    disarm_callbacks(job)
    return job


def _own_class(module: Any, lightning: Namespace) -> tuple[str, str] | None:
    """Return the file and name of the user's class that is nearest to LightningModule, if it can add a callback."""
    base = lightning.root.LightningModule
    own = [kind for kind in type(module).__mro__ if issubclass(kind, base) and is_users_module(kind.__module__)]
    if own and type(module).configure_callbacks is base.configure_callbacks:
        with suppress(OSError, TypeError):  # it has no file
            return inspect.getfile(own[-1]), own[-1].__name__
    return None
