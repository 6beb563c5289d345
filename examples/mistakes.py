"""A classifier with three ordinary logging mistakes. LogFix mends one, and reports the two that only an edit can mend.

The data is the UCI "Breast Cancer Wisconsin (Diagnostic)" set by W. Wolberg, W. Street and O. Mangasarian.
"""

import logging
import warnings

import lightning as L
import torch
from lightning.pytorch.callbacks import EarlyStopping
from sklearn.datasets import load_breast_cancer
from sklearn.preprocessing import scale
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import BinaryAccuracy, BinaryAUROC

from lightning_logfix import LogFix


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(30, 1)
        self.auroc, self.acc = BinaryAUROC(), BinaryAccuracy()

    def training_step(self, batch, batch_idx):
        features, labels = batch
        loss = torch.nn.functional.binary_cross_entropy_with_logits(self.layer(features)[:, 0], labels.float())
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        features, labels = batch
        scores = self.layer(features)[:, 0].sigmoid()
        self.log("val_auroc", self.auroc(scores, labels))
        self.acc.update(scores, labels)

    def on_validation_epoch_end(self):
        self.log("val_acc", self.acc.compute())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


if __name__ == "__main__":
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    L.seed_everything(0)
    features, labels = load_breast_cancer(return_X_y=True)
    features, labels = torch.tensor(scale(features), dtype=torch.float32), torch.tensor(labels)
    by_label = 400 + labels[400:].argsort(stable=True)
    training = DataLoader(TensorDataset(features[:400], labels[:400]), batch_size=32, shuffle=True)
    validation = DataLoader(TensorDataset(features[by_label], labels[by_label]), batch_size=32)
    callbacks = [LogFix(), EarlyStopping("train_loss")]
    trainer = L.Trainer(
        callbacks=callbacks, max_epochs=3, devices=1, enable_progress_bar=False, enable_model_summary=False
    )
    trainer.fit(Classifier(), training, validation)
