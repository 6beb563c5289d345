"""Under accumulation a step's value is the mean of its samples, but the last value of state."""

import copy
import pickle

import pytest
import torch
import torchmetrics
from support import fit, needs_torchmetrics_1
from torchmetrics import MaxMetric, MeanMetric, MetricCollection, MinMaxMetric, SumMetric

from lightning_logfix._known_faults.lab import data


def model_with_state(lab, step, **hooks):
    # torchmetrics 0.11 would take these two for one group.
    both = MetricCollection({"sum": SumMetric(), "max": MaxMetric()}, compute_groups=False)
    model = lab.module(training_step=step, plain=torch.zeros(()), inner=torch.nn.Module(), both=both, **hooks)
    model.metric = SumMetric()
    for name in ("in_place", "reassigned", "detached"):
        model.register_buffer(name, torch.zeros(()))
    model.register_buffer("vector_of_one", torch.zeros(1))
    model.inner.register_buffer("total", torch.zeros(()))
    return model


def tensor_totals(self, gain):
    self.in_place.add_(gain)
    self.detached.add_(gain)
    self.vector_of_one.add_(gain)
    self.plain.add_(gain)
    self.reassigned = self.reassigned + gain
    self.inner.total = self.inner.total + gain
    return {
        "in_place": self.in_place,
        "reassigned": self.reassigned,
        "detached": self.detached.detach(),
        "vector_of_one": self.vector_of_one,
        "in_submodule": self.inner.total,
        "same_object": self.plain,
    }


def metric_totals(self, gain):
    self.metric.update(gain)
    self.both.update(gain)
    return {"computed": self.metric.compute(), "sum": self.both.compute()["sum"]}


def log_each(self, values):
    for name, value in values.items():
        self.log(name, value)


def log_together(self, values):
    self.log_dict(values)


def curves(lab):
    return {name: lab.values(name) for name in lab.rows[0][1] if name != "epoch"}


@pytest.mark.parametrize("logfix", [False, True, {"mode": "audit"}], ids=["stock", "fix", "audit"])
@pytest.mark.parametrize("log", [log_each, log_together])
def test_state_keeps_its_last_value(lab, log, logfix):
    read = []

    def step(self, batch, i):
        log(self, tensor_totals(self, batch.sum()) | metric_totals(self, batch.sum()))

    def read_all(self, *_):
        read.append({float(value) for value in self.trainer.callback_metrics.values()})

    model = model_with_state(lab, step, on_train_batch_end=read_all)
    lab.trainer(accumulate_grad_batches=3, max_epochs=2, logfix=logfix).fit(model, data([30] * 6))
    assert list(curves(lab).values()) == [[90, 180, 270, 360]] * 8
    assert read == [{30 * n} for n in range(1, 13)]
    assert not logfix or lab.logfix.findings == []


@pytest.mark.slow
@pytest.mark.parametrize(("log", "backend"), [(log_each, "aot_eager"), (log_together, "eager")])
def test_compiled_state_keeps_its_last_value_in_one_graph(lab, log, backend):
    graphs = []

    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    def step(self, batch, i):
        loss = self.weight * 0 + self.reassigned
        log(self, tensor_totals(self, batch.sum()) | self.results | {"loss": loss, "sample": loss.detach() + 1})
        return loss

    def compute(self, batch, i):  # outside the graph, as `Metric.update` compiles again by itself
        self.results = metric_totals(self, batch.sum())

    torch._dynamo.reset()
    model = torch.compile(model_with_state(lab, step, on_train_batch_start=compute), backend=counting, fullgraph=True)
    lab.trainer(accumulate_grad_batches=3).fit(model, data([30] * 6))
    written = curves(lab)
    assert (written.pop("loss"), written.pop("sample"), len(graphs)) == ([30, 120], [31, 121], 1)
    assert written == dict.fromkeys(written, pytest.approx([90, 180]))
    assert len(written) == 8


@pytest.mark.parametrize("log", [log_each, log_together])
def test_samples_stay_averaged_beside_state(lab, log):
    def step(self, batch, i):
        loss, plain = self.weight * 0 + batch.mean(), batch.mean()
        self.kept = loss, plain
        self.detached = loss.detach()
        for _ in range(2):
            log(self, {"loss": loss, "plain": plain, "total": self.in_place.add_(15)})
        log(self, {"forward": self.mean(batch)})
        return loss

    lab.trainer(accumulate_grad_batches=3).fit(
        model_with_state(lab, step, mean=MeanMetric()), data([1, 2, 6, 10, 20, 60])
    )
    assert curves(lab) == {"loss": [3, 30], "plain": [3, 30], "total": [90, 180], "forward": [3, 30]}


def uncached_metrics():
    return {
        "window": torchmetrics.RunningMean(2),
        "doubled": MeanMetric() * 2,
        "uncached": MeanMetric(compute_with_cache=False),
        "best": MinMaxMetric(MeanMetric()),
    }


