"""Keeps the script's callbacks from saving, uploading or ending the command's runs."""

from collections.abc import Callable

from lightning_logfix._callback import LogFix
from lightning_logfix._command.in_subprocess.first_trainer_call import Job
from lightning_logfix._lightning.trainer import private_attributes
from lightning_logfix._patch_tools.apply import switch_off, wrap
from lightning_logfix._patch_tools.inventory import Patch
from lightning_logfix._verify.isolation.side_effects import ExternalCallBlocked
from lightning_logfix._verify.trials.largest_batch import describe

_LEFT_OUT = ("ProgressBar", "ModelSummary", "Timer", "LearningRateFinder", "BatchSizeFinder", "SaveConfigCallback")
_LAST_HOOKS = ("on_train_end", "on_fit_end", "on_test_end", "teardown", "on_exception")  # they save and upload


def disarm_callbacks(job: Job) -> None:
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
