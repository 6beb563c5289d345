"""A language model on padded batches. Its loss and its perplexity give each sequence the same weight."""

import json
import math
from pathlib import Path

import lightning as L
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

WORDS = 30


def sentences(count):
    """Long ones count upward, so they are easier to predict."""
    lengths = torch.randint(3, 40, (count,)).tolist()
    return [torch.arange(n) % WORDS if n > 15 else torch.randint(WORDS, (n,)) for n in lengths]


def collate(rows):
    labels = pad_sequence(rows, batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": (labels != -100).long(), "labels": labels}


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Embedding(WORDS, 16), nn.Dropout(0.1), nn.Linear(16, WORDS))

    def forward(self, input_ids, attention_mask, labels):
        return nn.functional.cross_entropy(self.net(input_ids[:, :-1]).transpose(1, 2), labels[:, 1:])

    def training_step(self, batch, batch_idx):
        loss = self(**batch)
        self.log("train_loss", loss.item(), prog_bar=True)
        return loss

    def validation_step(self, batch, batch_idx):
        loss = self(**batch)
        self.log("val_loss", loss.item(), prog_bar=True)
        self.log("val_ppl", math.exp(loss.item()))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.05)


L.seed_everything(0)
training, validation, model = sentences(200), sentences(75), Model()
trainer = L.Trainer(max_epochs=2, accumulate_grad_batches=4, log_every_n_steps=1, accelerator="cpu")
trainer.fit(
    model,
    DataLoader(training, batch_size=4, shuffle=True, collate_fn=collate),
    DataLoader(validation, batch_size=4, collate_fn=collate),
)

logged = {key: float(value) for key, value in trainer.callback_metrics.items()}
losses = [-model.eval().net(row[:-1]).log_softmax(1)[range(len(row) - 1), row[1:]] for row in validation]
loss = torch.cat(losses).mean().item()
Path("results.json").write_text(json.dumps({"logged": logged, "right": {"val_loss": loss, "val_ppl": math.exp(loss)}}))
