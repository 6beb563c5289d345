"""A regression with three validation scores, and what `verify` says of them.

The data is the diabetes set of B. Efron, T. Hastie, I. Johnstone and R. Tibshirani, as scikit-learn ships it.
"""

import lightning as L
import torch
from sklearn.datasets import load_diabetes
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.functional import r2_score

from lightning_logfix import verify


class Regression(L.LightningModule):
    def __init__(self, weights):
        super().__init__()
        self.weights = torch.nn.Parameter(weights)

    def validation_step(self, batch, batch_idx):
        x, y = batch
        preds = x @ self.weights
        self.log("val_mae", (preds - y).abs().mean())
        self.log("val_error", (preds - y).square().mean().sqrt())
        self.log("val_score", r2_score(preds, y))


if __name__ == "__main__":
    x, y = (torch.tensor(array, dtype=torch.float32) for array in load_diabetes(return_X_y=True))
    x = torch.cat([x, torch.ones(len(x), 1)], dim=1)
    model = Regression(torch.linalg.pinv(x[:300]) @ y[:300])
    print(verify(model, DataLoader(TensorDataset(x[300:], y[300:]), batch_size=16)))
