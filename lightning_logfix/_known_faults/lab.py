"""The helpers that a case's program uses to build its module, Trainer and data, with or without LogFix."""

from collections.abc import Iterable
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

import lightning_logfix


class Lab:
    """Builds small modules and Trainers, and keeps what they write."""

    def __init__(self, namespace: str, folder: Path, fix: bool = True, rank: int = 0, ranks: int = 1) -> None:
        self.lightning = import_module(namespace)
        self.callbacks = import_module(f"{namespace}.callbacks")
        self.loggers = import_module(f"{namespace}.loggers")
        self.folder, self.fix, self.rank, self.ranks = folder, fix, rank, ranks
        self.rows: list[tuple[int, dict[str, float]]] = []  # what the latest Trainer has written
        self.logfix: Any = None  # its LogFix

    def module(self, **hooks: Any) -> Any:
        """Build a LightningModule with one weight and these hooks. Arguments that are no hooks become attributes.

        Under automatic optimization, `training_step` returns a dummy loss unless the hook returns a tensor.
        """
        step = hooks.pop("training_step", lambda *_: None)

        class Model(self.lightning.LightningModule):  # type: ignore[name-defined, misc]
            def __init__(self) -> None:
                super().__init__()
                self.weight = torch.nn.Parameter(torch.zeros(()))

            def training_step(self, batch: object, batch_idx: int) -> object:
                loss = step(self, batch, batch_idx)
                return loss if isinstance(loss, torch.Tensor) or not self.automatic_optimization else self.weight * 1

            def configure_optimizers(self) -> torch.optim.Optimizer:
                return torch.optim.SGD(self.parameters(), lr=1.0)

        methods = {name: h for name, h in hooks.items() if callable(h) and not isinstance(h, torch.nn.Module)}
        model = type("Model", (Model,), methods)()
        for name, attribute in hooks.items():
            if name not in methods:
                setattr(model, name, attribute)
        return model

    def trainer(self, *callbacks: object, logfix: Any = True, **arguments: object) -> Any:
        """Build a quiet one-epoch CPU Trainer that writes every step to `rows`.

        `logfix` is a dict of LogFix's options, True for its defaults, or False for stock.
        """
        options = {} if logfix is True else logfix
        self.logfix = lightning_logfix.LogFix(**options) if self.fix and logfix is not False else None
        defaults = {
            "accelerator": "cpu",
            "callbacks": [*callbacks, *([self.logfix] if self.logfix else [])],
            "default_root_dir": str(self.folder),
            "enable_checkpointing": any(isinstance(callback, self.callbacks.Checkpoint) for callback in callbacks),
            "enable_model_summary": False,
            "enable_progress_bar": any(isinstance(callback, self.callbacks.ProgressBar) for callback in callbacks),
            "log_every_n_steps": 1,
            "logger": self.recorder(),
            "max_epochs": 1,
            "num_sanity_val_steps": 0,
        }
        if self.ranks > 1:
            defaults.update(strategy="ddp", devices=self.ranks, use_distributed_sampler=False)
        return self.lightning.Trainer(**{**defaults, **arguments})

    def recorder(self) -> object:
        """Start `rows` anew, and return a logger that appends to it."""
        rows = self.rows = []

        class Recorder(self.loggers.Logger):  # type: ignore[name-defined, misc]
            name, version = "recorder", 0

            def log_metrics(self, metrics: dict[str, float], step: int) -> None:
                rows.append((step, dict(metrics)))

            def log_hyperparams(self, *args: object, **kwargs: object) -> None: ...

        return Recorder()

    def points(self, tag: str) -> list[tuple[int, float]]:
        """Return the (x, value) pairs that the latest Trainer has written for a tag."""
        return [(x, row[tag]) for x, row in self.rows if tag in row]

    def values(self, tag: str) -> list[float]:
        return [value for _, value in self.points(tag)]

    def checkpoint(self, **arguments: object) -> Any:
        """Build a `ModelCheckpoint` that keeps every file, as `<step>.ckpt`."""
        names = {"dirpath": str(self.folder), "filename": "{step}", "auto_insert_metric_name": False}
        return self.callbacks.ModelCheckpoint(**{**names, "save_top_k": -1, **arguments})

    def tensorboard(self) -> object:
        return self.loggers.TensorBoardLogger(self.folder, name="tensorboard", version=0, default_hp_metric=False)

    def tensorboard_points(self, tag: str, hidden_too: bool = False) -> list[tuple[int, float]]:
        """Read a tag's points from the event files. TensorBoard hides those that a later x does not exceed."""
        from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

        points: list[tuple[int, float]] = []
        for path in sorted((self.folder / "tensorboard").rglob("events.*"), key=lambda path: path.stat().st_mtime_ns):
            for event in LegacyEventFileLoader(str(path)).Load():
                for value in (value for value in event.summary.value if value.tag == tag):
                    points = [point for point in points if hidden_too or point[0] < event.step]
                    points.append((event.step, value.simple_value))
        return points


def data(values: int | Iterable[float], batch_size: int = 1, **arguments: Any) -> DataLoader[torch.Tensor]:
    """Build a DataLoader of these numbers, or of 0, 1, 2 ... up to a count."""
    numbers = torch.tensor(list(range(values) if isinstance(values, int) else values), dtype=torch.float32)
    return DataLoader(numbers, batch_size=batch_size, **arguments)  # type: ignore[arg-type]
