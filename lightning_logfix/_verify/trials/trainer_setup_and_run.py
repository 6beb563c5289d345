"""Runs a module's hooks under throwaway Trainers, which print, log and save nothing."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from lightning_logfix._audit.observe.base import Context, Watcher
from lightning_logfix._audit.rules import RULES
from lightning_logfix._lightning.compat.release_check import check
from lightning_logfix._lightning.run.fix_mode import FixRun
from lightning_logfix._lightning.state_between_runs import CallbackState
from lightning_logfix._lightning.trainer import private_attributes
from lightning_logfix._lightning.trainer.view import TrainerView
from lightning_logfix._patch_tools.apply import nothing, replace, switch_off
from lightning_logfix._patch_tools.inventory import Patch
from lightning_logfix._types.errors_and_warnings import LogFixError
from lightning_logfix._types.findings import Finding
from lightning_logfix._types.options import Options
from lightning_logfix._verify.isolation.silent_loggers import discarding_logger
from lightning_logfix._verify.subject import HOOKS, Subject
from lightning_logfix._verify.trials.strategy import idle_strategy, use_idle_optimizers

_SET_UP = ("prepare_data", "setup", "configure_model", "configure_sharded_model")
_AROUND_A_RUN = ("setup", "on_fit_start", "on_train_start")  # they have run, if the module has had a Trainer
_AFTER_A_RUN = ("teardown", "on_exception", "on_train_end", "on_fit_end")
_MARK = "_is_logfix_trial"


def is_trial(module: object) -> bool:
    """Tell whether the module's hooks are running under one of `verify`'s Trainers."""
    return hasattr(private_attributes.trainer_of(module), _MARK)


class TrialTrainers:
    """Makes a throwaway Trainer for each trial run, and runs the module's hooks under it.

    It changes attributes of the module and the datamodule, as their hooks do. The caller puts them back.
    """

    def __init__(self, subject: Subject, folder: Path) -> None:
        self._subject, self._folder, self._lightning = subject, folder, subject.namespace.root
        self._owners = [owner for owner in (subject.datamodule, subject.module) if owner is not None]
        self._hook = HOOKS[subject.stage][1]
        self._overrides = subject.namespace.module("utilities.model_helpers").is_overridden
        self.callbacks: list[Any] = []  # that take part
        self.loaders: list[Any] = []
        self.mixes_loaders = False
        self.foreign = (self._lightning.Trainer, self._lightning.loggers.Logger, self._lightning.LightningDataModule)

    def training_state(self) -> list[object]:
        """Return what a hook can reach through `optimizers()` and `lr_schedulers()`."""
        trainer = self._subject.trainer
        return [] if trainer is None else [*trainer.optimizers, *(c.scheduler for c in trainer.lr_scheduler_configs)]

    @contextmanager
    def set_up(self) -> Iterator[None]:
        """Run the hooks that build the model and the data: only once, as they may be slow, or draw new weights."""
        subject = self._subject
        teardowns = [] if subject.is_set_up else [owner.teardown for owner in self._owners]
        self.skip(*_AFTER_A_RUN, "configure_callbacks", *_AROUND_A_RUN[1:] * (subject.trainer is not None))
        if not subject.is_set_up:
            self._evaluate(self._trainer(batches=0), subject.dataloaders)
        self.skip(*_SET_UP)
        loaders = subject.dataloaders
        if loaders is None:
            loaders = getattr(next(owner for owner in self._owners if self._overrides(self._hook, owner)), self._hook)()
        combined = subject.namespace.module("utilities.combined_loader").CombinedLoader
        self._combined = (
            loaders
            if isinstance(loaders, combined)
            else combined(loaders, "max_size_cycle" if subject.training else "sequential")
        )
        self.loaders = list(self._combined.flattened)
        self.mixes_loaders = len(self.loaders) > 1 and not private_attributes.runs_loaders_in_turn(self._combined)
        try:
            yield
        finally:
            for teardown in teardowns:
                teardown("fit" if subject.training else subject.stage)

    def configured_callbacks(self) -> Sequence[object]:
        """Return what the module's `configure_callbacks` gives, which may ask for its Trainer."""
        module = self._subject.module
        if private_attributes.trainer_of(module) is None:
            module.trainer = self._trainer()
        own = module.configure_callbacks() or []
        return own if isinstance(own, Sequence) else [own]

    def prepare(self, callback: object) -> None:
        """Turn off a callback's hooks that end a run, and also those that set it up if a Trainer has called them."""
        is_set_up = any(callback is known for known in getattr(self._subject.trainer, "callbacks", ()))
        switch_off(Patch.TRIALS, callback, (*_AFTER_A_RUN, *_AROUND_A_RUN * is_set_up))

    def call(self, hooks: Iterable[str], callbacks: Sequence[object], of_module: bool) -> None:
        """Call these hooks of the callbacks, and with `of_module` the module's, outside a loop. Nothing is logged."""
        trainer, module = self._trainer(), self._subject.module
        trainer.strategy.connect(module)
        module.trainer, trainer.datamodule = trainer, self._subject.datamodule
        with ExitStack() as undo:
            for callback in callbacks:
                vars(callback).update(log=module.log, log_dict=module.log_dict)  # as a Trainer does
            for owner in (module, *callbacks):
                switch_off(Patch.TRIALS, owner, ("log", "log_dict"), undo)
            for hook in hooks:
                for callback in callbacks:
                    getattr(callback, hook)(trainer, module)
                if of_module:
                    getattr(module, hook)()

    def overrides(self, hook: str) -> bool:
        """Tell whether the module, or a callback that takes part, overrides this hook."""
        return any(self._overrides(hook, owner) for owner in (self._subject.module, *self.callbacks))

    def skip(self, *hooks: str) -> None:
        """Turn these hooks of the module and the datamodule off."""
        for owner in self._owners:
            for hook in hooks:
                parent = self._lightning.LightningModule if owner is self._subject.module else None
                if hasattr(parent or self._lightning.LightningDataModule, hook) and self._overrides(hook, owner):
                    switch_off(Patch.TRIALS, owner, [hook])

    def share(self, indices: list[object], rank: int, ranks: int) -> Iterable[object]:
        """Return a sampler for one rank's samples: the one that Lightning would put in."""
        wrapper = self._subject.namespace.module("trainer.connectors.data_connector").DistributedSamplerWrapper
        return wrapper(indices, num_replicas=ranks, rank=rank, shuffle=False)

    def run(
        self,
        loaders: list[object],
        options: Options,
        listener: Callable[[Context], Watcher],
        inference_mode: bool,
        ranks: int = 1,
    ) -> list[Finding]:
        """Run one epoch in fix mode, and return what the audit finds in it. Several ranks need their process group."""
        subject, runs = self._subject, []

        def setup(callback: object, trainer: Any, *_: object, **__: object) -> None:
            check(trainer, subject.namespace)
            rules = [rule for rule in RULES.values() if "fix" in rule.modes]
            run = FixRun(TrainerView(trainer, subject.namespace), callback, options, CallbackState(), rules)
            run.reporting.is_quiet, run.reporting.reads_comments = True, False
            runs.append(run)
            run.auditor.add(listener(run.auditor.context))
            run.attach(on_end=lambda: None)

        def start(callback: object, trainer: Any, module: object) -> None:
            trainer.fit_loop.max_epochs = 1  # Lightning may have taken the user's, which the hooks are to see
            if subject.trainer is not None:
                trainer.callback_metrics.update(private_attributes.callback_metrics(subject.trainer))

        hooks = {"setup": setup, "on_validation_start": start, "on_test_start": start, "on_train_start": start}
        trainer = self._trainer(ranks=ranks, inference_mode=inference_mode)
        trainer.callbacks = [type("Trial", (self._lightning.Callback,), hooks)(), *self.callbacks]
        combined = copy.copy(self._combined)
        combined.flattened = loaders
        try:
            self._evaluate(trainer, combined)
        finally:
            for run in runs:
                run.detach()
        if failed := runs[0].reporting.unchecked:
            raise LogFixError(f"LogFix's own check {failed[0]!r} failed")
        return runs[0].findings.of_run()

    def _evaluate(self, trainer: Any, loaders: object) -> None:
        subject = self._subject
        if subject.training:
            evaluate = partial(trainer.fit, subject.module)
        else:
            evaluate = partial(getattr(trainer, subject.stage), subject.module, verbose=False)
        if subject.datamodule is None:
            evaluate(loaders)
        else:  # its hooks still move and transform the batches
            if loaders is not None:
                replace(Patch.TRIALS, subject.datamodule, self._hook, lambda: loaders, None)
            evaluate(datamodule=subject.datamodule)
        if trainer.interrupted:  # before 2.4 Lightning swallows a Ctrl-C
            raise KeyboardInterrupt

    def _trainer(self, batches: int | None = None, ranks: int = 1, inference_mode: bool = False) -> Any:
        subject, lightning, theirs = self._subject, self._lightning, self._subject.trainer
        facts: dict[str, object] = {_MARK: True, "current_epoch": subject.epoch, "global_step": subject.global_step}
        facts["save_checkpoint"] = nothing
        if theirs is not None:
            known = ("max_epochs", "max_steps", *("num_training_batches", "train_dataloader") * (not subject.training))
            facts |= {name: getattr(theirs, name) for name in known}
        trainer = type("Trainer", (lightning.Trainer,), facts)(
            accelerator=subject.device.type,
            devices=[subject.device.index or 0] if subject.device.type == "cuda" else ranks,
            strategy=idle_strategy(subject.namespace, subject.device, ranks),
            num_nodes=1,
            plugins=[subject.namespace.module("plugins.environments").LightningEnvironment()],
            precision=subject.precision,
            inference_mode=inference_mode,
            logger=[
                discarding_logger(subject.namespace, self._folder) for _ in getattr(theirs, "loggers", None) or [None]
            ],
            default_root_dir=str(self._folder),
            max_epochs=1,
            log_every_n_steps=2**31,
            limit_train_batches=batches,
            limit_val_batches=0 if subject.training else batches,
            limit_test_batches=batches,
            use_distributed_sampler=False,
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
        )
        trainer.callbacks = []  # those that entry points add, too
        if theirs is not None:
            trainer.optimizers = list(theirs.optimizers)
            trainer.strategy.lr_scheduler_configs = list(theirs.lr_scheduler_configs)
            if subject.training:
                use_idle_optimizers(trainer.strategy, theirs.optimizers, theirs.lr_scheduler_configs)
            for name, value in vars(theirs).items():  # what a library has put on its Trainer
                if not name.startswith("_"):
                    vars(trainer).setdefault(name, value)
        return trainer
