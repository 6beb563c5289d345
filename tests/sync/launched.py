"""A training script for Lightning's own launchers: `launched.py NAMESPACE STRATEGY`."""

import sys
from importlib import import_module

import torch

from lightning_logfix import LogFix

L = import_module(sys.argv[1])


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch, batch_idx):
        self.log("t", batch.mean(), on_step=False, on_epoch=True)
        self.log("n", len(batch), on_step=False, on_epoch=True, reduce_fx="sum")
        return self.weight * 1

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)


if __name__ == "__main__":
    logfix = LogFix()
    quiet = {"logger": False, "enable_progress_bar": False}
    trainer = L.Trainer(accelerator="cpu", devices=2, strategy=sys.argv[2], max_epochs=2, callbacks=[logfix], **quiet)
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.arange(4.0)))
    history = [tuple(point) for point in logfix.history["t"]]
    print(history, [finding.rule for finding in logfix.findings], trainer.callback_metrics["t"].item())
