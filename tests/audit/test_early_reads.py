"""Callbacks that read at the training epoch's end. The module's hook logs 5, 7 and 9 there."""

import copy
import io

import pytest
import torch
from support import EPOCH_ONLY, callback, fit, logs
from torchmetrics import MaxMetric
from user_script import applied, mode, run  # noqa: F401

SCRIPT = """
seen = []

def look_up(metrics, name):
    return metrics[name] if name in metrics else None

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
    def on_train_start(self, trainer, pl_module):
        self.kept = trainer.callback_metrics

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
        "look_up(self.kept, 'score')",
        "[look_up(trainer.callback_metrics, name) for name in ('score', 'highest')][0]",
    ],
)
def test_it_is_one_finding_and_the_fix_mends_it(lab, read):
    source = SCRIPT.format(read=read)
    assert go(lab, source) == [(0, None), (1, 5), (2, 7)]
    (finding,) = lab.logfix.findings
    assert (finding.rule, finding.logged, finding.correct) == ("early-read", 5, 7)
    assert (go(lab, applied(source, finding)), lab.logfix.findings) == ([(0, 5), (1, 7), (2, 9)], [])


@pytest.mark.usefixtures("mode")
def test_one_epoch_shows_it_and_a_library_is_not_to_be_edited(lab):
    go(lab, SCRIPT.format(read="'score' in trainer.callback_metrics"), epochs=1, folder="site-packages")
    (finding,) = lab.logfix.findings
    assert (finding.logged, finding.correct, finding.fix.startswith("# Log 'score' earlier")) == (None, 5, True)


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
def test_the_dict_stays_the_trainers_own_and_its_copies_are_plain(lab):
    kept, copies, file = [], [], io.BytesIO()

    def epoch_end(self, trainer, module):
        kept.append(metrics := trainer.callback_metrics)
        metrics["by_hand"] = torch.tensor(1.0)
        copies.extend([copy.copy(metrics), copy.deepcopy(metrics), metrics.copy(), {**metrics}, metrics | {}])
        if trainer.current_epoch == 1:
            torch.save(metrics, file)

    def keep(self, trainer, module):
        kept.append(trainer.callback_metrics)

    keeper = callback(on_train_start=keep, on_train_epoch_end=epoch_end, on_train_end=keep)
    trainer = fit(lab, logs(), [3], keeper, module=SCORE, max_epochs=2)
    assert len(kept) == 4 and all(metrics is kept[0] for metrics in kept)
    assert kept[0] == trainer.callback_metrics == {"t": 3, "score": 7, "by_hand": 1}
    assert {type(metrics) for metrics in (*copies, trainer.callback_metrics, trainer.logged_metrics)} == {dict}
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=True) == {"t": 3, "score": 5, "by_hand": 1}
    assert not lab.logfix.findings


def read_on_rank_zero(lab):
    def epoch_end(self):
        self.log("score", 5.0 + 2 * self.current_epoch + (-1) ** lab.rank, sync_dist=True)

    def read(self, trainer, module):
        if lab.rank == 0:
            trainer.callback_metrics.get("score")

    seen, hooks = [], {"on_train_epoch_end": epoch_end}
    for name in ("fix", "audit"):
        fit(lab, logs(), 1, callback(on_train_epoch_end=read), module=hooks, max_epochs=2, logfix={"mode": name})
        seen += [(finding.rule, finding.logged, finding.correct, finding.fix[0]) for finding in lab.logfix.findings]
    return seen


def test_a_read_on_one_rank_starts_no_collective(on_ranks):
    assert on_ranks(read_on_rank_zero) == [[("early-read", 5, 7, "#")] * 2] * 2
