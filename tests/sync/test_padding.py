"""`DistributedSampler`'s repeats, on real gloo ranks and beside stock."""

from collections import Counter, namedtuple
from itertools import chain

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn
from pytest import approx
from sklearn.metrics import f1_score, r2_score
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler
from torchmetrics import CatMetric, MeanMetric, MetricCollection, R2Score
from torchmetrics.classification import BinaryF1Score, BinaryPrecision

from lightning_logfix._known_faults.lab import data

try:
    import torch.distributed._functional_collectives as functional
except ImportError:  # torch 2.0
    functional = None

TWO_AND_THREE = pytest.mark.parametrize("ranks", [2, 3])
STOCK_METHODS = dict(vars(dist.ProcessGroup))


def squares(count):
    return [float((n + 3) ** 2) for n in range(count)]


def mean(count):
    return approx(sum(squares(count)) / count, rel=1e-5)


def evaluate(lab, module, loaders, logfix=True, **arguments):
    trainer = lab.trainer(logfix=logfix, use_distributed_sampler=True, **arguments)
    trainer.validate(module, loaders, verbose=False)
    return {name: value.item() for name, value in trainer.callback_metrics.items()}


def rules(lab):
    return [(finding.rule, finding.key) for finding in lab.logfix.findings]


def mended(lab):
    return sorted(change.key for change in lab.logfix.changes if change.reason == "padded samples count once")


def scoring(self, batch, i, dataloader_idx=0):
    self.seen.append(batch.tolist())
    self.log("v", batch.mean(), sync_dist=True)
    self.log("n", len(batch), reduce_fx="sum", sync_dist=True)


def keeping(self, batch, i):
    self.outputs.append(torch.stack([batch, -batch], 1))
    self.log("v", batch.mean())


# The samples and the batch size. One rank has none, a batch is only the repeat, the batch before lends, or it cannot.
SIZES = [(1, 4), (2, 4), (5, 1), (5, 2), (5, 4), (7, 2), (7, 3), (11, 4), (13, 3), (17, 4), (19, 8), (5, None)]


def sizes(lab):
    def step(self, batch, i):
        scoring(self, batch.reshape(-1), i)
        self.mean.update(batch)
        self.log("m", self.mean)

    seen = []
    for count, batch_size in SIZES:
        stock, ours = (lab.module(validation_step=step, mean=MeanMetric(), seen=[]) for _ in range(2))
        evaluate(lab, stock, data(squares(count), batch_size), False)
        values = evaluate(lab, ours, data(squares(count), batch_size))
        seen.append((values, rules(lab), mended(lab), stock.seen, ours.seen))
    return seen


@TWO_AND_THREE
def test_each_sample_counts_once_and_runs_no_more_often_than_in_stock(on_ranks, ranks):
    for seen in on_ranks(sizes, ranks):
        for (count, batch_size), (values, findings, changes, stock, ours) in zip(SIZES, seen, strict=True):
            assert values == {"v": mean(count), "m": mean(count), "n": count} and findings == []
            assert changes == (["m", "n", "v"] if count % ranks else [])
            assert len(ours) == len(stock) and not Counter(chain(*ours)) - Counter(chain(*stock))
            if len(stock) > 1 and (batch_size or 1) > 2:
                assert [len(batch) == 1 for batch in ours] == [len(batch) == 1 for batch in stock]


def stages(lab):
    def loaders(**arguments):
        return [data(squares(count), 4, **arguments) for count in (11, 6, 17, 7)]

    stock_gather, seen = lab.lightning.LightningModule.all_gather, []
    for workers in ({}, {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}):
        module = lab.module(validation_step=scoring, test_step=scoring, seen=[], on_test_end=lambda m: m.seen.clear())
        module.on_validation_end = module.on_test_end
        monitor = lab.callbacks.ModelCheckpoint(lab.folder / str(len(workers)), monitor="v/dataloader_idx_0")
        trainer = lab.trainer(
            monitor, use_distributed_sampler=True, max_epochs=2, num_sanity_val_steps=2, enable_progress_bar=True
        )
        trainer.fit(module, data(6), loaders(**workers))
        seen.append([lab.values(f"v/dataloader_idx_{index}") for index in range(4)])
        tested = trainer.test(module, loaders(**workers), verbose=False)
        seen.append([[result[f"v/dataloader_idx_{index}"]] * 2 for index, result in enumerate(tested)])
        assert monitor.best_model_score.item() == mean(11) and rules(lab) == []
    assert dict(vars(dist.ProcessGroup)) == STOCK_METHODS and lab.lightning.LightningModule.all_gather is stock_gather
    return seen


