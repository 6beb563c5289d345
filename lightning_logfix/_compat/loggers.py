"""What sets the loggers apart."""

from typing import Any, Literal

from lightning_logfix._compat.namespace import installed

Kind = Literal["tensorboard", "mlflow", "wandb", "csv", "other"]
_CLASSES: dict[Kind, str] = {
    "tensorboard": "TensorBoardLogger",
    "mlflow": "MLFlowLogger",
    "wandb": "WandbLogger",
    "csv": "CSVLogger",
}


def kind_of(logger: Any) -> Kind:
    for kind, name in _CLASSES.items():
        if any(isinstance(logger, getattr(namespace.root.loggers, name)) for namespace in installed().values()):
            return kind
    return "other"


def set_wandb_axis(logger: Any, tag: str, by_epoch: bool) -> None:
    """W&B plots a key against another key of the same row."""

    def prefixed(name: str) -> str:
        return f"{logger._prefix}{logger.LOGGER_JOIN_CHAR}{name}" if logger._prefix else name

    define = getattr(logger.experiment, "define_metric", None)
    if define is not None and "*" not in tag:  # W&B would read the name as a pattern
        define(prefixed(tag), step_metric=prefixed("epoch") if by_epoch else "trainer/global_step")


def log_folder(trainer: Any) -> str | None:
    """The first logger's folder for this run. `trainer.log_dir` would broadcast, and wait for all ranks."""
    logger = trainer.logger
    if logger is not None and kind_of(logger) in ("tensorboard", "csv"):
        return str(logger.log_dir)
    if logger is None or not logger.save_dir:
        return None
    # All of this logger's runs share `save_dir`. Checkpoints go to the same folder below it.
    version = logger.version if isinstance(logger.version, str) else f"version_{logger.version}"
    return f"{logger.save_dir}/{logger.name}/{version}"
