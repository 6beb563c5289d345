"""Real gloo processes. Each program is a function of this module, run once per rank."""

import math
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from sklearn.metrics import roc_auc_score
from support import EPOCH_ONLY, NAMESPACE, ROOT, callback, fit, logs
from torchmetrics import MeanMetric, SumMetric
from torchmetrics.classification import BinaryAUROC, MulticlassRecall

from lightning_logfix._known_faults.cases.ranks_resume_monitors import counted_collectives
from lightning_logfix._known_faults.lab import data

SHARES = [[1, 2, 3, 4, 5], [10, 20], [100]]


def numbers(trainer):
    return {name: value.item() for name, value in trainer.callback_metrics.items()}


def uneven_evaluation(lab):
    def step(self, batch, i):
        calls = {
            "mean": (batch.mean(), {}),
            "max": (batch.max(), {"reduce_fx": "max"}),
            "rms": (batch.square().mean().sqrt(), {"reduce_fx": "rms"}),
            "own_sum": (batch.sum(), {"reduce_fx": "sum"}),
            "sum": (batch.sum(), {"reduce_fx": "sum", "sync_dist": True}),
            "zero": (batch.mean(), {"rank_zero_only": True, "sync_dist": True}),
            "steps": (batch.mean(), {"on_step": True, "on_epoch": False, "sync_dist": True}),
            f"only{lab.rank}": (batch.mean(), {}),
        }
        for name in sorted(calls, reverse=lab.rank == 1):
            self.log(name, calls[name][0], **calls[name][1])

    def epoch_end(self):
        self.log("own_end", lab.rank)
        self.log("end", lab.rank, sync_dist=True)

    model = lab.module(validation_step=step, on_validation_epoch_end=epoch_end)
    return lab.trainer().validate(model, data(SHARES[lab.rank], 2), verbose=False)[0], lab.points("steps")


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_give_the_numbers_of_one_process(on_ranks, ranks):
    shares = SHARES[:ranks]
    everything = [value for share in shares for value in share]
    first = [value for share in shares for value in share[:2]]
    for rank, (result, steps) in enumerate(on_ranks(uneven_evaluation, ranks)):
        expected = {
            "mean": sum(everything) / len(everything),
            "max": max(everything),
            "rms": math.sqrt(sum(value**2 for value in everything) / len(everything)),
            "own_sum": sum(shares[rank]),
            "sum": sum(everything),
            "zero": sum(shares[rank]) / len(shares[rank]),
            "own_end": rank,
            "end": (ranks - 1) / 2,
            **{f"only{other}": sum(share) / len(share) for other, share in enumerate(shares)},
        }
        assert result == pytest.approx(expected)
        assert steps == [(0, pytest.approx(sum(first) / len(first))), (1, 3.5), (2, 5)]