@TWO_AND_THREE
def test_several_dataloaders_in_fit_and_test(on_ranks, ranks):
    assert on_ranks(stages, ranks)[0] == [[[mean(count)] * 2 for count in (11, 6, 17, 7)]] * 4


def resumed(lab):
    def fit(epochs, path=None):
        def end(self):
            self.shape = self.all_gather(torch.cat(self.outputs)).shape
            self.outputs.clear()

        module = lab.module(validation_step=keeping, on_train_epoch_end=end, outputs=[])
        arguments = {"use_distributed_sampler": True, "max_epochs": epochs, "val_check_interval": 2}
        trainer = lab.trainer(lab.checkpoint(), logfix={"verify": True}, **arguments)
        trainer.fit(module, data(8), data(squares(11), 4), ckpt_path=path)
        return lab.values("v"), tuple(module.shape), rules(lab)

    return fit(1), fit(2, lab.folder / "2.ckpt")


def test_validation_in_mid_epoch_through_a_resume_and_with_verify(on_ranks):
    first, second = on_ranks(resumed)[0]
    assert first == ([mean(11)] * 2, (2, 12, 2), [])
    assert len(second[0]) >= 3 and second == ([mean(11)] * len(second[0]), (2, 12, 2), [])


LABELS = [1, 0, 1, 1, 0, 0, 1, 0, 1, 1, 0, 1, 0, 0, 1, 1, 1, 0, 0]
CONTRASTIVE = [(19, 4, 0), (19, 4, 1), (11, 4, 0), (13, 3, 0), (7, 2, 0), (7, 8, 0)]


def contrastive(lab):
    def step(self, batch, i):
        x, y = batch
        self.seen.append(x.tolist())
        self.scores.update((x % 3 == 0).long(), y)
        self.log("early", x.mean(), sync_dist=True)
        logits = -(x[:, None] - self.all_gather(x).flatten()).abs()
        self.log(
            "loss", torch.nn.functional.cross_entropy(logits, torch.arange(len(x)) + lab.rank * len(x)), sync_dist=True
        )
        self.mean(x)
        self.log_dict({"m": self.mean, **self.scores})

    seen = []
    for count, batch_size, workers in CONTRASTIVE:
        runs = []
        for logfix in (False, True):
            scores = MetricCollection({"f1": BinaryF1Score(), "precision": BinaryPrecision()})
            module = lab.module(validation_step=step, seen=[], mean=MeanMetric(), scores=scores)
            module.register_buffer("broadcast", torch.zeros(3))
            samples = [(torch.tensor(float(n)), LABELS[n]) for n in range(count)]
            loader = DataLoader(
                samples, batch_size, num_workers=workers, multiprocessing_context="fork" if workers else None
            )
            trainer = lab.trainer(logfix=logfix, use_distributed_sampler=True, max_epochs=2)
            trainer.fit(module, data(6), loader)
            runs.append(({name: value.item() for name, value in trainer.callback_metrics.items()}, module.seen))
        seen.append((*runs, [rule for rule in rules(lab) if rule[0] == "padded-samples"], mended(lab)))
    return seen


@TWO_AND_THREE
def test_a_step_that_gathers_keeps_whole_batches_and_its_metrics_are_right(on_ranks, ranks):
    for seen in on_ranks(contrastive, ranks):
        for (count, *_), (stock, ours, findings, changes) in zip(CONTRASTIVE, seen, strict=True):
            assert ours[1] == stock[1]
            assert [ours[0][name] for name in ("loss", "early")] == approx([stock[0]["loss"], stock[0]["early"]])
            assert ours[0]["m"] == approx((count - 1) / 2)
            assert ours[0]["f1"] == approx(f1_score(LABELS[:count], [n % 3 == 0 for n in range(count)]))
            assert findings == [("padded-samples", "early")] and changes == ["f1", "m", "precision"]


def template(lab):
    def step(self, batch, i, dataloader_idx):
        x, y = batch
        self.loss(x.mean())
        self.log("f1", self.f1((x % 3 == 0).long(), y))
        self.log("loss", self.loss)
        self.mean.update(x)
        self.log("m", self.mean)
        if self.gathers:
            self.all_gather(x)

    seen = []
    for gathers in (False, True):
        module = lab.module(
            validation_step=step, f1=BinaryF1Score(), loss=MeanMetric(), mean=MeanMetric(), gathers=gathers
        )
        loaders = [DataLoader([(torch.tensor(float(n)), LABELS[n]) for n in range(count)], 4) for count in (19, 7, 11)]
        values = evaluate(lab, module, loaders)
        seen.append(
            {name: [values[f"{name}/dataloader_idx_{index}"] for index in range(3)] for name in ("f1", "loss", "m")}
        )
        reported = [key for rule, key in rules(lab) if rule == "padded-samples" or not gathers]
        assert reported == [f"loss/dataloader_idx_{index}" for index in range(3 * gathers)]
    return seen


