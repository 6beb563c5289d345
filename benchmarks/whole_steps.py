"""The time of a whole step: with nothing logged, compiled, and in a realistic model."""

import statistics

import lightning as L
import torch
from harness import Step, compared, in_turn, seconds_per_step
from torch import nn


def idle_fit(settings):
    def table(title, **arguments):
        def contender(logfix):
            return lambda: 1e6 * seconds_per_step(Step(), settings.device, logfix, 200, **arguments)

        samples = in_turn({"stock": contender(False), "LogFix": contender(True)}, 2 * settings.rounds)
        table = compared(title, samples, "µs", ["stock"])
        for row in table.rows:  # neighbours in time share the machine's speed, so their ratio is steadier
            pairs = zip(samples[row[""]], samples["stock"], strict=True)
            row["median ratio within a round"] = statistics.median(ours / stock for ours, stock in pairs)
        return table

    title = "A trivial step that logs nothing"
    return [table(title), table(f"{title}, beside another callback", others=[L.Callback()])]


class Perceptron(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 20))

    def errors(self, batch):
        return self.layers(batch).square().mean(0)

    def training_step(self, batch, batch_idx):
        return self.errors(batch).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


class LoggingPerceptron(Perceptron):
    def training_step(self, batch, batch_idx):
        errors = self.errors(batch)
        for n in range(20):
            self.log(f"error{n}", errors[n], on_step=True, on_epoch=True)
        return errors.mean()


def compiled_step(settings):
    batch = torch.randn(64, 64, device=settings.device)
    counters, graphs = torch._dynamo.utils.counters["stats"], {}

    def contender(name, kind, logfix):
        def run():
            before = counters["unique_graphs"]
            seconds = seconds_per_step(torch.compile(kind(), fullgraph=True), settings.device, logfix, 200, batch)
            graphs[name] = graphs.get(name, 0) + counters["unique_graphs"] - before
            return 1e6 * seconds

        return run

    kinds = {"no logging": (Perceptron, False), "LogFix, 20 keys": (LoggingPerceptron, True)}
    samples = in_turn({name: contender(name, *kind) for name, kind in kinds.items()}, settings.rounds)
    table = compared("A step compiled with inductor and fullgraph=True", samples, "µs", ["no logging"])
    for row in table.rows:
        row["graphs"] = graphs[row[""]]
    return [table]


class Transformer(L.LightningModule):
    """Four layers of width 128, which logs its loss and each of its 51 parameters' gradient norm."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(256, 128)
        self.layers = nn.Sequential(*(nn.TransformerEncoderLayer(128, 4, 256, 0.0, batch_first=True) for _ in range(4)))
        self.head = nn.Linear(128, 256)

    def training_step(self, tokens, batch_idx):
        logits = self.head(self.layers(self.embedding(tokens[:, :-1])))
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        self.log("loss", loss, on_epoch=True)
        return loss

    def on_before_optimizer_step(self, optimizer):
        self.log_dict({f"grad/{name}": parameter.grad.norm() for name, parameter in self.named_parameters()})

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def transformer(settings):
    tokens = torch.randint(256, (16, 65), device=settings.device)

    def contender(logfix):
        return lambda: 1e3 * seconds_per_step(Transformer(), settings.device, logfix, 10, tokens)

    samples = in_turn({"stock": contender(False), "LogFix": contender(True)}, max(settings.rounds // 3, 1))
    return [compared("A small transformer's step, 16 sequences of 64 tokens, 52 keys", samples, "ms", ["LogFix"])]
