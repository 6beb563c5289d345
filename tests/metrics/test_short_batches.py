"""A short batch weighs what it holds: samples 2, 2, 2, 14 in batches of 3 have the mean 5, not 8."""

import pytest
import torch
from support import EPOCH_ONLY, StatefulBatches, found, needs_exact_loader_state
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, SequentialSampler
from torchmetrics import MeanMetric, MinMetric

from lightning_logfix._known_faults.lab import data

SAMPLES = [2.0, 2.0, 2.0, 14.0]
# How each batch is collated, and how a step gets its mean.
LAYOUTS = {
    "time-major": (lambda rows: torch.tensor(rows).expand(7, -1), torch.mean),
    "as long as the last batch": (lambda rows: torch.tensor(rows).expand(1, -1), torch.mean),
    "images": (lambda rows: [torch.full((3, 4, 4), row) for row in rows], lambda batch: torch.stack(batch).mean()),
    "shared": (lambda rows: {"grid": torch.zeros(9, 2), "y": torch.tensor(rows)}, lambda batch: batch["y"].mean()),
}


class Stream(IterableDataset):
    def __iter__(self):
        return iter(SAMPLES)


def reasons(lab):
    return {change.key for change in lab.logfix.changes if change.reason == "each batch weighs as much as its samples"}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", ["sized", "batch sampler", "iterable"])
def test_where_lightnings_guess_never_changes(lab, layout, kind):
    collate, mean = LAYOUTS[layout]
    loader = {
        "sized": DataLoader(SAMPLES, batch_size=3, collate_fn=collate),
        "batch sampler": DataLoader(
            SAMPLES, batch_sampler=BatchSampler(SequentialSampler(SAMPLES), 3, False), collate_fn=collate
        ),
        "iterable": DataLoader(Stream(), batch_size=3, collate_fn=collate),
    }[kind]

    def step(name):
        def logs(self, batch, i):
            self.log(name, mean(batch), **EPOCH_ONLY)
            self.log(f"{name}_given", float(mean(batch)), batch_size=1, **EPOCH_ONLY)

        return logs

    lab.trainer(max_epochs=2).fit(lab.module(training_step=step("t"), validation_step=step("v")), loader, loader)
    assert lab.values("t") + lab.values("v") == pytest.approx([5] * 4)
    assert lab.values("t_given") + lab.values("v_given") == [8] * 4
    assert (reasons(lab), lab.logfix.findings) == ({"t", "v"}, [])


def validated(lab, step, loader, logfix=True, **attributes):
    model = lab.module(validation_step=step, **attributes)
    return lab.trainer(logfix=logfix).validate(model, loader, verbose=False)[0]


def logs_mean(self, batch, i):
    self.log("v", batch.mean())


def test_a_guess_that_varies_and_a_dataset_of_whole_batches_stay(lab):
    graphs = [torch.full((nodes,), value) for nodes, value in zip([1, 2, 2, 3], SAMPLES, strict=True)]
    assert validated(lab, logs_mean, DataLoader(graphs, batch_size=3, collate_fn=torch.cat)) == {"v": 6.5}
    whole = [torch.full((7, 3), 2.0), torch.full((7, 1), 14.0)]
    for size in (None, 1):
        assert validated(lab, logs_mean, DataLoader(whole, batch_size=size)) == {"v": 8}
        assert not reasons(lab)


def test_a_dataloader_that_starts_over_after_a_resume_has_no_short_batch(lab):
    loader = DataLoader([2.0] * 3 + [8.0] * 4, batch_size=3, collate_fn=LAYOUTS["time-major"][0])
    model = lab.module(training_step=lambda self, batch, i: self.log("t", batch.mean(), **EPOCH_ONLY))
    lab.trainer(lab.checkpoint(every_n_train_steps=2)).fit(model, loader)
    lab.trainer().fit(model, loader, ckpt_path="2.ckpt")
    assert not reasons(lab)


def feeds(name, **arguments):
    def step(self, batch, *_):
        loss = batch.mean()
        self.loss(loss)
        loss += 100  # too late to count
        self.log(name, self.loss, **{**EPOCH_ONLY, **arguments})

    return step


