"""A CSV file is whole after a kill, beside another process, and around launched workers."""

import os
import signal
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest
from support import L, callback
from test_csv_resume import Model, column, expected, new_logger, rows, run, set_aside

from lightning_logfix._known_faults.lab import data


def killed(lab):
    def kill(self, trainer, *_):
        if trainer.global_step == 7:
            os.kill(os.getpid(), signal.SIGKILL)

    run(lab, 3, callback(on_train_batch_start=kill), lab.checkpoint(every_n_train_steps=5))


def test_a_real_kill(lab, on_ranks):
    on_ranks(killed, ranks=1, may_fail=True, folder=lab.folder)
    logger = new_logger(lab)
    logger.log_hyperparams({})
    run(lab, 3, resume=5, logger=logger)
    assert rows(lab) == expected(3)
    assert column(lab, "t_step", "metrics.abandoned-1.csv") == [12]


def writes_at_once(lab):
    """Each process has a Trainer of its own, and each of its rows a new column."""

    def step(self, batch, i):
        self.logger.log_metrics({f"{lab.rank}-{i}": i}, step=i)
        self.logger.save()

    for name in ("RANK", "LOCAL_RANK"):
        os.environ[name] = "0"
    trainer = lab.trainer(logger=new_logger(lab), strategy="auto", devices=1)
    L.utilities.rank_zero_only.rank = 0
    trainer.test(lab.module(test_step=step), data(60), verbose=False)


def test_two_processes_write_at_once(lab, on_ranks):
    on_ranks(writes_at_once, folder=lab.folder)
    written = [{f"{rank}-{i}": i, "step": i} for rank in range(2) for i in range(60)]
    assert sorted(rows(lab), key=sorted) == sorted(written, key=sorted)


def rewound(lab):
    run(lab, 2)
    run(lab, 3, resume=3)


def test_on_two_ranks(lab, on_ranks):
    on_ranks(rewound, folder=lab.folder)
    assert rows(lab) == expected(3)
    assert set_aside(lab) == ["metrics.abandoned-1.csv"]


def rewound_by_workers(lab):
    workers = {"strategy": "ddp_fork", "devices": 2, "use_distributed_sampler": False}
    run(lab, 2, **workers)
    run(lab, 3, resume=3, **workers).test(Model(), data(1), verbose=False)


def test_in_launched_workers(lab, on_ranks):
    on_ranks(rewound_by_workers, ranks=1, folder=lab.folder)
    assert rows(lab)[:-1] == expected(3)
    assert column(lab, "score") == [7]


class Crashing(Model):
    def __init__(self, width=3):
        super().__init__()
        self.save_hyperparameters()

    def on_train_end(self):
        raise RuntimeError("the worker fails")


def logs_around_workers(strategy, before, crashes, lab):
    logger = new_logger(lab)
    trainer = lab.trainer(lab.checkpoint(), logger=logger, max_epochs=2, strategy=strategy, devices=1)
    if before:
        logger.log_hyperparams({"lr": 0.1})
        logger.log_metrics({"before": 1}, step=0)
    with pytest.raises(Exception, match="the worker fails") if crashes else nullcontext():
        trainer.fit(Crashing() if crashes else Model(), data(3), data(1))
    logger.log_metrics({"after": 2}, step=6)
    logger.save()
    return logger


@pytest.mark.parametrize(
    ("strategy", "before", "crashes"),
    [("ddp_spawn", False, False), ("ddp_spawn", True, False), ("ddp_fork", False, True), ("ddp_fork", True, True)],
)
def test_the_parent_of_a_worker_logs_into_a_new_folder(lab, on_ranks, strategy, before, crashes):
    on_ranks(partial(logs_around_workers, strategy, before, crashes), ranks=1, folder=lab.folder)
    assert rows(lab) == [{"before": 1, "step": 0}] * before + expected(2) + [{"after": 2, "step": 6}]


def crashes_in_a_worker(lab):
    with pytest.raises(Exception, match="the worker fails"):
        run(lab, 1, model=Crashing(), strategy="ddp_fork", devices=1)


def test_the_parent_of_a_failed_worker_leaves_its_hyperparameters(lab, on_ranks):
    on_ranks(crashes_in_a_worker, ranks=1, folder=lab.folder)
    assert (Path(new_logger(lab).log_dir) / "hparams.yaml").read_text() == "width: 3\n"


def rewinds_after_workers(lab):
    run(lab, 3, resume=3, logger=logs_around_workers("ddp_fork", True, False, lab))


def test_the_parent_of_a_worker_resumes_with_the_same_logger(lab, on_ranks):
    on_ranks(rewinds_after_workers, ranks=1, folder=lab.folder)
    assert rows(lab) == [{"before": 1, "step": 0}, *expected(3)]