@needs_torchmetrics_1
@pytest.mark.parametrize("logfix", [False, True, {"mode": "audit"}], ids=["stock", "fix", "audit"])
def test_the_result_of_a_metric_that_caches_none_keeps_its_last_value(lab, logfix):
    metrics = uncached_metrics()
    before = [metric.compute for metric in metrics.values()]

    def step(self, batch, i):
        for name, metric in metrics.items():
            metric.update(batch)
            self.log(name, metric.compute()["min"] if name == "best" else metric.compute())
        copies = copy.deepcopy(self.window), pickle.loads(pickle.dumps(self.uncached))
        assert [other.compute() for other in copies] == [self.window.compute(), self.uncached.compute()]

    fit(lab, step, [9, 1, 2, 8, 20, 2], module=metrics, accumulate_grad_batches=3, logfix=logfix)
    assert curves(lab) == {"window": [1.5, 11], "doubled": [8, 14], "uncached": [4, 7], "best": [4, 4]}
    assert [metric.compute for metric in metrics.values()] == before
    assert not logfix or lab.logfix.findings == []


@needs_torchmetrics_1
def test_what_such_a_metric_returns_for_one_batch_stays_averaged(lab):
    def step(self, batch, i):
        self.log_dict({name: getattr(self, name)(batch) for name in ("window", "doubled", "uncached")})

    fit(lab, step, [9, 1, 2, 8, 20, 2], module=uncached_metrics(), accumulate_grad_batches=3)
    assert curves(lab) == {"window": [4, 10], "doubled": [8, 20], "uncached": [4, 10]}


@pytest.mark.slow
def test_results_that_a_compiled_step_computes_keep_their_last_value(lab):
    def update(self, batch, i):
        self.total.update(batch)
        self.doubled.update(batch)

    def step(self, batch, i):
        self.log_dict({"total": self.total.compute(), "doubled": self.doubled.compute()})

    torch._dynamo.reset()
    model = lab.module(training_step=step, on_train_batch_start=update, total=SumMetric(), doubled=SumMetric() * 2)
    lab.trainer(accumulate_grad_batches=2).fit(torch.compile(model, backend="eager"), data([30] * 4))
    assert curves(lab) == {"total": [60, 120], "doubled": [120, 240]}


def test_a_loss_that_keeps_rising_stays_averaged(lab):
    fit(lab, lambda self, batch, i: self.log("loss", batch.mean()), range(1, 41), accumulate_grad_batches=4)
    assert (lab.values("loss"), lab.logfix.findings) == ([2.5 + 4 * n for n in range(10)], [])


def test_one_tensor_that_is_logged_in_some_batches_only(lab):
    def step(self, batch, i):
        self.plain += 30
        if i % 2:
            self.log("total", self.plain)

    lab.trainer(accumulate_grad_batches=4).fit(model_with_state(lab, step), data(8))
    assert lab.values("total") == [120, 240]


def test_state_from_another_hook_once_a_scheduler_turns_accumulation_on(lab):
    def after_backward(self):
        self.log_dict(tensor_totals(self, 30))

    model = model_with_state(lab, lambda *_: None, on_after_backward=after_backward)
    lab.trainer(lab.callbacks.GradientAccumulationScheduler({1: 3}), max_epochs=2).fit(model, data(3))
    assert list(curves(lab).values()) == [[30, 60, 90, 180]] * 6


def test_the_epoch_value_of_state_covers_every_batch_as_in_stock(lab):
    def step(self, batch, i):
        self.log("total", self.plain.add_(30), on_epoch=True)

    lab.trainer(accumulate_grad_batches=3).fit(model_with_state(lab, step), data(6))
    assert (lab.values("total_step"), lab.values("total_epoch")) == ([90, 180], [105])


@pytest.mark.parametrize("batches_between_resets", [1, 3])
def test_a_result_is_a_sample_only_if_its_metric_is_reset_in_each_batch(lab, batches_between_resets):
    def step(self, batch, i):
        self.sum.update(batch)
        self.log("sum", self.sum.compute())
        if (i + 1) % batches_between_resets == 0:
            self.sum.reset()

    fit(lab, step, [1, 2, 6, 10, 20, 60], module={"sum": SumMetric()}, accumulate_grad_batches=3)
    assert lab.values("sum") == {1: [3, 30], 3: [9, 90]}[batches_between_resets]


def test_one_entry_of_a_buffer_keeps_its_last_value(lab):
    model = lab.module(training_step=lambda self, *_: self.log("n", self.counts.add_(30)[1]))
    model.register_buffer("counts", torch.zeros(2))
    lab.trainer(accumulate_grad_batches=3).fit(model, data(6))
    assert lab.values("n") == [90, 180]