def test_a_mean_metric_that_gets_each_batchs_mean(lab):
    def hook(self):
        self.best(self.loss.compute())
        self.log("best", self.best.compute())

    hooks = {"training_step": feeds("t", on_step=True), "validation_step": feeds("v"), "on_validation_epoch_end": hook}
    model = lab.module(**hooks, loss=MeanMetric(), best=MinMetric())
    lab.trainer(max_epochs=2, num_sanity_val_steps=1).fit(model, data(SAMPLES, 3), data([4, 4, 4, 4, 9], 2))
    assert [lab.values(name) for name in ("t_step", "t_epoch", "v", "best")] == [[2, 14] * 2, [5] * 2, [5] * 2, [5] * 2]
    assert (reasons(lab), lab.logfix.findings) == ({"t", "v"}, [])


def test_a_mean_metric_that_is_logged_at_the_epochs_end(lab):
    def step(self, batch, i):
        for metric in (self.logged, self.computed, self.scaled, self.unlogged):
            metric.update(value=batch.mean().item())

    def hook(self):
        percent = self.scaled.compute()
        percent *= 100
        self.log_dict({"object": self.logged, "result": self.computed.compute(), "percent": percent})
        self.read = float(self.unlogged.compute())

    metrics = {name: MeanMetric() for name in ("logged", "computed", "scaled", "unlogged")}
    result = validated(lab, step, data(SAMPLES, 3), on_validation_epoch_end=hook, **metrics)
    assert result == {"object": 5, "result": 5, "percent": 500}
    assert float(metrics["unlogged"].compute()) == 5
    assert reasons(lab) == {"object", "result", "self.scaled", "self.unlogged"}


def test_a_mean_metric_that_training_does_not_log_stays_as_it_is(lab):
    module = lab.module(training_step=lambda self, batch, i: self.baseline.update(batch.mean()), baseline=MeanMetric())
    lab.trainer(max_epochs=2).fit(module, data(SAMPLES, 3))
    assert module.baseline.compute() == 8


def test_weights_that_the_user_gives_and_values_per_sample_stay(lab):
    def step(self, batch, i):
        self.equal(batch.mean(), weight=1)
        self.each(batch)
        for value in batch:
            self.loop(value)
        self.log_dict({"equal": self.equal, "each": self.each, "loop": self.loop})

    metrics = {name: MeanMetric() for name in ("equal", "each", "loop")}
    assert validated(lab, step, data([1, 2, 3, 10, 14], 3), **metrics) == {"equal": 7, "each": 6, "loop": 6}
    assert not reasons(lab)


@pytest.mark.parametrize(("strategy", "expected"), [("ignore", 2), (6.0, 3)])
def test_a_short_batch_that_is_nan(lab, strategy, expected):
    loader = data([2, 2, 2, float("nan")], 3)
    assert validated(lab, feeds("v"), loader, loss=MeanMetric(nan_strategy=strategy)) == {"v": expected}


def test_batches_of_any_size_and_dataloaders_with_different_ones(lab):
    buckets = DataLoader(torch.tensor([1.0, 4, 4, 4, 7, 7]), batch_sampler=[[0], [1, 2, 3], [4, 5]])
    assert validated(lab, feeds("v"), buckets, loss=MeanMetric()) == {"v": 4.5}
    pooled = feeds("v", add_dataloader_idx=False)
    assert validated(lab, pooled, [data([1] * 8, 4), data([6, 6], 2)], loss=MeanMetric()) == {"v": 2}


@pytest.mark.parametrize("step", [1, 2, pytest.param(3, marks=needs_exact_loader_state)])
def test_a_mean_metric_through_a_resume(lab, step):
    def fit(*callbacks, **arguments):
        loader = StatefulBatches([2] * 6 + [16], 3)
        loader.position = step * bool(arguments)  # for the releases that do not restore it
        model = lab.module(training_step=feeds("t"), loss=MeanMetric())
        trainer = lab.trainer(*callbacks, max_epochs=2)
        trainer.fit(model, loader, **arguments)
        return hasattr(trainer.fit_loop, "_load_combined_loader_states")

    fit(lab.checkpoint(every_n_train_steps=1))
    is_exact = fit(ckpt_path=f"{step}.ckpt")
    assert len(lab.values("t")) == 2
    assert lab.values("t") == [4, 4] or not is_exact


