"""Metric objects and collections, and their vector and dict results."""

import numpy as np
import pytest
import torch
from sklearn import metrics as sk
from support import EPOCH_ONLY, fit
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import CatMetric, ClasswiseWrapper, MeanMetric, MetricCollection, SumMetric
from torchmetrics import classification as tm

from lightning_logfix._known_faults.lab import data

TRUTH, GUESS = torch.randint(3, (2, 50), generator=torch.Generator().manual_seed(0))


def validate(lab, metric, log, epochs=1, **arguments):
    def step(self, batch, i):
        self.metric(*batch)
        log(self)

    trainer = lab.trainer(max_epochs=epochs, num_sanity_val_steps=2, **arguments)
    trainer.fit(lab.module(validation_step=step, metric=metric), data(1), DataLoader(TensorDataset(GUESS, TRUTH), 16))
    return trainer


def test_collection_with_compute_groups_is_computed_and_reset_each_epoch(lab):
    collection = MetricCollection({"p": tm.MulticlassPrecision(3), "r": tm.MulticlassRecall(3)}, prefix="val_")
    validate(lab, collection, lambda self: self.log_dict(self.metric), epochs=2)
    assert lab.values("val_p") == pytest.approx([sk.precision_score(TRUTH, GUESS, average="macro")] * 2)
    assert lab.values("val_r") == pytest.approx([sk.recall_score(TRUTH, GUESS, average="macro")] * 2)


def test_step_and_epoch_values_and_one_compute(lab):
    class Counting(MeanMetric):
        def compute(self):
            computes.append(1)
            return super().compute()

    def step(self, batch, i):
        self.mean(batch)
        self.log("m", self.mean, on_epoch=True)

    computes = []
    fit(lab, step, [1, 3], module={"mean": Counting()}, max_epochs=2)
    assert (lab.values("m_step"), lab.values("m_epoch")) == ([1, 3, 1, 3], [2, 2])
    assert len(computes) == 4 + 2  # each forward, and each epoch


def test_compositional_metric_and_logging_from_the_epoch_end(lab):
    def epoch_end(self):
        self.log("both", self.both)
        assert self.trainer.callback_metrics["both"] == 6

    module = {"both": MeanMetric() + SumMetric(), "on_train_epoch_end": epoch_end}
    fit(lab, lambda self, batch, i: self.both.update(batch), [1, 3], module=module, max_epochs=2)
    assert lab.values("both") == [6, 6]


def test_validate_then_fit_with_one_model(lab):
    def step(self, batch, i):
        self.mean.update(batch)
        self.log_dict({"m": self.mean, "v": batch.mean()})

    model, trainer = lab.module(validation_step=step, mean=MeanMetric()), lab.trainer()
    trainer.validate(model, data([9]), verbose=False)
    model.mean = MeanMetric()  # torchmetrics' own states are inference tensors now
    trainer.fit(model, data(1))
    assert lab.values("m")[0] == lab.values("v")[0] == 9
    assert not trainer.callback_metrics.get("v", torch.zeros(())).is_inference()


def test_vector_result_becomes_one_key_per_class(lab):
    trainer = validate(lab, tm.MulticlassF1Score(3, average=None), lambda s: s.log("f1", s.metric, on_step=True))
    expected = sk.f1_score(TRUTH, GUESS, average=None)
    assert [trainer.callback_metrics[f"f1/{n}"].item() for n in range(3)] == pytest.approx(expected)
    assert [lab.values(f"f1/{n}_epoch")[0] for n in range(3)] == pytest.approx(expected)
    assert lab.values("f1/1_step")[0] == pytest.approx(sk.f1_score(TRUTH[:16], GUESS[:16], average=None)[1])


def test_dict_result_becomes_one_key_per_entry(lab):
    wrapper = ClasswiseWrapper(tm.MulticlassRecall(3, average=None), labels=["a", "b", "c"])
    validate(lab, MetricCollection({"by": wrapper}), lambda self: self.log_dict(self.metric), epochs=2)
    expected = sk.recall_score(TRUTH, GUESS, average=None)
    assert (
        pytest.approx(np.stack([expected] * 2)) == np.array([lab.values(f"by/multiclassrecall_{n}") for n in "abc"]).T
    )


def test_matrix_is_refused_unless_nothing_must_show_it(lab):
    with pytest.raises(ValueError, match=r"'cm'.*matrix of shape \(3, 3\)"):
        validate(lab, tm.MulticlassConfusionMatrix(3), lambda self: self.log("cm", self.metric))
    trainer = validate(lab, tm.MulticlassConfusionMatrix(3), lambda self: self.log("cm", self.metric, logger=False))
    assert trainer.callback_metrics["cm"].tolist() == sk.confusion_matrix(TRUTH, GUESS).tolist()


def test_too_many_entries_are_refused(lab):
    def step(self, batch, i):
        self.all.update(torch.zeros(25_001))
        self.log("all", self.all, **EPOCH_ONLY)

    with pytest.raises(ValueError, match=r"'all'.*25,001 entries.*25,000"):
        fit(lab, step, 1, module={"all": CatMetric()})


def test_metric_left_half_filled_by_an_exception_is_reset_for_the_next_run(lab):
    def step(self, batch, i):
        self.mean.update(batch)
        self.log("m", self.mean)
        assert batch < 50

    model, trainer = lab.module(validation_step=step, mean=MeanMetric()), lab.trainer(inference_mode=False)
    with pytest.raises(AssertionError):
        trainer.validate(model, data([99]))
    assert trainer.validate(model, data([1, 3]), verbose=False) == [{"m": 2}]


def test_metric_logged_at_the_start_covers_all_dataloaders(lab):
    model = lab.module(
        on_validation_epoch_start=lambda self: self.log("n", self.count),
        validation_step=lambda self, batch, i, dataloader_idx: self.count.update(1),
        count=SumMetric(),
    )
    assert lab.trainer().validate(model, [data(4), data(6)], verbose=False) == [{"n": 10}] * 2
