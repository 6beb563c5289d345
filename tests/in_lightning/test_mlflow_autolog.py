"""The real `mlflow.pytorch.autolog()`, which reads values and saves checkpoints on rank 0 alone."""

from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from lightning_logfix._known_faults.lab import Lab, data

pytestmark = pytest.mark.skipif(find_spec("mlflow") is None, reason="needs MLflow")


def autologged(lab):
    import mlflow

    mlflow.set_tracking_uri((lab.folder / f"store{lab.rank}").as_uri())
    # Its callbacks derive from this namespace's `Callback`.
    lab = Lab("pytorch_lightning", lab.folder, rank=lab.rank, ranks=lab.ranks)
    lab.lightning.utilities.rank_zero_only.rank = lab.rank  # a launcher would have set it before the import
    hooks = {
        "training_step": lambda self, batch, i: self.log("t", batch.mean(), on_step=False, on_epoch=True),
        "validation_step": lambda self, batch, i: self.log("val_loss", batch.mean() - self.current_epoch),
    }
    seen = {}
    for every in ("epoch", 3):
        mlflow.pytorch.autolog(log_models=False, checkpoint_save_best_only=False, checkpoint_save_freq=every)
        for mode in ("stock", "audit", "fix"):
            module, values = lab.module(**hooks), [[1, 3], [10, 30]][lab.rank]
            with mlflow.start_run() as run:
                trainer = lab.trainer(logfix=mode != "stock" and {"mode": mode}, max_epochs=2)
                trainer.fit(module, data(values), data(values))
            history = mlflow.MlflowClient().get_metric_history(run.info.run_id, "val_loss")
            files = sorted(Path(run.info.artifact_uri.removeprefix("file://")).rglob("*.pth"))
            seen[every, mode] = {
                "val_loss": [point.value for point in sorted(history, key=lambda point: point.step)],
                "t": lab.values("t"),
                "saved at": [torch.load(file, weights_only=True)["global_step"] for file in files],
                "weight": module.weight.item(),
            }
    return seen


def test_autolog_ends_on_two_ranks_with_its_metrics_and_checkpoints(on_ranks):
    seen, _ = on_ranks(autologged)
    means = {"stock": (1 + 3) / 2, "audit": (1 + 3) / 2, "fix": (1 + 3 + 10 + 30) / 4}
    assert seen == {
        (every, mode): {"val_loss": [mean, mean - 1], "t": [mean, mean], "saved at": steps, "weight": -4}
        for every, steps in (("epoch", [2, 4]), (3, [3]))
        for mode, mean in means.items()
    }
