"""`self.log` in a LightningModule that the trained one holds."""

import copy
import pickle

import pytest
import torch
from support import EPOCH_ONLY, L, Misconfiguration, fit, found, logs
from torch.nn import ModuleList, Sequential
from torchmetrics import SumMetric
from torchmetrics.classification import BinaryConfusionMatrix

from lightning_logfix import LogFixWarning
from lightning_logfix._known_faults.lab import data

RULE = "shadowed-nested-key"


class Inner(L.LightningModule):
    """Logs ten times its input."""

    def __init__(self, name="inner", **arguments):
        super().__init__()
        self.name, self.arguments = name, arguments

    def forward(self, x):
        self.log(self.name, 10 * x.mean(), **self.arguments)
        return x


def holder(lab, forward, **attributes):
    inner = type("Held", (L.LightningModule,), {"forward": forward})()
    for name, value in attributes.items():
        setattr(inner, name, value)
    return lab.module(training_step=calls_net, predict_step=calls_net, net=Sequential(inner))


def calls_net(self, batch, *_):
    self.net(batch)


@pytest.mark.parametrize("wrap", [lambda inner: inner, Sequential, lambda inner: Sequential(Sequential(inner))])
def test_logged_as_from_the_outer_hook(lab, wrap):
    fit(lab, calls_net, [1, 2], validation=[3, 5], module={"net": wrap(Inner()), "validation_step": calls_net})
    assert lab.values("inner") == [10, 20, 40]
    assert [change.key for change in lab.logfix.changes if "nested module `net" in change.reason] == ["inner"]


