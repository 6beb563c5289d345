"""`self.log` calls that are recorded into a CUDA graph, by a stand-in on the CPU. A replay runs no Python."""

import math
import warnings

import pytest
import torch
from support import EPOCH_ONLY, callback
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_logfix import LogFixWarning
from lightning_logfix._known_faults.lab import data


class Graph(TorchDispatchMode):
    """Records tensor operations. As on a GPU, they have no effect until a replay, which fills the same memory."""

    recording = False

    def __init__(self):
        super().__init__()
        self.operations = []

    def record(self, function):
        Graph.recording = True
        try:
            with self:
                function()
        finally:
            Graph.recording = False

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert "_local_scalar_dense" not in str(operation), "a value cannot be read while a graph is recorded"
        kwargs = kwargs or {}
        if operation._schema.is_mutable:
            self.operations.append(lambda: operation(*args, **kwargs))
            return args[0]
        result = operation(*args, **kwargs)
        if not operation.is_view:
            result.fill_(math.nan)
            self.operations.append(lambda: result.data.copy_(operation(*args, **kwargs)))
        return result

    def replay(self):
        for operation in self.operations:
            operation()


@pytest.fixture
def trainer_as_on_cuda(lab, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: Graph.recording)

    def pretend(*_):
        if lab.logfix:
            lab.logfix._runs[-1].capture._on_cuda = True

    starts = ("on_fit_start", "on_validation_start")
    return lambda **arguments: lab.trainer(callback(**dict.fromkeys(starts, pretend)), **arguments)


def graphed(body, record_at=(0,), eager_at=()):
    """A step that runs `body(self, batch)` as a graph. The batches count from 0 through all epochs."""
    static, graphs, count = torch.zeros(1), [], iter(range(1000))

    def step(self, batch, i):
        at = next(count)
        if at in eager_at:
            body(self, batch)
            return
        static.copy_(batch)
        if at in record_at:
            graphs.append(Graph())
            graphs[-1].record(lambda: body(self, static))
        graphs[-1].replay()

    return step


def log_twice_the_batch(self, batch):
    self.log("t", batch.mean() * 2)


@pytest.mark.parametrize("logfix", [False, True, {"mode": "audit"}], ids=["stock", "fix", "audit"])
def test_each_replay_gives_a_point(lab, trainer_as_on_cuda, logfix):
    model = lab.module(training_step=graphed(log_twice_the_batch, record_at=[1], eager_at=[0]))
    trainer_as_on_cuda(logfix=logfix).fit(model, data([1, 2, 3, 4]))
    assert lab.values("t") == [2, 4, 6, 8]
    assert not logfix or lab.logfix.findings == []


@pytest.mark.parametrize(
    "schedule",
    [{}, {"record_at": [2], "eager_at": [0, 1]}, {"eager_at": [2, 5]}, {"record_at": [0, 1, 4]}],
    ids=["at-once", "after-warm-up", "eager-last-batch", "recorded-again"],
)
def test_each_batch_counts_once_in_steps_and_epochs(lab, trainer_as_on_cuda, schedule):
    def body(self, batch):
        self.log("t", batch.mean(), on_epoch=True)
        self.log_dict({"sum": batch.sum()}, reduce_fx="sum", **EPOCH_ONLY)
        self.log("weighted", batch.mean(), batch_size=batch.sum(), **EPOCH_ONLY)

    trainer_as_on_cuda(max_epochs=2).fit(lab.module(training_step=graphed(body, **schedule)), data([1, 2, 5]))
    assert lab.values("t_step") == [1, 2, 5] * 2
    assert [lab.values(tag) for tag in ("t_epoch", "sum", "weighted")] == [[8 / 3] * 2, [8, 8], [30 / 8] * 2]


def test_training_and_validation_have_a_graph_each(lab, trainer_as_on_cuda):
    validate = graphed(lambda self, batch: self.log("v", batch.mean()))
    model = lab.module(training_step=graphed(log_twice_the_batch), validation_step=validate)
    trainer_as_on_cuda(max_epochs=2, num_sanity_val_steps=1).fit(model, data([1, 2]), data([10, 30]))
    assert (lab.values("t"), lab.values("v")) == ([2, 4] * 2, [20, 20])


def test_a_key_that_the_graph_logs_twice_counts_twice(lab, trainer_as_on_cuda):
    def body(self, batch):
        for factor in (1, 10):
            self.log("n", batch.sum() * factor, reduce_fx="sum", **EPOCH_ONLY)

    trainer_as_on_cuda().fit(lab.module(training_step=graphed(body, record_at=[0, 2])), data([1, 2, 3]))
    assert lab.values("n") == [66]


def test_under_accumulation_a_sample_is_averaged_and_a_buffer_is_not(lab, trainer_as_on_cuda):
    def body(self, batch):
        self.log_dict({"t": batch.mean(), "total": self.total.add_(30)})

    model = lab.module(training_step=graphed(body))
    model.register_buffer("total", torch.zeros(()))
    trainer_as_on_cuda(accumulate_grad_batches=3).fit(model, data([1, 2, 6, 10, 20, 60]))
    assert (lab.values("t"), lab.values("total")) == ([3, 30], [90, 180])


def test_a_recorded_number_is_warned_of_once(lab, trainer_as_on_cuda):
    model = lab.module(training_step=graphed(lambda self, batch: self.log("rate", 0.5), record_at=[0, 1]))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer_as_on_cuda().fit(model, data(3))
    (message,) = [str(warning.message) for warning in caught if warning.category is LogFixWarning]
    assert "'rate'" in message
    assert "CUDA graph" in message
    assert lab.values("rate") == [0.5] * 3
