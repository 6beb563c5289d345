"""A Metric's batch values, logged as an epoch value, give the Metric's result over all the data."""

import weakref
from collections import Counter

import pytest
import torch
from sklearn.metrics import f1_score, roc_auc_score
from support import EPOCH_ONLY, StatefulBatches, found, needs_exact_loader_state
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MaxMetric, MeanMetric, Metric, MetricCollection, PearsonCorrCoef
from torchmetrics.classification import BinaryAUROC, BinaryF1Score, BinaryPrecision, BinaryRecall, MulticlassF1Score
from torchmetrics.retrieval import RetrievalMRR
from torchmetrics.wrappers import ClasswiseWrapper

from lightning_logfix import LogFixWarning
from lightning_logfix._known_faults.lab import data
from lightning_logfix._torchmetrics.state import compute_aside

PREDS, LABELS = torch.tensor([1, 1, 1, 1, 1, 0, 0, 0]), torch.tensor([1, 1, 1, 1, 0, 1, 0, 0])
X = torch.tensor([0.1, 0.3, 0.2, 0.4, 0.45, 0.9, 0.7, 0.6, 0.95, 0.8, 0.5, 0.05])
Y = torch.tensor([0, 1, 0, 0, 1, 0, 1, 1, 1, 1, 0, 1])


def pairs(size=4, preds=PREDS, labels=LABELS):
    return DataLoader(TensorDataset(preds, labels), batch_size=size)


def logs_f1(self, batch, *_):
    self.log("f1", self.f1(*batch), on_step=True, on_epoch=True)


def validated(lab, step, loader, **attributes):
    (result,) = lab.trainer().validate(lab.module(validation_step=step, **attributes), loader, verbose=False)
    return result


def reasons(lab, key):
    return [change.reason for change in lab.logfix.changes if change.key == key]


def test_each_epoch_and_stage_gets_its_result_and_the_steps_and_the_metric_stay(lab):
    def validation_step(self, batch, i):
        self.log("val_f1", self.f1(1 - batch[0], batch[1]))

    states = []
    for logfix in (False, True):
        model = lab.module(training_step=logs_f1, validation_step=validation_step, f1=BinaryF1Score())
        trainer = lab.trainer(logfix=logfix, max_epochs=2, num_sanity_val_steps=0, val_check_interval=1)
        trainer.fit(model, pairs(), pairs())
        states.append([int(count) for count in (model.f1.tp, model.f1.fp, model.f1.tn, model.f1.fn)])
    assert lab.values("f1_step") == [1, 0, 1, 0]
    assert lab.values("f1_epoch") == pytest.approx([f1_score(LABELS, PREDS)] * 2) == [0.8] * 2
    assert lab.values("val_f1") == pytest.approx([f1_score(LABELS, 1 - PREDS)] * 4)
    assert states[0] == states[1]
    assert any("result over all the data" in reason for reason in reasons(lab, "f1"))
    assert not lab.logfix.findings
    assert type(vars(model.f1)["compute"]).__name__ == "function"


def test_a_collection_a_vector_and_one_metric_for_two_keys(lab):
    def step(self, batch, i):
        self.log_dict(self.scores(*batch))
        self.log_dict(self.classes(*batch))
        first, second = self.f1(*batch), self.f1(1 - batch[0], batch[1])
        self.log_dict({"first": first.detach(), "second": second})

    result = validated(
        lab,
        step,
        pairs(),
        scores=MetricCollection({"p": BinaryPrecision(), "r": BinaryRecall()}, prefix="val_"),
        classes=ClasswiseWrapper(MulticlassF1Score(2, average=None)),
        f1=BinaryF1Score(),
    )
    by_class = {f"multiclassf1score_{i}": f1 for i, f1 in enumerate(f1_score(LABELS, PREDS, average=None))}
    expected = {"val_p": 0.8, "val_r": 0.8, "first": 0.8, "second": f1_score(LABELS, 1 - PREDS), **by_class}
    assert result == pytest.approx(expected)
    assert not lab.logfix.findings