def test_dicts_and_metrics_of_a_module_made_in_setup(lab):
    class Held(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.total = SumMetric()

        def forward(self, x):
            self.total.update(x)
            self.log_dict({"total": self.total, "parts": {"a": x.mean()}}, **EPOCH_ONLY)

    fit(lab, calls_net, [1, 3], module={"setup": lambda self, stage: setattr(self, "net", Held())}, max_epochs=2)
    assert (lab.values("total"), lab.values("parts/a")) == ([4, 4], [2, 2])


@pytest.mark.parametrize("hook", ["training_step", "validation_step", "on_train_epoch_end"])
def test_the_outer_modules_epoch_value_wins_even_if_the_nested_one_logs_first(lab, hook):
    def own(self, *_):
        self.log("loss", 7.0)

    def both(self, batch, i):
        self.net(batch)
        own(self)

    hooks = {"training_step": both} if hook == "training_step" else {hook: own}
    fit(lab, calls_net, [1], validation=1, module={"net": Sequential(Inner("loss", on_epoch=True)), **hooks})
    assert (lab.values("loss"), lab.values("loss_epoch")) == ([7], [])
    assert "`net.0`" in found(lab)[RULE, "loss"].message


@pytest.mark.parametrize("outer_first", [False, True])
@pytest.mark.parametrize("start", [0, 2])
def test_the_outer_wins_with_a_name_that_is_made_at_run_time(lab, outer_first, start):
    def step(self, batch, i):
        calls = [lambda: self.net(batch), lambda: i < start or self.log(self.name, batch.mean(), on_epoch=True)]
        for call in reversed(calls) if outer_first else calls:
            call()

    module = {"net": Inner("loss", on_epoch=True, reduce_fx="max"), "name": "loss"}
    trainer = fit(lab, step, [1, 2, 3, 4], module=module, log_every_n_steps=4, logfix={"step_values": "all"})
    own = [1, 2, 3, 4][start:]
    assert (lab.values("loss_step"), lab.values("loss_epoch")) == (own, [sum(own) / len(own)])
    assert trainer.callback_metrics["loss"] == sum(own) / len(own)
    assert list(found(lab)) == [(RULE, "loss")]
    assert not [change for change in lab.logfix.changes if "nested" in change.reason]


def test_a_monitor_gets_the_outer_value_of_another_stage_also_after_a_resume(lab):
    def run(**arguments):
        step = lambda self, batch, i: self.log(self.name, batch.mean())  # noqa: E731
        model = lab.module(training_step=calls_net, validation_step=step, name="loss", net=Inner("loss", on_epoch=True))
        checkpoint = lab.checkpoint(monitor="loss", save_on_train_epoch_end=True)
        lab.trainer(checkpoint, max_epochs=1 + len(arguments)).fit(model, data([1, 2]), data([7]), **arguments)
        return checkpoint.current_score, lab.values("loss"), lab.values("loss_epoch"), list(found(lab))

    assert run() == run(ckpt_path=lab.folder / "2.ckpt") == (7, [7], [], [(RULE, "loss")])


def test_the_printed_name_frees_the_value(lab):
    def forward(self, x):
        self.log("loss", x.mean())

    model = holder(lab, forward)
    type(model).on_train_epoch_end = lambda self: self.log("loss", 7.0)
    lab.trainer().fit(model, data([3]))
    fix = found(lab)[RULE, "loss"].fix
    type(model.net[0]).forward = lambda self, x: exec(fix)
    lab.trainer().fit(model, data([3]))
    assert (lab.values("net_0_loss"), lab.values("loss"), lab.logfix.findings) == ([3], [7], [])


def test_of_two_nested_modules_the_first_keeps_the_name_and_none_moves_the_axis(lab):
    def step(self, batch, i):
        for n, inner in enumerate(self.net):
            inner(batch + n)

    fit(lab, step, [1, 2], module={"net": ModuleList([Inner(), Inner(), Inner("step")])})
    assert lab.points("inner") == [(0, 10), (1, 20)]
    assert list(found(lab)) == [(RULE, "inner"), (RULE, "step")]


BAD = {
    "vector": lambda self, x: self.log("k", torch.ones(2)),
    "entry": lambda self, x: self.log("k", {"a": "high"}),
    "reduction": lambda self, x: self.log("k", 1.0, reduce_fx=torch.median),
    "two ways": lambda self, x: [self.log("k", 1.0, prog_bar=bar) for bar in (False, True)],
    "matrix": lambda self, x: (self.matrix.update(x, x.int()), self.log("k", self.matrix, **EPOCH_ONLY)),
}


@pytest.mark.parametrize("forward", BAD.values(), ids=BAD)
def test_a_bad_call_that_stock_dropped_is_a_warning(lab, forward):
    with pytest.warns(LogFixWarning, match="nested module `net.0`") as caught:
        lab.trainer().fit(holder(lab, forward, matrix=BinaryConfusionMatrix()), data([0, 1, 1]))
    assert sum("net.0" in str(warning.message) for warning in caught) == 1


def test_where_nothing_can_log_or_the_batch_has_no_size(lab):
    model = lab.module(
        predict_step=calls_net,
        validation_step=lambda self, *_: calls_net(self, torch.ones(1)),
        on_fit_start=lambda self: calls_net(self, torch.ones(1)),
        net=Sequential(Inner()),
    )
    for stage, batches in (("predict", data(1)), ("fit", data(1)), ("validate", torch.utils.data.DataLoader(["a"]))):
        with pytest.warns(LogFixWarning, match="nested module"):
            getattr(lab.trainer(limit_val_batches=int(stage != "fit")), stage)(model, batches)
        assert not lab.values("inner")


def test_the_nested_module_is_left_as_it_was(lab):
    def step(self, batch, i):
        self.net(batch)
        with pytest.raises(RuntimeError, match="not attached"):
            _ = inner.trainer
        for stray in (pickle.loads(pickle.dumps(inner)), copy.deepcopy(inner)):
            with pytest.warns(UserWarning, match="not registered"):
                stray(batch + 100)

    inner = Inner()
    before = set(vars(inner))
    fit(lab, step, [1], module={"net": Sequential(inner)})
    assert (lab.values("inner"), set(vars(inner)), inner._trainer) == ([10], before, None)
    with pytest.warns(UserWarning, match="not registered"):
        inner(torch.ones(1))


@pytest.mark.filterwarnings("ignore:You are trying to")
@pytest.mark.parametrize("logfix", [False, True])
def test_a_nested_module_with_its_own_trainer_logs_there(lab, logfix):
    def own_step(self, batch, i):
        self.log("own", batch.mean())
        self.net(batch)

    def step(self, batch, i):
        own.fit(probe, data([5]))
        probe.log("later", 2.0)

    probe, own = lab.module(training_step=own_step, net=Sequential(Inner())), lab.trainer(logfix=logfix)
    trainer = fit(lab, step, 1, module={"probes": ModuleList([probe])})
    assert own.callback_metrics == {"own": 5, **({"inner": 50} if logfix else {})}
    assert (trainer.callback_metrics, probe.trainer) == ({"later": 2}, own)


def test_audit_mode_refuses_and_drops_as_stock_does(lab):
    with pytest.raises(Misconfiguration, match="not managed"):
        fit(lab, calls_net, 1, module={"net": Inner()}, logfix={"mode": "audit"})
    with pytest.warns(UserWarning, match="not registered"):
        fit(lab, calls_net, 1, module={"net": Sequential(Inner())}, logfix={"mode": "audit"})
    assert not lab.values("inner")


@pytest.mark.slow
def test_nested_calls_and_dicts_compile_to_one_graph(lab):
    class Held(L.LightningModule):
        def forward(self, x):
            self.log_dict({"parts": {0: x.mean(), "bad": x.expand(2)}}, **EPOCH_ONLY)
            return x

    def step(self, batch, i):
        x = self.direct(self.net(batch)).mean()
        self.log(self.name, x, **EPOCH_ONLY)
        self.log("losses", {"a": x, "deep": {"b": 3 * x}, "total": self.total, "none": {}}, on_epoch=True)
        x += 100

    graphs, update = [], lambda self, batch, i: self.total(batch) is None
    nested = {"net": Sequential(Held(), Inner("loss")), "direct": Inner(), "name": "loss", "total": SumMetric()}
    model = lab.module(training_step=step, on_train_batch_start=update, **nested)
    torch._dynamo.reset()
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph.forward, fullgraph=True)
    for _ in range(2):
        with pytest.warns(LogFixWarning, match=r"'parts/bad'.*test_nested_modules.py"):
            lab.trainer().fit(compiled, data([4, 6]))
        tags = ("inner", "parts/0", "loss", "losses/a_epoch", "losses/deep/b_epoch", "losses/total_step")
        assert list(map(lab.values, tags)) == [[40, 60], [5], [5], [5], [15], [4, 6]]
    assert len(graphs) == 1


