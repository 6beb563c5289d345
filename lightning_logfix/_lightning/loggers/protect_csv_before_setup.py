"""Fix mode: keeps a `CSVLogger` from erasing its file before any of LogFix's hooks has run."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from lightning_logfix._lightning import namespace
from lightning_logfix._lightning.call_stack import current_frames, module_of
from lightning_logfix._lightning.loggers import wandb_keep_user_axes
from lightning_logfix._lightning.loggers.csv.append_to_existing import CsvWriter, guard
from lightning_logfix._patch_tools.apply import wrap
from lightning_logfix._patch_tools.inventory import Patch
from lightning_logfix._types.errors_and_warnings import contained

KEEP_ROWS = "keep the earlier rows of the CSV file"


def trainer_being_built() -> tuple[Any, Iterable[object]]:
    """Return the Trainer whose `__init__` is running, if any, and the loggers it was given but has not yet stored."""
    arguments = _arguments_of_trainers("__init__")
    if arguments is None or not hasattr(arguments["self"], "callbacks"):
        return None, ()
    logger = arguments.get("logger")
    return arguments["self"], logger if isinstance(logger, Collection) else [logger]


def guard_new(trainer: Any, loggers: Iterable[object]) -> None:
    """Keep a new Trainer's loggers from erasing their CSV files, now and whenever it launches processes."""
    _guard(trainer, loggers)
    if (launcher := trainer.strategy.launcher) is not None and "launch" not in vars(launcher):
        wrap(Patch.LAUNCHER, launcher, "launch", _around_launch, None)


def _around_launch(launch: Callable[..., object], function: object, *args: object, **kwargs: Any) -> object:
    """Hand the files to a worker, which has copies of the loggers, and take them back. No hook runs in the parent."""
    if (trainer := kwargs.get("trainer")) is None:
        return launch(function, *args, **kwargs)
    for writer in _guard(trainer, trainer.loggers):
        with contained(KEEP_ROWS):
            writer.flush()  # or both copies would save these rows
    try:
        return launch(function, *args, **kwargs)
    finally:
        for writer in _guard(trainer, trainer.loggers):  # by now, a new folder has rows
            if getattr(function, "__name__", None) == "_fit_impl":
                writer.stock.logfix_ahead = None


def _guard(trainer: Any, loggers: Iterable[object]) -> list[CsvWriter]:
    """Keep these loggers from erasing their CSV files, and start to note what the user defines in W&B."""
    if of_class(loggers, "WandbLogger"):
        wandb_keep_user_axes.listen()
    writers = []
    # A spawned worker does not know its global rank yet.
    if trainer.global_rank == trainer.local_rank == trainer.node_rank == 0:
        for logger in of_class(loggers, "CSVLogger"):
            with contained(KEEP_ROWS):
                writers.append(guard(logger))
    return list(filter(None, writers))


def before_setup(trainer: Any) -> None:
    """Keep the loggers from erasing their CSV files, if a run is starting.

    Called when `Callback.log` is set. If Lightning did that, the run has not yet touched its loggers.
    """
    if any(frame.f_code.co_name == "_attach_model_logging_functions" for frame in current_frames()):
        _guard(trainer, trainer.loggers)


def _arguments_of_trainers(method: str) -> Mapping[str, Any] | None:
    frames = (f for f in current_frames() if f.f_code.co_name == method and module_of(f).endswith(".trainer.trainer"))
    return next((frame.f_locals for frame in frames), None)


def continues_logs(trainer: Any) -> bool:
    """Tell whether the run is anything but a fresh fit. The Trainer sets its `ckpt_path` only after `setup`."""
    arguments = _arguments_of_trainers("_run")
    return arguments is not None and (trainer.state.fn != "fit" or bool(arguments.get("ckpt_path")))


def of_class(loggers: Iterable[object], name: str) -> list[Any]:
    """Return the loggers of Lightning's class with this name, each once."""
    classes = tuple(getattr(space.root.loggers, name) for space in namespace.installed().values())
    return list({id(logger): logger for logger in loggers if isinstance(logger, classes)}.values())