class Ratio(Metric):
    """It does not say how its states merge."""

    def __init__(self):
        super().__init__()
        self.add_state("above", torch.tensor(0.0))
        self.add_state("below", torch.tensor(0.0))

    def update(self, above, below):
        self.above += above.sum()
        self.below += below.sum()

    def compute(self):
        return self.above / self.below


class DividesInPlace(Metric):
    """As `PearsonCorrCoef` does in torchmetrics 0.11."""

    full_state_update = True

    def __init__(self):
        super().__init__()
        self.add_state("total", torch.zeros(()), "sum")
        self.add_state("count", torch.zeros(()), "sum")

    def update(self, x):
        self.total += x.sum()
        self.count += len(x)

    def compute(self):
        self.total /= self.count
        return self.total.clone()


def test_a_compute_that_changes_the_batchs_states_in_place(lab):
    def step(self, batch, i):
        self.log("m", self.m(batch))

    assert validated(lab, step, data([2, 4, 6, 12], 2), m=DividesInPlace()) == {"m": 6}


def test_a_result_computed_aside_leaves_such_states_as_they_were():
    metric = DividesInPlace()
    metric.update(torch.tensor([2.0, 4.0]))
    assert (compute_aside(metric), metric.total) == (3, 6)


def test_list_states_states_that_do_not_merge_and_a_metric_that_is_reset_in_each_batch(lab):
    def step(self, batch, i):
        x, y = batch
        self.log_dict({"auroc": self.auroc(x, y), "r": self.r(x, y.float()), "ratio": self.ratio(x, y)})
        self.log("weighted", self.mean(x.mean(), weight=y.sum()))
        self.auroc.reset()

    metrics = {"auroc": BinaryAUROC(), "r": PearsonCorrCoef(), "ratio": Ratio(), "mean": MeanMetric()}
    expected = {
        "auroc": roc_auc_score(Y, X),
        "r": float(torch.corrcoef(torch.stack((X, Y)))[0, 1]),
        "ratio": float(X.sum() / Y.sum()),
        "weighted": float(X.view(3, 4).mean(1) @ Y.view(3, 4).sum(1).float() / Y.sum()),
    }
    assert validated(lab, step, pairs(4, X, Y), **metrics) == pytest.approx(expected, rel=1e-5)


def test_what_is_not_the_metrics_own_value_stays_a_mean(lab):
    def step(self, batch, i):
        percent = self.f1(*batch)
        percent *= 100
        self.log("percent", percent)
        self.log("sometimes", self.f1(*batch) if i == 0 else torch.tensor(0.25))
        self.log("worst", self.f1(*batch), reduce_fx="min")
        self.log("passed_through", self.largest(batch[0].float().mean()))
        self.log("mrr", self.mrr(torch.tensor([0.9, 0.1]) / (i + 1), torch.tensor([i, 1 - i]), torch.tensor([0, 0])))

    result = validated(lab, step, pairs(), f1=BinaryF1Score(), largest=MaxMetric(), mrr=RetrievalMRR())
    assert result == {"percent": 50, "sometimes": 0.625, "worst": 0, "passed_through": 0.625, "mrr": 0.75}


def test_a_dataloader_of_single_samples_keeps_the_mean_per_sample(lab):
    assert validated(lab, logs_f1, pairs(1), f1=BinaryF1Score()) == {"f1_epoch": 0.5}


def test_a_result_that_cannot_be_computed_costs_no_value(lab):
    class Small(BinaryF1Score):
        def compute(self):
            if self.tp + self.fp + self.tn + self.fn > 4:
                raise MemoryError
            return super().compute()

    with pytest.warns(match="'f1' stays as it was logged.*MemoryError"):
        assert validated(lab, logs_f1, pairs(), f1=Small()) == {"f1_epoch": 0.5}


def test_audit_mode_keeps_the_mean_and_gives_both_numbers(lab):
    lab.trainer(logfix={"mode": "audit"}).fit(lab.module(training_step=logs_f1, f1=BinaryF1Score()), pairs())
    finding = found(lab)["batch-averaged-metric", "f1"]
    assert (lab.values("f1_epoch"), finding.logged, finding.correct) == ([0.5], 0.5, pytest.approx(0.8))


