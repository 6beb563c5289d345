"""`self.log` under `torch.compile`, judged by counting graphs."""

import numpy as np
import pytest
import torch
from support import EPOCH_ONLY, logs
from torchmetrics import MeanMetric, MetricCollection, SumMetric

from lightning_logfix._known_faults.lab import data

pytestmark = pytest.mark.slow


@pytest.fixture
def graphs():
    """A compile backend, which is also the list of the graphs it was given."""

    class Graphs(list):
        __hash__, __eq__, __name__ = object.__hash__, object.__eq__, "counting"

        def __call__(self, graph, inputs):
            self.append(graph)
            return graph.forward

        def __bool__(self):
            return True

    torch._dynamo.reset()
    yield Graphs()
    torch._dynamo.reset()


def test_one_graph_a_step_function_over_epochs_and_trainers(lab, graphs):
    def step(self, batch, i):
        loss = self.weight * 0 + batch.mean()
        self.log("ce", loss, on_epoch=True, prog_bar=True)
        self.log_dict({f"k{n}": loss + n for n in range(20)}, **EPOCH_ONLY, reduce_fx=torch.max)
        self.log("ratio", loss, reduce_fx="rms", batch_size=batch.sum(), **EPOCH_ONLY)
        loss += 100
        return loss

    module = {"validation_step": logs("v"), "on_train_batch_start": lambda self, *_: self.log("eager", 1.0)}
    model = lab.module(training_step=step, **module)
    compiled = torch.compile(model, backend=graphs, fullgraph=True)
    for _ in range(2):
        lab.trainer(max_epochs=3, num_sanity_val_steps=1, accumulate_grad_batches=2).fit(
            compiled, data([1, 3]), data([1, 2, 0])
        )
        assert (lab.values("ce_step"), lab.values("k19"), lab.values("v")) == ([2] * 3, [22] * 3, [1] * 3)
        assert lab.values("ratio") == pytest.approx([7**0.5] * 3)
    assert len(graphs) == 2


def test_changing_python_numbers_cost_one_more_compile(lab, graphs):
    def step(self, batch, i):
        self.log("i", i)
        self.log("rate", self.rate, batch_size=i + 1)

    model = lab.module(training_step=step, on_train_batch_start=lambda self, batch, i: setattr(self, "rate", 0.1 * i))
    lab.trainer().fit(torch.compile(model, backend=graphs, fullgraph=True), data(12))
    assert (lab.values("i"), lab.values("rate")) == (list(range(12)), [0.1 * i for i in range(12)])
    assert len(graphs) <= 3  # Dynamo treats 0 and 1 apart


def test_graph_breaks_around_the_calls_add_no_graphs(lab, graphs):
    def step(self, batch, i):
        value = batch.mean()
        for n in range(12):
            self.log(f"k{n}", value, **EPOCH_ONLY)
            self.log_dict({f"d{n}": value}, **EPOCH_ONLY)
            torch._dynamo.graph_break()

    lab.trainer(max_epochs=2).fit(torch.compile(lab.module(training_step=step), backend=graphs), data([1, 2, 6]))
    assert lab.values("k11") == lab.values("d11") == [3, 3]
    assert len(graphs) <= 1


def test_compiled_part_that_logs_is_called_many_times_a_step(lab, graphs):
    @torch.compile(backend=graphs, fullgraph=True)
    def part(module, value):
        module.log("n", value, reduce_fx="sum", **EPOCH_ONLY)

    def step(self, batch, i):
        for _ in range(20):
            part(self, batch.mean())

    lab.trainer().fit(lab.module(training_step=step), data([1, 2]))
    assert lab.values("n") == [60]
    assert len(graphs) <= 2


def test_metric_objects_and_collections(lab, graphs):
    def step(self, batch, i):
        self.log("m", self.mean, on_epoch=True)
        self.log_dict(self.both, **EPOCH_ONLY)

    def update(self, batch, i):
        self.mean(batch)
        self.both.update(batch)

    both = MetricCollection({"a": MeanMetric(), "b": SumMetric()})
    model = lab.module(training_step=step, on_train_batch_start=update, mean=MeanMetric(), both=both)
    lab.trainer(max_epochs=2).fit(torch.compile(model, backend=graphs, fullgraph=True), data([1, 2, 3, 6]))
    assert [lab.values(tag) for tag in ("m_step", "m_epoch", "a", "b")] == [[1, 2, 3, 6] * 2, [3, 3], [3, 3], [12, 12]]
    assert len(graphs) == 1


def test_an_override_of_log_compiles_to_one_graph(lab, graphs):
    def log(self, name, value, **arguments):
        lab.lightning.LightningModule.log(self, f"lib/{name}", value, **arguments)

    model = lab.module(training_step=lambda self, batch, i: self.log_dict({"t": batch.mean()}), log=log)
    lab.trainer().fit(torch.compile(model, backend=graphs, fullgraph=True), data(3))
    assert (lab.values("lib/t"), len(graphs)) == ([0, 1, 2], 1)


def test_bad_call_is_refused_by_the_batch_end_with_its_line(lab, graphs):
    def step(self, batch, i):
        self.log("good", batch.mean())
        self.log("bad", batch.expand(4))

    model = lab.module(validation_step=step)
    with pytest.raises(ValueError, match=rf"'bad'.*test_compile.py:{step.__code__.co_firstlineno + 2}.*\(4,\)"):
        lab.trainer().validate(torch.compile(model, backend=graphs, fullgraph=True), data(3))


def test_counters_of_the_module_numpy_numbers_and_hundreds_of_keys(lab, graphs):
    def step(self, batch, i):
        self.log_dict({"n": self.global_step, "e": self.current_epoch, "w": np.exp(0.0)})
        self.log_dict(dict.fromkeys(map(str, range(200)), 1.0))

    lab.trainer(max_epochs=10).fit(
        torch.compile(lab.module(training_step=step), backend=graphs, fullgraph=True), data(1)
    )
    assert lab.values("n") == lab.values("e") == list(range(10))
    assert lab.values("w") == lab.values("199") == [1] * 10
    assert len(graphs) == 2


def test_a_lightning_that_bars_its_own_log_from_compiled_code(lab, graphs, monkeypatch):
    for name in ("log", "log_dict"):
        stock = getattr(lab.lightning.LightningModule, name)
        monkeypatch.setattr(lab.lightning.LightningModule, name, torch.compiler.disable(stock))
    model = lab.module(training_step=lambda self, batch, i: self.log_dict({"t": batch.mean()}))
    lab.trainer().fit(torch.compile(model, backend=graphs, fullgraph=True), data(3))
    assert (lab.values("t"), len(graphs)) == ([0, 1, 2], 1)
