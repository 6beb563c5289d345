"""The four real loggers at once, and what each has stored."""

import contextlib
import json

import pytest
from support import csv_rows
from wandb_files import wandb_records


class RealLoggers:
    def __init__(self, lab):
        self._lab = lab
        self.csv = lab.loggers.CSVLogger(lab.folder)
        self.mlflow = lab.loggers.MLFlowLogger(tracking_uri=f"file:{lab.folder}/mlruns")
        self.all = [
            lab.tensorboard(),
            self.csv,
            self.mlflow,
            lab.loggers.WandbLogger(save_dir=str(lab.folder), offline=True),
        ]

    def points(self, tag):
        """By logger, the points as it plots them."""
        history = self.mlflow.experiment.get_metric_history(self.mlflow.run_id, tag)
        records = wandb_records(next(self._lab.folder.rglob("*.wandb")))
        rows = [{i.key or i.nested_key[0]: json.loads(i.value_json) for i in r.history.item} for r in records]
        axis = {r.metric.name: r.metric.step_metric for r in records}.get(tag) or "trainer/global_step"
        return {
            "tensorboard": self._lab.tensorboard_points(tag),
            "csv": [(row["step"], row[tag]) for row in csv_rows(self.csv) if tag in row],
            "mlflow": [(point.step, point.value) for point in history],
            "wandb": [(row[axis], row[tag]) for row in rows if tag in row],
        }

    def xs(self, tag):
        return {name: [x for x, _ in points] for name, points in self.points(tag).items()}


def everywhere(value, **exceptions):
    return dict.fromkeys(("tensorboard", "csv", "mlflow", "wandb"), value) | exceptions


@contextlib.contextmanager
def real_loggers(lab):
    """Read them after the block, which ends the W&B run."""
    pytest.importorskip("mlflow")
    wandb = pytest.importorskip("wandb")

    with pytest.MonkeyPatch.context() as patch:
        for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
            patch.setenv(name, str(lab.folder))
        try:
            yield RealLoggers(lab)
        finally:
            wandb.finish()
            wandb.teardown()