def by_position(self, batch, i):
    x, y = X[batch.long()], Y[batch.long()]
    scores = {"auroc": self.auroc(x, y), "r": self.r(x, y.float()), "f1": self.f1(x, y)}
    self.log_dict(scores, **EPOCH_ONLY)


def scored(lab):
    return lab.module(training_step=by_position, auroc=BinaryAUROC(), r=PearsonCorrCoef(), f1=BinaryF1Score())


RIGHT = [roc_auc_score(Y, X), float(torch.corrcoef(torch.stack((X, Y)))[0, 1]), f1_score(Y, X > 0.5)]


@pytest.mark.parametrize("step", [1, 2, pytest.param(3, marks=needs_exact_loader_state)])
def test_through_a_resume(lab, step):
    lab.trainer(lab.checkpoint(every_n_train_steps=1), max_epochs=1).fit(scored(lab), StatefulBatches(12, 4))
    torch.load(f"{step}.ckpt", weights_only=True)
    loader = StatefulBatches(12, 4)
    loader.position = step  # for the releases that do not restore it
    trainer = lab.trainer(max_epochs=2)
    trainer.fit(scored(lab), loader, ckpt_path=f"{step}.ckpt")
    if hasattr(trainer.fit_loop, "_load_combined_loader_states"):
        assert [lab.values(name)[0] for name in ("auroc", "r", "f1")] == pytest.approx(RIGHT, rel=1e-5)
    assert len(lab.values("f1")) == 2


def uneven_ranks(lab):
    def step(self, batch, i):
        if lab.rank < 2:
            by_position(self, batch, i)

    model = lab.module(validation_step=step, auroc=BinaryAUROC(), r=PearsonCorrCoef(), f1=BinaryF1Score())
    loader = data([range(8), range(8, 12), range(4)][lab.rank], 4)
    (result,) = lab.trainer().validate(model, loader, verbose=False)
    return [result[name] for name in ("auroc", "r", "f1")]


def test_on_ranks_with_unequal_batches_and_one_that_does_not_log(on_ranks):
    assert on_ranks(uneven_ranks, ranks=3) == [pytest.approx(RIGHT, rel=1e-5)] * 3


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_in_a_compiled_step(lab, backend):
    def step(self, batch, i):
        x, y = batch
        self.log("f1", self.f1(x, y), **EPOCH_ONLY)
        self.log("ratio", self.ratio(x + 0 * self.weight, y), **EPOCH_ONLY)
        self.loss(x.mean())
        self.log("loss", self.loss, **EPOCH_ONLY)

    torch._dynamo.reset()
    metrics = {"f1": BinaryF1Score(validate_args=False), "ratio": Ratio(), "loss": MeanMetric()}
    lab.trainer(max_epochs=2).fit(
        torch.compile(lab.module(training_step=step, **metrics), backend=backend), pairs(5, X, Y)
    )
    expected = {"f1": RIGHT[2], "ratio": float(X.sum() / Y.sum()), "loss": float(X.mean())}
    assert {name: lab.values(name) for name in expected} == {n: pytest.approx([v] * 2) for n, v in expected.items()}


class RootInPlace(Metric):
    full_state_update = False

    def __init__(self):
        super().__init__()
        self.add_state("total", torch.tensor(0.0), "sum")
        self.add_state("count", torch.tensor(0.0), "sum")

    def update(self, batch):
        self.total += batch.square().sum()
        self.count += len(batch)

    def compute(self, metric="rms"):
        self.total /= self.count
        return self.total.sqrt() if metric == "rms" else self.total


def test_a_result_computed_aside_leaves_a_users_mergeable_states_as_they_were():
    metric = RootInPlace()
    metric.update(torch.tensor([1.0, 7.0]))
    assert (compute_aside(metric), metric.total) == (5, 50)


def test_a_compute_that_changes_its_state_spoils_no_result(lab):
    result = validated(lab, lambda self, batch, i: self.log("v", self.m(batch)), data([1, 1, 7, 7], 2), m=RootInPlace())
    assert result["v"] == pytest.approx(((1 + 1 + 49 + 49) / 4) ** 0.5)


