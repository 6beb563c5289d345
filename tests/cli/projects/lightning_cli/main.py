"""A LightningCLI script. It logs the mean of the batches' RMSEs, and never resets a Metric."""

import json
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.cli import LightningCLI
from sklearn import metrics
from sklearn.datasets import load_diabetes
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MeanAbsoluteError

X, Y = (torch.tensor(array, dtype=torch.float32) for array in load_diabetes(return_X_y=True))
X, Y = X * 20, (Y - Y.mean()) / Y.std()


class Data(L.LightningDataModule):
    def train_dataloader(self):
        return DataLoader(TensorDataset(X[:300], Y[:300]), batch_size=16, shuffle=True)

    def val_dataloader(self):
        return DataLoader(TensorDataset(X[300:], Y[300:]), batch_size=16)


class Regressor(L.LightningModule):
    def __init__(self, lr: float = 0.01):
        super().__init__()
        self.lr, self.net, self.mae = lr, torch.nn.Linear(10, 1), MeanAbsoluteError()

    def training_step(self, batch, batch_idx):
        return (self.net(batch[0])[:, 0] - batch[1]).square().mean()

    def validation_step(self, batch, batch_idx):
        preds, y = self.net(batch[0])[:, 0], batch[1]
        self.mae.update(preds, y)
        self.log("val_rmse", (preds - y).square().mean().sqrt())  # what checkpoints are picked by

    def on_validation_epoch_end(self):
        self.log("val_mae", self.mae.compute())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


if __name__ == "__main__":
    cli = LightningCLI(Regressor, Data)

    logged = {key: float(value) for key, value in cli.trainer.callback_metrics.items()}
    preds = cli.model.net(X[300:]).detach()
    right = {
        "val_rmse": metrics.mean_squared_error(Y[300:], preds) ** 0.5,
        "val_mae": metrics.mean_absolute_error(Y[300:], preds),
    }
    Path("results.json").write_text(json.dumps({"logged": logged, "right": right}))
