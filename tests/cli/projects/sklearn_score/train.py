"""A classifier that logs the mean of scikit-learn's F1 scores of its batches."""

import json
from pathlib import Path

import lightning as L
import torch
from sklearn.datasets import load_digits
from sklearn.metrics import f1_score
from torch.utils.data import DataLoader, TensorDataset

X, Y = load_digits(return_X_y=True)
X, Y = torch.tensor(X / 16, dtype=torch.float32), torch.tensor(Y)


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(64, 10)

    def training_step(self, batch, batch_idx):
        return torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        preds, y = self.net(batch[0]).argmax(1), batch[1]
        self.log("val_acc", (preds == y).float().mean())
        self.log("val_f1", f1_score(y.cpu().numpy(), preds.cpu().numpy(), average="macro"))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


def main():
    L.seed_everything(0)
    model = Classifier()
    best = L.pytorch.callbacks.ModelCheckpoint("checkpoints", monitor="val_f1", mode="max", save_top_k=-1)
    trainer = L.Trainer(max_epochs=3, callbacks=[best], accelerator="cpu")
    training, validation = TensorDataset(X[:1500], Y[:1500]), TensorDataset(X[1500:], Y[1500:])
    trainer.fit(model, DataLoader(training, batch_size=32, shuffle=True), DataLoader(validation, batch_size=16))

    logged = {key: float(value) for key, value in trainer.callback_metrics.items()}
    preds = model.net(X[1500:]).argmax(1)
    right = {
        "val_f1": f1_score(Y[1500:], preds, average="macro"),
        "val_acc": (preds == Y[1500:]).double().mean().item(),
    }
    Path("results.json").write_text(json.dumps({"logged": logged, "right": right}))


if __name__ == "__main__":
    main()