def explicit_and_groups(lab):
    groups = [dist.new_group([0, 1]), dist.new_group([2])]

    def step(self, batch, i):
        self.log("own", batch.mean(), **EPOCH_ONLY)
        self.log("grouped", batch.mean(), on_epoch=True, sync_dist=True, sync_dist_group=groups[lab.rank // 2])

    trainer = fit(lab, step, [10 * lab.rank] * 2, logfix={"sync": "explicit"})
    return numbers(trainer), lab.values("grouped_step")


def test_explicit_sync_and_process_groups(on_ranks):
    for rank, (metrics, steps) in enumerate(on_ranks(explicit_and_groups, 3)):
        grouped = [5, 5, 20][rank]
        assert metrics == {"own": 10 * rank, "grouped": grouped, "grouped_step": grouped, "grouped_epoch": grouped}
        assert steps == [grouped] * 2


def one_group_starts_late(lab):
    group, seen = [dist.new_group([rank]) for rank in range(2)][lab.rank], []

    def step(self, batch, i):
        seen.append(self.trainer.progress_bar_metrics.get("t"))
        if lab.rank or i >= 2:
            self.log("t", batch.mean(), prog_bar=True, sync_dist=True, sync_dist_group=group)

    fit(lab, step, 5, log_every_n_steps=50)
    return seen


def test_a_key_that_another_group_logged_first_is_on_the_bar_at_once(on_ranks):
    assert on_ranks(one_group_starts_late) == [[None, None, None, 2, 3], [None, 0, 1, 2, 3]]


def uneven_step(lab):
    trainer = lab.trainer()
    trainer.fit(lab.module(training_step=logs(sync_dist=True)), data([[0] * 4, [9] * 2][lab.rank], 2 - lab.rank))
    return lab.values("t"), numbers(trainer)


def test_synced_step_value_weighs_ranks_by_their_samples(on_ranks):
    assert on_ranks(uneven_step) == [([3, 3], {"t": 3})] * 2


def late_step_keys(lab):
    seen = []

    def step(self, batch, i):
        self.log("t", batch.mean(), sync_dist=True, prog_bar=True)
        if i >= 2:
            self.log("late", batch.mean(), sync_dist=True)
        if i == 1 and lab.rank == 1:
            self.log("rare", 7.0, sync_dist=True)

    def read(self, trainer, *_):
        if lab.rank == 0:  # a read on one rank must not wait for the other
            seen.append((numbers(trainer)["t"], numbers(trainer).get("late"), trainer.progress_bar_metrics["t"]))

    values = [i + 10 * lab.rank for i in range(6)]
    logger = lab.recorder() if lab.rank == 0 else False
    rows = lab.rows
    fit(lab, step, values, callback(on_train_batch_end=read), log_every_n_steps=4, logger=logger)
    return seen, rows


def test_new_keys_read_local_until_the_ranks_agree(on_ranks):
    (seen, rows), _ = on_ranks(late_step_keys)
    assert seen == [(0, None, 0), (6, None, 6), (7, 2, 7), (8, 3, 8), (9, 9, 9), (10, 10, 10)]
    assert rows == [
        (1, {"rare": 7, "epoch": 0}),
        (3, {"t": 8, "late": 8, "epoch": 0}),
        (5, {"t": 10, "late": 10, "epoch": 0}),
    ]


def windows(lab):
    results = []
    for mode in ("mean", "all"):
        values = [i + 10 * lab.rank for i in range(6)]
        options = {"logfix": {"step_values": mode}, "log_every_n_steps": 2, "accumulate_grad_batches": 2}
        fit(lab, logs(sync_dist=True), values, **options)
        results.append(lab.points("t"))
    return results


def test_windows_and_full_curves_across_ranks(on_ranks):
    assert on_ranks(windows) == [[[(1, 6.5), (2, 9.5)], [(0, 5.5), (1, 7.5), (2, 9.5)]]] * 2


def options_under_compile(lab):
    def step(self, batch, i):
        self.log("error", batch.mean(), on_epoch=True, sync_dist=True)
        self.log("recall", self.recall, **EPOCH_ONLY)

    def update(self, batch, i):
        self.recall.update(torch.tensor([0]), torch.tensor([lab.rank]))

    recall = MulticlassRecall(2, average=None)
    model = lab.module(training_step=step, on_train_batch_start=update, recall=recall)
    options = {"keys": {"err*": {"reduce_fx": "rms"}}, "nonfinite": "skip", "step_values": "all"}
    trainer = lab.trainer(logfix=options, log_every_n_steps=9)
    trainer.fit(torch.compile(model, backend="aot_eager", fullgraph=True), data([[1, 5], [7, math.nan]][lab.rank]))
    return [lab.values(tag) for tag in ("error_step", "error_epoch", "recall/0", "recall/1")]


def test_options_work_compiled_on_two_ranks(on_ranks):
    assert on_ranks(options_under_compile) == [[[5, 5], [5], [1], [0]]] * 2


def own_bar_on_rank_zero(lab):
    class Bar(lab.callbacks.TQDMProgressBar):
        def on_train_epoch_end(self, trainer, module):
            module.log("from_bar", 3.0, sync_dist=True)

    fit(lab, logs(**EPOCH_ONLY), [lab.rank], *[Bar()] * (lab.rank == 0), max_epochs=2)
    return lab.values("t"), lab.values("from_bar")


def test_a_bar_on_one_rank_causes_no_hang(on_ranks):
    assert on_ranks(own_bar_on_rank_zero) == [([0.5, 0.5], [3, 3])] * 2


def collectives(lab):
    def count(keys, **arguments):
        marks = []

        def step(self, batch, i):
            marks.append(len(calls))
            self.log_dict({f"k{n}": torch.rand(()) for n in range(keys)}, on_epoch=True, **arguments)

        ends = callback(on_train_end=lambda *_: marks.append(len(calls)))
        fit(lab, step, 7, ends, log_every_n_steps=4, logfix=bool(keys))
        return [marks[i + 1] - marks[i] for i in (2, 3, 6)]  # a step, a write, the epoch's end

    with counted_collectives() as calls:
        stock = count(0)
        runs = count(2), count(2, sync_dist=True), count(200, sync_dist=True)
    return [[ours - base for ours, base in zip(run, stock, strict=True)] for run in runs]


def test_collectives_do_not_grow_with_the_keys(on_ranks):
    assert on_ranks(collectives) == [[[0, 1, 3], [1, 2, 4], [1, 2, 4]]] * 2


def many_keys(lab):
    def step(self, batch, i):
        self.log_dict({f"k{n}": math.sin(n + lab.rank) for n in range(4000)})

    return lab.trainer().validate(lab.module(validation_step=step), data(1), verbose=False)[0]


def test_messages_beyond_the_agreed_size_arrive_whole(on_ranks):
    assert on_ranks(many_keys)[1] == pytest.approx({f"k{n}": (math.sin(n) + math.sin(n + 1)) / 2 for n in range(4000)})


def disagreement(lab):
    fit(lab, logs(reduce_fx=["mean", "max"][lab.rank], sync_dist=True), 3)


def bad_value_on_one_rank(lab):
    fit(lab, logs(), [1, math.nan if lab.rank else 1, 1, 1], log_every_n_steps=3, logfix={"nonfinite": "raise"})


@pytest.mark.parametrize(
    ("program", "text"),
    [(disagreement, "disagree on how to reduce 't'"), (bad_value_on_one_rank, "first in epoch 0, batch 1")],
)
def test_all_ranks_raise_the_same_error(on_ranks, program, text):
    first, second = on_ranks(program, may_fail=True)
    assert (first.kind, first.message) == (second.kind, second.message)
    assert (first.kind, text in first.message) == ("LogFixError", True)


def rank_without_batches(lab):
    def step(self, batch, i):
        self.auroc.update(batch / 10, (batch % 2).long())
        self.log("auroc", self.auroc)
        self.log("v", batch.mean())

    model = lab.module(
        validation_step=step, auroc=BinaryAUROC(), allow_zero_length_dataloader_with_multiple_devices=True
    )
    trainer = lab.trainer(max_epochs=2, num_sanity_val_steps=1)
    trainer.fit(model, data(2), data([] if lab.rank == 0 else [1, 2, 3, 4, 9], 2))
    return numbers(trainer)


def test_rank_with_no_batches_joins_and_gets_the_values(on_ranks):
    expected = {"v": 3.8, "auroc": roc_auc_score([1, 0, 1, 0, 1], [1, 2, 3, 4, 9])}
    assert on_ranks(rank_without_batches) == [pytest.approx(expected)] * 2


def metrics_in_any_order(lab):
    def step(self, batch, i):
        for metric in (self.mean, self.sum, self.one, self.late):
            metric.update(batch)
        self.log_dict(dict([("mean", self.mean), ("sum", self.sum)][:: -1 if lab.rank else 1]), **EPOCH_ONLY)
        if lab.rank == 1:
            self.log("one", self.one, **EPOCH_ONLY)

    def epoch_end(self):
        self.log("late", self.late)
        self.log("synced", float(lab.rank), sync_dist=True)
        if lab.rank == 0:
            assert numbers(self.trainer)["late"] == 2

    metrics = {"mean": MeanMetric(), "sum": SumMetric(), "one": SumMetric(), "late": MeanMetric()}
    stopper = lab.callbacks.EarlyStopping("synced")
    module = {**metrics, "on_train_epoch_end": epoch_end}
    trainer = fit(lab, step, [[1, 3], [10, 30]][lab.rank], stopper, module=module, max_epochs=2)
    return numbers(trainer), stopper.best_score.item()


def test_metric_objects_sync_in_a_shared_order(on_ranks):
    assert on_ranks(metrics_in_any_order) == [({"mean": 11, "sum": 44, "one": 44, "late": 11, "synced": 0.5}, 0.5)] * 2


@pytest.mark.parametrize("strategy", ["ddp_spawn", "ddp_fork"])
@pytest.mark.slow
def test_history_and_findings_reach_the_parent(tmp_path, strategy):
    environment = {**os.environ, "MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, ROOT / "tests" / "sync" / "launched.py", NAMESPACE, strategy]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=240)
    assert done.stdout.splitlines()[-1] == "[(0, 1, 1.5), (1, 3, 1.5)] ['unsynced-sum'] 1.5", done.stderr
    assert done.stdout.count("warning[unsynced-sum]") == 1