def on_two_ranks(lab):
    def step(self, batch, i):
        self.net(batch)
        self.log("losses", {"a": batch.mean()}, **EPOCH_ONLY)
        if lab.rank == 1:
            self.log(self.name, batch.mean(), **EPOCH_ONLY)

    synced = {"on_epoch": True, "sync_dist": True}
    net = Sequential(
        Inner(**synced), Inner("loss", **synced), Inner("odd", reduce_fx=["max", "min"][lab.rank], **synced)
    )
    model = lab.module(training_step=step, validation_step=logs("v"), net=net, name="loss")
    trainer = lab.trainer(max_epochs=2, logfix={"loader_names": True})
    trainer.fit(model, data([[1, 2], [3, 6]][lab.rank]), {"id": data([lab.rank]), "ood": data([4 * lab.rank])})
    numbers = {name: value.item() for name, value in trainer.callback_metrics.items()}
    return numbers, lab.values("loss_step") + lab.values("loss_epoch"), sorted(found(lab))


def test_ranks_pool_and_agree_on_who_keeps_a_name(on_ranks):
    right = {"inner": 30, "inner_epoch": 30, "inner_step": 40, "losses/a": 3, "loss": 4.5, "v/id": 0.5, "v/ood": 2}
    assert on_ranks(on_two_ranks) == [(right, [], [(RULE, "loss"), (RULE, "odd")])] * 2