def ranks_of_other_sizes(lab):
    def step(self, batch, i):
        feeds("metric")(self, batch, i)
        self.other(batch.mean())
        self.log("plain", batch.mean())

    hook = {"on_validation_epoch_end": lambda self: self.log("result", self.other.compute())}
    loader = DataLoader([[2.0] * 3, [14.0]][lab.rank], batch_size=3, collate_fn=LAYOUTS["time-major"][0])
    return validated(lab, step, loader, loss=MeanMetric(), other=MeanMetric(), **hook), reasons(lab)


def test_on_ranks(on_ranks):
    names = {"metric", "plain", "result"}
    assert on_ranks(ranks_of_other_sizes) == [(pytest.approx(dict.fromkeys(names, 5)), names)] * 2


def test_audit_mode_gives_both_numbers(lab):
    def step(self, batch, i):
        self.loss(batch.mean())
        self.log("loss", self.loss)
        self.log("plain", batch.mean())

    loader = DataLoader(SAMPLES, batch_size=3, collate_fn=LAYOUTS["time-major"][0])
    assert validated(lab, step, loader, {"mode": "audit"}, loss=MeanMetric()) == {"loss": 8, "plain": 8}
    expected = {("unweighted-mean-metric", "loss"): (8, 5), ("batch-size-guess", "plain"): (8, 5)}
    assert {slot: (finding.logged, finding.correct) for slot, finding in found(lab).items()} == expected


def test_in_an_evaluation_what_is_made_of_a_mean_metrics_result_is_right_from_the_first_epoch(lab):
    def end(self):
        loss = self.loss.compute()
        self.loss.reset()
        self.best.update(loss)
        self.log_dict({"loss": loss, "number": loss.item(), "best": self.best.compute()})

    def step(self, batch, i):
        self.loss.update(batch.mean())

    module = lab.module(validation_step=step, on_validation_epoch_end=end, loss=MeanMetric(), best=MinMetric())
    lab.trainer(max_epochs=2).fit(module, data(1), data(SAMPLES, 3))
    assert [lab.values(name) for name in ("loss", "number", "best")] == [[5, 5]] * 3


@pytest.mark.parametrize(("samples", "right"), [([2, 2, -1, -1, 8, 8], 5), ([2, 2, 2, 2, 12, -1, -1, -1], 4)])
def test_samples_that_the_collate_function_drops_have_no_weight(lab, samples, right):
    def step(self, batch, i):
        self.mean.update(batch.mean())
        self.log_dict({"v": batch.mean(), "m": self.mean})

    loader = data(samples, 4, collate_fn=lambda rows: torch.stack([row for row in rows if row >= 0]))
    assert validated(lab, step, loader, mean=MeanMetric()) == {"v": right, "m": right}


@pytest.mark.parametrize("mode", ["fix", "audit"])
def test_one_dataloaders_short_batch_does_not_weigh_anothers_values(lab, mode):
    def step(self, batch, i):
        loss = batch["full"].mean()
        self.mean.update(loss)
        self.log("m", self.mean, **EPOCH_ONLY)

    loaders = {"short": data(4, 3), "full": data([2, 2, 2, 8, 8, 8], 3)}
    lab.trainer(logfix={"mode": mode}).fit(lab.module(training_step=step, mean=MeanMetric()), loaders)
    assert (lab.values("m"), found(lab)) == ([5], {})


def test_a_mean_metrics_batch_value_of_one_element_keeps_the_keys_weights(lab):
    def step(self, batch, i):
        self.log("one", self.one(batch.mean(0, keepdim=True)))
        self.log("picked", self.picked(batch[1:] if i == 0 else batch))

    metrics = {"one": MeanMetric(), "picked": MeanMetric()}
    assert validated(lab, step, data(SAMPLES, 3), **metrics) == {"one": 5, "picked": 6}
