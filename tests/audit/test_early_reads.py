"""Callbacks that read at the training epoch's end. The module's hook logs 5, 7 and 9 there."""

import io

import pytest
import torch
from support import EPOCH_ONLY, callback, fit, logs
from torch.utils._pytree import tree_map
from torchmetrics import MaxMetric
from user_script import mode, run  # noqa: F401

from lightning_logfix._known_faults.lab import data

SCRIPT = """
seen = []


def look_up(metrics, name, label=''):
    return metrics[name] if name in metrics else None

def fetch(trainer, name):
    metrics = trainer.callback_metrics
    return metrics.get(name)

class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.highest = torch.nn.Parameter(torch.zeros(())), MaxMetric()

    def training_step(self, batch, i):
        return self.weight * 1

    def on_train_epoch_end(self):
        self.log("score", 5.0 + 2 * self.current_epoch)
        self.highest.update(5.0 + 2 * self.current_epoch)
        self.log("highest", self.highest)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)

class ScoreReader(L.Callback):
    monitor, monitors, other, table = "score", ["score", "highest"], "t", {{"score": 1}}

    def on_train_epoch_end(self, trainer, pl_module):
        value = {read}
        seen.append((trainer.current_epoch, value and float(value)))

lab.trainer(ScoreReader(), max_epochs=EPOCHS).fit(Model(), data(1))
"""
SCORE = {"on_train_epoch_end": lambda self: self.log("score", 5.0 + 2 * self.current_epoch)}


def go(lab, source, epochs=3, folder="."):
    return run(lab, source, folder, MaxMetric=MaxMetric, EPOCHS=epochs)["seen"]


@pytest.mark.usefixtures("mode")
@pytest.mark.parametrize(
    "read",
    [
        "trainer.callback_metrics.get('score')",
        "trainer.logged_metrics.get('highest')",
        "trainer.callback_metrics.get(self.monitor)",
        "trainer.callback_metrics.get('erocs'[::-1], None)",
        "[trainer.callback_metrics.get(name) for name in self.monitors][0]",
        "fetch(trainer, 'score')",
        "[look_up(trainer.callback_metrics, name) for name in ('score', 'highest')][0]",
    ],
)
def test_it_is_one_finding_and_the_next_hook_has_the_value(lab, read):
    source = SCRIPT.format(read=read)
    assert go(lab, source) == [(0, None), (1, 5), (2, 7)]
    (finding,) = lab.logfix.findings
    assert (finding.rule, finding.logged, finding.correct) == ("early-read", 5, 7)
    later = source.replace("on_train_epoch_end(self, trainer", "on_train_epoch_start(self, trainer")
    assert (go(lab, later), lab.logfix.findings) == ([(0, None), (1, 5), (2, 7)], [])


@pytest.mark.usefixtures("mode")
@pytest.mark.parametrize(
    "read",
    [
        "trainer.callback_metrics.get(self.other, len(self.monitor))",
        "self.table['score'] + trainer.callback_metrics.get('t', 0)",
        "look_up(trainer.callback_metrics, 't', 'score')",
        "trainer.callback_metrics['score'] = torch.tensor(1.0)",
        "len([name for name in trainer.callback_metrics if name != 'score'])",
        "trainer.callback_metrics.get('score' + '_step')",
    ],
)
def test_naming_the_key_is_not_reading_it(lab, read):
    assert len(go(lab, SCRIPT.format(read=read))) == 3
    assert lab.logfix.findings == []