@TWO_AND_THREE
def test_metrics_that_several_dataloaders_share(on_ranks, ranks):
    f1 = [f1_score(LABELS[:count], [n % 3 == 0 for n in range(count)]) for count in (19, 7, 11)]
    short, whole = on_ranks(template, ranks)[0]
    assert short == {"f1": approx(f1), "loss": approx([9, 3, 5]), "m": approx([9, 3, 5])}
    assert (whole["f1"], whole["m"]) == (approx(f1), approx([9, 3, 5]))
    runs = [[*range(count), *range(-count % ranks)] for count in (19, 7, 11)]
    assert whole["loss"] == approx([sum(samples) / len(samples) for samples in runs])


def other_collectives(lab):
    def fixed(self, batch, i):
        dist.all_reduce(torch.ones(5))
        self.all_gather({"loss": batch.mean()})
        self.log("v", batch.mean())

    def late(self, batch, i):
        dist.barrier()
        self.log("v", self.all_gather(batch).mean())

    seen = [(evaluate(lab, lab.module(validation_step=fixed), data(squares(n), 4)), rules(lab)) for n in (7, 19)]
    return [*seen, (evaluate(lab, lab.module(validation_step=late), data([10, 0, 0, 0, 0], 4)), rules(lab))]


def test_a_collective_of_fixed_shape_is_no_obstacle_and_a_late_gather_ends(on_ranks):
    late = {"v": approx(20 / 6)}, [("padded-samples", "v")]
    assert on_ranks(other_collectives) == [[({"v": mean(7)}, []), ({"v": mean(19)}, []), late]] * 2


def needs_two(lab):
    def r2(self, batch, i):
        self.total += batch.sum()
        self.log("v", batch.mean(), sync_dist=True)
        self.r2(batch + batch % 3, batch)
        self.log("r2", self.r2)

    def squeezes(self, batch, i):
        self.outputs.append(batch[:, None].squeeze())
        self.log("v", batch.mean(), sync_dist=True)

    def end(self):
        self.result = self.total.item(), torch.cat([torch.zeros(1), *self.outputs]).tolist()

    seen = []
    for step in (r2, squeezes):
        for logfix in (False, True):
            module = lab.module(
                validation_step=step, on_validation_epoch_end=end, outputs=[], r2=R2Score(), total=torch.zeros(())
            )
            seen.append((evaluate(lab, module, data(squares(7), 2), logfix)["v"], module.result))
        assert seen[-1] == seen[-2] and rules(lab) == [("padded-samples", "v")] and "v" not in mended(lab)
    trainer = lab.trainer(use_distributed_sampler=True)
    [result] = trainer.validate(
        lab.module(validation_step=r2, r2=R2Score(), total=0), data(squares(11), 4), verbose=False
    )
    return result


def test_a_step_that_cannot_take_one_sample_borrows_one_or_gets_stocks_batch(on_ranks):
    right = r2_score(squares(11), [value + value % 3 for value in squares(11)])
    assert on_ranks(needs_two) == [{"v": mean(11), "r2": approx(right)}] * 2


def compiled(lab):
    @torch.compile(backend="aot_eager", fullgraph=True)
    def gather(batch):
        return functional.all_gather_tensor(batch, 0, dist.group.WORLD).mean()

    def step(self, batch, i):
        self.log("v", gather(batch))

    return [
        (evaluate(lab, lab.module(validation_step=step), data([10, 0, 0, 0, 0, 0, 0], n)), rules(lab)) for n in (2, 4)
    ]


@pytest.mark.skipif(functional is None, reason="needs functional collectives")
def test_a_compiled_gather_keeps_whole_batches(on_ranks):
    assert on_ranks(compiled)[0] == [({"v": 2.5}, [("padded-samples", "v")])] * 2