@pytest.mark.parametrize("mode", ["fix", "audit"])
def test_compute_takes_a_keyword_of_any_name(lab, mode):
    hooks = {
        "validation_step": lambda self, batch, i: self.m.update(batch),
        "on_validation_epoch_end": lambda self: self.log("v", self.m.compute(metric="mean square")),
    }
    trainer = lab.trainer(logfix={"mode": mode})
    assert trainer.validate(lab.module(**hooks, m=RootInPlace()), data([1, 7]), verbose=False) == [{"v": 25}]


def test_a_step_may_reuse_the_tensors_that_a_metric_keeps(lab):
    scores = torch.zeros(4)

    def step(self, batch, i):
        self.log("auroc", self.auroc(scores.copy_(batch[0]), batch[1]))

    class Keeps(BinaryAUROC):
        def update(self, preds, target):
            self.preds.append(preds)
            self.target.append(target)

    assert validated(lab, step, pairs(4, X, Y), auroc=Keeps())["auroc"] == pytest.approx(roc_auc_score(Y, X))


def test_an_entry_that_the_whole_result_lacks_keeps_its_mean(lab):
    class Commonest(Metric):
        full_state_update = False

        def __init__(self):
            super().__init__()
            self.add_state("counts", torch.zeros(4), "sum")

        def update(self, batch):
            self.counts += torch.bincount(batch.long(), minlength=4)

        def compute(self):
            return (self.counts == self.counts.max()).nonzero()[:, 0].float()

    with pytest.warns(LogFixWarning, match="'v' stays as it was logged"):
        result = validated(lab, lambda self, b, i: self.log("v", self.m(b)[1]), data([0, 1, 0, 3], 2), m=Commonest())
    assert result["v"] == (1 + 3) / 2


def test_a_validation_does_not_make_a_training_metric_compute_twice_on_one_state(lab):
    def training_step(self, batch, i):
        self.m.update(batch)
        self.log("t", self.m, **EPOCH_ONLY)

    module = lab.module(training_step=training_step, validation_step=lambda *_: None, m=RootInPlace())
    lab.trainer(max_epochs=2).fit(module, data([1, 7]), data(1))
    assert lab.values("t") == [5, 5]


class Entries(Metric):
    full_state_update = False

    def __init__(self, entry, result):
        super().__init__()
        self.entry, self.result = entry, result
        self.add_state("entries", [], None)

    __hash__ = object.__hash__

    def update(self, batch):
        self.entries.append(self.entry(batch))

    def compute(self):
        return self.result(self.entries)


def test_the_entries_of_a_list_state_keep_their_class(lab):
    def step(self, batch, i):
        self.log("v", self.m(batch))
        self.m.reset()

    metric = Entries(lambda batch: Counter(batch.tolist()), lambda seen: torch.tensor(len(sum(seen, Counter())) / 1))
    assert validated(lab, step, data([1, 2, 2, 3], 2), m=metric) == {"v": 3}


def test_one_keys_result_does_not_change_the_entries_of_anothers(lab):
    def step(self, batch, i):
        self.log("all", value := self.m(batch))
        if i:
            self.log("later", value)

    metric = Entries(torch.clone, lambda entries: torch.cat([entry.square_() for entry in entries]).mean().sqrt())
    assert validated(lab, step, data([1, 1, 1, 7, 7, 7], 2), m=metric) == pytest.approx({"all": 5, "later": 37**0.5})


def test_a_large_list_state_that_is_never_reset_is_not_kept_twice(lab):
    first = []

    def step(self, batch, i):
        if not self.current_epoch:
            return self.m.update(batch)
        first.append(weakref.ref(self.m.entries[0]))
        self.m.entries[0] = self.m.entries[0].clone()  # as `forward` does
        first.append(first[0]() is None)

    metric = Entries(lambda batch: torch.zeros(2_000_000), len)
    lab.trainer(logfix={"mode": "audit"}, max_epochs=2).fit(lab.module(training_step=step, m=metric), data(1))
    assert first[1]