@pytest.mark.usefixtures("mode")
def test_reads_that_are_in_time_or_of_other_keys(lab):
    def read(name):
        return lambda self, trainer, module: trainer.callback_metrics.get(name)

    def bar_reads(self, trainer, module):
        trainer.callback_metrics.get("score")
        lab.callbacks.TQDMProgressBar.on_train_epoch_end(self, trainer, module)

    callbacks = [
        callback(on_train_epoch_end=lambda self, trainer, module: module.log("own", 1.0 + trainer.current_epoch)),
        *(callback(on_train_epoch_end=read(name)) for name in ("own", "t", "v", "never")),
        callback(on_train_epoch_end=lambda self, trainer, module: None, on_train_epoch_start=read("score")),
        callback(on_validation_end=read("score"), on_train_end=read("score")),
        type("Bar", (lab.callbacks.TQDMProgressBar,), {"on_train_epoch_end": bar_reads})(),
        type("Saver", (lab.callbacks.Checkpoint,), {"on_train_epoch_end": read("score")})(),
        lab.callbacks.EarlyStopping("score", mode="max"),
        lab.checkpoint(monitor="score"),
    ]
    fit(lab, logs(**EPOCH_ONLY), 2, *callbacks, validation=1, module=SCORE, max_epochs=2)
    assert (lab.values("score"), lab.logfix.findings) == ([5, 7], [])


@pytest.mark.usefixtures("mode")
def test_a_fetch_by_lightning_is_not_the_scripts_read_after_the_fit(lab):
    stopper = lab.callbacks.EarlyStopping("t", strict=False, check_on_train_epoch_end=True)
    trainer = lab.trainer(callback(on_train_epoch_end=stopper.on_train_epoch_end), max_epochs=2)
    trainer.fit(lab.module(training_step=logs(), **SCORE), data(1))
    assert (trainer.callback_metrics["score"], lab.logfix.findings) == (7, [])


@pytest.mark.usefixtures("mode")
def test_the_dict_is_the_trainers_own_and_a_plain_one(lab):
    kept, kinds, numbers, file = [], [], [], io.BytesIO()

    def epoch_end(self, trainer, module):
        kept.append(metrics := trainer.callback_metrics)
        metrics["by_hand"] = torch.tensor(1.0)
        kinds.extend([type(metrics), type(trainer.logged_metrics)])
        numbers.append(tree_map(float, metrics))
        if trainer.current_epoch == 1:
            torch.save(metrics, file)

    def keep(self, trainer, module):
        kept.append(trainer.callback_metrics)

    keeper = callback(on_train_start=keep, on_train_epoch_end=epoch_end, on_train_end=keep)
    trainer = fit(lab, logs(), [3], keeper, module=SCORE, max_epochs=2)
    assert len(kept) == 4 and all(metrics is kept[0] for metrics in kept)
    assert kept[0] == trainer.callback_metrics == {"t": 3, "score": 7, "by_hand": 1}
    assert kinds == [dict] * 4
    assert numbers == [{"t": 3, "by_hand": 1}, {"t": 3, "score": 5, "by_hand": 1}]
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=True) == {"t": 3, "score": 5, "by_hand": 1}
    assert not lab.logfix.findings


def read_on_rank_zero(lab):
    def epoch_end(self):
        self.log("score", 5.0 + 2 * self.current_epoch + (-1) ** lab.rank, sync_dist=True)

    def read(self, trainer, module):
        if lab.rank == 0:
            float(trainer.callback_metrics.get("score", 0))

    seen, hooks = [], {"on_train_epoch_end": epoch_end}
    for name in ("fix", "audit"):
        fit(lab, logs(), 1, callback(on_train_epoch_end=read), module=hooks, max_epochs=2, logfix={"mode": name})
        seen += [(finding.rule, finding.logged, finding.correct, finding.fix[0]) for finding in lab.logfix.findings]
    return seen


def test_a_read_on_one_rank_starts_no_collective(on_ranks):
    assert on_ranks(read_on_rank_zero) == [[("early-read", 5, 7, "#")] * 2] * 2


@pytest.mark.usefixtures("mode")
def test_one_tensor_under_two_names(lab):
    def read(self, trainer, module):
        seen.append(float(trainer.callback_metrics["t"]))

    seen = []
    fit(lab, logs(on_epoch=True), [1, 3], callback(on_train_epoch_end=read), module=SCORE, max_epochs=2)
    assert (seen, lab.logfix.findings) == ([2, 2], [])