def not_mended(lab):
    class Reversed(BatchSampler):
        def __iter__(self):
            return reversed(list(super().__iter__()))

    def run(loader, logfix, **arguments):
        trainer = lab.trainer(logfix=logfix, **arguments)
        [result] = trainer.validate(lab.module(validation_step=scoring, seen=[]), loader, verbose=False)
        [finding] = lab.logfix.findings
        assert (finding.rule, finding.key, mended(lab)) == ("padded-samples", "v", [])
        return result["v"], finding.logged, finding.correct, finding.fix

    values, split = [10.0, 0.0, 0.0, 0.0, 0.0], {"use_distributed_sampler": True}
    sampler = DistributedSampler(values, shuffle=False)
    return [
        run(DataLoader(values, batch_sampler=Reversed(sampler, 2, False)), True),
        run(data(values, 4), {"drop_padding": False}, **split),
        run(data(values, 4), {"mode": "audit"}, **split),
        run(data(values, 2), {"mode": "audit"}, **split),
    ]


def test_what_is_not_mended_is_a_finding(on_ranks):
    twice, fix_mode = approx(20 / 6), "LogFix(drop_padding=True)  # in fix mode"
    assert on_ranks(not_mended)[0] == [
        (twice, twice, None, "Trainer(devices=1)  # to evaluate, as Reversed forms the batches in its own way"),
        (twice, twice, None, "LogFix(drop_padding=True)"),
        (twice, twice, None, fix_mode),
        (twice, twice, 2, fix_mode),
    ]


Pair = namedtuple("Pair", "x y")


def objects_in_the_step(lab):
    def step(self, batch, i):
        parts = [None] * lab.ranks
        dist.all_gather_object(parts, batch.tolist())
        self.ids += chain(*zip(*parts, strict=True))

    modules = {size: lab.module(validation_step=step, ids=[]) for size in (4, 5, 8)}
    for size, module in modules.items():
        evaluate(lab, module, data(19, size))
    return [module.ids for module in modules.values()]


def test_a_step_that_gathers_its_samples_as_objects_keeps_whole_batches(on_ranks):
    assert on_ranks(objects_in_the_step)[0] == [[*range(19), 0]] * 3


def idle_rank(lab):
    def step(self, batch, i, dataloader_idx=0):
        for metric in (self.mean, self.all):
            if len(chosen := batch[batch > 0]):
                metric.update(chosen)
        self.log("t" if self.training else "v", self.mean, on_step=False, on_epoch=True)
        if not self.training:
            self.log("all", self.all)

    def module():
        return lab.module(training_step=step, validation_step=step, mean=MeanMetric(), all=CatMetric())

    fours, one_eight = data([4] * 8, 2), data([8] + [0] * 7, 2)
    values = evaluate(lab, module(), [fours, one_eight])
    lab.trainer(use_distributed_sampler=True, max_epochs=2).fit(module(), fours, one_eight)
    return values["v/dataloader_idx_1"], values["all/dataloader_idx_1"], lab.values("t"), lab.values("v")


def test_a_rank_without_an_update_adds_no_other_data_to_a_shared_metric(on_ranks):
    assert on_ranks(idle_rank)[0] == (8, 8, [4, 4], [8, 8])


def logged_by_rank_zero(lab):
    def end(self, name):
        value = self.means[name].compute()
        self.means[name].reset()
        if lab.rank == 0:
            self.log(name, value, rank_zero_only=True)

    module = lab.module(
        training_step=lambda self, batch, i: self.means["t"].update(batch.mean()),
        validation_step=lambda self, batch, i: self.means["v"].update(batch.mean()),
        on_train_epoch_end=lambda self: end(self, "t"),
        on_validation_epoch_end=lambda self: end(self, "v"),
        means=torch.nn.ModuleDict({"t": MeanMetric(), "v": MeanMetric()}),
    )
    lab.trainer(use_distributed_sampler=True, max_epochs=2).fit(module, data(16, 4), data(19, 4))
    return lab.values("t"), lab.values("v")


def test_a_mean_metric_whose_result_only_rank_zero_logs(on_ranks):
    assert on_ranks(logged_by_rank_zero)[0] == ([7.5, 7.5], approx([9, 9]))


def gathering_batch_of_one(lab):
    def step(self, batch, i):
        x, y = batch
        self.all_gather(x)
        self.log("f1", self.f1((x % 3 == 0).long(), y))

    loader = DataLoader([(torch.tensor(float(n)), LABELS[n]) for n in range(17)], 4)
    return evaluate(lab, lab.module(validation_step=step, f1=BinaryF1Score()), loader)


def test_a_metrics_batch_values_leave_out_a_gathering_batch_that_is_only_the_repeat(on_ranks):
    assert (
        on_ranks(gathering_batch_of_one) == [{"f1": approx(f1_score(LABELS[:17], [n % 3 == 0 for n in range(17)]))}] * 2
    )
