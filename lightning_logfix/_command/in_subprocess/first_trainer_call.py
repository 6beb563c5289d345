"""The script's first `fit`, `validate` or `test`: its Trainer, module and data, and how to run a stage on them."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lightning_logfix._callback import LogFix
from lightning_logfix._command.subprocess_protocol import Places
from lightning_logfix._lightning.namespace import Namespace
from lightning_logfix._verify.isolation.snapshot import Snapshot

_PREFIXES = {"train": ("training", "train"), "validate": ("validation", "val"), "test": ("test", "test")}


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
